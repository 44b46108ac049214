"""Every op of the catalogue, and a seeded sample of random programs, on AArch64.

This is the share that CI has time to emulate. `everywhere.py` and the campaign go further.
"""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from tvm import topi

import te_ops
from te_ops.ops._core.samples import Workload
from tests.arm import emulator
from tests.ops.quantize import test_abs_max, test_min_max
from tests.ops.test_catalogue import NARROW, WIDE, assert_right_on, every_op
from tests.programs.trials import TRIALS

WORKLOADS = {
    "neoverse-v2": Workload(WIDE, "NHWC", "float32"),
    "neoverse-n1": Workload(NARROW, "NCHW", "float16"),
    "generic": Workload(NARROW, "NHWC", "bfloat16"),
}


@every_op
@pytest.mark.parametrize("cpu", WORKLOADS)
def test_matches_its_reference(record, cpu):
    with emulator.running_on(cpu):
        assert_right_on(record, WORKLOADS[cpu])


def test_quantisers_are_exact_on_near_ties():
    """Every AArch64 CPU can fuse a multiplication and an addition, which would move these."""
    with emulator.running_on("generic"):
        test_abs_max.test_exact_on_near_ties(round_type=1)
        test_min_max.test_exact_on_near_ties(num_bits=8, narrow_range=False)


@pytest.mark.parametrize("seed", range(8))
def test_random_programs_compute_what_numpy_does(seed):
    TRIALS["arm"].run(seed)


def test_random_programs_have_pytorchs_gradients():
    TRIALS["arm-gradients"].run(0)


def test_a_select_that_looks_like_a_maximum_drops_a_signalling_nan():
    x = np.full(64, 0x7FA00000, "uint32").view("float32")
    op = te_ops.op(lambda x: (topi.where(x > 2, x, 2.0), topi.where(x < 2, x, 2.0)))
    with emulator.running_on("generic"):
        assert_array_equal(op(x), np.full((2, 64), 2))
