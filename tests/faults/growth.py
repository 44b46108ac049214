"""Long runs: the second half must leave the process no larger than the first half did."""

import contextlib
import gc
import mmap
import os
from pathlib import Path

import numpy as np

import te_ops
from te_ops import ops
from te_ops._jit import memory_cache
from tests.faults.support import X, check, scaled_sums
from tests.runtime.small_ops import ramp


def over_calls(count):
    """Each step takes the native path four times; every tenth also takes the others."""
    x, op = ramp(4, 6), scaled_sums(1)
    kernel, out, stepped = op.compile(x), np.empty(6, "f4"), ramp(8, 6)[::2]
    indices = np.full((4, 2), 99, "i4")

    def step(number):
        op(x), op(x, out=out), kernel(x), ops.fused_l2loss_grad(x, x, decay=0.5)
        if number % 10 == 0:
            op(stepped), ops.fused_l2loss_grad(x, x, decay=np.float32(0.5))
            with contextlib.suppress(te_ops.Error):
                ops.top_k_grad(x[:, :2], indices, n=6)  # The kernel itself raises.

    # A leak of one small object a call would be 16 bytes, and the allocator works in megabytes.
    _assert_levels_off(step, count // 4, bytes_per_step=8)
    check(1, op, x)
    return count


def over_shapes(count):
    memory_cache._KERNELS_PER_OP = min(memory_cache._KERNELS_PER_OP, count // 4)
    op = scaled_sums(1)
    # Bounded caches of specs and allocators are still filling.
    _assert_levels_off(lambda size: check(1, op, ramp(3, 1 + size)), count, bytes_per_step=12_000)
    return count


def over_loads(count):
    """Links and drops machine code as new shapes do, at a small part of the cost."""
    scaled_sums(1).compile(X).save("kernel.teops")
    _assert_levels_off(lambda _: check(1, te_ops.load("kernel.teops")), count, bytes_per_step=1000)
    return count


def _assert_levels_off(step, count, bytes_per_step):
    halves = []
    for numbers in (range(count // 2), range(count // 2, count)):
        for number in numbers:
            step(number)
        halves.append(_footprint())
    allowed = {
        "resident bytes": 2**20 + bytes_per_step * count // 2,
        "bytes of code": 2**16,
        "mappings": 32,
        "open files": 0,
        "threads": 0,
    }
    growth = {name: halves[1][name] - halves[0][name] for name in allowed}
    print(f"growth over the last {count // 2} steps: {growth}")
    assert all(growth[name] <= allowed[name] for name in allowed), growth


def _footprint():
    gc.collect()
    mappings = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    code = [[int(end, 16) for end in span.split("-")] for span, mode, *_ in mappings if "x" in mode]
    return {
        "resident bytes": int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE,
        "bytes of code": sum(end - start for start, end in code),
        "mappings": len(mappings),
        "open files": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
    }
