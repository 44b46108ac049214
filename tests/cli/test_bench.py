"""The flags of `te-ops bench` that choose cases, or leave out part of the work."""

import dataclasses
import json

import pytest

from te_ops._bench import measure
from te_ops.ops._core.record import RECORDS

QUICK = "--peers", "none", "--rounds", "1"
TINY = "--shape", "2x3x5x8", "--dtype", "float32", *QUICK


def cases_in(path):
    return json.loads(path.read_text())["cases"]


def test_only_the_lost_cases_run_again(te_ops_command, tmp_path):
    first, second = tmp_path / "first.json", tmp_path / "second.json"
    assert te_ops_command("bench", "relu", "relu_grad", *TINY, "--json", first).status == 0
    report = json.loads(first.read_text())
    for case, ratio in zip(report["cases"], (0.96, 0.94), strict=True):
        seconds = ratio * case["contenders"]["te-ops"]["seconds"]
        case["contenders"]["eager"], case["other_load"] = {"status": "ok", "seconds": seconds}, 0
    first.write_text(json.dumps(report))
    assert te_ops_command("bench", "--lost", first, *QUICK, "--json", second).status == 0
    assert [(c["op"], c["case"]) for c in cases_in(second)] == [("relu_grad", "2x3x5x8 float32")]


def test_a_run_without_the_reference_says_so(te_ops_command, tmp_path, monkeypatch):
    monkeypatch.setitem(RECORDS, "relu", dataclasses.replace(RECORDS["relu"], reference=None))
    path = tmp_path / "results.json"
    assert te_ops_command("bench", "relu", *TINY, "--no-check", "--json", path).status == 0
    assert cases_in(path)[0]["contenders"]["te-ops"]["status"] == "unchecked"


def test_compiling_ahead_times_nothing_and_keeps_the_results(te_ops_command, tmp_path, monkeypatch):
    monkeypatch.delattr(measure, "interleave")
    path = tmp_path / "results.json"
    path.write_text("kept")
    status, out, _ = te_ops_command("bench", "relu", *TINY, "--compile-only", "--json", path)
    assert (status, out, path.read_text()) == (0, "compiled relu 2x3x5x8 float32\n", "kept")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--lost", __file__), "expected the results of `te-ops bench --json`"),
        (("--lost", "missing.json"), "cannot read missing.json"),
        (("--lost", "a.json", "--json", "a.json"), "would replace the results"),
        (("relu", "--lost", "a.json"), "give no others"),
        (("--sample", 2, "--random-shapes", 3), "--sample or --random-shapes, not both"),
        (("top_k", "--random-shapes", 3), "ops that have a roof"),
    ],
)
def test_bad_choices(te_ops_command, arguments, message):
    status, _, err = te_ops_command("bench", *arguments)
    assert status == 1
    assert message in err
