import resource
import sys
from pathlib import Path

import numpy as np
import pytest

from te_ops import ops
from te_ops._runtime.cpu import recycle

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux recycles outputs")


def test_an_output_is_reused_only_when_its_last_view_is_gone():
    x = np.ones(recycle.SMALLEST // 4, "float32")
    y = ops.relu(x)
    address, view = y.ctypes.data, memoryview(y.reshape(2, -1)[1].view("int32"))
    del y
    other = ops.relu(x * 2)
    assert other.ctypes.data != address
    assert (np.asarray(view).view("float32") == 1).all()

    del view
    again = ops.relu(x * 3)
    assert again.ctypes.data == address
    assert (again == 3).all() and (other == 2).all()


def test_what_is_kept_is_bounded(monkeypatch):
    monkeypatch.setattr(recycle, "_spare", [])
    for megabytes in (200, 201, 202):
        recycle.memory(megabytes << 20)
    assert [len(block) >> 20 for block in recycle._spare] == [201, 202]


def test_spare_blocks_give_way_under_a_limit_on_the_address_space():
    recycle.release()
    recycle.memory(400 << 20)
    limits = resource.getrlimit(resource.RLIMIT_AS)
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + (100 << 20), limits[1]))
    try:
        assert len(recycle.memory(300 << 20)) == 300 << 20
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


@pytest.mark.parametrize("share", [np.from_dlpack, np.lib.stride_tricks.as_strided])
def test_a_block_that_another_library_holds_is_not_reused(share):
    recycle.release()
    held = share(np.ndarray(recycle.SMALLEST, "uint8", recycle.memory(recycle.SMALLEST)))
    assert not np.shares_memory(recycle.memory(recycle.SMALLEST), held)


def test_no_memory_is_a_memory_error():
    with pytest.raises(MemoryError, match="cannot allocate an output"):
        recycle.memory(2**60)
