"""An array of small codes, with a scale for each block of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from gemmsmith.graph import coding, dtypes, elementwise, states
from gemmsmith.graph.coding import Coding
from gemmsmith.graph.dtypes import FLOAT32, DType
from gemmsmith.graph.errors import refusal
from gemmsmith.graph.nodes import Node, Shape, constant, node
from gemmsmith.graph.traced import Traced, as_node
from gemmsmith.operands import devices, dynamo, pickles, wrapping
from gemmsmith.operands.arrays import Array, as_array_anywhere, kept, read_only
from gemmsmith.operands.base import OPERATIONS, Operand
from gemmsmith.operands.devices import is_resident, on_host, shown
from gemmsmith.operands.schemes import E8M0, UINT8, Block, Blocks, Parts, decoded, scheme_named

if TYPE_CHECKING:
    from gemmsmith.operands.gpu.weights import Home


class Quantized(Operand):
    """`(values - zero_points) * scales * global_scale`. The arguments are also its attributes.

    `values` has the logical shape, one value to an element; 4-bit ones are kept two to a byte
    inside. `block` is the shape, over the last two axes, that shares a scale and a zero point,
    with None for a whole axis. Anywhere but in a product, it stands for its float32 values.
    """

    __module__ = "gemmsmith"
    _CALLED = "a quantised array"

    @dynamo.eager
    def __init__(
        self,
        values: Any,
        scales: Any,
        zero_points: Any = None,
        *,
        format: str,
        block: Block,
        global_scale: Any = 1.0,
    ) -> None:
        scheme = self._scheme = scheme_named(format)
        values, scales, zero_points = given = wrapping.borrowed((values, scales, zero_points))
        home = devices.home_of(given, "the arrays of a quantised one")
        codes = wrapping.codes_of(values, scheme, "`values`")
        if codes.ndim < 2:
            raise ValueError(f"`values` has shape {codes.shape}, but needs at least two axes")
        self._blocks = Blocks(codes.shape, scheme.checked(block))
        scales, zeros = wrapping.scales_of(scales, scheme), None
        wrapping.full_shape(scales.shape, self._blocks, "`scales`")
        if zero_points is not None:
            if not scheme.element.whole:
                raise ValueError(f"format {format!r} takes no zero points")
            zeros = wrapping.codes_of(zero_points, scheme, "`zero_points`")
            wrapping.full_shape(zeros.shape, self._blocks, "`zero_points`")
        self._paired: int | None = None
        codes, scales = wrapping.with_unsigned_scales(scheme, self._blocks, codes, scales)
        if scheme.element.bits == 4 and not isinstance(codes, Traced):
            codes, self._paired = wrapping.paired_in_memory(on_host(codes))
        overall = wrapping.global_scale_of(global_scale)
        arrays = [codes, scales, zeros]
        if home is None:
            overall = on_host(overall)
        else:
            arrays = [home.as_it_is(x) if type(x) is np.ndarray else x for x in arrays]
        self._parts = Parts(*map(kept, (*arrays, overall)))

    @classmethod
    @dynamo.eager
    def from_checkpoint(cls, tensors: Mapping[str, Any], config: Mapping[str, Any]) -> Quantized:
        """One layer of a published checkpoint, with shape (inputs, outputs), on the host.

        `tensors` has the layer's arrays by its own names, such as "qweight" and "scales", and
        `config` is the checkpoint's `quantization_config`.
        """
        from gemmsmith.operands.checkpoints.layers import Layer
        from gemmsmith.operands.checkpoints.methods import method_for

        if not isinstance(tensors, Mapping):
            raise TypeError(f"`tensors` must map names to arrays, not be {type(tensors).__name__}")
        method, config = method_for(config)
        return cls._of(*method.read(Layer(tensors, config)).stored())

    @classmethod
    def _of(cls, format: str, blocks: Blocks, paired: int | None, parts: Parts) -> Quantized:
        self = object.__new__(cls)
        self._scheme, self._blocks, self._paired = scheme_named(format), blocks, paired
        self._parts = parts
        return self

    def _with(self, parts: Parts) -> Quantized:
        return self._of(*self._form, parts)

    @property
    def _form(self) -> tuple[str, Blocks, int | None]:
        """All but its arrays."""
        return self._scheme.name, self._blocks, self._paired

    @property
    def format(self) -> str:
        return self._scheme.name

    @property
    def block(self) -> Block:
        return self._blocks.block

    @property
    def shape(self) -> Shape:
        return self._blocks.shape

    @property
    def dtype(self) -> DType:
        return FLOAT32

    @property
    def device(self) -> str:
        return devices.device_of(self._parts.codes)

    @dynamo.eager
    def to(self, device: Any) -> Quantized:
        """The same values on a device, laid out once as the right operand of a product.

        `device` is "cpu", "cuda", "cuda:N", "cuda-sim" or a `torch.device`.
        """
        if self._is_traced:
            raise refusal("`.to()` on a quantised array", "Move it before the call.")
        home = devices.home_named(device)
        return self._on_host() if home is None else self._laid_out(home, is_packed=False)

    def _on_host(self) -> Quantized:
        if not is_resident(self._parts.codes):
            return self
        return self._with(Parts(*map(on_host, self._parts)))

    def _laid_out(self, home: Home, is_packed: bool) -> Quantized:
        (codes, *others, overall), paired = self._parts, self._paired
        if self._scheme.element.bits == 4 and paired != -2:
            codes, paired = wrapping.paired(self._codes_in_bytes().mT).mT, -2
        others = [None if part is None else home.along_n(part) for part in others]
        overall = None if overall is None else np.array(on_host(overall))
        parts = Parts._make((home.along_k(codes, is_packed), *others, overall))
        return self._of(self.format, self._blocks, paired, parts)

    @property
    def nbytes(self) -> int:
        return sum(part.size * part.dtype.itemsize for part in self._parts[:3] if part is not None)

    @property
    def values(self) -> Any:
        element, codes = self._scheme.element, self._parts.codes
        if element.bits != 4:
            return shown(codes)
        if not isinstance(codes, Traced):
            return self._beside(read_only(element.reference(self._codes_in_bytes().view(UINT8))))
        dtype = np.dtype(f"{element.carried.kind}{element.carried.itemsize}")
        return Traced(node("dequantize", [codes.node], self.shape, dtype, self._coding))

    @property
    def scales(self) -> Any:
        scales = self._parts.scales
        if scales.dtype != UINT8:
            return shown(scales)
        if isinstance(scales, Traced):
            return decoded(scales.node, E8M0)
        return self._beside(E8M0.reference(on_host(scales)))

    def _beside(self, values: Array) -> Any:
        """What was decoded on the host, on this one's device."""
        home = devices.home_of(self._parts[:1], "")
        return values if home is None else shown(home.as_it_is(values))

    @property
    def zero_points(self) -> Any:
        return shown(self._parts.zeros)

    @property
    def global_scale(self) -> Any:
        scale = self._parts.global_scale
        if scale is None:
            return 1.0
        return scale if isinstance(scale, Traced) else float(on_host(scale))

    @property
    def mT(self) -> Quantized:
        """With its last two axes exchanged. It shares this one's memory."""
        *batch, rows, columns = self.shape
        blocks = Blocks((*batch, columns, rows), self.block[::-1])
        parts = self._each_matrix(lambda part: part.mT)
        return self._of(self.format, blocks, self._coding.T.paired, parts)

    @property
    def T(self) -> Quantized:
        if self.ndim > 2:
            raise ValueError(
                f"blocks must stay on the last two axes of shape {self.shape}; use .mT"
            )
        return self.mT

    def dequantize(self, dtype: DTypeLike = "float32") -> Any:
        """The values that it stands for."""
        wanted = dtypes.supported(dtype, "`dtype`")
        if not dtypes.is_float(wanted):
            raise TypeError(f"a quantised array stands for floats, so `dtype` cannot be {wanted}")
        return OPERATIONS["dequantize"](self, wanted)

    def _each_matrix(self, change: Callable[[Any], Any]) -> Parts:
        codes, scales, zeros, overall = self._parts
        scales, zeros = (None if x is None else change(self._in_full(x)) for x in (scales, zeros))
        return Parts(change(codes), scales, zeros, overall)

    def _in_full(self, part: Any) -> Any:
        if not part.shape and self._is_traced:  # a Python number that was given while tracing
            part = Traced(constant(part, part.dtype)) if type(part) is np.ndarray else part
        return part.reshape(wrapping.full_shape(part.shape, self._blocks, "a part"))

    def _codes_in_bytes(self) -> Array:
        return coding.unpaired(np.asarray(self._parts.codes), self._paired, self.shape)

    @property
    def _is_traced(self) -> bool:
        return any(isinstance(part, Traced) for part in self._parts)

    @property
    def _coding(self) -> Coding:
        element = self._scheme.element
        exponents = E8M0 if self._parts.scales.dtype == UINT8 else None
        own = element if element.bits == 4 else None
        return Coding(own, self._blocks.sizes, self._paired, exponents)

    def _node(self, dtype: DType = FLOAT32) -> Node:
        *arrays, overall = self._each_matrix(as_node)
        args = [array for array in arrays if array is not None]
        values = node("dequantize", args, self.shape, dtype, self._coding)
        if overall is None:
            return values
        scale = overall.node if isinstance(overall, Traced) else float(overall)
        return coding.rescaled(values, elementwise.convert(scale, dtype))

    def _joined(self) -> Any:
        return Traced(self._node()) if self._is_traced else self.dequantize()

    def _plain(self) -> Any:
        return self._on_host()._joined()

    def _as_results(self) -> tuple[list[Any], Callable[[Iterator[Any]], Quantized]]:
        """The arrays that a fused function must return, and what puts them together again."""
        (format, blocks, paired), parts = self._form, self._each_matrix(lambda part: part)
        if self._scheme.element.bits == 4 and not paired and self.size:
            codes = elementwise.convert(as_node(parts.codes), UINT8)
            pairs = states.reduce_blocks("pairs", codes, self.ndim - 1, 2)
            paired, parts = -1, parts._replace(codes=Traced(pairs))
        present = [part is not None for part in parts]

        def assemble(results: Iterator[Any]) -> Quantized:
            found = (next(results) if there else None for there in present)
            arrays = (x if x is None else kept(as_array_anywhere(x, "a result")) for x in found)
            return Quantized._of(format, blocks, paired, Parts(*arrays))

        return [part for part in parts if part is not None], assemble

    def __bool__(self) -> bool:
        return bool(self._plain())

    def __getitem__(self, key: Any) -> Any:
        """Matrices picked from a stack stay quantised. Any other part is dequantised."""
        if self.ndim == 2 or not isinstance(key, int | np.integer | slice):
            return self._joined()[key]

        def picked(part: Any) -> Any:
            shape = (len(self), *part.shape[1:])
            return (
                part.broadcast_to(shape) if is_resident(part) else np.broadcast_to(part, shape)
            )[key]

        parts = self._each_matrix(picked)
        blocks = Blocks((*parts.codes.shape[:-2], *self.shape[-2:]), self.block)
        return self._of(self.format, blocks, self._paired, parts)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(out, Quantized) for out in options.get("out", ())):
            raise TypeError("a quantised array cannot be updated in place")
        if ufunc is np.matmul and options.keys() <= {"out"}:
            return OPERATIONS["matmul"](*inputs, out=options.get("out", (None,))[0])
        return getattr(ufunc, method)(*map(_joined, inputs), **options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        def joined(arg: Any) -> Any:
            return type(arg)(map(joined, arg)) if type(arg) in (list, tuple) else _joined(arg)

        return function(*joined(args), **{name: joined(arg) for name, arg in kwargs.items()})

    def __getstate__(self) -> dict[str, Any]:
        """Four-bit codes stay two to a byte, the earlier along `paired_axis` in the low half."""
        form = {"format": self.format, "shape": self.shape, "block": self.block}
        arrays = self._parts._asdict()
        return {"version": pickles.VERSION, **form, "paired_axis": self._paired, **arrays}

    def __setstate__(self, state: dict[str, Any]) -> None:
        keys = {"format", "shape", "block", "paired_axis", *Parts._fields}
        with pickles.reading("quantised", state, keys):
            scheme = scheme_named(state["format"])
            blocks = pickles.blocks(state, scheme)
            self._parts = pickles.parts(state, scheme, blocks)
        self._scheme, self._blocks, self._paired = scheme, blocks, state["paired_axis"]
        codes, scales, *_ = self._parts
        if scheme.name == "nvfp4" and type(codes) is np.ndarray and (scales < 0).any():
            codes, scales = wrapping.with_unsigned_scales(
                scheme, blocks, self._codes_in_bytes(), scales
            )
            codes, self._paired = wrapping.paired_in_memory(codes)
            self._parts = self._parts._replace(codes=codes, scales=scales)

    def __repr__(self) -> str:
        where = f", device={self.device!r}" if is_resident(self._parts.codes) else ""
        return f"Quantized(shape={self.shape}, format={self.format!r}, block={self.block}{where})"


def _joined(value: Any) -> Any:
    return value._plain() if isinstance(value, Quantized) else value
