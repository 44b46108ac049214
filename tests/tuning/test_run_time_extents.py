"""Tuning the kernel that serves any size."""

import random
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import te_ops
from te_ops import Spec
from te_ops._runtime import records
from te_ops._runtime.cpu import host
from te_ops._runtime.domain import Domain
from te_ops._runtime.target import HOST
from te_ops._symbolic.assumptions import Condition
from te_ops._symbolic.size import symbol
from te_ops._tuning import extents
from te_ops.lang import topi
from te_ops.schedules.cpu.config import DEFAULT, OPTIONS
from tests.symbolic.kernels import Variant
from tests.tuning.support import FIXTURES, PATIENT, calling, emitting, keys_of, stored, triple

ROWS = Spec(("n", 512), "float32")


def column_sums(x):
    return x + x, topi.sum(x, axis=0)


def integers(*shape):
    return np.random.default_rng(0).integers(-5, 6, shape).astype("float32")


def calling_where(is_chosen, function, *arguments):
    """A step that calls libc in the calls for which `is_chosen(n)`."""
    from tvm import tirx

    call = tirx.Evaluate(tirx.call_extern("int32", function, *arguments))
    return emitting(lambda b: tirx.IfThenElse(is_chosen(b.size(symbol("n"))), call, None))


def test_the_winner_serves_any_name_and_direct_calls(rig):
    rig(lambda steps: steps if steps[0].tuned else [*steps, calling("usleep", 20_000)])
    op = te_ops.op(column_sums)
    report = te_ops.tune(op, ROWS, trials=1, timeout=PATIENT)
    assert not report.failures and report.best_seconds < report.default_seconds
    assert "was timed at n = 256" in str(report)
    (verdict,) = stored("verdict")
    tuned = f"tuned configuration ({records.describe(verdict.config)})"
    assert tuned in op.compile(Spec(("rows", 512), "float32")).explain()

    for length in (2, 3, 301, 1, 1000):
        x = integers(length, 512)
        doubled, sums = op(x)
        assert_array_equal(doubled, 2 * x)
        assert_array_equal(sums, x.sum(0))
    ((variant,),) = op._memory.variants.values()
    assert tuned in variant.executable().artifact.explanation


def test_a_candidate_must_hold_at_other_extents(rig, one_at_a_time):
    faults = [
        lambda steps: [*steps, calling_where(lambda n: n < 20, "abort")],
        lambda steps: [*steps, calling_where(lambda n: n > 1000, "usleep", 200_000)],
        lambda steps: [] if symbol("n") % 2 else steps,
    ]

    def change(steps):
        if not any(step.tuned for step in steps):
            return [*steps, calling("usleep", 20_000)]
        return faults[len(stored("trial"))](steps)

    rig(change)
    report = te_ops.tune(triple, ROWS, trials=3, timeout=PATIENT)
    crashed, declined, slow = sorted(failure.split(": ", 1)[1] for failure in report.failures)
    assert crashed.startswith("crashed") and crashed.endswith("at n = 17")
    assert declined.startswith("failed: it is right only where")
    assert slow.startswith("slow") and slow.endswith("at n = 4097")
    assert report.trials == 3
    assert [verdict.config for verdict in stored("verdict")] == [{}]


def test_an_extent_that_the_op_fixes_is_refused():
    op = te_ops.op(lambda x: x * float(int(x.shape[0])))
    with pytest.raises(te_ops.Error, match=r"a kernel for each value of n.*give n as a number"):
        te_ops.tune(op, ROWS)


def test_stored_records_name_the_same_group(te_ops_command, monkeypatch):
    te_ops_command("tuning", "import", FIXTURES / "records_v1_run_time_extents.jsonl")
    monkeypatch.setattr(host, "identity", lambda: "Linux x86_64 AuthenticAMD 25 1")
    monkeypatch.setenv("TE_OPS_NUM_THREADS", "2")
    keys = keys_of(te_ops.op(column_sums), Spec(("n", "c"), "float32"))
    (verdict,) = stored("verdict")
    assert records.winners(keys, HOST) == {verdict.group: verdict.config}


def test_a_key_has_the_pattern_and_not_the_names():
    op = te_ops.op(lambda x: topi.sum(x, axis=(0, 2)))

    def keys(*shape):
        return keys_of(op, Spec(shape, "float32"))

    assert keys("a", "b", "c") == keys("z", "y", "x")
    assert keys("a", "b", "c") != keys("a", 8, "c") != keys("a", 16, "c")


def test_extents_stay_in_the_domain_and_in_memory():
    n = symbol("n")
    even = Domain((ROWS,), (Condition(n % 2, "=="), Condition(1000 - n, ">=")))
    assert extents.usual(even, {"n": 2048}, {"n": 48}) == {"n": 48}
    assert extents.others(even, {"n": 48}) == [{"n": 6}, {"n": 768}]
    names = dict.fromkeys("abcde", 128)
    usual = extents.usual(Domain((Spec(names, "float32"),)), names, names)
    assert np.prod([*usual.values()]) == 16 << 20


@pytest.mark.parametrize("seed", range(2))
def test_any_combination_of_options_is_right(seed):
    draw = random.Random(seed)
    config = replace(DEFAULT, **{name: draw.choice(values) for name, values in OPTIONS.items()})
    op = te_ops.op(lambda x: (topi.sum(x, axis=0), x - topi.max(x, axis=1, keepdims=True)))
    made = Variant(op, [Spec(("n", "c"), "float32")], {"n": 2048, "c": 256}, config=config)
    for n, c in ((1, 1), (3, 17), (1203, 150), (2, 9001)):
        x = integers(n, c)
        sums, centred = made.at(n=n, c=c)(x)
        assert_array_equal(sums, x.sum(0))
        assert_array_equal(centred, x - x.max(1, keepdims=True))
