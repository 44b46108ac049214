"""Gradients of loads, against PyTorch to second order and against a scatter."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import te_ops
from te_ops.lang import te, topi
from tests.autodiff.support import normal, pullback
from tests.ops.autograd import assert_matches_autograd


def pool(kind, *options):
    return lambda x: topi.nn.pool2d(x, [3, 2], [2, 1], [1, 1], [1, 1, 1, 1], kind, *options)


MATRIX, IMAGES = (4, 6), (2, 2, 7, 5)
MOVES = {
    "broadcast": (
        (3, 1, 2),
        lambda x: [topi.broadcast_to(x, (2, 3, 4, 2)), topi.tile(x, (2, 2, 3))],
        lambda x: [x.expand(2, 3, 4, 2), x.tile(2, 2, 3)],
    ),
    "reshape": (
        (2, 3, 4),
        lambda x: [topi.reshape(x, (3, 8)), topi.reshape(topi.transpose(x, (2, 0, 1)), (6, 2, 2))],
        lambda x: [x.reshape(3, 8), x.permute(2, 0, 1).reshape(6, 2, 2)],
    ),
    "slice": (
        MATRIX,
        lambda x: [topi.strided_slice(x, [3, 1], [0, 6], [-1, 2], [0, 1]), *topi.split(x, 2, 1)],
        lambda x: [x.flip(0)[:3, 1::2], *x.chunk(2, 1)],
    ),
    "join": (
        MATRIX,
        lambda x: [topi.concatenate([x, x * x, topi.flip(x, 1)], 1), topi.stack([x, -x], 1)],
        lambda x: [torch.cat([x, x * x, x.flip(1)], 1), torch.stack([x, -x], 1)],
    ),
    "repeat": (MATRIX, lambda x: [topi.repeat(x, 3, 0)], lambda x: [x.repeat_interleave(3, 0)]),
    "diagonal": (
        MATRIX,
        lambda x: [te.compute((4,), lambda i: x[i, i + 1]), te.compute((), lambda: x[2, 3])],
        lambda x: [x.diagonal(1), x[2, 3]],
    ),
    "pad": (MATRIX, lambda x: [topi.nn.pad(x, [1, 0], [2, 3])], lambda x: [F.pad(x, (0, 3, 1, 2))]),
    "mirror pad": (
        MATRIX,
        lambda x: [topi.nn.mirror_pad(x, [1, 0], [2, 3], "REFLECT")],
        lambda x: [F.pad(x[None], (0, 3, 1, 2), "reflect")[0]],
    ),
    "edge pad": (
        (5,),
        lambda x: [te.compute((10,), lambda i: x[te.min(te.max(i - 2, 0), 4)])],
        lambda x: [F.pad(x[None], (2, 3), "replicate")[0]],
    ),
    "average pool": (
        IMAGES,
        lambda x: [pool("avg", False, "NCHW", False)(x)],
        lambda x: [F.avg_pool2d(x, (3, 2), (2, 1), 1, count_include_pad=False)],
    ),
    "max pool": (
        IMAGES,
        lambda x: [pool("max")(x)],
        lambda x: [F.max_pool2d(x, (3, 2), (2, 1), 1)],
    ),
    "adaptive pool": (
        IMAGES,
        lambda x: [topi.nn.adaptive_pool(x, [3, 2], "avg")],
        lambda x: [F.adaptive_avg_pool2d(x, (3, 2))],
    ),
}


@pytest.mark.parametrize("name", MOVES)
def test_moving_data(name):
    shape, move, formula = MOVES[name]
    op = te_ops.op(lambda x: [y * y for y in move(x)])
    assert_matches_autograd(op, lambda x: [y * y for y in formula(x)], normal(*shape))


@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (2, 2), (3, 1)])
def test_convolution(stride, dilation):
    assert_matches_autograd(
        te_ops.op(lambda x, w: topi.nn.conv2d_nchw(x, w, stride, 1, dilation)),
        lambda x, w: F.conv2d(x, w, None, stride, 1, dilation),
        normal(2, 2, 7, 6),
        normal(3, 2, 3, 2),
    )


def test_one_looked_up_element_of_each_row():
    assert_matches_autograd(
        te_ops.op(lambda x, label: te.compute((4,), lambda i: te.exp(x[i, label[i]]))),
        lambda x, label: x[torch.arange(4), label].exp(),
        normal(4, 6),
        np.array([5, 0, 2, 2]),
    )


@pytest.mark.parametrize("label", [-1, 3])
def test_a_label_out_of_range_is_refused_unless_the_op_ignores_it(label):
    def element(x, label, i):
        return te.if_then_else(label[i] != -100, x[i, label[i]], 0.0)

    picked = te_ops.op(lambda x, label: te.compute((2,), lambda i: x[i, label[i]]))
    ignoring = te_ops.op(lambda x, label: te.compute((2,), lambda i: element(x, label, i)))
    x, dy = np.ones((2, 3), "float32"), np.ones(2, "float32")
    for op in picked, ignoring:
        with pytest.raises(te_ops.Error, match="out of"):
            te_ops.vjp(op)(x, np.array([2, label]), dy)
    (dx,) = te_ops.vjp(ignoring)(x, np.array([2, -100]), dy)
    assert dx.tolist() == [[0, 0, 1], [0, 0, 0]]


def random_index(random, depth):
    """A function of three variables, for TVM's integers and NumPy's alike."""
    if depth == 0:
        weights = [int(w) for w in random.choice([0, 0, 1, 1, -1, 2, 3, -4], 3)]
        return lambda *point: sum(v * w for v, w in zip(point, weights, strict=True))
    inner, other = random_index(random, depth - 1), random_index(random, 0)
    by = int(random.integers(2, 6))
    return [
        lambda *point: inner(*point) // by,
        lambda *point: inner(*point) % by,
        lambda *point: inner(*point) // by + other(*point),
    ][random.integers(3)]


def check_random_loads(seed, count):
    """y[point] = x[f(point), g(point)], whose gradient NumPy can scatter."""
    random = np.random.default_rng(seed)
    cases = []
    for _ in range(count):
        shape = tuple(int(n) for n in random.integers(1, 6, 3))
        functions = [random_index(random, random.integers(3)) for _ in range(2)]
        raw = [function(*np.indices(shape)) for function in functions]
        shifts = [int(random.integers(2) - index.min()) for index in raw]
        places = tuple(index + shift for index, shift in zip(raw, shifts, strict=True))
        expected = np.zeros([index.max() + random.integers(1, 3) for index in places])
        dy = random.integers(1, 100, shape).astype(float)
        np.add.at(expected, places, dy)
        cases.append((shape, list(zip(functions, shifts, strict=True)), dy, expected))

    def gather(x, shape, indices, *_):
        return te.compute(shape, lambda *point: x(*(f(*point) + shift for f, shift in indices)))

    gradients = pullback(
        lambda *xs: [gather(x, *case) for x, case in zip(xs, cases, strict=True)],
        *(expected for *_, expected in cases),
        *(dy for *_, dy, _ in cases),
    )
    for gradient, (*_, expected) in zip(gradients, cases, strict=True):
        np.testing.assert_array_equal(gradient, expected)


@pytest.mark.parametrize("seed", range(3))
def test_random_indices_against_a_scatter(seed):
    check_random_loads(seed, count=8)


def test_a_window_sums_only_the_outputs_that_can_see_an_element():
    def window_sums(x):
        k = te.reduce_axis((0, 3))
        return te.compute((50_000,), lambda i: te.sum(x[2 * i + k], axis=k))

    x, dy = (te.placeholder((n,), "float32") for n in (100_001, 50_000))
    pending, extents = [*pullback(window_sums, x, dy)], []
    while pending:
        op = pending.pop().op
        extents += [int(axis.dom.extent) for axis in getattr(op, "reduce_axis", [])]
        pending.extend(op.input_tensors)
    assert extents == [2]
