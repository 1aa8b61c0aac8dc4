"""Prints the seconds that a fresh process takes to import gemmsmith, and to make its first call.

It loads nothing but NumPy beforehand, so that gemmsmith pays for every module that it needs.
"""

import math
import sys
from time import perf_counter

import numpy as np


def whole_numbers(*shape: int) -> np.ndarray:
    return (np.arange(math.prod(shape), dtype=np.float32) % 5 - 2).reshape(shape)


def main(case: str) -> None:
    start = perf_counter()
    import gemmsmith as gs

    importing = perf_counter() - start

    if case == "matmul":
        a, b = whole_numbers(256, 256), whole_numbers(256, 256)
        start = perf_counter()
        result = gs.matmul(a, b)
        calling = perf_counter() - start
        expected = a.astype(np.float64) @ b
    else:
        x, w, bias = whole_numbers(64, 96), whole_numbers(96, 128) / 64, whole_numbers(128)
        start = perf_counter()
        result = gs.fuse(lambda x, w, bias: gs.gelu(x @ w + bias))(x, w, bias)
        calling = perf_counter() - start
        z = x.astype(np.float64) @ w + bias
        expected = z / 2 * np.vectorize(math.erfc)(-z / math.sqrt(2))

    np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-5)
    print(importing, calling)


if __name__ == "__main__":
    main(sys.argv[1])
