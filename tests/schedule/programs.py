"""Random functions of a product, whose values are exact in any order of summation."""

import operator
import random

import numpy as np

from tests.api.layouts import LAYOUTS
from tests.support import whole_numbers

SIZES = (1, 2, 3, 6, 7, 17, 20)
UNARY = (operator.neg, abs, np.sign, lambda z: np.clip(z, -2, 3), lambda z: z * 2 - 1)
BINARY = (
    operator.add,
    operator.sub,
    np.maximum,
    lambda y, z: np.sign(y) * z,
    lambda y, z: np.where(y > z, y, 1),
    lambda y, z: y + (z != 0),
)
EPILOGUE = ("unary", "cast", "argument", "argument", "earlier")
ANYTHING = (*EPILOGUE, "earlier", "product", "product", "transpose", "slice", "reshape", "expand")


class Program:
    """Call it with `*program.arguments`. It returns its last value and up to two earlier ones."""

    def __init__(self, seed, kinds, length):
        self._random = pick = random.Random(seed)
        m, k, n = pick.choices(SIZES, k=3)
        batch = pick.choice([(), (), (2,), (2, 3)])
        self.arguments, self._steps, self._values = [], [], []
        a, b = self._argument((*batch, m, k)), self._argument((*self._broadcast(batch), k, n))
        last = self._step(operator.matmul, a, b)
        made = [last]
        for _ in range(length):
            made.append(last := self._grow(pick.choice(kinds), pick.choice([last, last, *made])))
        self._results = [last, *pick.choices(made, k=pick.randrange(3))]

    def __call__(self, *arguments):
        values, given = [], iter(arguments)
        for function, inputs in self._steps:
            values.append(function(*(values[i] for i in inputs)) if inputs else next(given))
        return tuple(values[i] for i in self._results)

    def _step(self, function, *inputs):
        self._steps.append((function, inputs))
        self._values.append(function(*(self._values[i] for i in inputs)))
        return len(self._values) - 1

    def _argument(self, shape, dtypes="fffd"):
        pick = self._random
        values = whole_numbers(*shape, dtype=pick.choice(dtypes), seed=len(self._steps))
        layout = pick.choice(["plain"] * len(LAYOUTS) + list(LAYOUTS))
        self.arguments.append(LAYOUTS[layout](np.asarray(values)))
        return self._step(lambda: values)

    def _broadcast(self, shape):
        kept = shape[self._random.choice([0, *range(len(shape) + 1)]) :]
        return tuple(self._random.choice([size, size, 1]) for size in kept)

    def _grow(self, kind, z):
        pick, shape = self._random, self._values[z].shape
        if kind == "cast":
            dtype = pick.choice("fdi")
            return self._step(lambda z: z.astype(dtype), z)
        if kind == "argument":
            return self._step(
                pick.choice(BINARY), z, self._argument(self._broadcast(shape), "ffdb")
            )
        if kind == "earlier":
            fits = [i for i, value in enumerate(self._values) if _fit(value.shape, shape)]
            return self._step(pick.choice(BINARY), pick.choice(fits), z)
        if kind == "product" and shape:
            fits = [
                i for i, value in enumerate(self._values) if value.shape[::-1][1:] == shape[-1:]
            ]
            other = pick.choice([*fits, None])
            if other is None:
                other = self._argument((shape[-1], pick.choice(SIZES)))
            return self._step(operator.matmul, self._step(np.sign, z), other)
        if kind == "transpose":
            order = pick.sample(range(len(shape)), len(shape))
            return self._step(lambda z: z.transpose(order), z)
        if kind == "slice" and all(shape):
            key = tuple(pick.choice(np.s_[:, :, ::-1, ::2, 1:, :1, -1]) for _ in shape)
            return self._step(lambda z: z[key], z)
        if kind == "reshape":
            sizes = pick.sample(shape, len(shape))
            merged = sizes if pick.random() < 0.5 else [int(np.prod(sizes[:2])), *sizes[2:]]
            return self._step(lambda z: z.reshape(merged), z)
        if kind == "expand":
            axis = pick.randrange(len(shape) + 1)
            wider = (*shape[:axis], pick.choice([1, 2]), *shape[axis:])
            return self._step(lambda z: np.broadcast_to(np.expand_dims(z, axis), wider), z)
        return self._step(pick.choice(UNARY), z)


def _fit(small, large):
    pairs = zip(small[::-1], large[::-1], strict=False)
    return all(1 in pair or pair[0] == pair[1] for pair in pairs)
