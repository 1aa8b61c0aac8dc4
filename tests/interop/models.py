"""Small models with random weights."""

import torch
import transformers
from torch import nn

TOKENS = torch.arange(12).reshape(2, 6)


def small():
    return nn.Sequential(nn.Linear(64, 48), nn.GELU(), nn.Linear(48, 8, bias=False)).eval()


def gpt2(**options):
    config = transformers.GPT2Config(
        n_layer=1, n_head=2, n_embd=32, vocab_size=50, eos_token_id=1, bos_token_id=1, **options
    )
    return transformers.GPT2LMHeadModel(config).eval()


def bert():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 50}
    return transformers.BertModel(
        transformers.BertConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    ).eval()
