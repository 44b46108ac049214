"""Gradients that are built once on run-time extents, against PyTorch at several sizes."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import te_ops
from examples.layer_norm import layer_norm
from examples.softmax import softmax
from te_ops import Spec
from te_ops._autodiff.saving import Forward, placeholder
from te_ops._frontend.tape import recording
from te_ops._frontend.values import shape_of
from te_ops._fusion.fuse import fuse
from te_ops._pipeline.trace import trace
from te_ops._spec import with_extents
from te_ops._symbolic.assumptions import assuming
from te_ops._symbolic.size import symbol
from te_ops.lang import const, te, topi
from tests.autodiff.support import normal
from tests.ops.autograd import _pullback
from tests.symbolic.kernels import Variant

b, m, n = map(symbol, "bmn")
EXAMPLE = {"b": 3, "m": 5, "n": 8}
SIZES = [{"b": 1, "m": 1, "n": 1}, {"b": 2, "m": 1, "n": 4}, {"b": 5, "m": 6, "n": 19}]


def traced(op, specs):
    return trace(op._definition, specs, op._definition.complete_attributes(op._attributes))


def derived(function, shapes, order=1, example=EXAMPLE):
    """The gradient op of this order, and the specs of its inputs."""
    op = function if isinstance(function, te_ops.Op) else te_ops.op(function)
    specs = [Spec(shape, "float64") for shape in shapes]
    for _ in range(order):
        with assuming(example):
            op, specs = te_ops.vjp(op), [*specs, *traced(op, specs).signature.outputs]
    return op, specs


def check(function, formula, shapes, order=1):
    op, specs = derived(function, shapes, order)
    for level in range(order):
        formula = _pullback(formula, len(derived(function, shapes, level)[1]))
    variant = Variant(op, specs, EXAMPLE)
    for values in SIZES:
        inputs = [normal(*with_extents(s, values).shape, seed=i) for i, s in enumerate(specs)]
        expected = formula(*(torch.tensor(x).requires_grad_() for x in inputs))
        for found, wanted in zip(variant.at(**values)(*inputs), expected, strict=True):
            np.testing.assert_allclose(found, wanted.detach(), rtol=1e-7, atol=1e-8, strict=True)
    return variant


def batch_norm(x, gamma):
    count = const(x.shape[0] * x.shape[2], x.dtype)
    centered = x - topi.sum(x, (0, 2), keepdims=True) / count
    variance = topi.sum(centered * centered, (0, 2), keepdims=True) / count
    return centered * topi.rsqrt(variance + 0.1) * gamma


def torch_batch_norm(x, gamma):
    variance, mean = torch.var_mean(x, (0, 2), correction=0, keepdim=True)
    return (x - mean) / (variance + 0.1).sqrt() * gamma


def regrouped(x):
    rows, columns, _ = x.shape
    merged = topi.sin(topi.reshape(topi.transpose(x, (1, 0, 2)), (rows * columns, 4)))
    return topi.reshape(merged, (rows, 2, columns * 2))


def torch_regrouped(x):
    return x.transpose(0, 1).reshape(-1, 4).sin().reshape(len(x), 2, -1)


def joined(x, y):
    whole = topi.concatenate([topi.nn.pad(x, [0, 1], [0, 2]), y * y, topi.flip(x, 1)], 1)
    rows, columns = whole.shape
    return te.compute((rows, columns // 2), lambda i, j: te.sin(whole[i, 2 * j + 1]))


def torch_joined(x, y):
    return torch.cat([F.pad(x, (1, 2)), y * y, x.flip(1)], 1)[:, 1::2].sin()


@te_ops.op
def squared_rows(x):
    return topi.sum(x * x, 1)


@squared_rows.bprop
def _(x, *, out, dout):
    """Three times the true gradient, which shows that the rule was used."""
    return 6.0 * x * topi.expand_dims(dout, 1)


def convolved(x, w):
    """TOPI's own convolution fixes its extents."""
    padded = topi.nn.pad(x, [0, 0, 1, 1])
    c, i, j = (te.reduce_axis((0, extent)) for extent in w.shape[1:])

    def element(image, channel, row, column):
        window = padded[image, c, 2 * row + i, 2 * column + j]
        return te.sum(window * w[channel, c, i, j], axis=[c, i, j])

    return te.compute((x.shape[0], w.shape[0], *((n + 1) // 2 for n in x.shape[2:])), element)


CASES = {
    "broadcast": (
        lambda x, y, z: x * y + z,
        lambda x, y, z: x * y + z,
        [(b, 1, m), (n, 1), (m,)],
    ),
    "max": (lambda x: topi.max(x, (0, 2)), lambda x: x.amax((0, 2)), [(b, 3, n)]),
    "softmax": (softmax, lambda x: x.softmax(-1), [(b, n)]),
    "layer norm": (
        layer_norm,
        lambda x, gamma, beta: F.layer_norm(x, gamma.shape, gamma, beta),
        [(b, n, m), (m,), (m,)],
    ),
    "batch norm": (batch_norm, torch_batch_norm, [(b, 3, n), (3, 1)]),
    "reshape": (regrouped, torch_regrouped, [(b, n, 4)]),
    "pad, join and slice": (joined, torch_joined, [(b, n), (b, m)]),
    "convolution": (
        convolved,
        lambda x, w: F.conv2d(x, w, None, 2, 1),
        [(b, 2, m, n), (2, 2, 3, 3)],
    ),
    "max pool": (
        lambda x: topi.nn.pool2d(x, [3, 3], [2, 2], [1, 1], [1, 1, 1, 1], "max"),
        lambda x: F.max_pool2d(x, 3, 2, 1),
        [(b, 2, m, n)],
    ),
    "rule": (
        lambda x: topi.sin(squared_rows(x)),
        lambda x: (3 * (x * x).sum(1) - 2 * (x * x).sum(1).detach()).sin(),
        [(b, n)],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_one_gradient_serves_every_size(name):
    variant = check(*CASES[name])
    assert not variant.refined
    assert not variant.assumed.conditions


@pytest.mark.parametrize("name", ["softmax", "reshape", "pad, join and slice"])
def test_one_second_derivative_serves_every_size(name):
    assert not check(*CASES[name], order=2).refined


def stages(op, specs, example):
    with assuming(example) as assumed:
        found = fuse(traced(op, specs).graph)
    assert not assumed.conditions
    return found


@pytest.mark.parametrize("name", ["layer norm", "batch norm"])
def test_run_time_extents_cost_no_stage(name):
    op, specs = derived(CASES[name][0], CASES[name][2])
    large = {"b": 64, "m": 256, "n": 512}
    fixed = [with_extents(spec, large) for spec in specs]
    assert len(stages(op, specs, large)) == len(stages(op, fixed, large))


def test_a_window_first_met_at_its_least_length_sums_no_run_time_axis():
    def window_sums(x):
        k = te.reduce_axis((0, 9))
        return te.compute(((x.shape[0] - 9) // 2 + 1,), lambda i: te.sum(x[2 * i + k], axis=k))

    op, specs = derived(window_sums, [(symbol("n", 9),)], example={"n": 9})
    assert all(isinstance(a.extent, int) for s in stages(op, specs, {"n": 9}) for a in s.reduced)


def test_a_cotangent_takes_the_formula_of_its_output():
    op = te_ops.vjp(te_ops.op(lambda x: topi.nn.pad(x, [1], [2])))
    specs = [Spec((m,), "float64"), Spec((n,), "float64")]
    variant = Variant(op, specs, EXAMPLE)
    assert variant.refined == {"n": m + 3}
    assert variant.at(m=2)(np.zeros(2), np.arange(5.0))[0].tolist() == [1, 2]
    with pytest.raises(te_ops.Error, match="cotangent 0 must have shape"):
        Variant(op, specs, {"m": 5, "n": 9})


def test_a_rule_may_return_a_shape_that_is_equal_only_by_value():
    op = te_ops.op(lambda x, y: topi.sum(x) * topi.sum(y))
    op.bprop(lambda x, y, *, out, dout: (y * dout, None))
    specs = [Spec(shape, "float64") for shape in [(m,), (n,), ()]]
    variant = Variant(te_ops.vjp(op, 0), specs, {"m": 4, "n": 4})
    assert variant.refined == {"n": m}
    assert variant.at(m=3)(np.ones(3), np.arange(3.0), np.array(2.0))[0].tolist() == [0, 2, 4]


def test_grad_needs_an_output_of_one_element():
    specs = [Spec((b, n), "float64")]
    total = Variant(te_ops.grad(te_ops.op(lambda x: topi.sum(x * x))), specs, EXAMPLE)
    x = normal(2, 7)
    np.testing.assert_allclose(total.at(b=2, n=7)(x)[0], 2 * x)
    rows = te_ops.grad(squared_rows)
    assert Variant(rows, specs, {"b": 1, "n": 4}).refined == {"b": 1}
    with pytest.raises(te_ops.Error, match="one element"):
        Variant(rows, specs, EXAMPLE)


def causal_window(x):
    def total(i):
        k = te.reduce_axis((0, te.min(i + 1, 3)))
        return te.sum(x[i - k], axis=k)

    return te.compute(x.shape, total)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (causal_window, "longest range"),
        (lambda x: te.compute(x.shape, lambda i: x[te.truncdiv(i + x.shape[0] - 8, 4)]), "affine"),
    ],
)
def test_what_cannot_be_solved_fixes_the_extent(function, reason):
    op, specs = te_ops.vjp(te_ops.op(function)), [Spec((n,), "float64")] * 2
    with assuming(EXAMPLE) as assumed:
        traced(op, specs)
    assert assumed.refinements == {"n": 8}
    assert reason in assumed.reasons["n"]


def test_a_layer_norm_saves_the_same_tensors_as_at_fixed_extents():
    def saved(rows):
        shapes = (rows, 64), (64,), (64,), (rows, 64)
        *inputs, dy = (placeholder(shape, "float32", "x") for shape in shapes)
        with recording() as tape:
            run = Forward(layer_norm._definition, inputs, {}, tape)
            gradients = run.gradients([0, 1, 2], [dy])
            numbers = run.to_save(gradients, run.varying([0, 1, 2]))
        return run, gradients, numbers

    with assuming(EXAMPLE | {"m": 8}) as assumed:
        run, gradients, numbers = saved(n)
        assert numbers == saved(8)[2]
        assert (n, 1) in [shape_of(run.tensors[number]) for number in numbers]
        assert not assumed.conditions
        run.reading({0: placeholder((m, 64), "float32", "x")}, gradients)
    assert assumed.refinements == {"n": m}
