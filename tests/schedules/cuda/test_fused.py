"""Several nests in one launch."""

import numpy as np
import pytest
from tvm import topi

from te_ops import Spec, ops
from te_ops.schedules.cuda.config import CONFIGS, DEFAULT
from tests.schedules.cuda.harness import SMALL, Built, assert_same, check, integers

pytestmark = pytest.mark.usefixtures("needs_device")


@pytest.mark.parametrize(("shape", "axes"), [((131, 301), (1,)), ((9, 68, 49), (0, 2))])
def test_passes_over_the_same_slices_share_a_launch(shape, axes):
    def function(x):
        centred = x - topi.max(x, axes, True)
        return (centred * topi.sum(centred, axes, True),)

    x = integers(shape)
    centred = x - x.max(axes, keepdims=True)
    expected = (centred * centred.sum(axes, keepdims=True),)
    built = check(function, expected, x)
    assert len(built.launches) == 1 and built.launches[0].grid[0] > 1
    assert built.code.program.alignments == (16, 16)
    assert built.code.in_place == {(0, 0)}
    assert_same(built(x, overwriting={0: 0}), expected)
    assert len(Built(function, x, config=CONFIGS["unfused"]).launches) > 2


def test_an_output_may_not_overwrite_what_another_block_still_needs():
    def function(x, y):
        mixed = x + topi.flip(y, 0)
        return (x - topi.max(mixed, 1, True),)

    x, y = integers((131, 301)), integers((131, 301), seed=1)
    built = check(function, (x - (x + y[::-1]).max(1, keepdims=True),), x, y)
    assert len(built.launches) == 1
    assert built.code.in_place == {(0, 0)}


@pytest.mark.parametrize(
    ("shape", "axes", "launches"), [((3_001, 4), (0,), 2), ((7, 37, 100), (0, 2), 1)]
)
def test_small_steps_join_the_launch_that_finishes_their_sums(shape, axes, launches):
    def function(x):
        total = topi.sum(x, axes)
        return total * total + topi.max(x, axes), total

    x = integers(shape)
    total = x.sum(axes)
    built = check(function, (total * total + x.max(axes), total), x, config=SMALL)
    assert len(built.launches) == launches


def test_a_step_that_reads_other_slices_waits_for_the_next_launch():
    def function(x):
        total = topi.sum(x, 1)
        return (total - topi.flip(total),)

    x = integers((37, 500))
    built = check(function, (x.sum(1) - x.sum(1)[::-1],), x, config=SMALL)
    assert len(built.launches) == 2


def test_rows_too_long_for_the_caches_are_swept_by_the_whole_gpu():
    built = Built(lambda x: topi.nn.softmax(x), Spec((8, 1_000_000), "float32"))
    assert "pass 3" in built.explanation


@pytest.mark.parametrize(("rows", "launches"), [(1_000, 1), (1_000_000, 2)])
def test_a_table_gets_a_launch_only_if_it_saves_more(rows, launches):
    specs = Spec((rows, 64), "float32"), Spec((64,), "float32")
    built = Built(lambda x, v: x * topi.rsqrt(v), *specs, config=DEFAULT)
    assert len(built.launches) == launches


def test_training_batch_norm_takes_four_launches():
    vectors = [np.ones(256, "float32")] * 4
    built = Built(
        ops.fused_batch_norm,
        Spec((32, 56, 56, 256), "float16"),
        *vectors,
        attributes={"layout": "NHWC"},
    )
    assert len(built.launches) <= 4
