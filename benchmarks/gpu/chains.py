"""Two products with element-wise work between them: attention, a kernel sum, and the loss."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.gpu.rows import Function, Row, compiled, normal

CAP = 30.0


def causal_attention(q: Any, k: Any, v: Any) -> Any:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def decoding(q: Any, k: Any, v: Any) -> Any:
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)


def capped_attention(q: Any, k: Any, v: Any) -> Any:
    scores = CAP * torch.tanh((q @ k.mT).float() * (q.shape[-1] ** -0.5 / CAP))
    i = torch.arange(q.shape[-2], device=q.device)
    return scores.masked_fill(i[:, None] < i, -torch.inf).softmax(-1).to(v.dtype) @ v


def kernel_sum(x: Any, y: Any, v: Any) -> Any:
    squares = (x * x).sum(1)[:, None] + (y * y).sum(1) - 2 * (x @ y.T)
    return torch.exp(squares * (-1 / x.shape[1])) @ v


def loss(x: Any, w: Any, labels: Any) -> Any:
    return F.cross_entropy((x @ w.T).float(), labels)


def _heads(*shape: int) -> list[torch.Tensor]:
    return [normal(*shape) for _ in "qkv"]


def _query_and_cache(batch: int, keys: int) -> list[torch.Tensor]:
    return [normal(batch, 32, 1, 128), normal(batch, 8, keys, 128), normal(batch, 8, keys, 128)]


def _points(count: int) -> list[torch.Tensor]:
    return [normal(count, size, dtype=torch.float16) for size in (64, 64, 16)]


def _tokens(count: int, words: int, width: int) -> list[torch.Tensor]:
    x = normal(count, width)
    labels = torch.randint(words, (count,), device=x.device)
    return [x, normal(words, width, scale=width**-0.5), labels]


def _in_parts(function: Function, x: Any, *others: Any) -> Any:
    """In float32, the whole middle matrix would fill the GPU."""
    return torch.cat([function(part, *others) for part in x.split(8192)])


def _libraries(function: Function) -> dict[str, Callable[..., Function]]:
    def by(backend: SDPBackend, *operands: Any) -> Any:
        with sdpa_kernel(backend):
            return function(*operands)

    return {
        "cuDNN": lambda *_: partial(by, SDPBackend.CUDNN_ATTENTION),
        "FlashAttention-2": lambda *_: partial(by, SDPBackend.FLASH_ATTENTION),
    }


def _by_flex_attention(q: Any, *_: Any) -> Function:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def capped(score: Any, *_: Any) -> Any:
        return CAP * torch.tanh(score / CAP)

    size = q.shape[-2]
    mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, size, size, q.device)
    return partial(torch.compile(flex_attention, dynamic=False), score_mod=capped, block_mask=mask)


_PROMPTS = partial(_heads, 4, 32, 4096, 128)
_CAUSAL = _libraries(causal_attention)

ROWS = [
    Row("attention", 0.9, causal_attention, _PROMPTS, _CAUSAL),
    Row("attention-64", 0.9, causal_attention, partial(_heads, 4, 32, 4096, 64), _CAUSAL),
    Row(
        *("attention-capped", 1.1, capped_attention, _PROMPTS),
        {"FlexAttention, compiled": _by_flex_attention},
    ),
    # A gradient with the same bits on every run takes seven products, where the peers take five.
    Row(
        *("attention-backward", 0.7, causal_attention, _PROMPTS, _CAUSAL),
        trains=True,
        skips_forward=True,
    ),
    Row(
        "attention-decode", 1.0, decoding, partial(_query_and_cache, 4, 32768), _libraries(decoding)
    ),
    Row(
        *("kernel-sum", 3.0, kernel_sum, partial(_points, 65536), compiled(kernel_sum)),
        answer=partial(_in_parts, kernel_sum),
    ),
    Row("loss", 1.0, loss, partial(_tokens, 8192, 128256, 2048), compiled(loss), trains=True),
]
