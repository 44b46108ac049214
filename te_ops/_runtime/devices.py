"""Finds the device for an array, a target or a kernel. No other shared code tells them apart."""

import json
from collections.abc import Mapping
from typing import Any

from te_ops._errors import BadType, BadValue
from te_ops._runtime.artifact import Artifact
from te_ops._runtime.cpu import device as cpu
from te_ops._runtime.device_interface import DeviceInterface
from te_ops._runtime.executable import Executable
from te_ops._runtime.target import Target


def at(place: str) -> DeviceInterface:
    """The interface for "cpu", "cuda", or a place such as "cuda:0"."""
    if not place.startswith("cuda"):
        return cpu
    from te_ops._runtime.cuda import device as cuda

    return cuda


def load(artifact: Artifact, named_tuple: type | None = None) -> Executable:
    return at(artifact.requirements.device).load(artifact, named_tuple)


def target_at(place: str) -> Target:
    return at(place).target_at(place)


def parse_target(target: Any, place: str = "cpu") -> Target:
    """Read `target=`. `place` is where the example arrays are, if there are any."""
    if type(target).__module__.startswith("tvm.target"):
        target = json.loads(str(target))
    if not isinstance(target, str | Mapping):
        raise BadType(f"`target` must be a name or a TVM target dict, got {type(target).__name__}")
    if isinstance(target, str):
        if target.lower() in ("cpu", "llvm"):
            return target_at("cpu")
        kind, _, arch = target.lower().partition(":")
        if kind == "cuda":
            return at("cuda").parse_target({"arch": arch}, place)
    elif (kind := str(target.get("kind"))) == "llvm" or kind.partition(":")[0] == "cuda":
        return at("cpu" if kind == "llvm" else "cuda").parse_target(dict(target), place)
    raise BadValue(
        '`target` must be "cpu", "llvm", "cuda", one such as "cuda:sm_90", '
        f'or a dict of kind "llvm" or "cuda", got {target!r}'
    )
