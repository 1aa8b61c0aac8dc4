"""A program as text. Users store it in exported models, so docs/stored-formats.md defines it."""

from __future__ import annotations

import base64
import json
import re
import zlib
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch

from gemmsmith.graph import coding, dtypes
from gemmsmith.graph.checks import InBounds, NonZero, Places
from gemmsmith.graph.coding import Coding
from gemmsmith.graph.convolutions import Convolution, Slide
from gemmsmith.graph.nodes import Node, constant, in_order, node
from gemmsmith.graph.products import Product
from gemmsmith.graph.scans import Scan
from gemmsmith.graph.sorting import Sorting
from gemmsmith.graph.states import Reduce
from gemmsmith.graph.tracing import MOST_OPERATIONS
from gemmsmith.interop.torch.recording import validity
from gemmsmith.interop.torch.recording.programs import Program
from gemmsmith.kernel.formats import FORMATS, Format

VERSION = 1

_RECORDS: dict[str, Any] = {
    "product": Product,
    "convolution": Convolution,
    "slide": Slide,
    "reduce": Reduce,
    "scan": Scan,
    "coding": Coding,
    "in_bounds": InBounds,
    "non_zero": NonZero,
    "places": Places,
    "sorting": Sorting,
}
_TAGS = {record: tag for tag, record in _RECORDS.items()}
_MOST_NODES = 16 * MOST_OPERATIONS


def write(program: Program) -> tuple[str, list[Any]]:
    """The text, and the symbolic sizes that it refers to by position."""
    sizes: dict[Any, Any] = {}
    nodes = dict.fromkeys([*program.inputs, *in_order(program.results)])
    numbers = {x: number for number, x in enumerate(nodes)}
    storage = dict(zip(program.inputs, program.storage, strict=True))
    rows = [
        (x.op, [numbers[arg] for arg in x.args], x.dtype.name, x.shape, storage.get(x, x.detail))
        for x in nodes
    ]
    results = list(zip(map(numbers.get, program.results), program.orders, strict=True))
    body = {"name": program.name, "nodes": _plain(rows, sizes), "results": results}
    return sealed(json.dumps(body, separators=(",", ":"))), list(sizes.values())


def sealed(body: str) -> str:
    return f"gemmsmith {VERSION} {zlib.crc32(body.encode()):08x} {body}"


def _plain(value: Any, sizes: dict[Any, Any]) -> Any:
    if isinstance(value, torch.SymInt):
        if (formula := value.node.expr).is_number:
            return int(formula)
        sizes.setdefault(formula, value)
        return {"size": list(sizes).index(formula)}
    if tag := _TAGS.get(type(value)):
        fields = value._asdict() if hasattr(value, "_asdict") else asdict(value)
        return {tag: {name: _plain(field, sizes) for name, field in fields.items()}}
    if isinstance(value, tuple | list):
        return [_plain(item, sizes) for item in value]
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, Format):
        return {"format": value.name}
    return value.item() if hasattr(value, "item") else value


def read(text: str, sizes: Sequence[Any]) -> Program:
    """A program that is safe to run. With symbolic sizes it cannot run, so less is checked."""
    damaged = "the program of this gemmsmith operator is damaged"
    if not (head := re.match(r"gemmsmith (\d{1,9}) [0-9a-f]{8} ", text)):
        raise ValueError(f"{damaged}: it has no format version")
    if int(head[1]) > VERSION:
        raise ValueError(
            f"this program has format version {head[1]}; a newer gemmsmith is needed to run it"
        )
    if sealed(body := text[head.end() :]) != text:
        raise ValueError(f"{damaged}: its checksum is wrong")
    try:
        return _program(sizes, **json.loads(body))
    except (
        TypeError,
        ValueError,
        LookupError,
        AttributeError,
        ArithmeticError,
        RecursionError,
    ) as error:
        doubt = f", or does not serve sizes {list(sizes)}" if sizes else ""
        raise ValueError(f"{damaged}{doubt}: {error}") from error


def _program(sizes: Sequence[Any], /, *, name: Any, nodes: Any, results: Any) -> Program:
    is_concrete = all(type(size) is int for size in sizes)
    if len(nodes) > _MOST_NODES:
        raise ValueError(f"it has more than {_MOST_NODES:,} nodes")
    made: dict[int, Node] = {}
    storage: dict[Node, str] = {}
    for number, row in enumerate(nodes):
        op, places, dtype, shape, detail = _value(row, sizes)
        args, dtype = tuple(made[i] for i in places), dtypes.supported(_name(dtype), "a node")
        if op == "input":
            x = Node(op, args, shape, dtype, len(storage))
            storage[x] = _name(detail)
        elif op == "size" and type(detail) is int:
            x = constant(detail, dtypes.INT64)
        else:
            x = node(op, args, shape, dtype, coding.GLOBAL if detail == coding.GLOBAL else detail)
        if is_concrete:
            validity.check_node(x, f"node {number}")
        made[number] = x
    places, orders = zip(*_value(results, ()), strict=True)
    found = tuple(made[i] for i in places)
    program = Program(_name(name), tuple(storage), tuple(storage.values()), found, orders)
    validity.check_program(program)
    return program


def _name(value: Any) -> str:
    if type(value) is not str:
        raise TypeError(f"{value!r:.60} is not a name")
    return value


def _value(plain: Any, sizes: Sequence[Any]) -> Any:
    if type(plain) is list:
        return tuple(_value(item, sizes) for item in plain)
    if type(plain) is float:
        raise TypeError(f"{plain} is not a whole number")
    if type(plain) is not dict:
        return plain
    ((tag, content),) = plain.items()
    match tag:
        case "size":
            return dict(enumerate(sizes))[content]
        case "bytes":
            return base64.b64decode(content, validate=True)
        case "format":
            return FORMATS[content]
    return _RECORDS[tag](**{name: _value(field, sizes) for name, field in content.items()})
