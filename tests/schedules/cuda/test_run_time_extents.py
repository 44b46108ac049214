"""Each rule on run-time extents: one kernel, run at sizes on both sides of its hints."""

import re
from dataclasses import replace

import numpy as np
import pytest
from tvm import te, tirx, topi

from te_ops import Spec
from te_ops._frontend import primitives
from te_ops._runtime.cuda.program import Program
from te_ops._spec import with_extents
from te_ops.schedules.cuda import code
from tests.cuda import emulator
from tests.cuda.conftest import require
from tests.schedules.cuda.harness import SMALL, assert_same, built_for, integers
from tests.schedules.cuda.machine_code import compile_together, find_nvcc

pytestmark = pytest.mark.usefixtures("needs_device")


def floats(*shapes, dtype="float32"):
    return [Spec(shape, dtype) for shape in shapes]


def check(function, reference, specs, hints, sizes, config=SMALL):
    """`sizes` has a value for each of the hints, in their order, for each run."""
    built = built_for(function, *specs, hints=hints, config=config)
    assert len(built.conditions) == 1, built.conditions  # That on the width of indices.
    for values in sizes:
        extents = dict(zip(hints, values, strict=True))
        bound = (with_extents(spec, extents) for spec in specs)
        arrays = [integers(spec.shape, spec.dtype, seed=i) for i, spec in enumerate(bound)]
        story = f"{extents}\n{built.explanation}"
        assert_same(built(*arrays, **extents), [reference(*arrays)], story)
    return built


def centred(x):
    return x - topi.max(x, axis=-1, keepdims=True)


def centred_reference(x):
    return x - x.max(-1, keepdims=True)


MATRICES = [(1, 1), (1, 3), (5, 1), (3, 8), (7, 13), (67, 36), (2, 1_031), (301, 5)]


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_elementwise(dtype):
    specs, hints = floats(("n", "c"), ("c",), dtype=dtype), {"n": 500, "c": 64}
    built = check(lambda x, s: x * s, np.multiply, specs, hints, [*MATRICES, (9, 48)])
    assert "elementwise" in built.explanation


def test_a_strided_slice_divides_by_an_extent():
    def function(x, y):
        return topi.reshape(x, y.shape) + topi.flip(y, 0)

    specs = floats(("n", "c"), ("c", "n"))
    check(function, lambda x, y: x.reshape(y.shape) + y[::-1], specs, {"n": 99, "c": 64}, MATRICES)


def test_transposing():
    specs, hints = floats(("n", "c"), ("c", "n")), {"n": 128, "c": 128}
    sizes = [*MATRICES, (68, 36)]
    built = check(lambda x, y: x + topi.transpose(y), lambda x, y: x + y.T, specs, hints, sizes)
    assert "transposing" in built.explanation


@pytest.mark.parametrize(
    ("shape", "axis", "hints", "rule"),
    [
        (("n", "c"), 1, (500, 64), "inner reduction"),
        (("n", "c"), 1, (2, 9_000), r"inner reduction.* split"),
        (("n", "c"), (0, 1), (500, 64), r"full reduction.* split"),
        (("n", 3, "c"), (0, 2), (100, 49), r"inner and outer reduction.* split"),
        (("n", "c"), 0, (9, 4_000), "outer reduction"),
        (("n", "c"), 0, (2_000, 16), r"outer reduction.* split"),
        (("n", "c", 3), (0, 1), (100, 49), "4 rows as one"),
    ],
)
def test_reductions(shape, axis, hints, rule):
    hints = dict(zip("nc", hints, strict=True))
    built = check(
        lambda x: topi.sum(x, axis), lambda x: x.sum(axis), floats(shape), hints, MATRICES
    )
    assert re.search(rule, built.explanation), built.explanation


def test_a_sum_far_longer_than_its_hint_keeps_its_accuracy():
    built = built_for(lambda x: topi.sum(x), *floats(("n",)), hints={"n": 8})
    x = np.full(20_001, 0.1, "float32")
    np.testing.assert_allclose(built(x, n=x.size)[0], x.sum(dtype="float64"), rtol=5e-6)


@pytest.mark.parametrize("shape", [("n", "c"), ("n", "c", 24)])
def test_passes_over_the_same_rows_share_a_launch(shape):
    hints, sizes = {"n": 2_000, "c": 64}, [(1, 1), (3, 8), (7, 13), (67, 6), (2, 131)]
    built = check(centred, centred_reference, floats(shape), hints, sizes)
    assert len(built.program_at(**hints).launches) == 1


def test_small_hints_still_give_packets_and_full_blocks():
    built = built_for(centred, *floats(("n", "c")), hints={"n": 256, "c": 256})
    assert "x 1 points" not in built.explanation
    assert built.program_at(n=4_096, c=256).launches[0].grid[0] <= 4_096 // 8


@pytest.mark.parametrize(("hint", "width", "launches"), [(300, 333, 1), (2, 16_390, 2)])
def test_selection(hint, width, launches):
    def function(x):
        return primitives.select_largest(x, 5, by_rank=True)

    built = built_for(function, *floats(("n", width)), hints={"n": hint})
    assert len(built.conditions) == 1 and len(built.launches) == launches
    for n in (1, 3):
        x = integers((n, width), high=900)
        positions = np.argsort(-x, kind="stable")[:, :5].astype("int32")
        assert_same(built(x, n=n), [np.take_along_axis(x, positions, 1), positions])


def test_scatter():
    specs = [*floats(("n", 3)), Spec(("n", 3), "int32")]
    built = built_for(lambda v, p: primitives.scatter_rows(v, p, 7), *specs, hints={"n": 9_999})
    assert len(built.conditions) == 1
    for n in (1, 4, 701):
        values, positions = integers((n, 3)), integers((n, 3), "int32", 0, 6)
        expected = np.zeros((n, 7), "float32")
        np.add.at(expected, (np.arange(n)[:, None], positions), values)
        assert_same(built(values, positions, n=n), [expected])


def test_a_fallback_on_fixed_arrays_leaves_the_extents_open():
    def function(x, s):
        def element(i):
            return tirx.call_pure_extern("float32", "fmaxf", s[i], count[i])

        count = topi.full(s.shape, "float32", x.shape[0])
        return x * te.compute(s.shape, element)

    def reference(x, s):
        return x * np.maximum(s, len(x))

    built = check(function, reference, floats(("n", 6), (6,)), {"n": 999}, [(1,), (77,)])
    assert "fallback" in built.explanation


def test_the_only_condition_bounds_the_largest_array_and_past_it_there_is_none():
    (spec,), hints = floats(("n", 512)), {"n": 4_096}
    narrow = built_for(centred, spec, hints=hints)
    assert list(map(str, narrow.conditions)) == ["1073741824 >= 512*n"]
    assert "int64_t" not in narrow.source.partition("await_earlier_launches();")[2]
    assert not built_for(centred, spec, hints=hints, example={"n": 2**21 + 1}).conditions


def test_blocks_past_the_limit_of_a_grid_take_a_second_dimension(monkeypatch):
    monkeypatch.setattr(code, "MAX_BLOCKS", 5)
    built = built_for(centred, *floats(("n", "c")), hints={"n": 2**31, "c": 16_384})
    assert built.program_at(n=17, c=9).launches[0].grid == (5, 4, 1)
    for n, c in [(1, 1), (17, 9), (6, 40)]:
        x = integers((n, c))
        assert_same(built(x, n=n, c=c), [centred_reference(x)])


@pytest.mark.parametrize(("n", "c"), [(2**30 // 12, 12), (2**32 + 101, 3), (2**41 + 1, 12)])
@pytest.mark.parametrize(
    ("function", "reference"),
    [(centred, centred_reference), (lambda x: x - x[:, :1],) * 2],
    ids=["fused", "elementwise"],
)
def test_the_last_blocks_of_a_huge_array(needs_emulator, function, reference, n, c):
    """The first has the most elements that 32-bit indices serve, and the last too many blocks."""
    specs = floats(("n", "c"), ("n", "c"))
    built = built_for(lambda x, result: function(x), *specs, hints={"n": n, "c": c})
    assert len(built.conditions) == (n * c <= 2**30)
    program = built.program_at(n=n, c=c)
    (launch,) = program.launches
    columns, rows, _ = launch.grid
    assert columns < 2**31 and rows < 2**16

    # Only the last blocks run, on pointers that are moved back as if the arrays were whole.
    blocks, given = min(columns, rows + 8), 8_192 + n % 4
    start = re.search(rf"{launch.kernel}\(.*\) {{\n", built.source).end()
    head, body = built.source[:start], built.source[start:]
    body = body.replace("blockIdx.x", f"(blockIdx.x + {columns - blocks}u)")
    body = body.replace("blockIdx.y", f"{rows - 1}u")
    moves = [f"{name}_p -= {(n - given) * c};" for name in ("x0", "y0")]
    moves += [f"t{i} -= {n - given};" for i in range(len(program.workspaces))]
    last = Program(
        (replace(launch, grid=(blocks, 1, 1)),),
        (16, 16, 16),
        tuple(4 * given for _ in program.workspaces),
    )
    x = integers((given, c))
    (y,) = emulator.run("".join([head, *moves, body]), last, [x, x], [1])
    # What follows the last packet is for the first block.
    np.testing.assert_array_equal(y[-5:-1], reference(x)[-5:-1])


def test_packets_have_16_bytes_and_no_register_spills():
    require(None if find_nvcc() else "checking machine code needs the CUDA toolkit's nvcc")
    functions = [
        lambda x: x + x[0],
        topi.transpose,
        lambda x: topi.sum(x, 0),
        lambda x: topi.sum(x, 1),
        centred,
    ]
    hints = {"n": 4_096, "c": 1_024}
    builds = [built_for(f, *floats(("n", "c"), dtype="float16"), hints=hints) for f in functions]
    for built, kernels in zip(
        builds, compile_together([b.source for b in builds], "sm_90"), strict=True
    ):
        assert built.program_at(n=8, c=24).launches[0].kernel == built.launches[0].kernel
        assert kernels[0].accesses("ld"), built.explanation
        assert not any(k.spilled_bytes or k.uses_local_memory for k in kernels), built.explanation
