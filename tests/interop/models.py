"""Small models with random weights."""

import torch
import transformers
from torch import nn

TOKENS = torch.arange(12).reshape(2, 6)


def small():
    return nn.Sequential(nn.Linear(64, 48), nn.GELU(), nn.Linear(48, 8, bias=False)).eval()


class Adapted(nn.Module):
    """A frozen layer with a LoRA adapter, named as PEFT names them."""

    def __init__(self, layer):
        super().__init__()
        self.base_layer = layer.requires_grad_(False)
        self.lora_A = nn.Linear(layer.in_features, 8, bias=False)
        self.lora_B = nn.Linear(8, layer.out_features, bias=False)

    def forward(self, x):
        return self.base_layer(x) + self.lora_B(self.lora_A(x))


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


def decoder(family, **options):
    """One of transformers' language models, by the name that its classes start with."""
    sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 50, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2}
    tokens = {"eos_token_id": 1, "bos_token_id": 1, "pad_token_id": 0}
    config = getattr(transformers, f"{family}Config")(**sizes | heads | experts | tokens | options)
    return getattr(transformers, f"{family}ForCausalLM")(config).eval()
