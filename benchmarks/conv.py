"""Convolutions of eight images, and their gradients."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import gemmsmith as gs
from benchmarks import peers
from benchmarks.data import Array, Recipe, normal
from benchmarks.row import Contender, Inputs, Row
from gemmsmith.cli.alignment import aligned
from gemmsmith.cli.timing import Entry

IMAGES = 8


@dataclass(frozen=True)
class Layer:
    inputs: int
    outputs: int
    size: int
    taps: int
    stride: int = 1
    groups: int = 1
    is_channels_last: bool = True

    @property
    def options(self) -> dict[str, Any]:
        return {"stride": self.stride, "padding": self.taps // 2, "groups": self.groups}

    @property
    def image(self) -> tuple[int, ...]:
        return IMAGES, self.inputs, self.size, self.size

    @property
    def filter(self) -> tuple[int, ...]:
        return self.outputs, self.inputs // self.groups, self.taps, self.taps

    @property
    def output(self) -> tuple[int, ...]:
        return IMAGES, self.outputs, self.size // self.stride, self.size // self.stride

    @property
    def flops(self) -> int:
        return int(2 * np.prod(self.output) * np.prod(self.filter[1:]))

    def stored(self, shape: tuple[int, ...]) -> Recipe:
        """In the order of its memory. `seen` gives it PyTorch's axes."""
        return normal(shape[0], *shape[2:], shape[1]) if self.is_channels_last else normal(*shape)

    def seen(self, x: Any) -> Any:
        return x.swapaxes(1, 3).swapaxes(2, 3) if self.is_channels_last else x

    def with_channels_first(self, contender: Contender) -> Contender:
        """ONNX has no other order, so it is given its images that way, ahead of the timing."""

        def prepare(inputs: Inputs) -> Entry:
            turned = {name: aligned(self.seen(inputs.arrays[name])) for name in "xw"}
            return contender.prepare(Inputs({**inputs.arrays, **turned}, inputs.constant))

        return contender._replace(prepare=prepare)


def by_pytorch(function: Any) -> Any:
    def answer(*operands: Array) -> Array:
        return function(peers.import_torch(), *map(peers.to_torch, operands)).numpy()

    return answer


def forward(name: str, layer: Layer, *, with_epilogue: bool = False) -> Row:
    def in_torch(torch: Any, x: Any, w: Any, *bias: Any) -> Any:
        y = torch.nn.functional.conv2d(layer.seen(x), layer.seen(w), *bias, **layer.options)
        return y.relu_() if bias else y

    def in_jax(jax: Any, x: Any, w: Any, *bias: Any) -> Any:
        axes = ("NHWC", "OHWI", "NHWC") if layer.is_channels_last else ("NCHW", "OIHW", "NCHW")
        steps, margins = (layer.stride,) * 2, [(layer.taps // 2,) * 2] * 2
        y = jax.lax.conv_general_dilated(x, w, steps, margins, None, None, axes, layer.groups)
        shape = (-1,) if layer.is_channels_last else (-1, 1, 1)
        return jax.nn.relu(y + bias[0].reshape(shape)) if bias else y

    @gs.fuse
    def ours(x: Any, w: Any, *bias: Any) -> Any:
        y = gs.conv(x, w, **layer.options)
        return gs.relu(y + bias[0][:, None, None]) if bias else y

    def with_pytorchs_axes(y: Array, *_: Array) -> Array:
        return y if y.shape == layer.output else layer.seen(y)

    def our_operands(x: Array, w: Array, *bias: Array) -> list[Any]:
        return [layer.seen(x), gs.pack_filter(layer.seen(w), groups=layer.groups), *bias]

    node = (
        f"Conv<strides = {[layer.stride] * 2}, pads = {[layer.taps // 2] * 4}, "
        f"group = {layer.groups}>"
    )
    graph = f"z = {node}(x, w, bias)  y = Relu(z)" if with_epilogue else f"y = {node}(x, w)"
    extra = {"bias": normal(layer.outputs)} if with_epilogue else {}
    return Row(
        name=name,
        target=1.0,
        flops=layer.flops,
        operands={"x": layer.stored(layer.image), "w": layer.stored(layer.filter), **extra},
        constant=["w", *extra],
        answer=by_pytorch(in_torch),
        compared=with_pytorchs_axes,
        ours=ours,
        our_operands=our_operands,
        peers=[
            peers.torch_eager(in_torch),
            peers.torch_compile(in_torch),
            peers.jax_jit(in_jax),
            layer.with_channels_first(peers.onnx_runtime(graph)),
        ],
    )


def gradient(name: str, layer: Layer, of: str) -> Row:
    def in_torch(torch: Any, dy: Any, x: Any, w: Any) -> Any:
        geometry = [layer.stride] * 2, [layer.taps // 2] * 2, [1, 1], False, [0, 0], layer.groups
        wanted = [of == "input", of == "weight", False]
        seen = map(layer.seen, (dy, x, w))
        return torch.ops.aten.convolution_backward(*seen, None, *geometry, wanted)[of == "weight"]

    def ours(dy: Array, x: Array, w: Array) -> Array:
        if of == "input":
            return gs.conv_grad_input(dy, w, x.shape, **layer.options)
        return gs.conv_grad_weight(x, dy, w.shape, **layer.options)

    shapes = {"dy": layer.output, "x": layer.image, "w": layer.filter}
    return Row(
        name=name,
        target=1.0,
        flops=layer.flops,
        operands={operand: layer.stored(shape) for operand, shape in shapes.items()},
        answer=by_pytorch(in_torch),
        ours=ours,
        our_operands=lambda *operands: map(layer.seen, operands),
        peers=[peers.torch_eager(in_torch)],
    )


COMMON, DEPTHWISE = Layer(128, 128, 28, 3), Layer(128, 128, 56, 3, groups=128)
FIRST = replace(COMMON, is_channels_last=False)
THIN, STRIDED = Layer(256, 256, 28, 3, groups=32), replace(DEPTHWISE, stride=2)
ROWS = [
    forward("conv-3x3", COMMON, with_epilogue=True),
    forward("conv-1x1", Layer(256, 64, 56, 1)),
    forward("conv-stem", Layer(3, 64, 224, 7, stride=2)),
    forward("conv-3x3-first", FIRST, with_epilogue=True),
    forward("depthwise", DEPTHWISE),
    forward("depthwise-first", replace(DEPTHWISE, is_channels_last=False)),
    forward("thin-groups", THIN),
    forward("depthwise-strided", STRIDED),
    gradient("grad-input-strided", STRIDED, "input"),
    gradient("grad-weight-thin", THIN, "weight"),
    gradient("grad-input", COMMON, "input"),
    gradient("grad-weight", COMMON, "weight"),
    gradient("grad-input-first", FIRST, "input"),
    gradient("grad-weight-first", FIRST, "weight"),
]
