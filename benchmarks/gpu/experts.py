"""A whole expert layer, given its routing: gather, gated pair, down and combine."""

from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.gpu.rows import Function, Row, normal


def operands(experts: int, tokens: int, top: int, width: int, hidden: int) -> list[torch.Tensor]:
    """The experts' popularity is log-normal. `places` says where each token's rows are."""
    x, rng = normal(tokens, width), np.random.default_rng(0)
    scores = torch.tensor(rng.normal(size=experts) + rng.gumbel(size=(tokens, experts)))
    best, chosen = scores.to(x.device).topk(top)
    order = chosen.flatten().argsort(stable=True)
    ends = chosen.flatten().bincount(minlength=experts).cumsum(0).int()
    gate_up = normal(experts, 2 * hidden, width, scale=width**-0.5).mT
    down = normal(experts, width, hidden, scale=hidden**-0.5).mT
    places = order.argsort().view(tokens, top)
    return [x, gate_up, down, best.softmax(1).to(x.dtype), order // top, places, ends]


def layer(product: Function, *arrays: Any) -> Any:
    x, gate_up, down, weights, tokens, places, ends = arrays
    gate, up = product(x[tokens], gate_up, ends).chunk(2, -1)
    rows = product(F.silu(gate) * up, down, ends)
    return (rows[places] * weights[..., None]).sum(1)


def _each_expert(x: Any, w: Any, ends: Any) -> Any:
    parts = x.tensor_split(ends[:-1].long().tolist())
    return torch.cat([part @ own for part, own in zip(parts, w, strict=True)])


def _with_grouped_mm(*arrays: Any) -> Any:
    return layer(torch._grouped_mm, *arrays)


ROWS = [
    Row(
        *("experts-layer", 1.3, _with_grouped_mm, partial(operands, 128, 8192, 8, 2048, 768)),
        {"torch.compile": lambda *_: torch.compile(_with_grouped_mm, dynamic=False)},
        answer=partial(layer, _each_expert),
    )
]
