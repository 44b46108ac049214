"""Gathers and scatters, each the other's gradient, against PyTorch to second order."""

import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import te_ops
from te_ops import Spec
from te_ops.lang import te, topi
from tests.autodiff.support import normal, passes, pullback
from tests.ops.autograd import assert_matches_autograd


def below(limit, *shape):
    return np.random.default_rng(shape).integers(0, limit, shape)


def last_of_each(index):
    """The updates that no later one overwrites."""
    return torch.tensor([i for i in range(len(index)) if index[i] not in index[i + 1 :]])


CASES = {
    "rows": (lambda x, i: x[i] * x[i], lambda x, i: x[i] ** 2, normal(9, 5), below(9, 2, 7)),
    "of a computed tensor": (
        lambda x, i: topi.gather(topi.exp(x), 1, i),
        lambda x, i: x.exp().gather(1, i),
        normal(3, 9),
        below(9, 3, 6),
    ),
    "on two axes, apart": (
        lambda x, i: x[i[0], 1:, i[1]],
        lambda x, i: x[i[0], 1:, i[1]],
        normal(4, 3, 5),
        below(4, 2, 8),
    ),
    "scatter-add": (
        lambda x, new, i: topi.scatter_nd(x, i, new * new, "add"),
        lambda x, new, i: x.index_add(0, i[0], new * new),
        *(normal(5, 3), normal(8, 3), below(5, 1, 8)),
    ),
    "overwrite": (
        lambda x, new, i: topi.scatter_nd(x, i, new, "update"),
        lambda x, new, i: x.index_copy(0, i[0, last_of_each(i[0])], new[last_of_each(i[0])]),
        *(normal(7, 3), normal(8, 3), below(5, 1, 8)),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_against_autograd(name):
    function, formula, *inputs = CASES[name]
    assert_matches_autograd(te_ops.op(function), formula, *inputs)


@pytest.mark.parametrize("key", ["x[:, i, j]", "x[-1, :, j]", "x[None, i, ..., j]"])
def test_the_axes_of_a_subscript_are_numpys(key):
    function, arrays = (
        eval(f"lambda x, i, j: {key}"),
        (normal(4, 5, 3), below(3, 2, 7), below(3, 7)),
    )
    np.testing.assert_array_equal(te_ops.op(function)(*arrays), function(*arrays))


def test_a_wide_max_pool_scatters_to_its_winners():
    pool = te_ops.op(lambda x: topi.nn.pool2d(x, [5, 5], [1, 1], [1, 1], [2] * 4, "max"))
    x = normal(1, 2, 12, 11)
    assert_matches_autograd(pool, lambda x: F.max_pool2d(x, 5, 1, 2), x, order=1)
    assert "scatter" in te_ops.vjp(pool).compile(x, x).explain()


def test_indices_that_are_not_data_but_cannot_be_solved():
    def loads(x):
        return te.compute((6,), lambda i: x[i * i]), te.compute(
            (200, 200), lambda i, k: x[1000 * (i + k)]
        )

    steps = torch.arange(200)
    assert_matches_autograd(
        te_ops.op(loads),
        lambda x: (x[steps[:6] ** 2], x[1000 * (steps[:, None] + steps)]),
        normal(400_000),
        order=1,
    )


def test_resizing_between_large_sizes_with_no_common_factor():
    assert_matches_autograd(
        te_ops.op(lambda x: topi.image.resize2d(x, [0.0] * 4, (331, 150), method="linear")),
        lambda x: F.interpolate(x, (331, 150), mode="bilinear"),
        normal(1, 2, 224, 227),
        order=1,
    )


def test_what_is_not_picked_is_masked():
    x, picks = np.array([4.0, -1.0, 0.0, 1.0]), np.array([0, 3, 0, 0, 3])
    (dx,) = pullback(lambda x, i: topi.sqrt(x)[i], x, picks, np.ones(5))
    np.testing.assert_array_equal(dx, [0.75, 0, 0, 1])


@pytest.mark.parametrize("is_by_element", [False, True])
def test_the_gradient_checks_an_index_where_the_op_does(is_by_element):
    def lookup(table, ids, keep):
        def element(i, j):
            return te.if_then_else(keep[i, j * is_by_element], table[ids[i], j], 0.0)

        return te.compute((6, 2), element)

    gradient = te_ops.vjp(te_ops.op(lookup))
    table, dy = np.zeros((3, 2), "float32"), np.ones((6, 2), "float32")
    ids, keep = np.array([2, -100, 2, 0, 3, 2]), np.ones((6, 2), bool)
    with pytest.raises(te_ops.Error, match="out of bounds"):
        gradient(table, ids, keep, dy)
    keep[[1, 4]] = False
    np.testing.assert_array_equal(*gradient(table, ids, keep, dy), [[1, 1], [0, 0], [3, 3]])


def rows(x):
    return topi.arange(x.shape[0], dtype="int64")


@pytest.mark.parametrize(
    "pick",
    [
        lambda y, label: topi.gather(y, 1, label[:, None])[:, 0],
        lambda y, label: y[rows(y), label],
        lambda y, label: topi.gather_nd(y, topi.stack([rows(y), label], 0)),
    ],
    ids=["gather", "subscript", "gather_nd"],
)
def test_picking_a_label_stores_nothing_of_the_size_of_the_logits(pick):
    op = te_ops.op(lambda x, label: pick(topi.nn.log_softmax(x), label))
    specs = Spec((64, 4000), "float32"), Spec((64,), "int64")
    for kernel in op.compile(*specs), te_ops.vjp(op).compile(*specs, Spec((64,), "float32")):
        assert int(re.search(r"workspace: (\d+)", kernel.explain())[1]) < 64 * 4000 // 16
        assert passes(kernel) == 1


def test_a_scatter_of_maxima_has_no_gradient():
    with pytest.raises(te_ops.Error, match="cannot differentiate a scatter that takes"):
        pullback(
            lambda x, i: topi.scatter_elements(x, i, x, 0, "max"), normal(6), below(6, 6), normal(6)
        )
