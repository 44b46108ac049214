"""Lowering and fusion on run-time extents, in plain TE."""

import pytest
from tvm import te, tirx, topi

from te_ops import Spec
from te_ops._frontend.extents import to_tir
from te_ops._fusion.fuse import fuse
from te_ops._ir.verify import verify
from te_ops._lower.graph import read_graph
from te_ops._symbolic.assumptions import assuming
from te_ops._symbolic.size import symbol


def fused(function, shape, **values):
    spec = Spec(shape, "float32")
    with assuming(values) as assumed:
        x = te.placeholder([*map(to_tir, spec.shape)], spec.dtype, "x")
        graph = read_graph([(x, spec)], [function(x)])
        stages = fuse(graph)
        verify(graph, stages, normalised=True)
    return [str(stage).splitlines() for stage in stages], assumed


def padded(x):
    n = x.shape[0]
    return te.compute([n + 2], lambda i: te.if_then_else(te.all(i >= 1, i <= n), x[i - 1], 0.0))


@pytest.mark.parametrize(
    ("function", "shape", "loops"),
    [
        (lambda x: x + x, ("b", "n", 8), "for i0 in range(8*b*n):"),
        (
            lambda x: topi.sum(x, axis=(0, 2, 3)),
            ("b", 4, "h", "w"),
            "for i0 in range(b) reduce, i1 in range(4), i2 in range(h*w) reduce:",
        ),
        (
            lambda x: topi.reshape(topi.reshape(x, (x.shape[0] * x.shape[1], 6)), x.shape) * 2.0,
            ("b", "n", 2, 3),
            "for i0 in range(6*b*n):",
        ),
        (
            lambda x: topi.transpose(x, (1, 0, 2)),
            ("b", "n", 8),
            "for i0 in range(n), i1 in range(b), i2 in range(8):",
        ),
        (padded, ("n",), "for i0 in range(n + 2):"),
    ],
)
def test_nests_merge_their_axes_and_assume_nothing(function, shape, loops):
    (nest,), assumed = fused(function, shape, b=3, n=5, h=7, w=7)
    assert nest[0] == loops
    assert "//" not in nest[-1]
    assert not assumed.conditions


def test_an_axis_that_may_be_empty_raises_the_least_extent():
    def differences(x):
        return te.compute([x.shape[0] - 2], lambda i: x[i + 2] - x[i])

    assert fused(differences, ("n",), n=9)[1].refinements == {"n": symbol("n", 3)}
    assert not fused(differences, (symbol("n", 3),), n=9)[1].conditions
    assert fused(differences, ("n",), n=2)[1].refinements == {"n": 2}


def test_a_stage_that_is_left_to_tvm_fixes_the_extents():
    _, assumed = fused(lambda x: topi.sort(x, axis=1), ("n", 4), n=9)
    assert assumed.refinements == {"n": 9}
    assert "left to TVM" in assumed.reasons["n"]


@pytest.mark.parametrize("where", ["term", "range"])
def test_a_fallback_on_fixed_arrays_fixes_an_extent_that_it_computes_with(where):
    def function(x):
        n, first = x.shape[0], te.compute((4,), lambda j: x[0, j])
        k = te.reduce_axis((0, n if where == "range" else 3))
        other = (n if where == "term" else k.var).astype("float32")
        return te.compute(
            (4,), lambda j: te.sum(tirx.call_pure_extern("float32", "fmaxf", first[j], other), k)
        )

    _, assumed = fused(function, ("n", 4), n=7)
    assert assumed.refinements == {"n": 7}
