"""Recipes for operands, which take no memory until their row runs."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gemmsmith.cli.alignment import aligned

Array = NDArray[Any]
Recipe = Callable[[np.random.Generator], Array]


def normal(*shape: int, scale: float = 1.0, dtype: DTypeLike = np.float32) -> Recipe:
    return lambda rng: (scale * rng.standard_normal(shape)).astype(dtype)


def complex_normal(*shape: int) -> Recipe:
    return lambda rng: normal(*shape, 2)(rng).view(np.complex64)[..., 0]


def weights(depth: int, columns: int) -> Recipe:
    """A right operand that keeps the product near 1, where activations do their real work."""
    return normal(depth, columns, scale=depth**-0.5)


def integers(*shape: int, dtype: DTypeLike, bits: int = 8) -> Recipe:
    """Every value that fits in so many bits is as likely as any other."""
    low = -(2 ** (bits - 1)) if np.issubdtype(dtype, np.signedinteger) else 0
    return lambda rng: rng.integers(low, low + 2**bits, shape, dtype)


def scales(*shape: int, near: float) -> Recipe:
    return lambda rng: (near * rng.uniform(0.5, 1.5, shape)).astype(np.float32)


def unit_rows(rows: int, depth: int) -> Recipe:
    def recipe(rng: np.random.Generator) -> Array:
        x = normal(rows, depth)(rng)
        return x / np.linalg.norm(x, axis=1, keepdims=True)

    return recipe


def skewed_ends(groups: int, rows: int) -> Recipe:
    """Where each group's rows end, when the nth most popular gets 1/n of the first one's share."""

    def recipe(rng: np.random.Generator) -> Array:
        popularity = rng.permutation(1 / np.arange(1, groups + 1))
        return rng.multinomial(rows, popularity / popularity.sum()).cumsum(dtype=np.int32)

    return recipe


def make(recipes: Mapping[str, Recipe]) -> dict[str, Array]:
    rng = np.random.default_rng(0)
    return {name: aligned(recipe(rng)) for name, recipe in recipes.items()}
