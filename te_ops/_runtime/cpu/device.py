"""The CPU as a `DeviceInterface`."""

import json
from typing import Any

from te_ops._errors import BadType
from te_ops._runtime.cpu import host, loader, threads, views
from te_ops._runtime.cpu.executable import CpuExecutable
from te_ops._runtime.cpu.fast_path import make_fast_path
from te_ops._runtime.target import HOST, Target

view = views.view
check = loader.check
load = CpuExecutable
fast_path = make_fast_path


def target_at(place: str) -> Target:
    return HOST


def parse_target(options: dict[str, Any], place: str) -> Target:
    try:
        return Target("cpu", json.dumps(options, sort_keys=True))
    except TypeError as error:
        raise BadType(f"`target` must hold only strings, numbers and lists: {error}") from error


def cache_identity(target: Target) -> str:
    """TVM fills in from this machine what the options leave out."""
    return f"cpu {target.options} {host.identity()}"


def tuning_name(target: Target) -> str:
    """Which configuration wins depends on the number of threads too."""
    model = [word for word in host.identity().split() if word not in host.features()]
    return " ".join(filter(None, ["cpu", *model, f"threads={threads.count()}", target.options]))
