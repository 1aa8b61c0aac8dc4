"""The first feed-forward layer of all-MiniLM-L6-v2, on its real weights, checked against NumPy.

The first run downloads the model (90 MB) from Hugging Face.
"""

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from scipy.special import erf

import gemmsmith as gs

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TOKENS = 256


@gs.fuse
def expand(x: np.ndarray, w: np.ndarray, bias: np.ndarray) -> np.ndarray:
    return gs.gelu(x @ w + bias)


@gs.fuse
def contract(h: np.ndarray, w: np.ndarray, bias: np.ndarray, residual: np.ndarray) -> np.ndarray:
    return h @ w + bias + residual


def main() -> None:
    tensors = load_file(hf_hub_download(MODEL, "model.safetensors"))
    w1, w2 = (tensors[f"encoder.layer.0.{x}.dense.weight"].T for x in ("intermediate", "output"))
    b1, b2 = (tensors[f"encoder.layer.0.{x}.dense.bias"] for x in ("intermediate", "output"))

    # Normalised embeddings of random tokens stand in for the attention layer's output.
    x = np.random.default_rng(0).choice(tensors["embeddings.word_embeddings.weight"], TOKENS)
    x = (x - x.mean(axis=1, keepdims=True)) / x.std(axis=1, keepdims=True)

    result = contract(expand(x, gs.pack(w1), b1), gs.pack(w2), b2, x)

    z = x.astype(np.float64) @ w1 + b1
    expected = (0.5 * z * (1 + erf(z / np.sqrt(2)))) @ w2 + b2 + x
    error = np.abs(result - expected).max() / np.abs(expected).max()
    print(f"{MODEL}: {TOKENS} tokens, {w1.shape[0]} -> {w1.shape[1]} -> {w2.shape[1]}")
    print(f"largest difference from NumPy in float64: {error:.1e} of the largest value")
    if not error < 1e-5:
        raise SystemExit("gemmsmith and NumPy disagree")


if __name__ == "__main__":
    main()
