"""No contender is timed until its results agree with an answer in a wider type."""

from typing import Any

import torch

TOLERANCE = 6e-3
"""Of the error's norm over the answer's: room for a few roundings to bfloat16."""


class WrongAnswer(Exception):
    pass


def widened(x: torch.Tensor) -> torch.Tensor:
    """Indices and ends stay as they are."""
    wider = {torch.float32: torch.float64, torch.complex64: torch.complex128}
    return x.detach().to(torch.float32 if x.itemsize < 4 else wider.get(x.dtype, x.dtype))


WRONG_INDICES = 0.25
"""The share that may differ: a peer that rounds its scores to 16 bits reorders near ties."""


def check(name: str, found: Any, answer: Any) -> None:
    pairs = (x if isinstance(x, tuple) else [x] for x in (found, answer))
    for one, wanted in zip(*pairs, strict=True):
        if not wanted.is_floating_point() and not wanted.is_complex():
            if (share := float((one != wanted).float().mean())) > WRONG_INDICES:
                raise WrongAnswer(f"{name} has {share:.0%} of its indices wrong")
        elif not (error := float(((one - wanted).norm() / wanted.norm()).detach())) < TOLERANCE:
            raise WrongAnswer(f"{name} is off by {error:.1e}")
