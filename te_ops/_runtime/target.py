"""What `target=` names. Reading it needs no compiler."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from te_ops._errors import BadType, BadValue
from te_ops._runtime.cpu import host


@dataclass(frozen=True)
class Target:
    """A kind of device, and which one.

    For "cuda", `options` is an architecture such as "sm_90". For "cpu" it is TVM's target as JSON,
    or None for the one in this machine.
    """

    device: str
    options: str | None = None

    def identity(self) -> str:
        """All that the target puts in a cache key. TVM fills in what options leave out."""
        return f"{self.device} {self.options} {host.identity() if self.device == 'cpu' else ''}"


HOST = Target("cpu")

_ARCHITECTURE = re.compile(r"sm_([7-9]|[1-9]\d)\d")
_ARCHITECTURE_WITHOUT_A_GPU = "sm_80"


def target_of(device: str) -> Target:
    """The target for arrays on "cpu", or on a GPU such as "cuda:0"."""
    if device == "cpu":
        return HOST
    from te_ops._runtime.cuda import driver

    return Target("cuda", driver.device(int(device.removeprefix("cuda:"))).arch)


def parse_target(target: Any, device: str = "cpu") -> Target:
    """`device` is where the example arrays are, if there are any."""
    if type(target).__module__.startswith("tvm.target"):
        target = json.loads(str(target))
    if not isinstance(target, str | Mapping):
        raise BadType(f"`target` must be a name or a TVM target dict, got {type(target).__name__}")
    kind = target.lower() if isinstance(target, str) else target.get("kind")
    if str(kind).partition(":")[0] == "cuda":
        arch = str(kind).partition(":")[2] if isinstance(target, str) else target.get("arch")
        return _cuda_target(arch, device)
    if isinstance(target, str) and kind in ("cpu", "llvm"):
        return HOST
    if kind != "llvm":
        raise BadValue(
            '`target` must be "cpu", "llvm", "cuda", one such as "cuda:sm_90", '
            f'or a dict of kind "llvm" or "cuda", got {target!r}'
        )
    try:
        return Target("cpu", json.dumps(dict(target), sort_keys=True))  # type: ignore[arg-type]
    except TypeError as error:
        raise BadType(f"`target` must hold only strings, numbers and lists: {error}") from error


def _cuda_target(arch: Any, device: str) -> Target:
    if arch:
        if not _ARCHITECTURE.fullmatch(str(arch)):
            raise BadValue(
                f'`target` must name an architecture from sm_70 on, as in "cuda:sm_90", '
                f"got {arch!r}"
            )
        return Target("cuda", str(arch))
    if device != "cpu":
        return target_of(device)
    from te_ops._runtime.cuda import driver

    present = driver.present_device()
    return Target("cuda", present.arch if present else _ARCHITECTURE_WITHOUT_A_GPU)
