"""Whole runs of `te_ops.tune` on the CPU, with real workers."""

import os
import re
import sys
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import te_ops
from te_ops import Spec, ops
from te_ops._runtime import cache, records
from te_ops._tuning import budget, builder, measure
from te_ops._tuning import trials as _trials
from te_ops._tuning.jobs import Job
from te_ops._tuning.report import NOT_REACHED, KernelReport, Report
from tests.tuning.support import (
    PATIENT,
    X,
    calling,
    keys_of,
    plant,
    some_change,
    stored,
    triple,
    two_groups,
)


def test_each_group_gets_a_winner_which_this_process_then_uses(slow_default, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("FORCE_COLOR", "1")
    y, children = X[:50].copy(), psutil.Process().children()
    two_groups(X, y)
    assert "tuned" not in two_groups.compile(X, y).explain()

    report = te_ops.tune(two_groups, X, y, trials=4, timeout=PATIENT)

    assert report.trials == len(stored("trial")) == 4
    assert len({trial.code for trial in stored("trial")}) == 4
    assert 0 < report.best_seconds < report.default_seconds / 2
    assert len({verdict.group for verdict in stored("verdict") if verdict.config}) == 2
    explanation = two_groups.compile(X, y).explain()
    for verdict in stored("verdict"):
        assert f"tuned configuration ({records.describe(verdict.config)})" in explanation
    tripled, sums = two_groups(X, y)
    assert_array_equal(tripled, 3 * X)
    assert_allclose(sums, y.sum(0), atol=1e-4)
    # Another op with one of those groups.
    assert "tuned configuration" in triple.compile(X).explain()
    assert "two_groups" in str(report) and "speedup" in str(report)
    assert "4 trials" in capsys.readouterr().err
    assert psutil.Process().children() == children


def test_later_processes_use_it_on_the_same_threads_only(slow_default, python, monkeypatch):
    monkeypatch.setenv("TE_OPS_NUM_THREADS", "3")
    spec = Spec((2, 6, 6, 8), "float32")
    report = te_ops.tune(ops.fused_bn_reduce, spec, trials=1, timeout=PATIENT)
    assert report.kernels[0].device.endswith("threads=3")
    code = """
        import os, sys, te_ops
        for threads in "31":
            os.environ["TE_OPS_NUM_THREADS"] = threads
            te_ops._jit.memory_cache.forget_all()
            kernel = te_ops.ops.fused_bn_reduce.compile(te_ops.Spec((2, 6, 6, 8), "float32"))
            print("tuned configuration" in kernel.explain())
        print("tvm" in sys.modules)
    """
    assert python(code).split() == ["True", "False", "False"]

    cache.clear()
    monkeypatch.setenv("TE_OPS_CACHE_MAX_MB", "0")
    te_ops._jit.memory_cache.forget_all()
    assert "tuned configuration" in ops.fused_bn_reduce.compile(spec).explain()


def test_bad_candidates_are_dropped_and_the_run_goes_on(rig, one_at_a_time, monkeypatch):
    faults = [
        lambda steps: os.abort(),  # in the compiler
        lambda steps: [calling("abort")],
        lambda steps: [calling("sleep", 1000)],
        lambda steps: [],  # Fast, and leaves the right result from the run before.
    ]

    def change(steps):
        if not any(step.tuned for step in steps):
            return [*steps, calling("usleep", 3000)]
        number = len(stored("trial"))
        return faults[number](steps) if number < len(faults) else steps

    def limit(measurer, rounds):
        return 0.5 if len(stored("trial")) == 2 else PATIENT

    rig(change)
    monkeypatch.setattr("te_ops._tuning.measure.Measurer.run_limit", limit)
    report = te_ops.tune(triple, X, trials=5, timeout=PATIENT)

    causes = [trial.failure.partition(":")[0] for trial in stored("trial")]
    assert causes == ["crashed", "crashed", "hung", "wrong", ""]
    assert len(report.failures) == 4 and "Dropped" in str(report)
    assert [verdict.config for verdict in stored("verdict")] == [stored("trial")[-1].config]
    assert_array_equal(triple(X), 3 * X)


def test_a_budget_in_seconds_and_a_default_that_stays(rig, one_at_a_time, monkeypatch):
    rig(lambda steps: [*steps, *(calling("usleep", 3000) for step in steps if step.tuned)])
    # Each trial takes 1,000 seconds on this clock.
    clock = SimpleNamespace(monotonic=lambda: 1000 * len(stored("trial")))
    monkeypatch.setattr(budget, "time", clock)
    report = te_ops.tune(triple, X, seconds=3000, timeout=PATIENT)
    assert report.trials == 3
    assert report.best_seconds == report.default_seconds > 0
    assert "default configuration" in triple.compile(X).explain()


def test_a_spent_budget_ends_a_search_that_finds_no_new_code(monkeypatch):
    proposed = []

    def only_the_default(search):
        while True:
            proposed.append(search._features._space.default)
            yield proposed[-1]

    monkeypatch.setattr(_trials.Search, "points", only_the_default)
    assert te_ops.tune(triple, X, seconds=1e-3).trials == 0
    assert len(proposed) == _trials._FIRST_PROPOSALS


def test_a_model_has_its_forward_and_backward_kernels_tuned(slow_default):
    import torch

    import te_ops.torch

    x, wrapped = torch.tensor(X, requires_grad=True), te_ops.torch.wrap(triple)

    def step(x):
        (wrapped(x) * x).sum().backward()

    step(x)  # Its kernels are then in memory.
    report = te_ops.tune(step, x, trials=5, timeout=PATIENT)
    assert len(report.kernels) >= 2
    assert report.kernels[0].configuration != "default"
    assert report.trials == 5


def test_a_budget_goes_by_time_and_calls_rather_than_size(rig, monkeypatch):
    monkeypatch.setattr("te_ops._tuning.tune._LEAST_TRIALS", 1)
    large, slow, frequent = (np.resize(X, n) for n in (9000, 1000, 2000))

    def microseconds(steps):
        return 20_000 if steps[0].size == slow.size else 5000

    rig(lambda steps: [*steps, calling("usleep", microseconds(steps))])

    def step():
        for x in (large, slow, *[frequent] * 16):
            triple(x)

    report = te_ops.tune(step, trials=1, timeout=PATIENT)
    by_size = {int(re.search(r"\[(\d+)", k.kernel)[1]): k for k in report.kernels}
    assert (by_size[frequent.size]._calls, by_size[frequent.size].trials) == (16, 1)
    assert by_size[frequent.size]._share > by_size[slow.size]._share > by_size[large.size]._share
    assert f"{by_size[slow.size]._share:.1%}" in str(report)


def test_calls_are_counted_on_every_path_and_only_meanwhile():
    def step():
        kernel = triple.compile(X[:5])
        for _ in range(3):
            triple(X), triple(X), kernel(X[:5]), triple(X[:7], out=np.empty_like(X[:7]))

    step()
    assert {job.wanted.specs[0].shape[0]: job.calls for job in Job.used_by(step)} == {
        96: 6,
        5: 3,
        7: 3,
    }
    step()
    fast_paths = [path for some in triple._memory.fast_paths.values() for _, path in some]
    assert {path.__name__ for path in fast_paths} == {"fast_path"}


def test_inputs_are_the_users_own_or_else_the_records_samples():
    inputs = Job.of_op(triple, [X.T], None).input_sets()
    assert [bytes(blobs[0]) for blobs in inputs] == [X.tobytes()]

    shape = (2, 3, 5, 4)
    specs = [Spec(shape, "float32"), *[Spec((4,), "float32")] * 4]
    op = ops.batch_norm.bind(layout="NHWC", is_training=False)
    first = next(Job.of_op(op, specs, None).input_sets())
    variance = first[4].view("float32")
    assert variance.shape == (4,) and (variance >= 0.5).all()


@pytest.mark.parametrize("value", [0, 1, np.nan])
def test_arrays_of_one_value_are_the_last_resort(value):
    uniform = np.full_like(X, value)
    first, *_, last = Job.of_op(two_groups, [uniform, X], None).input_sets()
    assert len(np.unique(first[0].view("float32"))) > 100
    assert bytes(first[1]) == X.tobytes() and bytes(last[0]) == uniform.tobytes()


def test_a_timeout_that_is_too_short_loses_nothing(slow_default, monkeypatch):
    for name in ("cloudpickle", "psutil", "tornado"):  # Only TVM's RPC programs need the extra.
        monkeypatch.setitem(sys.modules, name, None)
    (key,) = keys_of(triple, X)
    winner = plant(key, some_change()).config
    monkeypatch.setattr(builder, "_LEAST_LIMIT", PATIENT)
    monkeypatch.setattr(measure, "_LEAST_RUN_LIMIT", PATIENT)

    hasty = te_ops.tune(triple, X, trials=1, timeout=np.float32(1e-6))
    assert "hung" in hasty.failures[0]
    assert [verdict.config for verdict in stored("verdict")] == [winner] * 2  # One for each kernel.

    patient = te_ops.tune(triple, X, trials=1, timeout=1e12)
    assert (patient.resumed, patient.failures) == (0, ())


def test_a_kernel_without_inputs_is_not_said_to_wait_for_another_run():
    kernels = (
        KernelReport("f(x: a) -> b", "cpu", configuration=c) for c in ("no inputs", NOT_REACHED)
    )
    assert "did not reach 1 kernel(s)" in str(Report(tuple(kernels)))


def test_made_up_inputs_suit_the_op_and_the_users_are_not_replaced():
    @te_ops.op
    def pick(x, positions):
        return te_ops.lang.te.compute(positions.shape, lambda i: x[positions[i]])

    # A position of 1 is out of bounds.
    specs = Spec((1,), "float32"), Spec((64,), "int32")
    assert te_ops.tune(pick, *specs, trials=1, timeout=PATIENT).default_seconds > 0
    with pytest.raises(te_ops.Error, match=r"pick: the default kernel does not run.*out of bounds"):
        te_ops.tune(pick, specs[0], np.arange(64, dtype="int32"), trials=1)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"seconds": 0}, "`seconds` must be a finite number above 0, got 0"),
        ({"seconds": float("nan")}, "`seconds` must be"),
        ({"seconds": "30"}, "`seconds` must be"),
        ({"trials": 2.5}, "`trials` must be a whole number"),
        ({"timeout": -1}, "`timeout` must be"),
        ({"key": "a"}, "`tracker` and `key` go together"),
        ({"tracker": "no port", "key": "a"}, '`tracker` must be "host:port"'),
        ({"tracker": "127.0.0.1:1", "key": "two words"}, "`key` must be one word"),
        ({"target": "tpu"}, "`target` must be"),
    ],
)
def test_bad_keywords(keywords, message):
    with pytest.raises(te_ops.Error, match=message):
        te_ops.tune(triple, X, **keywords)


def test_what_cannot_be_tuned(monkeypatch, tmp_path):
    with pytest.raises(te_ops.Error, match="expected an op, a model or a function, got str"):
        te_ops.tune("relu", X)
    with pytest.raises(te_ops.Error, match="or a function, got Kernel"):
        te_ops.tune(triple.compile(X), X)
    with pytest.raises(te_ops.Error, match="used no kernel"):
        te_ops.tune(np.sin, X)
    (tmp_path / "file").touch()
    monkeypatch.setenv("TE_OPS_TUNING_DIR", str(tmp_path / "file" / "records"))
    with pytest.raises(te_ops.Error, match="set TE_OPS_TUNING_DIR to a writable folder"):
        te_ops.tune(triple, X)
