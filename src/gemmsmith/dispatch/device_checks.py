"""Tries each family of kernels on a small input, before its first use on an untried GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from gemmsmith.cuda.runtime.devices import Device
from gemmsmith.cuda.runtime.driver import Gpu
from gemmsmith.dispatch.device_plans import DevicePlan
from gemmsmith.dispatch.handle import Handle
from gemmsmith.graph import dtypes

_trusted: set[tuple[Device, str]] = set()

_DTYPES = {
    "f16": "float16",
    "bf16": "bfloat16",
    "tf32": "float32",
    "s8": "int8",
    "u8": "uint8",
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
}


def check(device: Device, plans: Iterable[DevicePlan], stream: int) -> None:
    """A trial waits for the device, so it is put off while the stream is being captured."""
    if device.target.architecture.has_run_on_hardware or not isinstance(device, Gpu):
        return
    for family in (kernel.family for plan in plans for kernel in plan.kernels):
        if (device, family) not in _trusted and not device.is_capturing(stream):
            _trusted.add((device, family))  # for the trial itself
            try:
                _try(device, family)
            except BaseException:
                _trusted.discard((device, family))
                raise


def _try(device: Device, family: str) -> None:
    trial = _trial(family)
    with Handle(provider="reference"):
        expected = trial()
    with Handle(device=device.name):
        found = trial()
    if not np.array_equal(found, expected):
        raise RuntimeError(
            f"gemmsmith's kernel for {family} gives wrong results on {device.name}, "
            "so it will not be used there"
        )


def _trial(family: str) -> Callable[[], Any]:
    """Small whole numbers, which are exact in any order, in shapes with ragged edges."""
    import gemmsmith as gs

    def values(dtype: str, *shape: int) -> Any:
        return np.random.default_rng(shape).integers(0, 3, shape).astype(dtypes.named(dtype))

    if family.startswith("scan"):
        x = values("float16" if "tensor" in family else "float32", 9000)
        return partial(gs.cumsum, x, out_dtype=np.float32)
    if family == "convolution":
        return partial(
            gs.conv, values("float16", 1, 8, 9, 7), values("float16", 5, 8, 3, 3), padding=1
        )
    if family in ("reduction", "element-wise"):
        function = gs.fuse(lambda x: x.sum(0) + x.max(1) if family == "reduction" else x * 2 + 1)
        return partial(function, values("float32", 37, 37))
    names = family.split(".")[-3:-1] if family.startswith("mma") else [family.split()[-1]] * 2
    a, b = (_DTYPES.get(name, name) for name in names)
    algorithm = "tf32" if "tf32" in names else None
    return partial(gs.matmul, values(a, 67, 112), values(b, 112, 72), algorithm=algorithm)
