"""Random calls whose results are exact, for comparing kernels with the reference.

A seed's `FAMILY` of neighbours share their operation, dtypes, layouts and epilogue, and differ in
sizes and values, so that most cases compile nothing. For a long run:

    python -m tests.fuzz.cases FIRST STOP [STEP] [--device cuda] [--seconds LIMIT]
"""

import argparse
import math
import sys
import time
from dataclasses import replace
from functools import lru_cache

import ml_dtypes
import numpy as np
from numpy.lib.array_utils import byte_bounds

import gemmsmith as gs
from gemmsmith.dispatch.settings import device_for
from gemmsmith.operands.gpu.arrays import OURS
from tests.cpu.memory import fenced
from tests.support import assert_identical

FAMILY = 200

DTYPES = [
    "f4",
    "f4",
    "f4",
    "f8",
    "f2",
    ml_dtypes.bfloat16,
    ml_dtypes.float8_e4m3fn,
    "i1",
    "u1",
    "i4",
]
LAYOUTS = [
    fenced,
    fenced,
    lambda x: fenced(x.T.copy()).T,
    lambda x: fenced(x[..., ::-1].copy())[..., ::-1],
    lambda x: fenced(np.repeat(x, 2, axis=-1))[..., 1::2],
    lambda x: np.moveaxis(
        fenced(np.moveaxis(x, min(1, x.ndim - 1), -1).copy()), -1, min(1, x.ndim - 1)
    ),
]
STEPS = [
    lambda z, like: z + like,
    lambda z, like: gs.relu(z - like[..., :1]),
    lambda z, like: np.where(z > like[..., :1, :], z, 2),
    lambda z, like: z * like[..., :1, :],
    lambda z, like: np.clip(z, -9, 9).astype(np.int8).astype(np.float32),
    lambda z, like: z - z.max(-1, keepdims=True),
]
PLACED_STEPS = [
    lambda z, like: z,
    lambda z, like: np.tril(z, 1) + np.arange(z.shape[-1], dtype=np.float32),
    lambda z, like: np.concatenate([z[..., 1:], -like[..., :1]], -1),
    lambda z, like: z + like[..., like.argmax(-1).ravel()[: z.shape[-2]] % z.shape[-2], :],
]
ENDINGS = [
    *[lambda z: z] * 4,
    lambda z: z.swapaxes(-1, -2),
    lambda z: z.astype(ml_dtypes.bfloat16),
    lambda z: (z.argmax(-1), z.min(-2)),
    lambda z: (z, z.astype(np.float64).sum(-2)),
    lambda z: gs.topk(z, min(3, z.shape[-1])),
    lambda z: z.astype(np.float64).cumsum(-1),
    lambda z: z.max(),
]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def size(rng, most):
    return int(np.exp(rng.uniform(0, np.log(most + 1))))


def ends(rng, groups, length):
    return fenced(np.append(np.sort(rng.integers(0, length + 1, groups - 1)), length))


class Family:
    def __init__(self, number):
        rng = np.random.default_rng([0, number])
        self.operation = pick(rng, [self.product] * 3 + [self.ragged, self.convolution, self.scan])
        self.dtypes = [pick(rng, DTYPES)] * 2 if rng.random() < 0.7 else [pick(rng, DTYPES), "f4"]
        self.layouts = [pick(rng, LAYOUTS) for _ in range(3)]
        self.steps = [pick(rng, STEPS) for _ in range(rng.integers(3))]
        self.ending = pick(rng, ENDINGS)
        self.mode = int(rng.integers(6))
        if number % 4 == 3:
            self.operation = pick(rng, [self.gather, self.gather, self.scatter, self.distances])
            self.steps.append(pick(rng, PLACED_STEPS))
        self.fused = gs.fuse(self.function)

    def function(self, operate, options, like, *operands):
        z = operate(*operands, **options).astype(np.float32)
        for step in self.steps:
            z = step(z, like)
        return self.ending(z)

    def array(self, rng, position, *shape):
        dtype = np.dtype([*self.dtypes, "f4"][position])
        return self.layouts[position](
            rng.integers(-2 * (dtype.kind != "u"), 3, shape).astype(dtype)
        )

    def product(self, rng):
        m, n, k = size(rng, 150), size(rng, 200), size(rng, 300 if rng.random() < 0.9 else 3000)
        batch = [size(rng, 4)] * (self.mode == 1)
        a, b = self.array(rng, 0, *batch, m, k), self.array(rng, 1, k, n)
        if self.mode == 2:
            scales = 2.0 ** rng.integers(-1, 2, (-(-k // 32), n))
            b = gs.Quantized(abs(b.astype("f4")), scales.astype("f4"), format="int4", block=(32, 1))
        options = {"split_k": 3} if self.mode == 3 else {}
        return gs.matmul, options, [a, gs.pack(b) if self.mode in (2, 4) else b], (*batch, m, n)

    def ragged(self, rng):
        m, n, k, groups = size(rng, 100), size(rng, 100), size(rng, 100), size(rng, 6)
        a, cuts_k = self.array(rng, 0, m, k), self.mode % 2
        b = self.array(rng, 1, *([] if cuts_k else [groups]), k, n)
        last = k if cuts_k else m - m // 3 * (self.mode == 2)  # any other rows are padding
        operands = [a, gs.pack(b) if self.mode > 3 else b, ends(rng, groups, last)]
        return in_groups, {}, operands, (groups, m, n) if cuts_k else (m, n)

    def indices(self, rng, length, count):
        return self.layouts[2](
            rng.integers(-length, length, count).astype(f"i{2 << self.mode % 3}")
        )

    def gather(self, rng):
        m, n, k, length = size(rng, 150), size(rng, 100), size(rng, 200), size(rng, 50)
        x, index = self.array(rng, 0, length, k), self.indices(rng, length, m)
        if self.mode < 2:
            cuts = ends(rng, groups := size(rng, 5), m - m // 3 * self.mode)
            return of_gathered_rows, {}, [x, index, self.array(rng, 1, groups, k, n), cuts], (m, n)
        if self.mode == 2:
            return by_gathered_rows, {}, [x, index, self.array(rng, 1, n, k)], (n, m)
        if self.mode == 3:
            return np.take, {"axis": 1}, [x.T, index], (k, m)
        w = self.array(rng, 1, k, n)
        return of_gathered_rows, {}, [x, index, gs.pack(w) if self.mode == 4 else w], (m, n)

    def scatter(self, rng):
        shape, axis, count = [size(rng, 300), size(rng, 80)], self.mode % 2, size(rng, 200)
        base, index = self.array(rng, 2, *shape), self.indices(rng, shape[axis], count)
        terms = self.array(rng, 0, *shape[:axis], count, *shape[axis + 1 :])
        return scattered, {"axis": axis, "adds": self.mode < 4}, [base, index, terms], shape

    def distances(self, rng):
        m, n, k, batch = size(rng, 100), size(rng, 100), size(rng, 200), [3] * (self.mode == 1)
        points = [self.array(rng, 0, *batch, m, k), self.array(rng, 1, n, k)]
        return squared_distances, {}, points, (*batch, m, n)

    def convolution(self, rng):
        groups = 1 if self.mode > 1 else size(rng, 20)
        inputs, outputs = (1, 1) if self.mode == 0 else (size(rng, 24), size(rng, 40 // groups))
        stride, padding, taps = 1 + self.mode % 2, int(rng.integers(3)), [size(rng, 4), 3]
        sizes = [count + size(rng, 20) - 1 for count in taps]
        x = self.array(rng, 0, size(rng, 3), groups * inputs, *sizes)
        w = self.array(rng, 1, groups * outputs, inputs, *taps)
        made = [(n + 2 * padding - t) // stride + 1 for n, t in zip(sizes, taps, strict=True)]
        options = {"stride": stride, "padding": padding, "groups": groups}
        return gs.conv, options, [x, w], (len(x), len(w), *made)

    def scan(self, rng):
        shape, axis = (size(rng, 40), size(rng, 600)), int(self.mode % 2)
        options = {"axis": axis, "reverse": self.mode > 3, "out_dtype": np.float32}
        options |= {"segment_size": 16 + size(rng, 50)} if self.mode in (2, 3) else {}
        cuts = [ends(rng, size(rng, 60), shape[axis])] if self.mode in (1, 5) else []
        return running_sums, options, [self.array(rng, 0, *shape), *cuts], shape


def running_sums(x, ends=None, **options):
    return gs.cumsum(x, ends=ends, **options)


def of_gathered_rows(x, index, w, ends=None):
    return x[index] @ w if ends is None else in_groups(x[index], w, ends)


def by_gathered_rows(x, index, a):
    return a @ x[index].T


def scattered(base, index, terms, axis, adds):
    key, total = (*[slice(None)] * axis, index), base.copy()
    if adds:
        np.add.at(total, key, terms.astype(base.dtype))
    else:
        total[key] = terms
    return total


def squared_distances(x, y):
    return ((x.astype(np.float32)[..., None, :] - y.astype(np.float32)) ** 2).sum(-1)


def in_groups(a, b, ends):
    return gs.grouped_matmul(a, b, ends=ends)


family = lru_cache(maxsize=1)(Family)


def placed(value, device):
    """An argument on a device. An array keeps its strides, and its address modulo 16."""
    if isinstance(value, gs.Packed):
        return value.to(device.name)
    if not isinstance(value, np.ndarray):
        return value
    low, high = byte_bounds(value)
    memory = OURS.bytes(device, high - low + 16, 0)
    address = memory.address + low % 16 + value.ctypes.data - low
    fields = {"shape": value.shape, "strides": value.strides, "dtype": value.dtype}
    (array := replace(memory, address=address, **fields)).upload(value)
    return array


def check(seed, device="cpu"):
    """On a GPU, one seed in four leaves its arguments on the host."""
    own, rng = family(seed // FAMILY), np.random.default_rng([1, seed])
    operate, options, operands, shape = own.operation(rng)
    arguments = given = operate, options, own.array(rng, 2, *shape), *operands
    with gs.Handle(threads=pick(rng, [1, 2, 5]), device=device) as handle:
        if device != "cpu" and seed % 4 != 3:
            given = [placed(x, device_for(handle._settings, [])) for x in arguments]
        found, wanted = own.fused(*given), own.fused.reference(*arguments)
    for one, other in zip(*(x if type(x) is tuple else [x] for x in (found, wanted)), strict=True):
        assert_identical(np.asarray(one), np.asarray(other))


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz.cases")
    parser.add_argument("first", type=int)
    parser.add_argument("stop", type=int)
    parser.add_argument("step", type=int, nargs="?", default=1, help=f"{FAMILY} seeds are a family")
    parser.add_argument("--device", default="cpu", help="cpu, cuda, cuda:N or cuda-sim")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no case after this")
    options = parser.parse_args(arguments)
    deadline, seeds, failures = time.monotonic() + options.seconds, [], 0
    for seed in range(options.first, options.stop, options.step):
        if time.monotonic() > deadline:
            break
        print(seed, end="\r", flush=True)  # so that a crash shows its seed
        seeds.append(seed)
        try:
            check(seed, options.device)
        except Exception as error:
            failures += 1
            print(f"seed {seed}: {type(error).__name__}: {' '.join(str(error).split())[:200]}")
    families = len({seed // FAMILY for seed in seeds})
    print(f"{len(seeds)} cases of {families} families on {options.device}: {failures} failed")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
