"""A layer as a checkpoint stores it, and what a reader of one must provide."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gemmsmith.graph.nodes import Shape
from gemmsmith.operands.arrays import Array, as_array_anywhere
from gemmsmith.operands.checkpoints.weights import Weight
from gemmsmith.operands.devices import on_host
from gemmsmith.operands.schemes import Block

Config = Mapping[str, Any]

FLOATS = "float16", "bfloat16", "float32", "float64"
EXPONENTS = "uint8", "float8_e8m0fnu"
FP8 = "float8_e4m3fn", "float8_e5m2"


class Layer(NamedTuple):
    """`tensors` has its own names, and arrays of any library. `name` is its module's, if known."""

    tensors: Mapping[str, Any]
    config: Config
    name: str = ""

    def tensor(self, name: str) -> Any:
        if name not in self.tensors:
            raise ValueError(f"`{name}` is missing; the layer has {sorted(self.tensors)}")
        return self.tensors[name]

    def dtype(self, name: str) -> str:
        return str(self.tensor(name).dtype).removeprefix("torch.")

    def shape(self, name: str, axes: int = 2) -> Shape:
        if len(shape := tuple(self.tensor(name).shape)) < axes or 0 in shape:
            raise ValueError(f"`{name}` has shape {shape}, but needs {axes} axes, none empty")
        return shape

    def array(self, name: str, dtypes: tuple[str, ...], shape: Shape | None = None) -> Array:
        """On the host. Exponents come as uint8."""
        tensor, dtype = self.tensor(name), self.dtype(name)
        if dtype not in dtypes:
            raise TypeError(f"`{name}` has dtype {dtype}, but must have {' or '.join(dtypes)}")
        if shape is not None and (found := tuple(tensor.shape)) != shape:
            raise ValueError(f"`{name}` has shape {found}, but this config needs {shape}")
        if is_torchs := hasattr(tensor, "detach"):
            tensor = tensor.detach()
        if dtype == "float8_e8m0fnu":
            tensor = tensor.view(sys.modules["torch" if is_torchs else "numpy"].uint8)
        return on_host(as_array_anywhere(tensor, f"`{name}`"))  # type: ignore[no-any-return]


class Method(NamedTuple):
    """A reader. It gives a weight, or only its shape, with inputs before outputs."""

    name: str
    codes: tuple[str, ...]  # a quantised layer has a tensor with one of these names,
    scales: tuple[str, ...]  # and one of these,
    others: tuple[str, ...]  # and perhaps these
    check: Callable[[Config], None]
    shape: Callable[[Layer], Shape]
    read: Callable[[Layer], Weight]


def setting(config: Config, *spellings: str, default: Any = None) -> Any:
    """The first that the config has. A word comes in lower case, and an enum as its value."""
    found = next((config[x] for x in spellings if config.get(x) is not None), default)
    found = getattr(found, "value", found)
    return found.lower() if isinstance(found, str) else found


def require(what: str, found: Any, *known: Any) -> None:
    if found not in known:
        *others, last = map(repr, known)
        listed = f"{', '.join(others)} and {last}" if others else last
        raise ValueError(f"{what} is {found!r}, but gemmsmith reads only {listed}")


def group_size(size: Any) -> int | None:
    """None for a whole axis."""
    if type(size) is not int or not (size > 0 or size == -1):
        raise ValueError(f"the group size is {size!r}, but must be a positive integer or -1")
    return None if size == -1 else size


def count(length: int, size: int | None) -> int:
    """How many blocks of this size an axis has."""
    return -(-length // (size or length))


def block_of(sizes: Any) -> Block:
    """From a config's (outputs, inputs)."""
    if not isinstance(sizes, list | tuple) or len(sizes) != 2:
        raise ValueError(f"the block's size is {sizes!r}, but must be a pair of integers")
    return group_size(sizes[1]), group_size(sizes[0])


def scales_for(
    layer: Layer, name: str, dtypes: tuple[str, ...], shape: Shape, block: Block
) -> Array:
    """Scales or zero points that are stored with outputs first. Axes of 1 may be left out."""
    *stack, rows, columns = shape
    wanted = *stack, count(columns, block[1]), count(rows, block[0])
    is_alike = [n for n in layer.tensor(name).shape if n != 1] == [n for n in wanted if n != 1]
    return layer.array(name, dtypes, None if is_alike else wanted).reshape(wanted).mT
