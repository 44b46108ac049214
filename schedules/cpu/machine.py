"""What the rules know about a CPU."""

import functools
from dataclasses import dataclass
from typing import Any

from tvm.target import codegen

CACHE_LINE = 64
#: Work is split for this many cores, whatever the machine has, so a result has the same bits at
#: any thread count. Several tasks to a core balance them.
CORES = 64
#: Partial results may take this share of the bytes that they reduce.
PARTIAL_SHARE = 1 / 32
#: Below this many bytes, or their worth in arithmetic, waking threads costs more than it saves.
PARALLEL_BYTES = 256 << 10
#: A step that moves more than this leaves little of its output in any cache.
CACHE_BYTES = 32 << 20
#: A kernel with run-time extents should be fast at up to this many times its hints' work.
HINT_RANGE = 16
# One core of these has so few lines in flight that it writes faster through its caches.
_SLOW_NONTEMPORAL = ("skylake-avx512", "cascadelake", "cooperlake")


@dataclass(frozen=True)
class Machine:
    #: The 32-bit lanes in a vector register.
    lanes: int
    #: Whether it has mask registers, with which any access can leave lanes out at no cost.
    masks: bool
    #: Whether non-temporal stores are known to pay.
    nontemporal: bool
    #: Whether it has instructions that round to bfloat16.
    bfloat16: bool = False
    is_arm: bool = False

    @staticmethod
    @functools.lru_cache(maxsize=32)
    def of(target: Any) -> "Machine":
        features = codegen.llvm_get_cpu_features(target)
        return Machine(
            lanes=16 if "avx512f" in features else 8 if "avx" in features else 4,
            masks="avx512f" in features,
            nontemporal="sse2" in features and target.attrs.get("mcpu") not in _SLOW_NONTEMPORAL,
            bfloat16="avx512bf16" in features,
            is_arm="neon" in features,
        )
