"""The runtime on AArch64, and that faults there reach the tests."""

import signal
from dataclasses import replace

import numpy as np
import pytest

import te_ops
from te_ops._runtime.cpu import host
from te_ops._runtime.cpu.executable import CpuExecutable
from te_ops.ops._core.record import RECORDS
from tests.arm import emulator
from tests.ops.test_catalogue import USUAL, assert_right_on
from tests.programs.arm import Arm
from tests.runtime import modes, probe
from tests.runtime.small_ops import add, ramp, summarise


@pytest.mark.parametrize(("cpu", "vectors"), [("generic", "NEON"), ("neoverse-v2", "SVE")])
def test_it_knows_its_cpu(cpu, vectors):
    assert emulator.call(cpu, host.describe).endswith(f"(aarch64, {vectors})")


def test_a_kernel_for_a_later_cpu_is_refused():
    x = ramp(8)
    kernel = add.compile(x, x, target=emulator.target("neoverse-v2"))
    with pytest.raises(te_ops.Error, match=r"CPU features that are missing: .*sve2"):
        emulator.call("generic", kernel, x, x)


def test_loops_run_on_as_many_threads_as_asked():
    ran_on = emulator.call("generic", probe.chunk_threads, probe.build(emulator.TRIPLE))
    assert (len(ran_on), len(set(ran_on))) == (8 * emulator.THREADS, emulator.THREADS)


def test_an_error_on_any_thread_reaches_the_caller():
    for failing_chunk in range(emulator.THREADS):
        with pytest.raises(te_ops.Error, match="probe: a chunk failed"):
            emulator.call("generic", probe.build(emulator.TRIPLE), failing_chunk)


def test_flush_to_zero_on_any_thread_changes_nothing():
    emulator.call("generic", modes.check_new_workers, probe.build(emulator.TRIPLE))


def test_a_parallel_reduction():
    x = ramp(2048, 128)
    with emulator.running_on("neoverse-v2"):
        assert "__TVMBackendParallelLaunch" in summarise.compile(x).source()
        assert np.array_equal(summarise(x).total, x.sum(0))


def test_a_fault_in_the_machine_code_is_caught(monkeypatch):
    link = emulator._link

    def subtracting(cpu, built):
        """Makes an FSUB of each FADD on vectors of four float32."""
        code, glue = built.objects
        words = np.frombuffer(code, "<u4").copy()
        words[words & 0xFFE0FC00 == 0x4E20D400] |= 1 << 23
        return link(cpu, replace(built, objects=(words.tobytes(), glue)))

    monkeypatch.setattr(emulator, "_link", subtracting)
    with emulator.running_on("generic"), pytest.raises(AssertionError, match="are off by"):
        assert_right_on(RECORDS["fused_bn_reduce"], USUAL)


def test_a_stray_access_is_caught():
    built = Arm(emulator.target("neoverse-v1")).build(add, [ramp(65)] * 2)
    shorter = te_ops.Spec((64,), "float32")
    signature = replace(built.signature, inputs=(shorter, shorter), outputs=(shorter,))
    kernel = te_ops.Kernel(CpuExecutable(replace(built, signature=signature)))
    crash = pytest.raises(te_ops.Error, match=f"ended with {-signal.SIGSEGV}")
    with emulator.running_on("neoverse-v1"), crash:
        kernel(ramp(64), ramp(64))
