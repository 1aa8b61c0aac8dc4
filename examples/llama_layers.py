"""Fuses the attention and MLP modules of a Llama model as transformers wrote them, and trains them.

The model is small and its weights are random, so nothing is downloaded.
"""

import copy

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import gemmsmith as gs

STEPS = 5


def losses(model: torch.nn.Module, tokens: torch.Tensor) -> list[float]:
    optimiser, found = torch.optim.SGD(model.parameters(), 0.5), []
    for _ in range(STEPS):
        loss = model(tokens, labels=tokens, use_cache=False).loss
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        found.append(loss.item())
    return found


def main() -> None:
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2}
    config = LlamaConfig(vocab_size=512, num_attention_heads=4, num_key_value_heads=2, **sizes)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    stock = LlamaForCausalLM(config).to(device)
    fused = copy.deepcopy(stock)
    for layer in fused.model.layers:
        for module in (layer.self_attn, layer.mlp):
            module.forward = gs.fuse(module.forward)

    tokens = torch.randint(config.vocab_size, (4, 64), device=device)
    ours, theirs = losses(fused, tokens), losses(stock, tokens)
    print("gemmsmith", *(f"{loss:.4f}" for loss in ours))
    print("PyTorch  ", *(f"{loss:.4f}" for loss in theirs))
    if not torch.allclose(torch.tensor(ours), torch.tensor(theirs), atol=1e-3):
        raise SystemExit("gemmsmith and PyTorch disagree")


if __name__ == "__main__":
    main()
