import math

import numpy as np
import pytest
from tvm import te, tirx, topi

import te_ops
from te_ops import lang
from tests.targets import TARGETS, target_name

REFERENCES = {"exp": np.exp, "log": np.log, "tanh": np.tanh, "erf": np.vectorize(math.erf)}
REFERENCES |= {"log1p": np.log1p, "expm1": np.expm1, "sin": np.sin, "cos": np.cos}
SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, 88.72, 88.73, -87.4, -103.9, -104.1, 1e-45]
#: Among the float32s that are nearest to a multiple of π/2.
SPECIAL += [np.pi, 252.89821, 2.1999385e10, 7.729179e28]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("target", TARGETS, ids=target_name)
@pytest.mark.parametrize("name", REFERENCES)
def test_float32_functions_are_within_three_units_in_the_last_place(name, target):
    every_exponent = np.arange(0, 2**32, 40_009, dtype="int64").astype("uint32").view("float32")
    x = np.concatenate([every_exponent, np.linspace(-5, 5, 100_001), SPECIAL]).astype("float32")
    function = lang.expm1 if name == "expm1" else getattr(tirx, name)
    op = te_ops.op(lambda x: te.compute(x.shape, lambda i: function(x[i])))
    kernel = op.compile(x, target=target)
    assert "slow" not in kernel.explain()
    assert_within_three_units(kernel(x), REFERENCES[name](x.astype("float64")))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("target", TARGETS, ids=target_name)
def test_powers_have_numpys_special_cases_and_are_exact_where_they_can_be(target):
    sizes = [0, 1e-45, 0.5, 1 - 2**-24, 1, 1.5, 2, 3, 2**23 + 1, 2**24, 2**31, 3e38, np.inf, np.nan]
    special = np.meshgrid(*[[sign * size for size in sizes for sign in (1.0, -1.0)]] * 2)
    x = np.arange(1, 2**31, 40_009, dtype="uint32").view("float32")
    spread = x, np.random.default_rng(0).uniform(-152, 130, len(x)) / np.log2(x)
    exact = [(2, k) for k in range(-150, 128)] + [(b, k) for b in range(-8, 11) for k in range(8)]
    pairs = np.hstack([np.transpose(exact), np.reshape(special, (2, -1)), spread])
    x, y = np.ascontiguousarray(pairs, "float32")
    kernel = te_ops.op(lambda x, y: x**y).compile(x, y, target=target)
    assert "slow" not in kernel.explain()

    actual, expected = kernel(x, y), x.astype("float64") ** y
    assert_within_three_units(actual, expected)
    np.testing.assert_array_equal(actual[: len(exact)], expected[: len(exact)].astype("float32"))


def assert_within_three_units(actual, exact):
    rounded = exact.astype("float32")
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    assert (np.abs(actual - exact) / np.spacing(np.abs(rounded)))[finite].max() <= 3
    assert (np.signbit(actual) == np.signbit(rounded))[finite].all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("target", TARGETS, ids=target_name)
def test_sigmoid_is_within_three_units_and_reaches_0_and_1(target):
    x = np.concatenate([np.linspace(-88.7, 30, 200_001), [-1e30, -np.inf, np.inf, np.nan]])
    x = x.astype("float32")
    actual = te_ops.op(lambda x: topi.sigmoid(x)).compile(x, target=target)(x)
    exact = 1 / (1 + np.exp(-x[:-4].astype("float64")))
    assert (np.abs(actual[:-4] - exact) / np.spacing(exact.astype("float32"))).max() <= 3
    np.testing.assert_array_equal(actual[-4:], [0, 0, 1, np.nan])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_library_functions(dtype):
    def function(x):
        return topi.sigmoid(x), topi.sin(x), topi.power(x, x), topi.power(x, 3.0), topi.rsqrt(x)

    x = np.linspace(0.1, 4, 37, dtype=dtype)
    expected = 1 / (1 + np.exp(-x)), np.sin(x), x**x, x**3, 1 / np.sqrt(x)
    np.testing.assert_allclose(te_ops.op(function)(x), expected, rtol=8 * np.finfo(dtype).eps)
