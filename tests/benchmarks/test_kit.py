"""A small kit, rehearsed on the emulated device in a process that cannot import TVM."""

import contextlib
import fcntl
import json
import runpy
import zipfile
from pathlib import Path

import pytest

import te_ops
from benchmarks.kit import pack, worker
from te_ops._bench.figures import OURS, speedup
from te_ops._runtime import artifact

ROOT = Path(__file__).parents[2]

# The kit is started once, as importing PyTorch is most of the cost, and run four times.
REHEARSAL = """
    import json, os, runpy, sys, time
    with runpy.run_path("tests/cuda/rehearsal.py")["rehearsing"](sys.argv[1]) as main:
        from te_ops._bench import measure_gpu
        from benchmarks.kit import run, worker
        measure = measure_gpu.measure

        def rehearse(name, *flags):
            return main(["--json", f"{sys.argv[2]}/{name}.json", "--rounds", "1", *flags])

        def with_relu(trouble):
            def troubled(op_case, gpu, *rest):
                if op_case.name == "relu":
                    trouble(gpu)
                return measure(op_case, gpu, *rest)
            measure_gpu.measure = troubled

        def hang_on_the_gpu(gpu):
            worker._HOLD_SECONDS = 1
            with gpu.in_use():
                time.sleep(600)

        run._FIRST_DUE = 1
        statuses = {"plain": rehearse("plain", "--jobs", "2")}
        with_relu(hang_on_the_gpu)
        statuses["hang"] = rehearse("hang", "--jobs", "1")

        def peer_dies(op_case, gpu, rivals, *rest):
            if rivals and op_case.name == "relu":
                os._exit(3)
            return measure(op_case, gpu, rivals, *rest)

        measure_gpu.measure = peer_dies
        statuses["peer"] = rehearse("peer", "--jobs", "1")
        # The budget runs out just as the first case ends.
        measure_gpu.measure, run._FIRST_DUE = measure, 0
        run.Run._share_spent = lambda self: 1 if self.results else 0.5
        statuses["late"] = rehearse("late", "--jobs", "1")
        print(json.dumps(statuses))
"""


def pack_kit(path, *ops):
    main = runpy.run_path(str(ROOT / "scripts" / "pack_gpu_kit.py"))["main"]
    main(list(ops), shapes=["2x5x7x8"], sample=1, wheels=False, output=path)
    return path


def test_a_rehearsal(needs_emulator, tmp_path, python):
    kit = pack_kit(tmp_path / "kit.zip", "relu", "fused_batch_norm")
    *printed, statuses = python(REHEARSAL, kit, tmp_path).splitlines()
    assert json.loads(statuses) == {"plain": 0, "hang": 1, "peer": 0, "late": 0}
    plain, hang, peer, late = (
        json.loads((tmp_path / f"{name}.json").read_text()) for name in json.loads(statuses)
    )

    assert plain["emulated"] is True
    assert "seconds" not in json.dumps(plain)
    assert plain["summary"]["figures"] == plain["summary"]["configurations"] == {}
    assert plain["skipped"] == {"cases": [], "compile": []}
    norm = next(case for case in plain["cases"] if case["op"] == "fused_batch_norm")
    assert list(norm["contenders"]) == [OURS, "eager", "cudnn", "compile"]
    assert norm["configurations"]
    verdicts = (norm["contenders"] | norm["configurations"]).values()
    assert {verdict["status"] for verdict in verdicts} == {"ok"}

    # A worker that hangs is ended, and another takes the next case.
    assert [case["contenders"][OURS]["status"] for case in hang["cases"]] == ["failed", "ok"]
    assert "held the GPU" in hang["summary"]["problems"][0]["detail"]

    # A case that fails only beside its peers is not held against te-ops.
    assert [problem["contender"] for problem in peer["summary"]["problems"]] == ["a peer"]

    assert [name.split()[0] for name in late["skipped"]["compile"]] == ["relu"]
    assert [name.split()[0] for name in late["skipped"]["cases"]] == ["fused_batch_norm"]
    assert "compile" not in late["cases"][0]["contenders"]
    timed = {name: {"status": "ok", "seconds": 1} for name in (OURS, "eager")}
    assert [speedup(r["cases"][0] | {"contenders": timed}) for r in (plain, late)] == [1, None]
    assert sum(line.startswith("Skipped for lack of time") for line in printed) == 2


def test_workers_share_the_gpu_but_time_alone(rehearsed, tmp_path):
    def others_may(mode):
        with open(tmp_path / "gpu.lock") as lock, contextlib.suppress(BlockingIOError):
            fcntl.flock(lock, mode | fcntl.LOCK_NB)
            return True
        return False

    gpu = worker.SharedGpu(tmp_path)
    with gpu.in_use():
        assert (others_may(fcntl.LOCK_SH), others_may(fcntl.LOCK_EX)) == (True, False)
    with gpu.in_use(alone=True):
        assert not others_may(fcntl.LOCK_SH)
    assert others_may(fcntl.LOCK_EX)


def test_each_kernel_is_a_saved_kernel_and_none_comes_twice(tmp_path):
    with zipfile.ZipFile(pack_kit(tmp_path / "kit.zip", "fused_bn_reduce")) as kit:
        (case,) = json.loads(kit.read("manifest.json"))["cases"]
        saved = [artifact.decode(kit.read(file)) for file in case["kernels"].values()]
    assert next(iter(case["kernels"])) == OURS
    assert len({(kernel.source(), kernel.objects) for kernel in saved}) == len(saved) > 1


def test_a_kit_that_is_too_large_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(pack, "MOST_BYTES", 1000)
    with pytest.raises(te_ops.Error, match="pack fewer cases"):
        pack_kit(tmp_path / "kit.zip", "relu")
    assert not list(tmp_path.iterdir())
