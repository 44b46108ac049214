"""Nests that reduce nothing, on sizes that no block or packet divides."""

from dataclasses import replace

import numpy as np
import pytest
from tvm import te, topi

from te_ops import Spec
from te_ops._runtime.cuda.program import Program
from te_ops.schedules.cuda.config import CONFIGS
from tests.cuda import emulator
from tests.schedules.cuda.harness import SMALL, Built, assert_same, check, integers

pytestmark = pytest.mark.usefixtures("needs_device")


@pytest.mark.parametrize(
    ("shape", "table", "dtype"),
    [
        ((10_007, 3), (3,), "float16"),
        ((997, 24), (24,), "bfloat16"),
        ((19, 8, 49), (8, 1), "float16"),
        ((7, 5, 404), (5, 1), "float32"),
        ((311, 37), (311, 1), "float64"),
        ((20_011,), (), "int8"),
    ],
)
def test_packets_whatever_the_channels(shape, table, dtype):
    x, scale = integers(shape, dtype), integers(table, dtype, seed=1)
    built = check(lambda x, s: (x * s + x,), (x * scale + x,), x, scale, config=SMALL)
    assert built.code.program.alignments[::2] == (16, 16)
    assert_same(built(x, scale, overwriting={0: 0}), (x * scale + x,))


def test_a_thread_loads_the_values_of_its_channels_once():
    built = Built(lambda x, s: x * s, Spec((400_000, 3), "float16"), Spec((3,), "float16"))
    assert "threads of 2 x 8 points" in built.explanation
    assert built.source.count("x1_p[") == 3


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_mixed_widths_in_every_configuration(config):
    def function(x, y):
        return topi.cast(x, "float32") + y, topi.greater(y, 0.0), topi.flip(x)

    x, y = integers((9_001,), "float16"), integers((9_001,), seed=1)
    check(function, (x + y, y > 0, x[::-1]), x, y, config=replace(config, blocks=1))


@pytest.mark.parametrize(("channels", "alignment"), [(3, 4), (8, 16)])
def test_a_pad_reads_packets_where_its_rows_allow(channels, alignment):
    x, before, after = integers((9, 31, channels)), (1, 1, 0), (0, 2, 0)
    padded = np.pad(x, list(zip(before, after, strict=True)))
    built = check(lambda x: (topi.nn.pad(x, before, after),), (padded,), x, config=SMALL)
    assert built.code.program.alignments == (alignment, 16)


@pytest.mark.parametrize(
    ("shape", "dtype", "alignment"),
    [
        ((3, 132, 76), "float32", 16),
        ((2, 72, 136), "float16", 16),
        ((2, 1004, 3), "float32", 16),
        ((2, 3, 1004), "float32", 16),
        ((3, 67, 45), "float32", 4),
    ],
)
def test_a_transposition_moves_packets_both_ways(shape, dtype, alignment):
    x = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
    built = check(lambda x: (topi.transpose(x, (0, 2, 1)),), (x.transpose(0, 2, 1),), x)
    assert "transposing" in built.explanation and "slow" not in built.explanation
    assert built.code.program.alignments == (alignment, alignment)


def test_an_index_out_of_bounds_traps_in_the_launch_that_uses_it(needs_emulator):
    x, positions = integers((50,)), integers((999,), "int32", 0, 49)
    built = check(
        lambda x, p: (te.compute(p.shape, lambda i: x[p[i]]),), (x[positions],), x, positions
    )
    assert len(built.launches) == 1
    assert "traps" in built.explanation and "x0 is read one element at a time" in built.explanation
    for wrong in (50, -1):
        positions[998] = wrong
        with pytest.raises(emulator.Fault, match="trap"):
            built(x, positions)


def test_nothing_is_launched_for_an_empty_array():
    assert not Built(lambda x: x + x, Spec((0, 5), "float32")).launches
    check(lambda x: (topi.sum(x, 0),), (np.zeros(5, "float32"),), np.zeros((0, 5), "float32"))


def test_indices_have_32_bits_while_they_fit():
    built = Built(lambda x, s: x * s, Spec((2**20, 2**10), "float32"), Spec((2**10,), "float32"))
    assert "int64_t" not in built.source.partition("__global__")[2]


def test_the_last_block_of_an_array_beyond_32_bits():
    rows = 2**32 + 100
    built = Built(lambda x, s: x * s, Spec((rows, 3), "float32"), Spec((3,), "float32"))
    (launch,) = built.launches
    # Only the last blocks run, on pointers that are moved back as if the arrays were whole.
    blocks, given = 6, 16_484
    start = 3 * (rows - given)
    head, brace, body = built.source.partition("y0_p) {")
    body = body.replace("blockIdx.x", f"(blockIdx.x + {launch.grid[0] - blocks}u)")
    source = f"{head}{brace} x0_p -= {start}; y0_p -= {start};{body}"
    x, scale = integers((given, 3)), np.float32([1, 10, 100])
    program = Program((replace(launch, grid=(blocks, 1, 1)),), (16, 4, 16), ())
    (y,) = emulator.run(source, program, [x, scale], [0])
    np.testing.assert_array_equal(y[-100:], x[-100:] * scale)
