"""All of a handle that affects how a call is planned, and the back end that follows from it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from gemmsmith.backend.interface import Backend
from gemmsmith.backend.reference import REFERENCE
from gemmsmith.backend.requests import Limits
from gemmsmith.cpu import targets as cpu_targets
from gemmsmith.cpu.backend import CpuBackend
from gemmsmith.cuda import targets as gpu_targets
from gemmsmith.operands.arrays import is_on_gpu
from gemmsmith.operands.memory import HOST, Memory


@dataclass(frozen=True, eq=False)
class Settings:
    """Make them with `settings_of`. Equal ones are then one object, which is quick to hash."""

    limits: Limits
    provider: str
    target: str
    device: str | None
    gpu: Any  # the one that `device` names; for "cuda", the first

    def limited(self, **changes: Any) -> Settings:
        limits = self.limits._replace(**changes)
        return settings_of(limits, self.provider, self.target, self.device, self.gpu)

    def planning_for(self, target: str) -> Settings:
        if target not in gpu_targets.TARGETS:
            cpu_targets.named(target, others=gpu_targets.TARGETS)
        return settings_of(self.limits, "native", target, None, None)


settings_of = lru_cache(maxsize=1024)(Settings)


def backend_for(settings: Settings, operands: Sequence[Any]) -> tuple[Backend, Memory]:
    """What runs a call, and where. Nothing else above the back ends tells them apart."""
    is_reference, is_resident = settings.provider == "reference", any(map(is_on_gpu, operands))
    if is_reference and not is_resident:
        return REFERENCE, HOST
    only_plans = settings.target in gpu_targets.TARGETS
    if not (is_resident or only_plans or settings.device not in (None, "cpu")):
        return CpuBackend(cpu_targets.named(settings.target)), HOST

    from gemmsmith.cuda.backend import CudaBackend  # most programs never need these
    from gemmsmith.operands.gpu.memory import GpuMemory, RoundTrip

    if only_plans:
        return CudaBackend(gpu_targets.TARGETS[settings.target]), GpuMemory.of(None, operands)
    memory = GpuMemory.of(device := device_for(settings, operands), operands)
    if is_reference:
        return REFERENCE, RoundTrip(memory)
    return CudaBackend(device.target, device), memory


def device_for(settings: Settings, operands: Sequence[Any]) -> Any:
    """The handle's device, which must be where the operands are that are not on the host."""
    name, homes = settings.device, {array.device for array in filter(is_on_gpu, operands)}
    if name == "cuda-sim":
        from gemmsmith.cuda.simulator import shared_simulator

        homes.add(shared_simulator())
    elif settings.gpu and not (homes and name == "cuda"):
        homes.add(settings.gpu)
    if len(homes) > 1 or name == "cpu":
        names = sorted({*(home.name for home in homes), *["cpu"] * (name == "cpu")})
        raise ValueError(
            f"the arrays and the handle must have one device, not {' and '.join(names)}"
        )
    return homes.pop()
