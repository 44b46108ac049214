"""CUDA as a `DeviceInterface`."""

import re
from typing import Any

from te_ops._errors import BadValue
from te_ops._runtime.cuda import binary, driver
from te_ops._runtime.cuda.executable import CudaExecutable
from te_ops._runtime.cuda.fast_path import make_fast_path
from te_ops._runtime.cuda.footprint import footprint
from te_ops._runtime.target import Target

_ARCHITECTURE = re.compile(r"sm_([7-9]|[1-9]\d)\d")
_ARCHITECTURE_WITHOUT_A_GPU = "sm_80"

view = footprint
check = binary.check
load = CudaExecutable
fast_path = make_fast_path


def target_at(place: str) -> Target:
    return Target("cuda", driver.device(int(place.removeprefix("cuda:"))).arch)


def parse_target(options: dict[str, Any], place: str) -> Target:
    if arch := options.get("arch"):
        if not _ARCHITECTURE.fullmatch(str(arch)):
            raise BadValue(
                f'`target` must name an architecture from sm_70 on, as in "cuda:sm_90", '
                f"got {arch!r}"
            )
        return Target("cuda", str(arch))
    if place != "cpu":
        return target_at(place)
    present = driver.present_device()
    return Target("cuda", present.arch if present else _ARCHITECTURE_WITHOUT_A_GPU)


def cache_identity(target: Target) -> str:
    return f"cuda {target.options}"


def tuning_name(target: Target) -> str | None:
    gpu = driver.find_device(target.options)
    return gpu_name(gpu) if gpu else None


def gpu_name(gpu: driver.Device) -> str:
    return f"cuda {gpu.arch} {gpu.name()}"
