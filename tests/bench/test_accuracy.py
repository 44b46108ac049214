import math

import numpy as np
import pytest

from te_ops._bench.accuracy import judge_peer, relative_error
from te_ops._spec import numpy_dtype
from te_ops.ops._core.record import RECORDS
from te_ops.ops._core.samples import Case


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_relative_error_spans_all_blocks(dtype):
    expected = np.ones(250_000, numpy_dtype(dtype))
    output = expected.copy()
    output[-1] = 6
    assert relative_error(output, expected) == pytest.approx(5 / 500)


@pytest.mark.parametrize(
    ("output", "expected", "error"),
    [
        ([np.nan, np.inf, 1.0], [np.nan, np.inf, 1.0], 0),
        ([np.nan, 1.0], [1.0, 1.0], math.inf),
        ([1.0, 1.0], [np.nan, 1.0], math.inf),
        ([-np.inf], [np.inf], math.inf),
        ([0.0], [0.0], 0),
        ([1.0], [0.0], math.inf),
        ([1000, 1], [1000, 2], math.inf),
        ([], [], 0),
    ],
)
def test_relative_error_of_special_values(output, expected, error):
    assert relative_error(np.array(output), np.array(expected)) == error


def test_a_careless_peer_is_a_rival_and_a_wrong_one_is_not():
    x = np.linspace(0, 1, 1000, dtype=np.float32)

    def status(output):
        return judge_peer(RECORDS["relu"], Case(x), (output,), (x,))["status"]

    assert status(x * 1.001) == "ok"
    assert status(x * 1.1) == "wrong"
    assert status(x.astype(np.float64)) == "wrong"
    assert status(x[:-1]) == "wrong"


def test_top_k_may_name_any_of_equal_entries():
    case, values = Case(np.float32([5, 1, 5, 9]), k=2), np.float32([9, 5])

    def status(indices):
        expected = values, np.int32([3, 0])
        return judge_peer(RECORDS["top_k"], case, (values, np.int32(indices)), expected)["status"]

    assert status([3, 2]) == "ok"
    assert status([3, 1]) == "wrong"
