"""Links an artifact's machine code into this process, if this machine can run it."""

import ctypes
import os
import re
import sys
from dataclasses import dataclass
from typing import Any

from te_ops import _libraries
from te_ops._errors import BadValue, Error, OutOfMemory, Unsupported
from te_ops._runtime.artifact import Artifact, Requirements
from te_ops._runtime.cpu import host, threads
from te_ops._runtime.lock import LOCK

ABI = 1

_SYSTEMS = {"linux": ("linux",), "darwin": ("darwin", "macos")}


@dataclass(frozen=True)
class Entries:
    """The entry points in entry.ll. The code stays loaded for as long as one of them lives."""

    run_addresses: Any
    run_ndarrays: Any
    run_tensors: Any


def link(artifact: Artifact) -> Entries:
    check(artifact.requirements)
    with LOCK:
        for name in ("tvm_runtime", *artifact.requirements.libraries):
            _libraries.load_library(name)
        pool = threads.refresh()
        import tvm_ffi_orcjit

        try:
            # Kernels use no C++ runtime, so there is no compiler to ask where one is.
            module = tvm_ffi_orcjit.default_session().load_module(
                artifact.objects, cxx=os.devnull, keep_module_alive=not pool.serve
            )
            shared = pool, threads.worker_attributes(), threads.numbering()
            module["install"](*map(ctypes.addressof, shared))
            return Entries(module["run_addresses"], module["run_ndarrays"], module["run_tensors"])
        except Exception as error:
            raise Error(f"the kernel could not be linked: {error}") from error


def check(needs: Requirements) -> None:
    """Refuse, by name, what this machine lacks."""
    if needs.device != "cpu" or needs.abi != ABI:
        raise Unsupported(
            f"the kernel needs device {needs.device} and ABI {needs.abi}, "
            f"and this te-ops runs cpu or cuda, and ABI {ABI}"
        )
    same_system = any(name in needs.triple for name in _SYSTEMS.get(sys.platform, ("",)))
    if host.architecture(needs.triple.partition("-")[0]) != host.architecture() or not same_system:
        raise Unsupported(
            f"the kernel was built for {needs.triple}, "
            f"and this machine is {host.architecture()} {sys.platform}"
        )
    if missing := sorted(set(needs.features) - host.features()):
        raise Unsupported(f"the kernel needs CPU features that are missing: {', '.join(missing)}")
    for name in _libraries.TVM:
        needed, installed = needs.versions[name], _libraries.version(name)
        if _release(installed) < _release(needed):
            raise Unsupported(f"the kernel needs {name} {needed} or later, found {installed}")


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def failure(error: Exception) -> Error:
    """Our error for one that a running kernel raised."""
    if isinstance(error, IndexError):
        return BadValue(str(error))
    if isinstance(error, MemoryError):
        return OutOfMemory(str(error))
    return Error(f"the kernel failed: {error}")
