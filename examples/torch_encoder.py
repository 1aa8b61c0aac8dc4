"""all-MiniLM-L6-v2 with optimised and fused layers, checked against eager PyTorch.

The first run downloads the model (90 MB) from Hugging Face.
"""

import copy

import torch
from transformers import AutoModel, AutoTokenizer

import gemmsmith as gs

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["A kernel multiplies matrices.", "Matrix products run in tiles.", "The soup is cold."]


def main() -> None:
    tokens = AutoTokenizer.from_pretrained(MODEL)(SENTENCES, padding=True, return_tensors="pt")
    model = AutoModel.from_pretrained(MODEL).eval()
    fast = torch.compile(gs.torch.optimize(copy.deepcopy(model)), backend="gemmsmith")

    with torch.no_grad():
        found, expected = (each(**tokens).last_hidden_state for each in (fast, model))

    vectors = torch.nn.functional.normalize((found * tokens.attention_mask[..., None]).sum(1))
    for sentence, likeness in zip(SENTENCES, gs.matmul(vectors, vectors[0]), strict=True):
        print(f"{likeness:5.2f}  {sentence}")
    error = (found - expected).abs().max()
    print(f"largest difference from eager PyTorch: {error:.1e}")
    if not error < 1e-4:
        raise SystemExit("gemmsmith and PyTorch disagree")


if __name__ == "__main__":
    main()
