"""A language model's loss that never holds the logits, checked against PyTorch."""

import numpy as np
import torch

import gemmsmith as gs

TOKENS, VOCABULARY, WIDTH = 1024, 50257, 256


@gs.fuse
def cross_entropy(x: np.ndarray, w: np.ndarray, labels: np.ndarray) -> np.ndarray:
    z = x @ w.T
    return gs.logsumexp(z, 1) - np.take_along_axis(z, labels[:, None], 1)[:, 0]


def main() -> None:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((TOKENS, WIDTH), np.float32)
    w = rng.standard_normal((VOCABULARY, WIDTH), np.float32) / WIDTH**0.5
    labels = rng.integers(VOCABULARY, size=TOKENS)

    losses = cross_entropy(x, w, labels)
    workspace = cross_entropy.plan(x, w, labels).workspace_bytes

    logits = torch.from_numpy(x) @ torch.from_numpy(w).T
    expected = torch.nn.functional.cross_entropy(logits, torch.from_numpy(labels), reduction="none")
    error = np.abs(losses - expected.numpy()).max()
    print(f"mean loss {losses.mean():.4f}, largest difference from PyTorch {error:.1e}")
    print(f"workspace {workspace / 2**20:.1f} MiB, against {logits.nbytes / 2**20:.0f} for logits")
    if not error < 1e-4:
        raise SystemExit("gemmsmith and PyTorch disagree")


if __name__ == "__main__":
    main()
