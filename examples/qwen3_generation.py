"""Generates text with each decoder layer of a Qwen3 model as one fused call, cache included.

The cache grows at every step, but after a few steps nothing is traced or planned. The model is
small and its weights are random, so nothing is downloaded.
"""

import copy
import time

import torch
from transformers import Qwen3Config, Qwen3ForCausalLM

import gemmsmith as gs

PROMPT, TOKENS = 300, 60


def generated(model: Qwen3ForCausalLM, prompt: torch.Tensor, name: str) -> torch.Tensor:
    """The logits of each step."""
    times: list[float] = []
    hook = model.register_forward_hook(lambda *_: times.append(time.perf_counter()))
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    found = model.generate(prompt, max_new_tokens=TOKENS, **options)
    hook.remove()
    print(
        f"{name:<10}{torch.tensor(times, dtype=torch.float64).diff().median() * 1e3:.2f} ms a token"
    )
    return torch.stack(found.logits)


def main() -> None:
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 768, "head_dim": 64, "num_hidden_layers": 2}
    config = Qwen3Config(vocab_size=512, num_attention_heads=4, num_key_value_heads=2, **sizes)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    stock = Qwen3ForCausalLM(config).to(device).eval()
    fused = copy.deepcopy(stock)
    for layer in fused.model.layers:
        layer.forward = gs.fuse(layer.forward)

    prompt = torch.randint(config.vocab_size, (1, PROMPT), device=device)
    ours, theirs = generated(fused, prompt, "gemmsmith"), generated(stock, prompt, "PyTorch")
    if not torch.allclose(ours, theirs, atol=1e-4):
        raise SystemExit("gemmsmith and PyTorch disagree")


if __name__ == "__main__":
    main()
