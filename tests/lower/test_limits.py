"""Large graphs cost in proportion to their size, and those past the limits are refused."""

import functools
import re
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from tvm import te, topi

import te_ops
from te_ops._frontend import limits
from te_ops._ir.nest import Nest
from te_ops._pipeline.trace import trace
from te_ops.schedules.cpu import entry
from te_ops.schedules.cpu import scheduler as cpu
from te_ops.schedules.cpu.machine import Machine
from te_ops.schedules.cuda import scheduler as cuda
from te_ops.schedules.cuda.config import DEFAULT

X = np.random.default_rng(0).integers(-9, 10, (30, 14)).astype("float32")


def shuffled(x, library=topi):
    return library.reshape(library.transpose(x), x.shape)


LINKS = {
    "chain": lambda x: x + 1.0,
    "chain of reductions": lambda x: x - topi.sum(x, 1, True),
    "chain of reshapes": lambda x: shuffled(x) + 1.0,
    "diamonds": lambda x: topi.maximum(x + 1.0, x - 1.0),
    "diamonds of reductions": lambda x: (x - topi.max(x, 1, True)) + topi.sum(x, 0, True),
    "diamonds of reshapes": lambda x: shuffled(x) + topi.flip(x, 0),
}


def repeated(link, count):
    return te_ops.op(lambda x: functools.reduce(lambda x, _: link(x), range(count), x))


def calls_made(function):
    """A measure of the compiler's work that no other process disturbs."""
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += 1

    before = sys.gettrace()
    sys.settrace(count)
    try:
        function()
    finally:
        sys.settrace(before)
    return calls


def graph_of(op, count=1, shape=X.shape):
    return trace(op._definition, [te_ops.Spec(shape, "float32")] * count, {}).graph


def size_of(graph):
    """What the code generators will be given: operations, and the quotients in their indices."""
    nodes = [node for stage in graph.stages for node in stage.nodes]
    return len(nodes) + sum(1 for node in nodes for _ in node.index.quotients())


@pytest.mark.parametrize("gradient", [False, True], ids=["forward", "gradient"])
@pytest.mark.parametrize("link", LINKS)
def test_code_grows_in_proportion(link, gradient):
    def size(count):
        op = repeated(LINKS[link], count)
        return size_of(graph_of(te_ops.vjp(op), 2) if gradient else graph_of(op))

    # Quadratic growth would make it four times the size.
    assert size(40) < 3 * size(20)


def test_planning_takes_work_in_proportion():
    def work(count):
        op = repeated(LINKS["chain of reductions"], count)
        graph = graph_of(op, shape=(300, 350))
        on_cpu = calls_made(lambda: cpu.schedule(cpu.fused_stages(graph), Machine(8, False, False)))
        on_gpu = calls_made(lambda: cuda.schedule(graph, cuda.fused_stages(graph), DEFAULT))
        return np.array([on_cpu, on_gpu])

    assert np.all(work(240) < 2.6 * work(120))


def test_a_concatenation_takes_work_in_proportion():
    op = te_ops.op(lambda *pieces: topi.concatenate(pieces, 0))
    assert calls_made(lambda: graph_of(op, 120)) < 2.2 * calls_made(lambda: graph_of(op, 60))


def test_no_loop_body_grows_with_the_chain():
    stages = graph_of(repeated(LINKS["chain"], 1000)).stages
    assert all(isinstance(stage, Nest) and len(stage.nodes) < 300 for stage in stages)
    assert len(stages) <= 4


def test_a_gradient_recomputes_a_long_chain_only_a_few_times():
    forward = repeated(lambda x: topi.maximum(x * 1.5, 0.25), 150)
    assert size_of(graph_of(te_ops.vjp(forward), 2)) < 8 * size_of(graph_of(forward))


def test_a_long_chain_and_a_deep_diamond():
    assert_array_equal(repeated(LINKS["chain"], 1000)(X), X + 1000)
    assert_array_equal(repeated(LINKS["diamonds"], 40)(X), X + 40)
    assert_array_equal(te_ops.vjp(repeated(LINKS["diamonds"], 40))(X, X)[0], X)


def test_a_long_kernel_stores_tensors_and_is_split_into_functions(monkeypatch):
    def run(x, library):
        for _ in range(9):
            x = shuffled(x, library) + 1.0
        for _ in range(20):
            x = x - library.max(x, 1, keepdims=True) + 1.0
        return x

    monkeypatch.setattr(entry, "_STEPS_IN_A_FUNCTION", 8)
    kernel = te_ops.op(lambda x: run(x, topi)).compile(X)
    assert_array_equal(kernel(X), run(X, np))
    assert re.search(r"^define .*@te_ops_stage1\(", kernel.source(), re.MULTILINE)


def nested(depth):
    def element(x, i, j):
        return functools.reduce(lambda total, _: total + x[i, j], range(depth), x[i, j])

    return te_ops.op(lambda x: te.compute(x.shape, lambda i, j: element(x, i, j)))


def test_an_expression_may_be_deeper_than_pythons_stack():
    assert_array_equal(nested(600)(X), X * 601)
    assert_array_equal(nested(600)(X.astype("int32")), X * 601)


def test_the_highest_rank():
    x = np.arange(2**8, dtype="float32").reshape([2, *[1] * 7] * 8)
    total = te_ops.op(lambda x: topi.sum(topi.transpose(x) * 2.0, 7))(x)
    assert_array_equal(total, (x.T * 2).sum(7))
    with pytest.raises(te_ops.Error, match=r"65 axes, and the limit is 64"):
        te_ops.op(lambda x: topi.sum(topi.expand_dims(x, 0), 0))(x)


def test_too_deep_an_expression_is_refused():
    with pytest.raises(te_ops.Error, match="nested deeper, and the limit is 2,000"):
        nested(limits.MAX_NESTING + 1)(X)


def test_too_many_stages_are_refused_before_differentiating(monkeypatch):
    monkeypatch.setattr(limits, "MAX_STAGES", 100)
    wide = te_ops.op(lambda x: [x + float(k) for k in range(1, 102)])
    with pytest.raises(te_ops.Error, match="101 stages, and the limit is 100"):
        wide(X)
    with pytest.raises(te_ops.Error, match="101 stages, and the limit is 100"):
        te_ops.grad(wide)(X)


def test_a_chain_that_tvm_cannot_free_is_refused_without_a_crash(python):
    printed = python("""
        import gc, te_ops

        @te_ops.op
        def endless(x):
            for _ in range(70_000):
                x = x + 1.0
            return x

        try:
            endless(1.0)
        except te_ops.Error as error:
            print(error)
        gc.collect()
    """)
    assert printed.startswith("endless: it has a chain of 70,000 stages, and the limit is 10,000")
