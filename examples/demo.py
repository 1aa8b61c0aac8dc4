"""A dense layer and its activation as one kernel, beside the same layer in NumPy."""

import math
import time
import timeit
from collections.abc import Callable

import numpy as np

import gemmsmith as gs

ROWS, COLUMNS, DEPTH = 512, 3072, 768


@gs.fuse
def layer(x: np.ndarray, w: np.ndarray, bias: np.ndarray) -> np.ndarray:
    return gs.gelu(x @ w + bias, approximate="tanh")


def numpy_layer(x: np.ndarray, w: np.ndarray, bias: np.ndarray) -> np.ndarray:
    z = x @ w + bias
    return 0.5 * z * (1 + np.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z * z * z)))


def milliseconds(call: Callable[[], object]) -> float:
    time.sleep(0.2)  # lets the other library's threads fall asleep
    return 1e3 * min(timeit.repeat(call, number=1, repeat=20))


def main() -> None:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((ROWS, DEPTH), np.float32)
    w = rng.standard_normal((DEPTH, COLUMNS), np.float32) / math.sqrt(DEPTH)
    bias = rng.standard_normal(COLUMNS, np.float32)
    packed = gs.pack(w)  # laid out once, for every later call

    error = np.abs(layer(x, packed, bias) - numpy_layer(x, w, bias)).max()
    ours = milliseconds(lambda: layer(x, packed, bias))
    theirs = milliseconds(lambda: numpy_layer(x, w, bias))

    print(f"gelu(x @ w + bias), {ROWS} x {COLUMNS} x {DEPTH}, float32")
    print(f"largest difference from NumPy: {error:.1e}")
    print(f"NumPy     {theirs:6.1f} ms")
    print(f"gemmsmith {ours:6.1f} ms ({theirs / ours:.2f}x)")
    if not error < 1e-4:
        raise SystemExit("gemmsmith and NumPy disagree")


if __name__ == "__main__":
    main()
