"""Convolutions by PyTorch, and the geometries to try them on."""

from typing import NamedTuple

import numpy as np
import torch

import gemmsmith as gs
from tests.cpu.memory import fenced
from tests.support import assert_identical, whole_numbers


def channels_last(x):
    return np.moveaxis(fenced(np.ascontiguousarray(np.moveaxis(x, 1, -1))), -1, 1)


def strided(x):
    spaced = np.full((*x.shape[:-1], 3 * x.shape[-1]), 100, x.dtype)[..., ::-3]
    spaced[...] = x
    return spaced


LAYOUTS = {"first": fenced, "last": channels_last, "strided": strided}


def by_pytorch(x, w, dy=None, **options):
    """The output, and with `dy` both gradients too, in float64."""
    x, w = (torch.tensor(np.asarray(a, np.float64).copy(), requires_grad=True) for a in (x, w))
    y = getattr(torch.nn.functional, f"conv{w.ndim - 2}d")(x, w, **options)
    if dy is None:
        return y.detach().numpy()
    y.backward(torch.tensor(np.asarray(dy, np.float64).copy()))
    return y.detach().numpy(), x.grad.numpy(), w.grad.numpy()


class Geometry(NamedTuple):
    image: tuple
    filter: tuple
    options: dict

    @classmethod
    def random(cls, seed):
        rng = np.random.default_rng(seed)

        def pick(*choices):
            return choices[rng.integers(len(choices))]

        axes, groups = pick(1, 2, 2, 2, 3), pick(1, 1, 1, 2, 5, 19)
        inputs = pick(1, 3, 8, 17, 40) if groups < 5 else pick(1, 1, 1, 2)
        outputs = pick(1, 2, 7, 33, 70) if groups < 5 else pick(1, 1, 2)
        taps = [pick(1, 2, 3, 3, 5) for _ in range(axes)]
        stride, dilation = ([pick(1, 1, 1, 2, 3) for _ in taps] for _ in range(2))
        padding = [pick(0, 1, 1, 4) for _ in taps]
        spans = ((t - 1) * d + 1 - 2 * p for t, d, p in zip(taps, dilation, padding, strict=True))
        sizes = [max(span, 1) + int(rng.integers((90, 22, 7)[axes - 1])) for span in spans]
        options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        return cls(
            (pick(1, 2, 3), groups * inputs, *sizes), (groups * outputs, inputs, *taps), options
        )

    def check(self, layout, dtype=np.float32, gradients=True, prepare=fenced):
        result = np.int32 if np.dtype(dtype).itemsize == 1 else dtype
        x = LAYOUTS[layout](whole_numbers(*self.image, dtype=dtype))
        w = whole_numbers(*self.filter, dtype=dtype, seed=1)
        y = by_pytorch(x, w, **self.options)
        assert_identical(gs.conv(x, prepare(w), **self.options), y.astype(result))
        if gradients:
            dy = LAYOUTS[layout](whole_numbers(*y.shape, dtype=dtype, seed=2))
            _, dx, dw = by_pytorch(x, w, dy, **self.options)
            assert_identical(gs.conv_grad_input(dy, w, x.shape, **self.options), dx.astype(result))
            assert_identical(gs.conv_grad_weight(x, dy, w.shape, **self.options), dw.astype(result))
