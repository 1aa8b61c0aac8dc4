"""Reads the one kernel of a PTX module."""

from __future__ import annotations

import re
from typing import NamedTuple

Operand = str | list[str]
"""A register, a number, a name or an address in brackets; or several, which were in braces."""


class SimulationError(RuntimeError):
    """A kernel did something that is undefined on a GPU, or that the simulator does not know."""


class Statement(NamedTuple):
    """`opcode` has `kind` for `.kind::f16`, and `qualifiers` maps that to `f16`."""

    guard: str | None
    opcode: list[str]
    operands: list[Operand]
    text: str
    qualifiers: dict[str, str]


def unknown(statement: Statement) -> SimulationError:
    return SimulationError(f"the simulator does not know `{statement.text}`")


class Kernel(NamedTuple):
    """`labels` has the number of a statement for each, and `arrays` a place in shared memory.

    `shared_bytes` leaves out what the launch adds.
    """

    parameters: list[str]
    statements: list[Statement]
    labels: dict[str, int]
    arrays: dict[str, int]
    shared_bytes: int


_SHARED = re.compile(r"\.shared\s+\.align\s+(\d+)\s+\.b8\s+([\w$]+)\[(\d*)\]")
_LABEL = re.compile(r"[\s{}]*([\w$]+):(?!:)")
_STATEMENT = re.compile(r"[\s{}]*(?:@(\S+)\s+)?([^\s{\[]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^]]*\]|[^,\s]+")


def parse(ptx: str) -> Kernel:
    ptx = re.sub(r"//.*", "", ptx)
    header, _, body = ptx[ptx.index(".entry") :].partition("{")
    parameters = re.findall(r"\.param[^,)]*\s([\w$]+)(?:\[\d+\])?\s*[,)]", header)
    arrays, size = {}, 0
    for alignment, name, length in sorted(_SHARED.findall(ptx), key=lambda found: not found[2]):
        arrays[name] = size + -size % int(alignment)
        size = arrays[name] + int(length or 0)

    labels: dict[str, int] = {}
    statements: list[Statement] = []
    for text in _with_own_labels(body).split(";")[:-1]:
        while label := _LABEL.match(text):
            labels[label[1]], text = len(statements), text[label.end() :]
        found = _STATEMENT.match(text)
        if found and not found[2].startswith("."):
            statements.append(_statement(found))
    for label in _LABEL.finditer(body.rpartition(";")[2]):
        labels[label[1]] = len(statements)
    return Kernel(
        parameters, [*statements, Statement(None, ["ret"], [], "ret", {})], labels, arrays, size
    )


def _statement(found: re.Match[str]) -> Statement:
    text, (guard, name, rest) = " ".join(found.string.split()), found.groups()
    operands: list[Operand] = [
        re.findall(r"[^{},\s]+", x) if x.startswith("{") else x.replace(" ", "")
        for x in _OPERAND.findall(rest)
    ]
    opcode = re.sub(r"::\w+", "", name).split(".")
    qualifiers = dict(re.findall(r"(\w+)::(\w+)", name)) if "::" in name else {}
    return Statement(guard, opcode, operands, text, qualifiers)


def _with_own_labels(body: str) -> str:
    """Inline assembly may use the same label in each of its scopes."""

    def renamed(scope: re.Match[str]) -> str:
        text = scope[0]
        for label in re.findall(r"(?<![\w$:])([\w$]+):(?!:)", text):
            text = re.sub(
                rf"(?<![\w$]){re.escape(label)}(?![\w$])", rf"\g<0>${scope.start()}", text
            )
        return text

    return re.sub(r"\{[^{};]*;[^{}]*\}", renamed, body)
