"""The CPU targets whose code this machine can run, one for each vector width."""

from te_ops._runtime.cpu import host

_X86 = {"x86-64": "sse2", "haswell": "avx2"}
TARGETS = ["cpu"] + [
    {"kind": "llvm", "mcpu": cpu}
    for cpu, feature in _X86.items()
    if host.architecture() == "x86_64" and (cpu == "x86-64" or feature in host.features())
]


def target_name(target):
    return target if isinstance(target, str) else target["mcpu"]
