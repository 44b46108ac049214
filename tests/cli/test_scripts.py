"""The benchmark's scripts, on the smallest cases that they take."""

import json
import runpy
from pathlib import Path

from benchmarks import costs
from te_ops._bench import machine

SCRIPTS = Path(__file__).parents[2] / "scripts"


def main_of(name):
    return runpy.run_path(str(SCRIPTS / name))["main"]


def test_bench_gradient(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(machine, "keep_freed_memory", lambda: True)
    path = tmp_path / "gradient.json"
    main_of("bench_gradient.py")(shape="8x9x9x16", rounds=1, json=path)
    cases = json.loads(path.read_text())["cases"]
    assert [case["case"] for case in cases] == ["8x9x9x16 NHWC float32", "8x16x9x9 NCHW float32"]
    assert all(case[side]["passes"] >= 1 for case in cases for side in ("derived", "catalogue"))
    assert "ratio: geometric mean" in capsys.readouterr().out


def test_bench_costs(tmp_path, monkeypatch):
    # The script sets this, and monkeypatch puts it back.
    monkeypatch.setenv("TE_OPS_CACHE_DIR", str(tmp_path))
    # It starts a process, and has a test of its own.
    monkeypatch.setattr(costs, "fresh_process_imports_tvm", lambda names: False)
    path = tmp_path / "costs.json"
    main_of("bench_costs.py")("fused_bn_update", json=path)
    report = json.loads(path.read_text())
    for figure in ("compile_seconds", "numpy_call_seconds"):
        assert list(report[figure]["by_op"]) == ["fused_bn_update"]
