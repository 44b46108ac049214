"""Turns a target into TVM's, and finds what a machine needs to run code for it."""

import functools
import json

import tvm
import tvm_ffi
from tvm.target import codegen

from te_ops._errors import BadValue
from te_ops._runtime.cpu import host
from te_ops._runtime.target import Target


@functools.lru_cache(maxsize=32)
def tvm_target(target: Target) -> tvm.target.Target:
    options = {"mtriple": codegen.llvm_get_system_triple()}
    options |= json.loads(target.options) if target.options else host_options()
    # LLVM crashes on an architecture that it lacks, and takes an unknown CPU for a generic one.
    if architecture(options["mtriple"]) not in host.FEATURES:
        known = " or ".join(host.FEATURES)
        raise BadValue(f"`target` must have an mtriple for {known}, got {options['mtriple']!r}")
    cpu = str(options.get("mcpu", "generic"))
    if cpu != "generic" and not codegen.llvm_is_valid_cpu(cpu, options["mtriple"]):
        raise BadValue(f"`target` has the mcpu {cpu!r}, unknown for {options['mtriple']}")
    try:
        return tvm.target.Target(options)
    except Exception as error:
        raise BadValue(f"`target` is not a valid TVM target: {error}") from error


def architecture(triple: object) -> str:
    return host.architecture(str(triple).partition("-")[0] or "none")


def triple(target: tvm.target.Target) -> str:
    return str(target.attrs["mtriple"])


@functools.lru_cache(maxsize=32)
def required_features(target: tvm.target.Target) -> tuple[str, ...]:
    optional = host.FEATURES[architecture(triple(target))]
    return tuple(sorted(optional.keys() & codegen.llvm_get_cpu_features(target)))


def host_options() -> dict[str, object]:
    """TVM's target options for this CPU, without the features that a VM or the OS disables."""
    options = {"kind": "llvm", "mcpu": codegen.llvm_get_system_cpu()}
    implied = codegen.llvm_get_cpu_features(tvm.target.Target(options))
    detected = tvm_ffi.get_global_func("tvm.codegen.llvm.GetHostCPUFeatures")()
    masked = {str(name) for name, present in detected.items() if not present}
    optional = host.FEATURES.get(host.architecture(), {}).keys()
    absent = masked | (optional - host.features())
    # A machine that LLVM takes for an older model still gets its features.
    extra = (host.features() & set(map(str, detected))) - masked - implied
    changes = [f"+{name}" for name in sorted(extra)] + [f"-{n}" for n in sorted(absent & implied)]
    return {**options, "mattr": changes} if changes else {**options}
