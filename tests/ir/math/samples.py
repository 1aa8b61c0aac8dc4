"""Seeded inputs: spread over all bit patterns, and crowded where the algorithms are weakest."""

import numpy as np


def special_values(dtype):
    info = np.finfo(dtype)
    odd = 2.0**info.nmant + 1  # in the last binade that has odd numbers
    extremes = [0, info.smallest_subnormal, info.smallest_normal, info.max, np.inf, np.nan]
    positive = np.array([*extremes, 0.5, 1, 1.5, 2, 3, odd, odd + 1, 2 * odd], dtype)
    return np.concatenate([positive, -positive])


def _any_bits(random, dtype, count):
    return np.frombuffer(random.bytes(count * np.dtype(dtype).itemsize), dtype)


def _signs(random, count):
    return random.choice([-1, 1], count)


def _near(random, points, dtype, count):
    """From the points to a few per cent away, evenly in the logarithm of the distance."""
    distance = 2.0 ** random.uniform(-np.finfo(dtype).nmant - 3, -4, count)
    return (random.choice(points, count) * (1 + _signs(random, count) * distance)).astype(dtype)


def _seams(dtype):
    """Where an algorithm changes formula, or a result overflows or underflows."""
    info = np.finfo(dtype)
    ends = np.array([info.smallest_subnormal, info.smallest_normal, info.max], np.float64)
    formulas = [0.5, 1, 4, 5.5, 6, 8.5, 20, 40, 110, 755, 2.0**20, 2.0**60, info.smallest_normal]
    logarithms = [0.5**0.5, 2**0.5, 2**0.5 - 1, 1 - 0.5**0.5, info.eps]
    reductions = np.outer([1, 2, 3, 5], [np.log(2) / 4, np.log(2) / 2, np.pi / 4]).ravel()
    limits = [*np.log(ends), *np.log2(ends), np.log(ends[2]) + np.log(2)]
    return np.concatenate([formulas, logarithms, reductions, limits])


def unary(dtype, count, seed=0):
    """About six times `count` inputs."""
    random = np.random.default_rng(seed)
    widest = 1.1 * np.finfo(dtype).maxexp
    magnitudes = [
        2 ** random.uniform(-30, 30, count),
        random.uniform(0, 2, count),
        random.uniform(0, 10, count),
        random.uniform(0, widest, count),
        _near(random, _seams(dtype), dtype, count),
    ]
    signed = [(x * _signs(random, count)).astype(dtype) for x in magnitudes]
    return np.concatenate([special_values(dtype), _any_bits(random, dtype, count), *signed])


@np.errstate(all="ignore")
def binary(dtype, count, seed=0):
    """Every pair of special values, then unrelated pairs, close pairs and pairs for `power`."""
    random = np.random.default_rng(seed)
    x, info = unary(dtype, count // 4, seed), np.finfo(dtype)
    log2_of_power = random.uniform(info.minexp - info.nmant - 2, info.maxexp + 2, x.size)
    pairs = [
        [grid.ravel() for grid in np.meshgrid(special_values(dtype), special_values(dtype))],
        (x, random.permutation(x)),
        (x, x * random.uniform(-2, 2, x.size)),
        (x, random.integers(-40, 40, x.size)),
        (np.abs(x), log2_of_power / np.log2(np.abs(x))),
    ]
    return [np.concatenate(side).astype(dtype) for side in zip(*pairs, strict=True)]
