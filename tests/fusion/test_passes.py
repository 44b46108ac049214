"""What fuses, read from `explain`."""

import re

import numpy as np
import pytest
from tvm import te, tirx, topi

from te_ops import Spec
from te_ops._lower.graph import read_graph
from te_ops._runtime.devices import parse_target
from tests.explanations import explain_graph

X = Spec((32, 56, 56, 64), "float32")
C = Spec((64,), "float32")


def graph_of(function, *specs):
    inputs = [te.placeholder([tirx.IntImm("int64", n) for n in s.shape], s.dtype) for s in specs]
    outputs = function(*inputs)
    return read_graph(
        list(zip(inputs, specs, strict=True)), outputs if isinstance(outputs, tuple) else [outputs]
    )


def explain(function, *specs):
    graph = graph_of(function, *specs)
    target = parse_target({"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "skylake-avx512"})
    names = [f"in{i}" for i in range(len(specs))], [f"out{i}" for i in range(len(graph.outputs))]
    return explain_graph(graph, target, *names)


def passes(text):
    return re.findall(r"^pass \d+: (.*)", text, re.MULTILINE)


def workspace(text):
    return int(re.search(r"workspace: (\d+)", text)[1])


def test_sibling_reductions_and_an_elementwise_output_share_a_pass():
    text = explain(lambda x: (topi.sum(x, (0, 1, 2)), topi.max(x * x, (0, 1, 2)), x + 1), X)
    assert len(passes(text)) == 1
    assert workspace(text) < 0.05 * np.prod(X.shape) * 4


@pytest.mark.parametrize("second", [(3,), None], ids=["rows", "everything"])
def test_reductions_over_different_axes_share_a_pass(second):
    assert len(passes(explain(lambda x: (topi.sum(x, (0, 1, 2)), topi.max(x, second)), X))) == 1


def test_a_transpose_costs_nothing():
    def through_nhwc(x):
        return topi.sum(topi.transpose(x, (0, 2, 3, 1)), (0, 1, 2))

    assert explain(through_nhwc, X) == explain(lambda x: topi.sum(x, (0, 2, 3)), X)


def test_channels_last_is_scheduled_as_nhwc():
    channels_last = Spec((32, 64, 56, 56), "float32", order=(0, 2, 3, 1))
    as_nchw = explain(lambda x: topi.sum(x, (0, 2, 3)), channels_last)
    assert as_nchw == explain(lambda x: topi.sum(x, (0, 1, 2)), X)


def test_a_reshape_of_a_permuted_array_needs_no_gather():
    def group_sums(x):
        return topi.sum(topi.reshape(x, (32, 8, 8 * 56 * 56)), 2)

    text = explain(group_sums, Spec((32, 64, 56, 56), "float32", order=(0, 2, 3, 1)))
    assert len(passes(text)) == 1 and "slow" not in text


def test_per_channel_work_leaves_the_big_loop_even_after_a_broadcast():
    text = explain(lambda x, v: x * topi.sin(topi.broadcast_to(v, x.shape)), X, C)
    assert "small step" in text and "slow" not in text


def test_softmax_stays_in_cache():
    (only,) = passes(explain(topi.nn.softmax, Spec((4096, 1000), "float32")))
    assert only.startswith("in cache")


def test_a_sum_waits_for_the_pass_that_reads_its_data_anyway():
    def sums(x, dy):
        centred = x - topi.sum(x, (0, 1, 2))
        return topi.sum(dy, (0, 1, 2)), topi.sum(dy * centred, (0, 1, 2))

    assert explain(sums, X, X).count("in1") == 1


def test_a_small_window_needs_no_temporary():
    def smoothed(x):
        return x - topi.nn.pool2d(x, (3, 3), (1, 1), (1, 1), (1, 1, 1, 1), "max", layout="NHWC")

    text = explain(smoothed, X)
    assert len(passes(text)) == 1 and workspace(text) == 0


def test_equal_sums_are_taken_once():
    graph = graph_of(lambda x: topi.sum(x, 0, keepdims=True) + topi.sum(x, 0), X)
    assert sum(bool(stage.reduced) for stage in graph.stages) == 1


def test_a_sum_of_sums_is_one_sum():
    nested = explain(lambda x: topi.sum(topi.sum(x, (2, 3)), 0), X)
    assert nested == explain(lambda x: topi.sum(x, (0, 2, 3)), X)


@pytest.mark.parametrize("shape", [(32, 7, 7, 2048), (8, 224, 224, 3), (32, 112, 112, 64)])
@pytest.mark.parametrize("nchw", [False, True])
def test_there_are_tasks_for_64_cores(shape, nchw):
    shape, axes = ((shape[0], shape[3], *shape[1:3]), (0, 2, 3)) if nchw else (shape, (0, 1, 2))
    for function in (lambda x: x + 1, lambda x: (topi.sum(x, axes), topi.sum(x * x, axes))):
        (only,) = passes(explain(function, Spec(shape, "float16")))
        assert int(re.search(r"(\d+) task", only)[1]) >= 64


def test_what_is_not_vectorised_is_named():
    text = explain(lambda x: topi.tan(topi.transpose(x)), Spec((500, 600), "float32"))
    assert "in0 is read one element at a time" in text
    assert "tan is a scalar library call" in text


def test_the_fingerprint_sees_the_maths_and_not_the_names():
    def fingerprint(factor, name):
        return graph_of(
            lambda v: te.compute(v.shape, lambda i: v[i] * factor, name), C
        ).fingerprint()

    assert fingerprint(2.0, "a") == fingerprint(2.0, "b") != fingerprint(3.0, "a")
