"""The layers of a language model, as its own code writes them."""

from typing import Any

import numpy as np

import gemmsmith as gs
from benchmarks import peers
from benchmarks.data import normal, weights
from benchmarks.row import Row


def qkv_rope(m: int, n: int, k: int, head: int, target: float) -> Row:
    def written_in(library: Any) -> Any:
        """A function that took the module as an argument would be traced at every call."""

        def layer(x: Any, gain: Any, w: Any, cos: Any, sin: Any) -> Any:
            normalised = x / library.sqrt((x * x).mean(-1)[:, None] + 1e-5) * gain
            heads = (normalised @ w).reshape(m, -1, head)
            left, right = heads[..., : head // 2], heads[..., head // 2 :]
            cos, sin = cos[:, None], sin[:, None]
            return library.concatenate([left * cos - right * sin, right * cos + left * sin], -1)

        return layer

    def in_any(library: Any, *arrays: Any) -> Any:
        return written_in(library)(*arrays)

    in_numpy = written_in(np)
    tables = {"cos": normal(m, head // 2), "sin": normal(m, head // 2)}
    return Row(
        name="qkv-rope",
        target=target,
        flops=2 * m * n * k,
        operands={"x": normal(m, k), "gain": normal(k), "w": weights(k, n), **tables},
        constant=["gain", "w"],
        answer=in_numpy,
        ours=gs.fuse(in_numpy),
        peers=[
            peers.numpy(in_numpy),
            peers.torch_eager(in_any),
            peers.torch_compile(in_any),
            peers.jax_jit(lambda jax, *arrays: in_any(jax.numpy, *arrays)),
        ],
    )


ROWS = [qkv_rope(512, 1536, 576, head=64, target=1.0)]
