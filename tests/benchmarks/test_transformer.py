"""The benchmark of a transformer's steps times only what is right, beside its fastest peer."""

import bench_examples
import pytest

import te_ops
from benchmarks import transformer

TINY = transformer.Model(batch=2, length=16, width=32, heads=2, hidden=8, vocabulary=50)


@pytest.fixture(autouse=True)
def without_inductor(monkeypatch):
    monkeypatch.setattr(transformer, "_compiled", lambda function, **options: function)


@pytest.mark.parametrize("name", transformer.CASES)
def test_every_contender_agrees_with_the_reference(name):
    contenders = bench_examples.measure(name, "float32", TINY, rounds=0)["contenders"]
    assert {"te-ops", "eager", "compile"} <= contenders.keys()
    assert all(entry["error"] < 1e-5 for entry in contenders.values()), contenders


def test_a_wrong_example_gets_no_figure(monkeypatch):
    monkeypatch.setattr(transformer, "_example", lambda name: te_ops.op(lambda x, gain: x * gain))
    with pytest.raises(te_ops.Error, match="rms_norm in float32 is off by"):
        bench_examples.measure("rms_norm", "float32", TINY, rounds=1)


def test_the_figure_is_against_the_fastest_peer():
    result = bench_examples.measure("adamw", "float32", TINY, rounds=1)
    seconds = {who: entry["seconds"] for who, entry in result["contenders"].items()}
    ours = seconds.pop("te-ops")
    assert list(seconds) == ["eager", "compile", "fused"]
    assert result["speedup"] == min(seconds.values()) / ours
    assert bench_examples.line(result).startswith("adamw 8x32 float32: te-ops ")
