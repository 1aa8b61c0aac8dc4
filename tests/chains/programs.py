"""Random chains, against the undecorated function in float64.

python -m tests.chains.programs FIRST STOP [--device cuda-sim]
"""

import argparse
import math
import random
import traceback
from typing import NamedTuple
from unittest import mock

import torch

import gemmsmith as gs
from gemmsmith.schedule.chains import chunks

INF = math.inf

SCORES = {
    "scaled": lambda z, i, j, extra: z * 0.25,
    "divided": lambda z, i, j, extra: z / 3,
    "capped": lambda z, i, j, extra: 2 * torch.tanh(z / 8),
    "alibi": lambda z, i, j, extra: z * 0.25 - extra.slopes * (i - j).abs(),
    "biased": lambda z, i, j, extra: z * 0.25 + extra.bias,
    "by key": lambda z, i, j, extra: z * 0.25 + extra.bias[:1],
}
MASKS = {
    "none": None,
    "causal": lambda i, j, extra: i >= j,
    "window": lambda i, j, extra: ((i - j).abs() < 70) | (j == 0),
    "prefix": lambda i, j, extra: (j <= i) | (j < 90),
    "strided": lambda i, j, extra: (i - j) % 3 != 1,
    "blocks": lambda i, j, extra: (i // 80 >= j // 80) & ~((j > 10) & (j < 140)),
    "documents": lambda i, j, extra: (extra.rows[:, None] == extra.keys) | (j == 1),
    "lengths": lambda i, j, extra: j < extra.lengths,
    "matrix": lambda i, j, extra: extra.mask,
}


def divided_last(s, v):
    weights = (s - s.amax(-1, keepdim=True)).exp()
    return weights @ v / weights.sum(-1, keepdim=True)


def with_sink(s, v):
    peak = s.amax(-1, keepdim=True).clamp(min=0.5)
    weights = (s - peak).exp()
    return weights / (weights.sum(-1, keepdim=True) + (0.5 - peak).exp()) @ v


def normalised(s, v):
    return s.exp() / s.exp().sum(-1, keepdim=True) @ v


WEIGHTS = {
    "softmax": lambda s, v: s.softmax(-1) @ v,
    "divided last": divided_last,
    "logsumexp": lambda s, v: (s - s.logsumexp(-1, keepdim=True)).exp() @ v,
    "log_softmax": lambda s, v: s.log_softmax(-1).exp() @ v,
    "transposed": lambda s, v: (v.mT @ s.mT.softmax(-2)).mT,
    "with statistics": lambda s, v: s.softmax(-1) @ v + s.logsumexp(-1, keepdim=True),
    "sink": with_sink,
    "sigmoid": lambda s, v: s.sigmoid() @ v,
    "exponential": lambda s, v: s.exp() @ v,
    "normalised": normalised,
    "squared softmax": lambda s, v: s.softmax(-1).square() @ v,
    "two values": lambda s, v: s.softmax(-1) @ v * (s.softmax(-1) @ v.cos()),
}


class Extra(NamedTuple):
    slopes: torch.Tensor
    bias: torch.Tensor
    rows: torch.Tensor
    keys: torch.Tensor
    lengths: torch.Tensor
    mask: torch.Tensor


def check(seed, device=None):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    names = [rng.choice(list(table)) for table in (SCORES, MASKS, WEIGHTS)]
    score, mask, weigh = SCORES[names[0]], MASKS[names[1]], WEIGHTS[names[2]]
    rows, keys = rng.choice([(1, 2500), (3, 700), (17, 129), (130, 257), (300, 300), (65, 2100)])
    depth, width = rng.choice([1, 7, 16, 40]), rng.choice([1, 5, 16, 33])
    batch, shared = rng.choice([((), ()), ((3,), (3,)), ((2, 2), (2, 1)), ((2,), ())])
    dtype = rng.choice([torch.float32, torch.float32, torch.float64, torch.bfloat16, torch.float16])
    has_gradients, room = rng.random() < 0.5, rng.choice([1 << 16, chunks.LEAST_ROOM])

    def normal(*shape):
        is_transposed = rng.random() < 0.25
        shape = (*shape[:-2], *shape[-2:][:: -1 if is_transposed else 1])
        values = torch.randn(shape, generator=generator).to(dtype)
        return values.mT if is_transposed else values

    def function(q, k, v, *others):
        extra, i, j = Extra(*others), torch.arange(rows)[:, None], torch.arange(keys)
        s = score(q @ k.mT, i, j, extra)
        return weigh(torch.where(mask(i, j, extra), s, -INF) if mask else s, v)

    operands = [
        normal(*batch, rows, depth),
        normal(*shared, keys, depth),
        normal(*shared, keys, width),
    ]
    extra = Extra(
        normal(*batch, 1, 1).abs() / 64,
        normal(rows, keys),
        torch.arange(rows) // 100,
        torch.arange(keys) // 100,
        torch.randint(1, keys, (*batch, 1, 1), generator=generator),
        normal(rows, keys)
        .index_fill(1, torch.arange(keys // 2, keys), -9)
        .index_fill(1, torch.tensor(0), 9)
        > 0,
    )
    ours = [x.requires_grad_(has_gradients) for x in operands]
    wide = [x.detach().double().requires_grad_(has_gradients) for x in operands]
    wanted = [function(*wide, *(x.double() if x.is_floating_point() else x for x in extra))]
    with gs.Handle(device=device), mock.patch.object(chunks, "LEAST_ROOM", room):
        found = [gs.fuse(function)(*ours, *extra)]
        if has_gradients:
            given = normal(*found[0].shape)
            found += torch.autograd.grad(found[0], ours, given)
            wanted += torch.autograd.grad(wanted[0], wide, given.double())
    case = f"{names}, {batch} {rows} x {keys}, {depth} to {width}, {dtype}, room {room}"
    for x, y in zip(found, wanted, strict=True):
        if y.abs().max() < torch.finfo(dtype).max / 4:
            bound = (30 if dtype.itemsize > 2 else 4) * torch.finfo(dtype).eps * y.abs().max()
            assert (x - y).abs().max() <= bound, case


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("stop", type=int)
    parser.add_argument("--device")
    options = parser.parse_args()
    for seed in range(options.first, options.stop):
        try:
            check(seed, options.device)
        except Exception:
            print(f"seed {seed}:", traceback.format_exc(-3))


if __name__ == "__main__":
    main()
