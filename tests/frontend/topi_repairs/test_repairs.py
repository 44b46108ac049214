"""What the sweep's tables cannot say: how a repair is reached, bad input, and long sums."""

import inspect

import numpy as np
import pytest
import torch
import tvm
from numpy.testing import assert_allclose, assert_array_equal
from tvm import te, tirx, topi
from tvm.topi import log_add_exp
from tvm.topi.nn import softmax

import te_ops
from te_ops import lang

GRID = np.arange(12, dtype="float32").reshape(3, 4)


def run(function, *arrays):
    return te_ops.op(function)(*arrays)


def ints(*values):
    return np.array(values, "int32")


def test_a_function_is_repaired_however_it_was_imported():
    def sums(x, big):
        return softmax(x), lang.topi.nn.softmax(x), log_add_exp(big, rhs=big)

    early, lazy, total = run(sums, np.zeros(80_000, "float16"), np.array([500], "float32"))
    assert_array_equal([early, lazy], np.float16(1 / 80_000))
    assert_allclose(total, 500 + np.log(2))


def test_outside_a_trace_topi_is_stock():
    run(lambda x: softmax(x), GRID)
    x = te.placeholder((3, 4), "float16")
    assert softmax(x).op.name == "T_softmax_norm"
    assert softmax(x).op.tag == "softmax_output"
    assert log_add_exp(x, x).op.name == "T_log_add_exp"
    assert str(inspect.signature(softmax)) == "(x, axis=-1)"
    assert list(inspect.signature(log_add_exp).parameters) == ["lhs", "rhs"]


def test_stock_tvm_builds_a_repaired_graph():
    x = te.placeholder((3, 4))
    outputs = te_ops.op(lambda x: (topi.floor_mod(x, -0.3), topi.floor_divide(x, -0.3)))(x)
    arrays = [tvm.runtime.tensor(GRID) for _ in range(3)]
    tvm.compile(te.create_prim_func([x, *outputs]), "llvm")(*arrays)
    assert_array_equal([y.numpy() for y in arrays[1:]], [GRID % -0.3, GRID // -0.3])


def test_sums_go_past_the_range_of_their_dtype():
    def averages(half, byte, ones):
        window = (2, 2), (2, 2), (1, 1), (0, 0, 0, 0)
        pools = topi.nn.global_pool(half, "avg"), topi.nn.pool2d(byte, *window, "avg")
        return *pools, topi.cumsum(ones)

    half, byte = np.full((1, 1, 300, 300), 5, "float16"), np.full((1, 1, 2, 2), 250, "uint8")
    of_half, of_byte, running = run(averages, half, byte, np.ones(4096, "float16"))
    assert (of_half.item(), of_byte.item(), running[-1]) == (5, 250, 4096)


def test_norms_keep_their_digits_beside_a_large_mean():
    x = (5e4 + np.random.default_rng(0).normal(size=(2, 4, 50))).astype("float32")
    x[1] = 12345.678
    ones = np.ones(4, "float32")

    def norms(x, g):
        return topi.nn.group_norm(x, g, g, 4, 1, [2]), topi.nn.instance_norm(x, g, g, 1, [2])

    expected = torch.nn.functional.instance_norm(torch.tensor(x, dtype=torch.float64)) + 1
    for y in run(norms, x, ones):
        assert_allclose(y, expected, atol=1e-5)


def test_floor_division_is_numpys_to_the_bit():
    a = np.array([1, -1, 3e9, 6, -6, 0, 1.5, -1.5, 1], "float32")
    b = np.array([0.1, 0.1, 11, -3, 3, -2, np.inf, np.inf, 0], "float32")
    actual = run(lambda a, b: (topi.floor_divide(a, b), topi.floor_mod(a, b)), a, b)
    with np.errstate(all="ignore"):
        expected = np.array(np.divmod(a, b))
    assert_array_equal(actual, expected)
    assert_array_equal(np.signbit(actual)[:, :-1], np.signbit(expected)[:, :-1])


def test_gradients_at_ties_zero_and_large_values():
    def total(x, y):
        return topi.sum(log_add_exp(x, y)) + topi.sum(topi.nn.softplus(y))

    x = np.array([0, 900, -900, 900], "float32")
    dx, dy = te_ops.grad(te_ops.op(total))(x, np.array([0, 900, -900, -900], "float32"))
    assert_allclose([dx, dy], [[0.5, 0.5, 0.5, 1], [1, 1.5, 0.5, 0]], atol=1e-6)


def test_a_number_in_where_takes_the_dtype_of_the_other_branch():
    def choices(mask, half, byte):
        pairs = (half, -1e9), (7, byte), (byte, 0.5), (1, 0), (half, lang.const(2, "float32"))
        return [topi.where(mask, *pair) for pair in pairs]

    results = run(choices, np.array([True, False]), np.ones(2, "float16"), np.ones(2, "uint8"))
    assert [(y.dtype.name, *y.tolist()) for y in results] == [
        ("float16", 1, -np.inf),
        ("uint8", 7, 1),
        ("float32", 1, 0.5),
        ("int32", 1, 0),
        ("float32", 1, 2),
    ]


def _image(x):
    return topi.reshape(x, (1, 1, 3, 4))


def _part(x, *shape):
    return te.compute(shape, lambda *at: x(*[0] * (2 - len(at)), *at))


def _indices(*shape):
    return topi.full(shape, "int32", 0)


REFUSED = {
    "topk: `k` is 5": lambda x: topi.topk(x, 5),
    "sort: axis 2": lambda x: topi.sort(x, 2),
    "softmax: axis -3": lambda x: softmax(x, -3),
    "cumsum: axis 2": lambda x: topi.cumsum(x, 2),
    "argsort: int8": lambda x: topi.argsort(topi.tile(x, (1, 40)), dtype="int8"),
    "scatter_elements: .* updates": lambda x: topi.scatter_elements(
        x, _indices(2, 4), _part(x, 1, 4)
    ),
    "scatter_elements: .* data": lambda x: topi.scatter_elements(_part(x, 3, 2), _indices(3, 4), x),
    "scatter_nd: the updates": lambda x: topi.scatter_nd(x, _indices(2, 4), _part(x, 3), "add"),
    "index_put: values": lambda x: topi.index_put(x, [_indices(4)] * 2, _part(x, 3)),
    "slice_scatter: the source": lambda x: topi.slice_scatter(x, _part(x, 1, 4), 0, 2, 1, 0),
    "searchsorted: cannot": lambda x: topi.searchsorted(_part(x, 2, 4), x),
    "layer_norm: `gamma`": lambda x: topi.nn.layer_norm(x, _part(x, 4), None, [0]),
    "space_to_depth: blocks": lambda x: topi.nn.space_to_depth(_image(x), 2),
    "where: 300": lambda x: topi.where(topi.greater(x, 0), x.astype("uint8"), 300),
    "conv2d_nchw cannot": lambda x: topi.nn.conv2d(
        _image(x), topi.tile(_image(x), (1, 2, 1, 1)), 1, 0, 1
    ),
    "tracing topi.nn.prelu failed": lambda x: topi.nn.prelu(x, x),
}


@pytest.mark.filterwarnings("ignore:Tag .* was not used")
@pytest.mark.parametrize("message", REFUSED)
def test_what_does_not_fit_is_refused_by_name(message):
    with pytest.raises(te_ops.Error, match=message):
        run(REFUSED[message], GRID)


@pytest.mark.parametrize(
    ("name", "function", "good", "bad"),
    [
        # Flattened, each bad index would land inside the array.
        ("scatter_elements", lambda x, i: topi.scatter_elements(x, i, x, 1), [[-4]], [[4]]),
        (
            "scatter_nd",
            lambda x, i: topi.scatter_nd(x, i, _part(x, 1), "add"),
            [[1], [3]],
            [[1], [-5]],
        ),
        ("index_put", lambda x, i: topi.index_put(x, [_indices(1), i], _part(x, 1)), [3], [4]),
        ("unravel_index", lambda x, i: topi.unravel_index(i, topi.shape(x)), [11], [12]),
        (
            "sparse_to_dense",
            lambda x, i: topi.sparse_to_dense(i, [3, 4], _part(x, 1), 0.0),
            [[2, 3]],
            [[3, 2]],
        ),
        ("take", lambda x, i: topi.take(x, i), [-12], [12]),
        ("take", lambda x, i: topi.take(x[:1, :1], i), [-1], [1]),
        ("strided_set", lambda x, i: topi.strided_set(x, _part(x, 2, 4), _indices(1), i), [2], [1]),
    ],
)
def test_a_bad_index_makes_the_call_raise(name, function, good, bad):
    op = te_ops.op(function)
    op(GRID, ints(*good))
    with pytest.raises(te_ops.Error, match=f"out of bounds in stage '{name}'"):
        op(GRID, ints(*bad))


def test_a_fallback_stage_reads_only_its_arrays_and_passes_nan():
    @te_ops.op
    def largest_up_to(x, ends):
        def element(i):
            k = te.reduce_axis((0, ends[i]))
            return te.max(tirx.Select(k < 1, x[0], x[k]), axis=k)

        return te.compute(ends.shape, element)

    x = np.array([1, 3, np.nan, 2], "float32")
    assert "fallback" in largest_up_to.compile(x, ints(2, 4)).explain()
    assert_array_equal(largest_up_to(x, ints(2, 4)), [3, np.nan])
    with pytest.raises(te_ops.Error, match="indices"):
        largest_up_to(np.ones_like(x), ints(2, 5))
    assert_array_equal(largest_up_to(np.full_like(x, -np.inf), ints(0, 3)), -np.inf)
