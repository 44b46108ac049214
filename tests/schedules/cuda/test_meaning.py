"""An op means on CUDA what it means on the CPU, so the CPU's tests of that run here too."""

import math

import numpy as np
import pytest
from tvm import topi

from te_ops.lang import const
from tests.programs.trials import TRIALS
from tests.schedules import test_arithmetic as cpu
from tests.schedules.cuda.harness import Built, check

pytestmark = [pytest.mark.usefixtures("needs_device"), cpu.pytestmark]

CASES = [
    *((cpu.test_floats, dtype, None) for dtype in [*cpu.HALVES, np.float32, np.float64]),
    *((cpu.test_a_cast_to_16_bits_rounds_to_even, half, None) for half in cpu.HALVES),
    *((cpu.test_16_bit_sums_accumulate_in_float32, half) for half in cpu.HALVES),
    *((cpu.test_extremes_pass_nan_and_infinity, dtype) for dtype in [np.float16, np.float32]),
    *(
        (cpu.test_integers_wrap_and_never_trap, dtype)
        for dtype in ["int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"]
    ),
    (cpu.test_float64_to_float16_rounds_once,),
    (cpu.test_a_float_becomes_an_integer_by_truncation_and_wraps,),
    (cpu.test_booleans,),
    *((cpu.test_an_integer_beside_a_tie_rounds_to_bfloat16_once, d) for d in ["int32", "int64"]),
]


def name(case):
    return "-".join(getattr(part, "__name__", part) for part in case if part)


@pytest.mark.parametrize("case", CASES, ids=name)
def test_as_on_the_cpu(case, monkeypatch):
    monkeypatch.setattr(cpu, "check", lambda *arguments, target=None: check(*arguments))
    test, *arguments = case
    test(*arguments)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_constants_keep_every_bit(dtype):
    limits = np.finfo(dtype)
    numbers = [1 / 3, -0.0, 1e-20, limits.smallest_subnormal, limits.max, -math.inf]
    one = np.ones(1, dtype)
    results = Built(lambda x: [x * const(float(n), dtype) for n in numbers], one)(one)
    assert np.concatenate(results).tobytes() == np.array(numbers, dtype).tobytes()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_library_functions(dtype):
    references = {
        **{n: getattr(np, n) for n in ("exp", "log", "log2", "tanh", "sin", "floor", "sqrt")},
        "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
        "rsqrt": lambda x: 1 / np.sqrt(x),
        "erf": np.vectorize(math.erf),
    }
    x = np.linspace(0.1, 9, 50, dtype=dtype)
    results = Built(lambda x: [getattr(topi, n)(x) for n in references], x)(x)
    for result, reference in zip(results, references.values(), strict=True):
        np.testing.assert_allclose(result, reference(x.astype("float64")), 4 * np.finfo(dtype).eps)


@pytest.mark.parametrize("seed", range(6))
def test_random_programs_compute_what_numpy_does(seed):
    TRIALS["cuda"].run(seed)


def test_random_programs_have_pytorchs_gradients():
    TRIALS["cuda-gradients"].run(0)


def test_one_kernel_of_a_random_program_serves_other_sizes():
    tally = TRIALS["cuda-dynamic"].run(0)
    assert tally["kernels run at other sizes"] >= 5 and not tally["fell back to fixed kernels"]
