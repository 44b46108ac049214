"""`run`, `explain`, `bench` and `doctor` with a GPU, and without one."""

import json
import re
import sys

import numpy as np
import pytest
import torch

from benchmarks.kit.run import compare_configurations
from te_ops._bench import measure_gpu, op_cases, summary
from te_ops._bench.figures import OURS
from te_ops._bench.gpu import Gpu
from te_ops._runtime.cuda import driver
from te_ops._runtime.cuda.launcher import Launcher
from te_ops.ops._core.record import RECORDS
from te_ops.ops._core.samples import Workload
from tests.cli.conftest import te_ops_command  # noqa: F401
from tests.cuda import gpus, rehearsal

ON_CUDA = "--shape", "2x3x5x8", "--target", "cuda"


@pytest.fixture
def command(te_ops_command):  # noqa: F811
    return te_ops_command


def test_explain_needs_no_gpu(command):
    assert "__global__" in command("explain", "relu", "--target", "cuda:sm_90", "--source").out
    assert "block" in command("explain", "relu", "--grad", *ON_CUDA).out


def test_run_takes_and_saves_files(command, rehearsed, tmp_path):
    x = np.arange(-60, 60, dtype="float32").reshape(2, 3, 5, 4)
    np.save(tmp_path / "x.npy", x)
    files = "--input", tmp_path / "x.npy", "--output", tmp_path / "y.npy"
    assert command("run", "relu", *files, "--target", "cuda").status == 0
    assert np.array_equal(np.load(tmp_path / "y.npy"), x.clip(0))


def test_with_no_driver_it_says_what_to_install(command, monkeypatch, tmp_path):
    monkeypatch.setattr(driver, "LIBRARY", str(tmp_path / "libcuda.so.1"))
    for name in ("run", "bench"):
        status, out, err = command(name, "relu", *ON_CUDA)
        assert (status, out) == (1, "")
        assert "install the driver" in err
    status, out, _ = command("doctor")
    assert status == 0
    assert re.search("none  cuda gpu .*install the driver", out)


def test_with_no_pytorch_for_cuda_it_says_what_to_install(command, needs_emulator, monkeypatch):
    gpus.emulate(monkeypatch)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "install a CUDA build of PyTorch" in command("run", "relu", *ON_CUDA).err
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "install a CUDA build of PyTorch" in command("run", "relu", *ON_CUDA).err


def test_an_emulated_device_is_checked_and_never_timed(command, rehearsed, tmp_path):
    status, out, _ = command("run", "relu", *ON_CUDA)
    assert status == 0
    assert "matches the NumPy reference" in out
    assert out.endswith("none: the device is emulated\n")
    assert "ok    cuda run  built a reduction" in command("doctor").out

    path = tmp_path / "bench.json"
    assert command("bench", "relu", "--grad", *ON_CUDA, "--sample", 1, "--json", path).status == 0
    assert json.loads(path.read_text())["emulated"] is True
    assert "seconds" not in path.read_text()


def test_jax_is_no_peer_on_a_gpu(command, rehearsed):
    assert "eager, cudnn, compile" in command("bench", "relu", *ON_CUDA, "--peers", "jax").err


def test_an_output_left_unwritten_is_wrong(rehearsed):
    class Lazy:
        """As if the allocator had handed back memory with the right answer in it."""

        source, explain = (lambda self: kernel.source()), (lambda self: kernel.explain())

        def __call__(self, *inputs, out=None):
            return kernel(*inputs) if out is None else out

    op_case = op_cases.from_workload(RECORDS["relu"], Workload((2, 3, 5, 8)))
    kernel = op_case.op.compile(*op_case.make(True).inputs, target="cuda")
    result = measure_gpu.measure(op_case, Gpu(), rounds=1, kernels={OURS: kernel, "lazy": Lazy()})
    assert result["contenders"][OURS]["status"] == "ok"
    assert [p["contender"] for p in summary.summarize([result])["problems"]] == ["lazy"]


@pytest.fixture
def made_up_clock(rehearsed, monkeypatch):
    """A device on which a copy takes 8 ms and a launch 2, so that the arithmetic can be checked."""
    clock, start = [0.0], Gpu.__init__

    def as_if_real(gpu):
        start(gpu)
        gpu.is_emulated = False

    def launch(*arguments, call=Launcher.__call__):
        clock[0] += 2
        call(*arguments)

    def copy(gpu):
        clock[0] += 8

    class Event(rehearsal.Event):
        def record(self):
            self.recorded, self.at = True, clock[0]

        def elapsed_time(self, end):
            return end.at - self.at

    monkeypatch.setattr(Gpu, "__init__", as_if_real)
    monkeypatch.setattr(Gpu, "copy", copy)
    monkeypatch.setattr(Launcher, "__call__", launch)
    monkeypatch.setattr(torch.cuda, "Event", Event)


def test_events_time_only_the_calls_and_the_roof_is_the_copy(command, made_up_clock):
    out = command("run", "relu", "--input", "5120", "--target", "cuda").out
    assert "2 ms on the GPU" in out
    # 40,960 bytes in 2 ms, against 81,920 in 8.
    assert "200% of a device-to-device copy" in out


def test_configurations_are_compared_with_the_default_where_they_are_right():
    def case(**configurations):
        ours = {OURS: {"status": "ok", "seconds": 4}}
        return {"op": "a", "case": "b", "contenders": ours, "configurations": configurations}

    def ran(seconds, status="ok"):
        return {"status": status, "seconds": seconds}

    cases = [case(deep=ran(1), wide=ran(1, "wrong")), case(deep=ran(4)), case()]
    figures = compare_configurations(cases)
    assert list(figures) == ["deep"]
    assert figures["deep"]["geometric_mean"] == pytest.approx(2)
