import dataclasses
import platform

import pytest

from benchmarks import costs
from te_ops._bench import op_cases
from te_ops.ops._core.record import RECORDS
from te_ops.ops._core.samples import Workload


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="reads Linux's accounts")
def test_peak_memory_sees_a_temporary():
    class Wasteful:
        bind = RECORDS["relu"].op.bind

        def __call__(self, x):
            return (x + 1).clip(0)

    lean = op_cases.from_workload(RECORDS["relu"], Workload((16, 64, 64, 256)))
    lean.op(*lean.make(True).inputs)  # Leaves a spare output behind.
    assert costs.peak_memory_ratio(lean) == pytest.approx(1, abs=0.05)
    wasteful = dataclasses.replace(lean, op=Wasteful())
    assert costs.peak_memory_ratio(wasteful) == pytest.approx(1.5, abs=0.05)


def test_only_a_cold_process_imports_tvm(tmp_path, monkeypatch):
    monkeypatch.setenv("TE_OPS_CACHE_DIR", str(tmp_path))
    assert costs.fresh_process_imports_tvm(["relu"])
    assert not costs.fresh_process_imports_tvm(["relu"])
