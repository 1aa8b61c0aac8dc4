"""Our version of a class of transformers, which has one such class for each of its models."""

from __future__ import annotations

from functools import cache
from typing import Any


class Mixin:
    """A pickle names the two bases, since the class that joins them is made at run time."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return blank_layer, type(self).__bases__, self.__getstate__()


@cache
def joined(ours: type[Mixin], original: type) -> Any:
    """It keeps the original's name, by which transformers and accelerate find layers."""
    return type(original.__name__, (ours, original), {"__module__": original.__module__})


def blank_layer(ours: type, original: type) -> Any:
    return object.__new__(joined(ours, original))


blank_layer.__module__ = "gemmsmith.torch"
