"""Checks a program that was read from text. Kernels trust every shape, and never check one."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gemmsmith.graph import convolutions, dtypes, elementwise, products, scans, sorting, states
from gemmsmith.graph.checks import InBounds, NonZero
from gemmsmith.graph.coding import GLOBAL, Coding
from gemmsmith.graph.convolutions import Convolution, Slide
from gemmsmith.graph.dtypes import BOOL, FLOAT32, INT64, INTEGERS
from gemmsmith.graph.elementwise import broadcast
from gemmsmith.graph.nodes import Node, Shape, in_order
from gemmsmith.graph.operations import OPERATIONS
from gemmsmith.graph.products import Product
from gemmsmith.graph.scans import Scan
from gemmsmith.graph.sorting import Sorting
from gemmsmith.graph.states import Reduce
from gemmsmith.interop.torch.recording.programs import HOST, PACKED, TENSOR, Program
from gemmsmith.kernel.formats import FORMATS, Format
from gemmsmith.operands.schemes import E8M0, UINT8
from gemmsmith.schedule.convolutions import for_channels_last

_LARGEST = 2**56
_MOST_AXES = 64
_ARITY = {
    **{op: operation.arity for op, operation in OPERATIONS.items()},
    **dict.fromkeys(("cast", "round", "detach", "real", "imag", "encode", "decode"), 1),
    "complex": 2,
    "where": 3,
}
_PREDICATES = {op for op, x in OPERATIONS.items() if x.dtypes in ("comparison", "predicate")}


def check_node(x: Node, what: str) -> None:
    """Raise unless the node is valid, given that its arguments are."""
    is_shape = type(x.shape) is tuple and len(x.shape) <= _MOST_AXES and _are_counts(*x.shape)
    if not is_shape or math.prod(filter(None, x.shape)) >= _LARGEST:
        raise ValueError(f"{what} cannot have shape {x.shape!r:.60}")
    if not (_is_elementwise(x) if x.op in _ARITY else _is_structural(x)):
        raise ValueError(f"{what} is not a valid {x.op!r:.60} of its arguments")


def check_program(program: Program) -> None:
    for result, order in zip(program.results, program.orders, strict=True):
        if not _are_counts(*order) or sorted(order) != list(range(result.ndim)):
            raise ValueError(f"{order} is not an order of {result.ndim} axes")
    stored = zip(program.inputs, program.storage, strict=True)
    packed = {x: FORMATS[name] for x, name in stored if name not in (TENSOR, PACKED, HOST)}
    if any(
        x.ndim < 2 and y == PACKED for x, y in zip(program.inputs, program.storage, strict=True)
    ):
        raise ValueError("a packed input must have two axes or more")
    for x, format in packed.items():
        is_coded = format.bits == 4 and x.dtype.name in ("int8", "uint8")
        if x.ndim < 2 or not (is_coded or format.name == dtypes.real_part(x.dtype).name):
            raise ValueError(f"a {x.dtype} input of shape {x.shape} cannot be packed as {format}")
    for x in in_order(program.results) if packed else ():
        for position, arg in enumerate(x.args):
            if arg in packed and not _can_read(x, position, packed[arg]):
                raise ValueError(f"a {x.op!r} cannot read panels of {packed[arg]}")


def _can_read(x: Node, position: int, format: Format) -> bool:
    """Only products and "dequantize" read packed panels. Other nodes get an unpacked copy."""
    coded = format if format.bits == 4 else None
    if x.op == "dequantize" and not position:
        return x.detail.format is coded and x.detail.paired is None
    return not (coded and x.op in ("matmul", "conv"))


def _are_counts(*values: Any, least: int = 0, below: int = _LARGEST) -> bool:
    return all(type(value) is int and least <= value < below for value in values)


def _are_flags(*values: Any) -> bool:
    return all(type(value) is bool for value in values)


def _along(x: Node, axis: Any, size: int) -> Shape:
    if not _are_counts(axis, below=x.ndim):
        raise ValueError(f"shape {x.shape} has no axis {axis!r:.60}")
    return (*x.shape[:axis], size, *x.shape[axis + 1 :])


def _is_elementwise(x: Node) -> bool:
    if len(x.args) != _ARITY[x.op] or x.shape != broadcast(*(arg.shape for arg in x.args)):
        return False
    elementwise.combine(x.op, x.args, x.dtype)  # raises for unsupported complex values
    *conditions, given = dict.fromkeys(arg.dtype for arg in x.args)
    if x.op in ("encode", "decode"):
        wanted = (FLOAT32, UINT8) if x.op == "encode" else (UINT8, FLOAT32)
        return (
            isinstance(x.detail, Format) and x.detail.itemsize == 1 and (given, x.dtype) == wanted
        )
    if x.detail is not None and (x.detail, x.op) != (GLOBAL, "multiply"):
        return False
    match x.op:
        case "cast":
            return True
        case "round":
            return dtypes.is_narrow(x.dtype) and dtypes.is_float(given)
        case "where":
            return [arg.dtype for arg in x.args] == [BOOL, x.dtype, x.dtype]
        case "complex":
            return not conditions and x.dtype.kind == "c" and given == dtypes.real_part(x.dtype)
        case "real" | "imag" | "absolute":
            return x.dtype == dtypes.real_part(given)
    return not conditions and x.dtype == (BOOL if x.op in _PREDICATES else given)


def _is_structural(y: Node) -> bool:
    match y.op, y.args, y.detail:
        case "input", (), _:
            return True
        case "constant", (), bytes(values):
            return len(values) == y.size * dtypes.carried(y.dtype).itemsize
        case "axes", (x,), tuple(sources):
            return x.dtype == y.dtype and _is_rearranged(x.shape, sources, y.shape)
        case "slice", (x,), tuple(steps):
            return x.dtype == y.dtype and _is_part(y.shape, steps, x.shape)
        case "assemble", (_, *_), tuple(places):
            pieces = zip(y.args, places, strict=True)
            return all(x.dtype == y.dtype and _is_part(x.shape, at, y.shape) for x, at in pieces)
        case "position", (), 0:
            return y.ndim == 1 and y.dtype == INT64
        case "indexed", (x, index), axis:
            return x.dtype == y.dtype and _is_taken(y.shape, x, index, axis)
        case "scattered", (terms, index, base), axis:
            is_alike = (base.shape, base.dtype, terms.dtype) == (y.shape, y.dtype, y.dtype)
            is_summed = index.ndim == 1 and y.dtype != BOOL
            return is_alike and is_summed and _is_taken(terms.shape, base, index, axis)
        case "sorted", (keys,), Sorting(field, bins, bool(wraps)):
            is_known = (field, bins) == ("order", None) or _are_counts(bins, least=1)
            is_vector = keys.ndim == 1 and keys.size > 0 and keys.dtype in INTEGERS
            made = sorting.order(keys, bins, wraps), sorting.bounds(keys, bins or 0, wraps)
            return is_known and is_vector and y in made
        case "distance", (a, b), None:
            is_alike = a.dtype == b.dtype == y.dtype and dtypes.is_float(y.dtype)
            is_matrix = min(a.ndim, b.ndim) > 1 and a.size > 0 and b.size > 0
            return is_alike and is_matrix and y.shape == products.matrix_shape(a.shape, b.shape)
        case "reshape", (x,), None:
            return (x.size, x.dtype) == (y.size, y.dtype)
        case ("tied", (x, *_), None) | ("checked", (x,), NonZero()):
            return (x.shape, x.dtype) == (y.shape, y.dtype)
        case "checked", (x,), InBounds(length, bool()):
            return (x.shape, x.dtype) == (y.shape, y.dtype) and _are_counts(length)
        case "repeat", (x, ends), axis:
            is_alike = x.dtype == y.dtype and _along(x, axis, 0) == _along(y, axis, 0)
            return is_alike and _are_ends(ends, x.shape[axis])
        case "spread", (x,), Reduce("spread", axis, size, 0, block):
            is_alike = (_along(x, axis, size), x.dtype) == (y.shape, y.dtype)
            return is_alike and _are_counts(block, least=1) and x.shape[axis] == -(-size // block)
        case "matmul", (_, _, *_), Product():
            return _is_product(y, *y.args)
        case "conv", (_, _, *_), Convolution():
            return _is_convolution(y, *y.args)
        case "reduce", (_, *_), Reduce():
            return _is_reduction(y, *y.args)
        case "scan", (_, *_), Scan():
            return _is_scan(y, y.args[0], *y.args[y.detail.operands :])
        case "dequantize", (_, *_), Coding():
            return _is_decoding(y, *y.args)
    return False


def _is_rearranged(old: Shape, sources: tuple[Any, ...], new: Shape) -> bool:
    kept = {axis: size for axis, size in zip(sources, new, strict=True) if axis is not None}
    is_each_once = len(kept) + sources.count(None) == len(new)
    fits = all(size in (1, kept.get(axis)) for axis, size in enumerate(old))
    return is_each_once and fits and _are_counts(*kept, below=len(old))


def _is_part(part: Shape, steps: tuple[Any, ...], whole: Shape) -> bool:
    return all(
        _are_counts(start)
        and _are_counts(step, least=-_LARGEST)
        and step
        and (not count or (start < size and 0 <= start + (count - 1) * step < size))
        for count, (start, step), size in zip(part, steps, whole, strict=True)
    )


def _is_taken(shape: Shape, x: Node, index: Node, axis: Any) -> bool:
    is_whole = _along(x, axis, 0) and x.size > 0 and index.size > 0 and index.dtype in INTEGERS
    return bool(is_whole) and shape == (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])


def _are_ends(ends: Node, groups: int) -> bool:
    """Only the shape and dtype: the values are checked at each call."""
    return ends.shape == (groups,) and (not groups or ends.dtype in INTEGERS)


def _is_summed(y: Node) -> bool:
    how = y.detail
    products.Product.asked(how.split_k, "parallel", how.algorithm)
    products.check_algorithm(how.algorithm, y.dtype)
    return _are_flags(how.is_serial) and y.dtype == products.summed_in(y.dtype)


def _is_product(y: Node, a: Node, b: Node, ends: Node | None = None) -> bool:
    *groups, m, n = shape = products.matrix_shape(a.shape, b.shape)
    if not _is_summed(y) or y.detail.is_depthwise is not False or min(a.ndim, b.ndim) < 2:
        return False
    if y.detail[4:] != Product()[4:]:  # only the scheduler sets these
        return False
    if (y.detail.split_k or 1) > max(a.shape[-1], 1):
        return False
    match y.detail.cut, a.ndim, b.ndim, ends:
        case None, _, _, None:
            return y.shape == shape
        case "rows", 2, 3, Node():
            return y.shape == (m, n) and _are_ends(ends, *groups)
        case "depth", 2, 2, Node():
            return y.shape[1:] == (m, n) and _are_ends(ends, y.shape[0])
    return False


def _is_convolution(result: Node, a: Node, b: Node, laid_out: Node | None = None) -> bool:
    kind, slides, groups, *_, cut = result.detail
    roles = {"forward": (a, b, result), "input": (result, b, a), "weight": (a, result, b)}
    x, w, y = roles[kind]
    if laid_out and (kind, laid_out.dtype) != ("forward", w.dtype):
        return False
    blank = np.broadcast_to(False, w.shape)
    return (
        _is_summed(result)
        and cut is None
        and all(each.size for each in (x, w, y))
        and convolutions.checked_groups(w.shape, groups) == groups
        and (x.shape[:2], y.shape[1]) == ((y.shape[0], w.shape[1] * groups), w.shape[0])
        and all(
            _is_slide(*axis) for axis in zip(slides, *(n.shape[2:] for n in (x, w, y)), strict=True)
        )
        and (not laid_out or laid_out.shape == for_channels_last(blank, groups).shape)
    )


def _is_slide(slide: Any, size: int, taps: int, outputs: int) -> bool:
    if type(slide) is not Slide or not _are_counts(*slide[:4], least=1):
        return False
    room = size + 2 * slide.before - (taps - 1) * slide.dilation - 1
    fitting = [(room + odd) // slide.stride + 1 for odd in (0, 1)]
    return (
        _are_counts(*slide[2:], below=2**31) and slide[:2] == (taps, outputs) and outputs in fitting
    )


def _is_reduction(y: Node, x: Node, indices: Node | None = None) -> bool:
    kind, axis, size, field, block = y.detail
    if not _are_counts(size, field, block) or y.shape != _along(x, axis, size):
        return False
    length, declared = x.shape[axis], states.REDUCTIONS[kind]
    if not length or not size or y.dtype != declared.fields(x.dtype)[field]:
        return False
    if x.dtype.kind == "c" and not declared.takes_complex:
        return False
    if block:
        is_known = kind in ("max", "min") or (kind, block, x.dtype) == ("pairs", 2, UINT8)
        return is_known and not indices and size == -(-length // block)
    if indices is None:
        is_single = not declared.is_selection and size == 1
        return size <= length if kind in ("largest", "smallest") else is_single
    wanted = {"take": y.shape, "scatter": x.shape}[kind]
    fits = indices.ndim == x.ndim and broadcast(indices.shape, wanted) == wanted
    return fits and indices.dtype == INT64 and indices.shape[axis] == wanted[axis]


def _is_scan(y: Node, x: Node, ends: Node | None = None) -> bool:
    totals, exclusive, reverse, method, size, axis, _ = y.detail
    if _along(x, axis, 0) != _along(y, axis, 0) or not x.size or not _are_counts(size):
        return False
    length = x.shape[axis]
    segments = ends.size if ends else -(-length // size)
    return (
        _are_flags(totals, exclusive, reverse)
        and method in scans.METHODS
        and (_are_ends(ends, segments) and not size if ends else size <= length)
        and y.shape[axis] == (segments if totals else length)
        and scans.is_well_formed(y)
        and dtypes.can_store(x.dtype, y.dtype)
    )


def _is_decoding(y: Node, codes: Node, *others: Node) -> bool:
    format, block, paired, scale_format = y.detail
    shape = list(y.shape)
    if paired is not None:
        if not (format and codes.dtype == UINT8 and _are_counts(paired, least=-2, below=0)):
            return False
        shape[paired] = -(-shape[paired] // 2)
    counts = (*y.shape[:-2], *(-(-n // side) for n, side in zip(y.shape[-2:], block, strict=True)))
    return (
        _are_counts(*block, least=1)
        and (codes.shape, codes.dtype.itemsize) == (tuple(shape), 1)
        and (format is None or (isinstance(format, Format) and format.bits == 4))
        and (scale_format is None or scale_format is E8M0)
        and (scale_format is None or all(x.dtype == UINT8 for x in others[:1]))
        and len(others) <= 2
        and all(x.ndim == y.ndim and broadcast(x.shape, counts) == counts for x in others)
        and all(x.dtype.kind != "c" for x in (y, *others))
    )
