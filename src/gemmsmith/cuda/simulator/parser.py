"""Reads the one kernel of a PTX module."""

from __future__ import annotations

import re
from typing import NamedTuple

Operand = str | list[str]
"""A register, a number, a name or an address in brackets; or several, which were in braces."""


class SimulationError(RuntimeError):
    """A kernel did something that is undefined on a GPU, or that the simulator does not know."""


class Statement(NamedTuple):
    guard: str | None
    opcode: list[str]
    operands: list[Operand]
    text: str


class Kernel(NamedTuple):
    """`names` has the value of each label, and the address of each array in shared memory.

    `shared_bytes` leaves out what the launch adds.
    """

    parameters: list[str]
    statements: list[Statement]
    names: dict[str, int]
    shared_bytes: int


_SHARED = re.compile(r"\.shared\s+\.align\s+(\d+)\s+\.b8\s+([\w$]+)\[(\d*)\]")
_LABEL = re.compile(r"[\s{}]*([\w$]+):(?!:)")
_STATEMENT = re.compile(r"[\s{}]*(?:@(\S+)\s+)?(\S+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^]]*\]|[^,\s]+")


def parse(ptx: str) -> Kernel:
    ptx = re.sub(r"//.*", "", ptx)
    header, _, body = ptx[ptx.index(".entry") :].partition("{")
    parameters = re.findall(r"\.param[^,)]*\s([\w$]+)(?:\[\d+\])?\s*[,)]", header)
    names, size = {}, 0
    for alignment, name, length in _SHARED.findall(ptx):
        names[name] = size + -size % int(alignment)
        size = names[name] + int(length or 0)

    statements: list[Statement] = []
    for text in body.split(";")[:-1]:
        while label := _LABEL.match(text):
            names[label[1]], text = len(statements), text[label.end() :]
        found = _STATEMENT.match(text)
        if found and not found[2].startswith("."):
            operands: list[Operand] = [
                re.findall(r"[^{},\s]+", x) if x.startswith("{") else x.replace(" ", "")
                for x in _OPERAND.findall(found[3])
            ]
            opcode = re.sub(r"::\w+", "", found[2]).split(".")
            statements.append(Statement(found[1], opcode, operands, " ".join(text.split())))
    for label in _LABEL.finditer(body.rpartition(";")[2]):
        names[label[1]] = len(statements)
    return Kernel(parameters, [*statements, Statement(None, ["ret"], [], "ret")], names, size)
