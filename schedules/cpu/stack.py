"""Arrays on the stack that start on a cache line."""

from typing import Any

from tvm import tirx

from te_ops._ir.index import Index
from te_ops.schedules.builder import integer
from te_ops.schedules.cpu.builder import Builder
from te_ops.schedules.cpu.machine import CACHE_LINE


def aligned_address(builder: Builder, nbytes: int) -> Any:
    """Allocate on a cache line. TVM aligns to 16 bytes, and a vector across two lines is slow."""
    room = builder.local("uint8", nbytes + CACHE_LINE)
    inside = builder.address(room, Index((), CACHE_LINE - 1))
    return tirx.call_llvm_pure_intrin(inside.ty, "llvm.ptrmask", inside, integer(-CACHE_LINE))
