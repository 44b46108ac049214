"""What the operating system says about this machine's CPUs."""

import functools
import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from te_ops._runtime.cpu import places

#: The optional instruction sets that LLVM may pick for a kernel: its name for each, and Linux's.
FEATURES: dict[str, dict[str, str]] = {
    "x86_64": {
        **{name: name for name in ("ssse3", "sse4a", "popcnt", "movbe", "adx", "bmi2", "tbm")},
        **{name: name for name in ("avx", "avx2", "f16c", "fma", "fma4", "xop", "gfni")},
        **{f"avx512{name}": f"avx512{name}" for name in ("f", "bw", "cd", "dq", "vl")},
        **{f"avx512{name}": f"avx512{name}" for name in ("ifma", "vbmi")},
        **{f"avx512{name}": f"avx512_{name}" for name in ("vbmi2", "vnni", "bitalg")},
        **{f"avx512{name}": f"avx512_{name}" for name in ("vpopcntdq", "bf16", "fp16")},
        "sse3": "pni",
        "sse4.1": "sse4_1",
        "sse4.2": "sse4_2",
        "bmi": "bmi1",
        "lzcnt": "abm",
        "avxvnni": "avx_vnni",
        # Linux does not list these, so a kernel for the host goes without them.
        **dict.fromkeys(("avxifma", "avxneconvert", "avxvnniint8", "avxvnniint16"), ""),
        **dict.fromkeys(("avx10.2", "egpr", "push2pop2", "ppx", "ndd", "ccmp", "nf", "cf"), ""),
        "zu": "",
    },
    "aarch64": {
        **{name: name for name in ("sve", "sve2", "bf16", "i8mm", "sha3", "mops", "cssc")},
        "fullfp16": "asimdhp",
        "fp16fml": "asimdfhm",
        "dotprod": "asimddp",
        "rdm": "asimdrdm",
        "complxnum": "fcma",
        "fptoint": "frint",
    },
}

_VECTORS = {"avx512f": "AVX-512", "avx2": "AVX2", "avx": "AVX", "sve": "SVE"}
_BASELINE_VECTORS = {"x86_64": "SSE2", "aarch64": "NEON"}
_MODEL_FIELDS = ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part")


def architecture(name: str | None = None) -> str:
    """The usual name of an architecture, by default this machine's."""
    name = (name or platform.machine()).lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(name, name)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


@functools.cache
def _cpuinfo() -> dict[str, str]:
    first_cpu = _read(Path("/proc/cpuinfo")).partition("\n\n")[0]
    fields = (line.partition(":") for line in first_cpu.splitlines())
    return {name.strip(): value.strip() for name, _, value in fields}


@functools.cache
def features() -> frozenset[str]:
    """Those of `FEATURES` that this process may use. None, where the system does not say."""
    flags = (_cpuinfo().get("flags") or _cpuinfo().get("Features", "")).split()
    known = FEATURES.get(architecture(), {})
    return frozenset(name for name, flag in known.items() if flag in flags)


def model() -> str:
    return _cpuinfo().get("model name") or platform.processor() or "unknown CPU"


def describe() -> str:
    widest = (label for name, label in _VECTORS.items() if name in features())
    vectors = next(widest, _BASELINE_VECTORS.get(architecture(), "no vectors"))
    return f"{model()} ({architecture()}, {vectors})"


@functools.cache
def identity() -> str:
    """Differs between machines for which the compiler would write different code."""
    numbers = (_cpuinfo().get(field, "") for field in _MODEL_FIELDS)
    return " ".join((platform.system(), architecture(), *numbers, *sorted(features())))


def allowed_cpus() -> frozenset[int]:
    """This thread's affinity mask, or what that was before OpenMP bound the thread."""
    if not hasattr(os, "sched_getaffinity"):
        return frozenset(range(os.cpu_count() or 1))
    return places.unbound_cpus() or frozenset(os.sched_getaffinity(0))


def usable_cpus() -> int:
    """How many CPUs are allowed, or fewer if a cgroup's quota pays for fewer."""
    quotas = cpu_quotas(_read(Path("/proc/self/cgroup")), Path("/sys/fs/cgroup"))
    return min([len(allowed_cpus()), *map(math.ceil, quotas)])


def cpu_quotas(membership: str, mount: Path) -> Iterator[float]:
    """The CPU limits on the cgroups (version 1 or 2) in `membership`, and on their ancestors."""
    for line in membership.splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = PurePosixPath(name.lstrip("/"))
        for ancestor in (group, *group.parents):
            folder = mount / ("cpu" if controllers else "") / ancestor
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            limit = " ".join(_read(folder / file) for file in files).split()
            if len(limit) == 2 and limit[0].isdigit():
                yield int(limit[0]) / int(limit[1])


def was_forked() -> bool:
    """Whether this process came from a fork with no exec after it."""
    fields = _read(Path("/proc/self/stat")).rpartition(")")[2].split()
    fork_no_exec = 0x40
    return bool(fields and int(fields[6]) & fork_no_exec)
