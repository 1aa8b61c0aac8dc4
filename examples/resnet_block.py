"""One residual block of ResNet-18 on its real weights, as two fused calls, beside PyTorch.

The first run downloads the model (47 MB) from Hugging Face.
"""

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import gemmsmith as gs

MODEL, BLOCK = "timm/resnet18.a1_in1k", "layer1.0"
STATISTICS = ("running_mean", "running_var", "weight", "bias")


@gs.fuse
def layer(x, w, scale, shift, residual=None):
    y = gs.conv(x, w, padding=1) * scale[:, None, None] + shift[:, None, None]
    return gs.relu(y if residual is None else y + residual)


def prepared(tensors: dict[str, np.ndarray], number: int) -> tuple:
    """A packed filter, and its batch norm as a scale and a shift."""
    mean, variance, gain, bias = (tensors[f"{BLOCK}.bn{number}.{x}"] for x in STATISTICS)
    scale = gain / np.sqrt(variance + 1e-5)
    return gs.pack_filter(tensors[f"{BLOCK}.conv{number}.weight"]), scale, bias - mean * scale


def in_pytorch(tensors: dict[str, np.ndarray], x: np.ndarray) -> np.ndarray:
    def normalised(z: torch.Tensor, number: int) -> torch.Tensor:
        z = torch.conv2d(z, torch.tensor(tensors[f"{BLOCK}.conv{number}.weight"]), padding=1)
        statistics = (torch.tensor(tensors[f"{BLOCK}.bn{number}.{x}"]) for x in STATISTICS)
        return torch.nn.functional.batch_norm(z, *statistics)

    image = torch.tensor(x)
    return (normalised(normalised(image, 1).relu(), 2) + image).relu().numpy()


def main() -> None:
    tensors = load_file(hf_hub_download(MODEL, "model.safetensors"))
    first, second = prepared(tensors, 1), prepared(tensors, 2)

    # Random activations, with their channels last in memory, stand in for the stem's output.
    x = np.random.default_rng(0).random((8, 56, 56, 64), np.float32).transpose(0, 3, 1, 2)
    result = layer(layer(x, *first), *second, x)

    expected = in_pytorch(tensors, x)
    error = np.abs(result - expected).max() / np.abs(expected).max()
    print(layer.plan(x, *second, x))
    print(f"largest difference from PyTorch: {error:.1e} of the largest value")
    if not error < 1e-5:
        raise SystemExit("gemmsmith and PyTorch disagree")


if __name__ == "__main__":
    main()
