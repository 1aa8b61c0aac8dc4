"""The names that a function's code uses, other than those of its own variables."""

from __future__ import annotations

import dis
from enum import Enum, auto
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import Any, NamedTuple


class Kind(Enum):
    GLOBAL = auto()
    OUTER = auto()  # a variable of the closure is read
    MODULE = auto()  # one that the function has imported itself, with a plain `import`
    ATTRIBUTE = auto()
    NEW_ATTRIBUTE = auto()  # one is assigned or deleted
    HANDLER = auto()  # a bare `except`, which can tell that an attribute is missing
    UNKNOWN = auto()  # such as any other import, or an assignment to a variable from outside


class Use(NamedTuple):
    """A variable's `path` has the attributes and items (as 1-tuples) taken of it at once."""

    kind: Kind
    name: str
    line: int | None
    path: tuple[str | tuple[Any], ...] = ()
    is_tested: bool = False  # it is only the class in a call of `isinstance`
    is_sought: bool = False  # its last step is only the name in a call of `hasattr`

    @property
    def is_read(self) -> bool:
        return self.kind in (Kind.GLOBAL, Kind.OUTER)

    def then(self, step: str | tuple[Any]) -> Use:
        return self._replace(path=(*self.path, step))


_KINDS = {
    **dict.fromkeys(("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"), Kind.ATTRIBUTE),
    **dict.fromkeys(("STORE_ATTR", "DELETE_ATTR"), Kind.NEW_ATTRIBUTE),
}


@lru_cache(maxsize=1024)
def uses_in(code: CodeType, outer: frozenset[str]) -> list[Use]:
    """The variables in `outer` are those of the closure of the function that is being proved."""
    reads: list[Use] = []
    others: list[Use] = []
    is_open = False  # whether the last read is on top of the stack, by every route
    is_under_key = False  # or just below a string
    steps = list(dis.get_instructions(code))
    modules = _imported(steps)
    for earlier, step in pairwise([steps[0], *steps]):
        op, name, line = step.opname, step.argval, step.positions and step.positions.lineno
        is_open &= not step.is_jump_target
        is_outer = step.opcode in dis.hasfree and name in outer and op != "LOAD_CLOSURE"
        is_call = op in ("PRECALL", "CALL") and step.arg == 2 and not step.is_jump_target
        if op == "LOAD_GLOBAL" or (is_outer and op == "LOAD_DEREF"):
            reads.append(Use(Kind.OUTER if is_outer else Kind.GLOBAL, name, line))
            is_open = True
        elif op.startswith("LOAD_FAST") and name in modules:
            reads.append(Use(Kind.MODULE, name, line))
            is_open = True
        elif op == "IMPORT_NAME" and name in modules:
            is_open = False
        elif is_outer or step.opcode in dis.hasname:
            others.append(Use(_KINDS.get(op, Kind.UNKNOWN), name, line))
            is_open &= op in ("LOAD_ATTR", "LOAD_METHOD")
            reads += [reads.pop().then(name)] if is_open else []
        elif op == "BINARY_SUBSCR" and is_under_key and not step.is_jump_target:
            reads.append(reads.pop().then((earlier.argval,)))
            is_open = True
        elif is_call and is_under_key and _is_of(reads[-2:-1], "hasattr"):
            reads.append(reads.pop().then(earlier.argval)._replace(is_sought=True))
        elif is_call and is_open and _is_of(reads[-2:-1], "isinstance"):
            reads.append(reads.pop()._replace(is_tested=True))
            is_open = False
        elif (earlier.opname, op) == ("PUSH_EXC_INFO", "POP_TOP"):
            others.append(Use(Kind.HANDLER, "except", line))
            is_open = False
        elif op != "EXTENDED_ARG":
            is_under_key, is_open = is_open and op == "LOAD_CONST" and type(name) is str, False
            continue
        is_under_key = False
    return reads + others


def _imported(steps: list[dis.Instruction]) -> set[str]:
    """The variables that hold the module of their name, and that are only ever read alone."""
    pairs = [(x, y) for x, y in pairwise(steps) if x.opname == "IMPORT_NAME"]
    names = {x.argval for x, y in pairs if (y.opname, y.argval) == ("STORE_FAST", x.argval)}
    names -= {x.argval for x, y in pairs if (y.opname, y.argval) != ("STORE_FAST", x.argval)}
    paired = (x.argval for x in steps if x.opcode in dis.haslocal and type(x.argval) is tuple)
    return names.difference(*paired)


def _is_of(reads: list[Use], function: str) -> bool:
    return any((x.kind, x.name, x.path) == (Kind.GLOBAL, function, ()) for x in reads)
