"""The benchmark of whole models: its arithmetic, and that it notices a wrong or unfair run."""

import copy

import pytest
import torch

pytest.importorskip("transformers")

from benchmarks.models import side_by_side, tables, zoo
from benchmarks.models.step import Step, in_library
from te_ops._bench import machine

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")


def test_nested_library_calls_count_once_and_softmax_not_at_all():
    events = [
        ("aten::linear", 0, 12),
        ("aten::addmm", 1, 11),
        ("aten::copy_", 2, 3),
        ("aten::_convolution", 21, 29),
        ("aten::convolution", 20, 30),
        ("aten::_scaled_dot_product_attention_math", 40, 90),
        ("aten::bmm", 41, 44),
        ("aten::_softmax", 45, 80),
        ("aten::_scaled_dot_product_flash_attention_for_cpu_backward", 100, 200),
    ]
    assert in_library(events) == 10 + 10 + 3 + 100


def result(name, inside, **steps):
    contenders = {key: {"step": {"seconds": seconds}} for key, seconds in steps.items()}
    for key, seconds in zip(("eager", "inductor", "te_ops"), inside, strict=True):
        contenders[key] |= {"inside_seconds": seconds, "outside_seconds": steps[key] - seconds}
    return {"case": name, "qat": "eager_float" in steps, "contenders": contenders}


def test_the_summary_has_means_and_worst_cases_of_what_was_measured():
    cases = [
        result("a", (4, 4, 4), eager=6, inductor=12, te_ops=8),
        result("a-qat", (5, 6, 4), eager=20, inductor=14, te_ops=5, eager_float=4),
        {"case": "b-qat", "qat": True, "contenders": {"eager": {}}, "error": "no compiler"},
    ]
    assert {title: cells for title, *cells in tables.summary_rows(cases)} == {
        "Time outside, over Inductor's": ["0.25", "0.50 (a)", "2"],
        "Float step, times as fast as Inductor's": ["1.50", "1.50 (a)", "1"],
        "QAT step, times as fast as Inductor's": ["2.80", "2.80 (a-qat)", "1"],
        "Step, times as fast as the better of eager and Inductor": ["1.45", "0.75 (a)", "2"],
        "QAT step over the eager float step": ["1.25", "1.25 (a-qat)", "1"],
        "Step over the bound": ["1.58", "2.00 (a)", "2"],
    }
    text = tables.render(cases)
    assert "| a-qat | 4000 | 20000 | 14000 | 5000 | 4000 | 0.36 | 1.25 |" in text
    assert "b-qat failed: no compiler." in text


@pytest.fixture
def tiny(monkeypatch):
    def network():
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
        config = zoo.hf.BertConfig(vocab_size=zoo.VOCABULARY, num_hidden_layers=1, **sizes)
        return zoo.hf.BertForMaskedLM(config)

    monkeypatch.setitem(zoo.MODELS, "tiny", zoo.Model(network, (2, 8), zoo.under_qat_config))
    monkeypatch.setattr(machine, "keep_freed_memory", lambda: False)
    yield "tiny"
    torch.compiler.reset()


def test_a_tiny_model_is_measured(tiny):
    case = zoo.Case(tiny, dropout=False)
    found = side_by_side.measure(case, *case.build(), ["eager", "aot_eager"], rounds=1)
    assert (found["aot_eager"]["graphs"], found["aot_eager"]["graph_breaks"]) == (1, 0)
    for figures in found.values():
        assert figures["gradient_gap"] < 1e-5
        assert figures["inside_seconds"] > 0 and figures["outside_seconds"] > 0


def test_a_wrong_gradient_shows_and_so_does_dropout(tiny):
    model, batch = zoo.Case(tiny, qat=True, dropout=False).build()
    wrong = copy.copy(right := Step("eager", model, batch))
    wrong.forward = lambda *batch: 1.5 * model(*batch)
    found = side_by_side.first_results({"eager": right, "wrong": wrong})
    assert found["eager"]["gradient_gap"] == 0
    assert found["wrong"]["gradient_gap"] == pytest.approx(0.5, rel=1e-3)

    noisy = side_by_side.first_results({"eager": Step("eager", *zoo.Case(tiny).build())})
    assert noisy["eager"]["gradient_gap"] > 0.01
