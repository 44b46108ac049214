"""`te-ops tune`, and what is left when it is stopped."""

import json
import os
import runpy
import signal
import subprocess
import sys

import psutil
import pytest

from te_ops._bench import summary
from tests.conftest import ROOT
from tests.tuning.support import PATIENT, stored, wait_until

CASE = ["fused_bn_reduce", "--shape", "4x16x16x64", "--timeout", str(PATIENT)]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_concurrent_runs_that_are_stopped_lose_no_trial(te_ops_command):
    command = [sys.executable, "-m", "te_ops", "tune", *CASE, "--trials", "1000"]
    options = {"cwd": ROOT, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    # A test run in the background ignores Ctrl-C, and so would its children.
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    runs = interrupted, killed = [subprocess.Popen(command, **options) for _ in range(2)]
    signal.signal(signal.SIGINT, usual)
    try:
        # The children that compile start with the first trial.
        wait_until(lambda: all(len(psutil.Process(run.pid).children()) >= 2 for run in runs))
        wait_until(lambda: len(stored("trial")) >= 3)
        children = [child for run in runs for child in psutil.Process(run.pid).children()]
        finished = stored("trial")
        os.killpg(interrupted.pid, signal.SIGINT)  # As a terminal does.
        killed.kill()
        assert "are kept" in interrupted.communicate(timeout=PATIENT)[1]
        assert interrupted.returncode == 130
    finally:
        for run in runs:
            run.kill()
            run.communicate()
    wait_until(lambda: all(map(has_ended, children)))

    before = stored("trial")
    assert before[: len(finished)] == finished and not any(trial.failure for trial in before)
    outcome = te_ops_command("tune", *CASE, "--trials", 2)
    assert f"Resumed after {len({str(sorted(t.config.items())) for t in before})} " in outcome.out
    new = stored("trial")[len(before) :]
    assert len(new) == 2 and not {t.code for t in new} & {t.code for t in before}


def test_a_script_has_all_its_kernels_tuned(te_ops_command, slow_default, tmp_path, monkeypatch):
    monkeypatch.setattr("te_ops._tuning.tune._LEAST_TRIALS", 1)
    monkeypatch.setattr(sys, "path", [*sys.path])
    script = tmp_path / "train.py"
    script.write_text(
        """\
import sys
import numpy as np
import te_ops

square = te_ops.op(lambda x: x * x)
if __name__ == "__main__":
    x = np.ones(int(sys.argv[2]), "float32")
    for step in range(3):
        te_ops.ops.relu(square(x))
        te_ops.vjp(square)(x, x)
    sys.exit(0)
"""
    )
    command = "tune", script, "--timeout", PATIENT, "--trials"
    first = te_ops_command(*command, 1, "--", "--size", 5000).out
    assert "did not reach 2 kernel(s)" in first
    second = te_ops_command(*command, 2, "--", "--size", 5000).out
    assert all(name in second for name in ("relu(", "vjp(", "float32[5000]"))
    assert len([verdict for verdict in stored("verdict") if verdict.config]) == 3


@pytest.mark.parametrize(
    ("code", "flags", "message"),
    [
        ("pass", [], "used no kernel"),
        ("raise SystemExit(3)", [], "exited with 3"),
        ("1 / 0", [], "line 1: ZeroDivisionError"),
        ("pass", ["--shape", "8"], "a script chooses its own shapes"),
        ("pass", ["--seconds", "-1"], "`seconds` must be"),
    ],
)
def test_scripts_that_cannot_be_tuned(te_ops_command, tmp_path, monkeypatch, code, flags, message):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "script.py").write_text(code)
    outcome = te_ops_command("tune", tmp_path / "script.py", *flags)
    assert outcome.status == 1 and message in outcome.err


def test_the_benchmark_script(tmp_path, monkeypatch):
    script = runpy.run_path(str(ROOT / "scripts" / "bench_tuning.py"))

    def case(op, seconds, exceeds_cache=True):
        moved = {"bytes_read": 1, "bytes_written": 1, "roof": {"bytes": 2, "seconds": 1}}
        workload = {"shape": [2, 8, 8, 16], "layout": "NHWC", "dtype": "float32"}
        ours = {"te-ops": {"status": "ok", "seconds": seconds}}
        result = {"op": op, "case": "2x8x8x16 float32", "exceeds_cache": exceeds_cache}
        return result | moved | workload | {"contenders": ours}

    cases = [case("relu_grad", 2), case("relu", 3), case("relu_grad", 9, exceeds_cache=False)]
    source = tmp_path / "cpu.json"
    source.write_text(json.dumps({"format": summary.FORMAT, "cases": cases}))
    monkeypatch.setenv("TE_OPS_TUNING_DIR", str(tmp_path))  # This undoes the script's setting.
    script["main"](seconds=0.01, json=tmp_path / "tuning.json", source=source, count=1)
    (tuned,) = json.loads((tmp_path / "tuning.json").read_text())["cases"]
    assert (tuned["op"], tuned["trials"]) == ("relu", 1)
    assert tuned["default_seconds"] > 0 and tuned["tuned_seconds"] > 0
