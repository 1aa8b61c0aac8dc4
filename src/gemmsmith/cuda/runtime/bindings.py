"""NVIDIA's cuda-bindings, with errors as exceptions."""

from __future__ import annotations

import importlib
from functools import cache
from typing import Any


@cache
def driver() -> Any:
    try:
        module = importlib.import_module("cuda.bindings.driver")
    except ImportError as error:
        raise RuntimeError(
            "running on a GPU needs NVIDIA's cuda-bindings: `pip install cuda-bindings`. "
            "Without a GPU, use Handle(device='cuda-sim')"
        ) from error
    try:
        checked("cuInit", module.cuInit(0))
    except RuntimeError as error:
        raise RuntimeError(
            f"no NVIDIA GPU can be used ({error}). Install NVIDIA's display driver, "
            "or without a GPU use Handle(device='cuda-sim')"
        ) from error
    return module


def call(name: str, *arguments: Any) -> Any:
    return checked(name, getattr(driver(), name)(*arguments))


def checked(name: str, returned: tuple[Any, ...]) -> Any:
    """Every function gives its status, and then its result if it has one."""
    status, *results = returned
    if int(status):
        kind = MemoryError if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else RuntimeError
        raise kind(f"{name} failed with {status.name}")
    return results[0] if results else None
