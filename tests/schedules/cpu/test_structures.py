"""The configurations that change which nests there are, which no default reaches."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from tvm import topi

import te_ops
from te_ops import Spec
from te_ops._runtime import devices
from te_ops.schedules.cpu.config import DEFAULT
from tests.programs.cpu import Cpu
from tests.symbolic.kernels import Variant


def sums_beside_a_result(xp, x, y, z):
    scaled = x * 3
    return xp.sum(scaled * y, 0), xp.sum(scaled * z, 0), scaled + y, x - y, z + 1


def centre(xp, x, y, z):
    total = x * 2 + y
    return (total - xp.max(total, 0) * xp.min(z, 0),)


def integers(*shape):
    return list(np.random.default_rng(0).integers(-5, 6, (3, *shape)).astype("float32"))


def as_op(function):
    return te_ops.op(lambda x, y, z: function(topi, x, y, z))


@pytest.mark.parametrize(
    ("function", "choices", "expected"),
    [
        (sums_beside_a_result, {"fission": True, "block": 0}, "pass 4"),
        (sums_beside_a_result, {"fission": True, "block_run": 256, "keep": 1}, "keeping"),
        (centre, {"block_run": 256, "keep": 1}, "keeping 1 value"),
        (centre, {"block_run": 256, "hoist": False}, "in cache, 4 block(s)"),
    ],
)
def test_each_structure_gives_the_same_results(function, choices, expected):
    arrays, op = integers(211, 203), as_op(function)
    built = Cpu(choices=choices).build(op, arrays)
    assert expected in built.explanation
    results = te_ops.Kernel(devices.load(built))(*arrays)
    for result, wanted in zip(results, function(np, *arrays), strict=True):
        assert_array_equal(result, wanted)


def test_after_fission_an_output_may_still_overwrite_what_it_is_computed_from():
    built = Cpu(choices={"fission": True}).build(as_op(sums_beside_a_result), integers(211, 203))
    assert {(2, 0), (2, 1), (3, 0), (3, 1), (4, 2)} <= built.in_place


def test_blocks_by_their_runs_serve_any_extents():
    config = replace(DEFAULT, block_run=256, keep=1)
    specs = [Spec(("n", "c"), "float32")] * 3
    made = Variant(as_op(centre), specs, {"n": 2048, "c": 256}, config=config)
    assert "in cache" in made.artifact.explanation
    for n, c in ((2, 2), (1203, 150), (3, 9001)):
        arrays = integers(n, c)
        assert_array_equal(made.at(n=n, c=c)(*arrays), centre(np, *arrays))
