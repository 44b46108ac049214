"""The whole-step benchmark counts memory rightly, and times only what really trains."""

import math

import pytest
import torch
from torch import nn

import te_ops
from benchmarks.training import compare
from benchmarks.training.step import Step, interleave
from te_ops._bench import machine
from tests.qat_examples import networks

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")


class Square(nn.Module):
    """Saves one storage twice, through two views."""

    def forward(self, x):
        return x * x.view_as(x)


def test_a_storage_counts_once_and_parameters_are_told_apart():
    first, second = nn.Linear(3, 5, bias=False), nn.Linear(5, 7, bias=False)
    step = Step(nn.Sequential(first, Square(), second), torch.ones(2, 3), torch.zeros(2).long())
    # Each layer's input; then the log-probabilities, the labels and the loss's total weight.
    activations = 4 * (2 * 3 + 2 * 5 + 2 * 5) + 4 * 2 * 7 + 8 * 2 + 4
    # The images need no gradient, so the first weight is not saved.
    expected = {"with_parameters": activations + 4 * 5 * 7, "without_parameters": activations}
    assert step.saved_bytes() == expected


def test_every_step_has_a_turn_in_every_round():
    order = []
    timings = interleave({name: lambda name=name: order.append(name) for name in "ab"}, 5)
    assert "".join(order) == "abbaabbaab"
    assert [len(timing.seconds) for timing in timings.values()] == [5, 5]


@pytest.mark.parametrize("losses", [[2.0, 2.0], [2.0, math.nan, 1.0], [2.0, 1.0, 3.0]])
def test_a_contender_that_does_not_train_is_refused(losses):
    with pytest.raises(te_ops.Error, match="qat should lower its loss"):
        compare.check_trains("qat", losses)


def test_contenders_start_alike_and_are_compared_the_right_way_up(monkeypatch):
    monkeypatch.setattr(machine, "keep_freed_memory", lambda: True)

    def network():
        pool = nn.AdaptiveAvgPool2d(1), nn.Flatten()
        return nn.Sequential(networks.conv_bn(3, 10, 3, relu=True), *pool)

    case = compare.Case(network, networks.prepare_qat, "channels_last", batch=4, size=6)
    results = compare.measure(case, ["float", "float_accelerated", "qat", "qat_accelerated"], 1)
    assert [result["quantisers"] for result in results.values()] == [0, 0, 2, 2]
    for name in "float", "qat":
        ours = results[f"{name}_accelerated"]
        assert ours["losses"] == pytest.approx(results[name]["losses"], rel=1e-3)

    for result, seconds in zip(results.values(), (4, 2, 15, 5), strict=True):
        result["step"]["seconds"] = seconds
    assert {name: ratio.get("step") for name, ratio in compare.ratios(results).items()} == {
        "qat_speedup_over_stock": 3,
        "qat_time_over_float": 1.25,
        "float_speedup": 2,
        "qat_saved_over_float": None,
    }
