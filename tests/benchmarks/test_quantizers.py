import json

import pytest

import te_ops
from te_ops._bench import machine
from tests.cli.test_scripts import main_of

torch = pytest.importorskip("torch")
pytest.importorskip("torchao")

from benchmarks import quantizers  # noqa: E402


@pytest.fixture(autouse=True)
def without_inductor(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)


def test_the_script_reports_each_case(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(machine, "keep_freed_memory", lambda: True)
    path = tmp_path / "quantizers.json"
    main_of("bench_quantizers.py")(["nvfp4"], shape="4x128", rounds=1, json=path)
    cases = json.loads(path.read_text())["cases"]
    assert [case["case"] for case in cases] == ["nvfp4 4x128 float32", "nvfp4 4x128 bfloat16"]
    for case in cases:
        best = min(case[peer]["seconds"] for peer in quantizers.PEERS)
        assert case["speedup"] == pytest.approx(best / case["te_ops"]["seconds"], rel=0.01)
    assert "speed-up: geometric mean" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("errors", "message"), [((1e-6, 0), "y does not"), ((0, 0.1), "dx differs")]
)
def test_a_wrong_result_gets_no_figure(errors, message):
    right = torch.ones(2, 5)
    wrong = right + torch.tensor(errors)[:, None]
    with pytest.raises(te_ops.Error, match=message):
        quantizers.measure({"eager": right.unbind, "te_ops": wrong.unbind}, rounds=1)
