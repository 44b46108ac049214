import numpy as np
import pytest
import torch
from torch.nn import functional

import te_ops
from te_ops import ops
from tests.ops.autograd import assert_matches_autograd
from tests.ops.batches import Batch, step, vector

FREEZE = 10
BOTH_PHASES = pytest.mark.parametrize("frozen", [False, True], ids=["learning", "frozen"])

X = np.float32([[0], [2], [4], [6]])


def at(frozen):
    return step(FREEZE if frozen else FREEZE - 1)


def values(result):
    return [v.item() for v in result]


def test_the_default_momentum_weights_the_old_value():
    result = ops.batch_norm_fold(X, vector(1), vector(4), step(0), freeze_bn=FREEZE)
    expected = [3, (5 + 1e-5) ** 0.5, 1, (4 + 1e-5) ** 0.5, 0.9 + 0.3, 3.6 + 0.1 * 20 / 3]
    np.testing.assert_allclose(values(result), expected, rtol=3e-7)


def test_a_single_element_per_channel_has_no_unbiasing_factor():
    result = ops.batch_norm_fold(X[1:2], vector(1), vector(4), step(0), freeze_bn=FREEZE)
    np.testing.assert_allclose(result.new_variance, [3.6], rtol=1e-6)


def test_the_default_is_frozen_from_the_start():
    result = ops.batch_norm_fold(X, vector(1), vector(4), 0, epsilon=0)
    assert values(result) == [0, 1, 1, 2, 1, 4]


def test_one_kernel_reads_the_step_at_run_time():
    inputs = X, vector(1), vector(4)
    kernel = ops.batch_norm_fold.bind(freeze_bn=FREEZE).compile(*inputs, step(0))
    means = [kernel(*inputs, step(n)).batch_mean.item() for n in (0, 9, 10, 11, 2**31 - 1)]
    assert means == [3, 3, 0, 0, 0]


def test_a_freeze_beyond_int32_never_comes():
    result = ops.batch_norm_fold(X, vector(1), vector(4), step(2**31 - 1), freeze_bn=2**32)
    assert result.batch_mean.item() == 3


def test_running_outputs_predate_an_update_in_place():
    mean, variance = vector(1), vector(4)
    fold = ops.batch_norm_fold.bind(freeze_bn=FREEZE, epsilon=0)
    result = fold(X, mean, variance, step(0), out=(None, None, None, None, mean, variance))
    assert values([result.running_mean, result.running_std]) == [1, 2]
    np.testing.assert_allclose(values([mean, variance]), [1.2, 3.6 + 2 / 3], rtol=1e-6)


def test_once_frozen_nothing_leaks_from_the_batch():
    x, nan, frozen = np.float32([[np.inf], [np.nan], [1], [1]]), vector(np.nan), at(True)
    result = ops.batch_norm_fold(x, vector(1), vector(4), frozen, freeze_bn=FREEZE, epsilon=0)
    assert values(result) == [0, 1, 1, 2, 1, 4]

    dx = ops.batch_norm_fold_grad(nan, nan, x, nan, vector(0), frozen, freeze_bn=FREEZE)
    assert not dx.any()

    statistics = vector(0), nan, vector(2), vector(1)
    y = ops.batch_norm_fold2(X, vector(5), vector(4), *statistics, frozen, freeze_bn=FREEZE)
    np.testing.assert_array_equal(y, X + 3)

    *vectors, dx = ops.batch_norm_fold2_grad(X, x, vector(4), *statistics, frozen, freeze_bn=FREEZE)
    assert values(vectors) == [0, 0, 12, -6]
    np.testing.assert_array_equal(dx, X)


@BOTH_PHASES
def test_fold_gradients_match_autograd(frozen):
    def formula(x, mean, variance, _):
        rows, mean, variance = x.movedim(1, -1).flatten(0, -2), mean.detach(), variance.detach()
        running = mean, (variance + 1e-5).sqrt()
        if frozen:
            return torch.zeros_like(mean), torch.ones_like(mean), *running, mean, variance
        new = mean.lerp(rows.mean(0), 0.1).detach(), variance.lerp(rows.var(0), 0.1).detach()
        return rows.mean(0), (rows.var(0, correction=0) + 1e-5).sqrt(), *running, *new

    batch = Batch("NCHW", dtype="float64")
    inputs = batch.x, batch.mean, batch.variance, at(frozen)
    assert_matches_autograd(ops.batch_norm_fold, formula, *inputs, freeze_bn=FREEZE)


def test_correction_gradients_match_autograd():
    def formula(w, gamma, running_std):
        return w * (gamma / running_std.detach())[:, None, None]

    assert_matches_autograd(ops.correction_mul, formula, *draw((4, 3, 2), (4,), (4,)))


@BOTH_PHASES
def test_fold2_gradients_match_autograd(frozen):
    def formula(x, beta, gamma, batch_std, batch_mean, running_std, running_mean, _):
        running_std, running_mean = running_std.detach(), running_mean.detach()
        if frozen:
            return x + beta - gamma * running_mean / running_std
        return x * running_std / batch_std + beta - gamma * batch_mean / batch_std

    inputs = *draw((2, 4, 3), *[(3,)] * 6), at(frozen)
    assert_matches_autograd(ops.batch_norm_fold2, formula, *inputs, layout="NHWC", freeze_bn=FREEZE)


@BOTH_PHASES
def test_gradients_of_the_gradient_ops_match_autograd(frozen):
    def fold_grad(d_mean, d_std, x, mean, std, _):
        return (d_mean + d_std * (x - mean) / std) / len(x) * (not frozen)

    def fold2_grad(dy, x, gamma, batch_std, batch_mean, running_std, running_mean, _):
        total, dot = dy.sum(0), (dy * x).sum(0)
        if frozen:
            return total * 0, total * 0, total, -total * running_mean / running_std, dy
        d_std = (total * gamma * batch_mean - dot * running_std) / batch_std**2
        d_mean, d_gamma = -total * gamma / batch_std, -total * batch_mean / batch_std
        return d_std, d_mean, total, d_gamma, dy * running_std / batch_std

    full, small = (5, 3), (3,)
    inputs = *draw(small, small, full, small, small), at(frozen)
    assert_matches_autograd(ops.batch_norm_fold_grad, fold_grad, *inputs, freeze_bn=FREEZE)
    inputs = *draw(full, full, *[small] * 5), at(frozen)
    assert_matches_autograd(ops.batch_norm_fold2_grad, fold2_grad, *inputs, freeze_bn=FREEZE)


def test_gradients_of_correction_mul_grad_match_autograd():
    """Called on its own it is a plain function, of running_std too."""

    def formula(dy, w, gamma, running_std):
        return dy * (gamma / running_std)[:, None], (dy * w).sum(1) / running_std

    assert_matches_autograd(ops.correction_mul_grad, formula, *draw((4, 3), (4, 3), (4,), (4,)))


def draw(*shapes):
    random = np.random.default_rng(2)
    return [random.uniform(0.5, 1.5, shape) for shape in shapes]


class InAutograd(torch.autograd.Function):
    """Runs an op between PyTorch's convolutions, with `vjp` as its backward pass."""

    @staticmethod
    def forward(context, op, *inputs):
        context.op, context.inputs = op, [x.detach() for x in inputs]
        result = op(*context.inputs)
        return tuple(result) if isinstance(result, tuple) else result

    @staticmethod
    def backward(context, *cotangents):
        gradients = iter(te_ops.vjp(context.op)(*context.inputs, *cotangents))
        return None, *(next(gradients) if x.is_floating_point() else None for x in context.inputs)


@BOTH_PHASES
def test_folding_equals_convolution_then_batch_norm(frozen):
    shapes = (4, 2, 6, 7), (3, 2, 3, 3), (3,), (3,), (3,), (3,), (4, 3, 4, 5)
    *leaves, mean, variance, dy = map(torch.tensor, draw(*shapes))
    image, w, gamma, beta = (leaf.requires_grad_() for leaf in leaves)
    now = torch.tensor(at(frozen))

    fold, fold2 = (op.bind(freeze_bn=FREEZE) for op in (ops.batch_norm_fold, ops.batch_norm_fold2))
    batch_mean, batch_std, running_mean, running_std, *new = InAutograd.apply(
        fold, functional.conv2d(image, w), mean, variance, now
    )
    folded = InAutograd.apply(ops.correction_mul, w, gamma, running_std)
    statistics = batch_std, batch_mean, running_std, running_mean
    y = InAutograd.apply(fold2, functional.conv2d(image, folded), beta, gamma, *statistics, now)

    running = [mean.clone(), variance.clone()]
    convolved = functional.conv2d(image, w)
    expected = functional.batch_norm(convolved, *running, gamma, beta, training=not frozen)

    torch.testing.assert_close(
        [y, *new, *torch.autograd.grad(y, leaves, dy)],
        [expected, *running, *torch.autograd.grad(expected, leaves, dy)],
        rtol=1e-9,
        atol=1e-10,
    )
