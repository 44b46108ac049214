"""How many launches a kernel takes, and the direction of its passes."""

from dataclasses import replace

import numpy as np
import pytest

from te_ops import Spec
from te_ops.lang import te, topi
from te_ops.ops._norm.layer import batch_norm_training
from tests.schedules.cuda.harness import SMALL, Built, assert_same, integers

UNFUSED = replace(SMALL, cached_bytes=0)
X, W = integers((600, 24)), integers((24,), seed=1)


@pytest.mark.parametrize("order", [None, (0, 2, 3, 1)], ids=["NCHW", "NHWC"])
def test_batch_norm_takes_three_and_updates_its_state_in_place(order):
    x, vector = Spec((32, 64, 28, 28), "float32", order=order), Spec((64,), "float32")
    state = vector, vector, Spec((), "int64"), Spec((), "float64")
    attributes = {"epsilon": 1e-5, "skip_nonfinite": False}
    built = Built(batch_norm_training, x, vector, vector, *state, attributes=attributes)
    assert len(built.launches) == 3
    assert built.code.in_place >= {(3, 3), (4, 4), (5, 5)}


def test_a_counter_joins_a_later_launch_and_the_second_pass_runs_backwards(needs_device):
    def function(x, count):
        return x - topi.sum(x, axis=0, keepdims=True), count + 1

    built = Built(function, X, np.array(7), config=UNFUSED)
    assert len(built.launches) == 3 and "backwards" in built.explanation
    for overwriting in ({}, {0: 0, 1: 1}):
        assert_same(built(X, np.array(7), overwriting=overwriting), (X - X.sum(0), np.array(8)))
    assert built.code.in_place == {(0, 0), (1, 1)}


def costly(w):
    def element(i):
        value = w[i]
        for c in (3, 5, 7, 9, 11, 13):
            value = te.tanh(te.exp(value) / (value + c)) + value
        return value

    return te.compute(w.shape, element)


def test_a_table_that_is_read_through_a_window_stays_stored():
    def function(x, w):
        table = costly(w)
        return te.compute(x.shape, lambda i, j: x[i, j] * table[i + j]), topi.sum(table)

    built = Built(function, Spec((2048, 2048), "float32"), Spec((4095,), "float32"))
    assert "expf" not in built.source.rpartition("__global__")[2]


def test_a_table_beside_a_new_state_stays_stored():
    def function(x, state):
        table = costly(state)
        return state * 0.9 + table, x * table

    built = Built(function, Spec((512, 64), "float32"), Spec((64,), "float32"))
    assert (0, 1) in built.code.in_place
