"""The layers of a language model, as its own code writes them."""

from functools import partial
from typing import Any

import numpy as np

import gemmsmith as gs
from benchmarks import peers
from benchmarks.data import normal, weights
from benchmarks.row import Row


def qkv_rope(m: int, n: int, k: int, head: int, target: float) -> Row:
    def layer(library: Any, x: Any, gain: Any, w: Any, cos: Any, sin: Any) -> Any:
        normalised = x / library.sqrt((x * x).mean(-1)[:, None] + 1e-5) * gain
        heads = (normalised @ w).reshape(m, -1, head)
        first, second = heads[..., : head // 2], heads[..., head // 2 :]
        cos, sin = cos[:, None], sin[:, None]
        return library.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

    in_numpy = partial(layer, np)
    tables = {"cos": normal(m, head // 2), "sin": normal(m, head // 2)}
    return Row(
        name="qkv-rope",
        target=target,
        flops=2 * m * n * k,
        operands={"x": normal(m, k), "gain": normal(k), "w": weights(k, n), **tables},
        constant=["gain", "w"],
        answer=in_numpy,
        ours=gs.fuse(lambda x, gain, w, cos, sin: in_numpy(x, gain, w, cos, sin)),
        peers=[
            peers.numpy(in_numpy),
            peers.torch_eager(layer),
            peers.torch_compile(layer),
            peers.jax_jit(lambda jax, *arrays: layer(jax.numpy, *arrays)),
        ],
    )


ROWS = [qkv_rope(512, 1536, 576, head=64, target=1.0)]
