"""Declares the operators that stand for attention and the loss until a region takes them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from gemmsmith.api.fused import named
from gemmsmith.interop.torch import calls

LIBRARY: Any = torch.library.Library("gemmsmith", "FRAGMENT")  # type: ignore[no-untyped-call]


def declared(schema: str, trace: Callable[..., Any], blanks: Callable[..., Any]) -> Any:
    """Both functions take its arguments: one computes its results, and one allocates them."""
    name = LIBRARY.define(schema)
    fused, operator = named(name, trace), getattr(torch.ops.gemmsmith, name).default

    def run(*args: Any) -> list[torch.Tensor]:
        """Only where no region is made, as in the branches of `torch.cond`."""
        results = zip(blanks(*args), calls.call(fused, args, {}, None), strict=True)
        return [blank.copy_(result) for blank, result in results]

    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(operator, blanks, lib=LIBRARY)
    return operator
