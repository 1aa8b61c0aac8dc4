"""BERT and Llama in plain PyTorch, written the way that transformers writes them."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Sizes(NamedTuple):
    layers: int
    width: int
    hidden: int
    heads: int
    key_heads: int
    words: int
    positions: int


BERT_BASE = Sizes(4, 768, 3072, 12, 12, 30522, 512)
LLAMA_1B = Sizes(4, 2048, 8192, 32, 8, 128256, 2048)


def _in_heads(x: Tensor, size: int) -> Tensor:
    return x.view(*x.shape[:-1], -1, size).transpose(1, 2)


def _joined(heads: Tensor) -> Tensor:
    return heads.transpose(1, 2).contiguous().flatten(2)


class BertLayer(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        width, self.head_size = sizes.width, sizes.width // sizes.heads
        self.query, self.key, self.value, self.output = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, sizes.hidden), nn.Linear(sizes.hidden, width)
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (_in_heads(f(x), self.head_size) for f in (self.query, self.key, self.value))
        x = self.first_norm(self.output(_joined(F.scaled_dot_product_attention(q, k, v))) + x)
        return self.second_norm(self.down(F.gelu(self.up(x))) + x)


class Bert(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.words = nn.Embedding(sizes.words, sizes.width)
        self.positions = nn.Parameter(torch.randn(sizes.positions, sizes.width))
        self.norm = nn.LayerNorm(sizes.width)
        self.layers = nn.Sequential(*(BertLayer(sizes) for _ in range(sizes.layers)))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.layers(self.norm(self.words(tokens) + self.positions[: tokens.shape[1]]))


class RMSNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, True) + 1e-5)).to(x.dtype)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin


class LlamaLayer(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        width, self.head_size = sizes.width, sizes.width // sizes.heads
        shared = sizes.key_heads * self.head_size
        self.query, self.key, self.value, self.output, self.gate, self.up = (
            nn.Linear(width, size, bias=False)
            for size in (width, shared, shared, width, sizes.hidden, sizes.hidden)
        )
        self.down = nn.Linear(sizes.hidden, width, bias=False)
        self.first_norm, self.second_norm = RMSNorm(width), RMSNorm(width)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        y = self.first_norm(x)
        q, k, v = (_in_heads(f(y), self.head_size) for f in (self.query, self.key, self.value))
        q, k = _rotated(q, cos, sin), _rotated(k, cos, sin)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.output(_joined(heads))
        y = self.second_norm(x)
        return x + self.down(F.silu(self.gate(y)) * self.up(y))


class Llama(nn.Module):
    """It gives the last hidden states, or with `labels` the loss. The embeddings are tied."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.words = nn.Embedding(sizes.words, sizes.width)
        nn.init.normal_(self.words.weight, std=sizes.width**-0.5)
        self.layers = nn.ModuleList(LlamaLayer(sizes) for _ in range(sizes.layers))
        self.norm = RMSNorm(sizes.width)
        size = sizes.width // sizes.heads
        rates = 500000.0 ** (-torch.arange(0, size, 2) / size)
        angles = torch.outer(torch.arange(sizes.positions), rates).repeat(1, 2)
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def forward(self, tokens: Tensor, labels: Tensor | None = None) -> Tensor:
        x, length = self.words(tokens), tokens.shape[1]
        for layer in self.layers:
            x = layer(x, self.cos[:length], self.sin[:length])
        x = self.norm(x)
        if labels is None:
            return x
        logits = F.linear(x, self.words.weight).float()
        return F.cross_entropy(logits.view(-1, logits.shape[-1]), labels.view(-1))
