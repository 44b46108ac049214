"""The pieces, composed in one op, are batch norm: the same values in no more passes."""

import numpy as np
import pytest
import torch

import te_ops
from te_ops import ops
from te_ops.testing import assert_close
from tests.ops.autograd import assert_matches_autograd
from tests.ops.batches import LAYOUTS, Batch, passes, torch_batch_norm, vector

SHAPE = (8, 20, 24, 28)


@te_ops.op
def forward_in_halves(x, gamma, beta, mean, variance, *, layout, momentum=0.1):
    sums = ops.bn_training_reduce(x, layout=layout)
    update = ops.bn_training_update.bind(layout=layout, factor=momentum)
    return update(x, *sums, gamma, beta, mean, variance)


@te_ops.op
def backward_in_halves(dy, x, gamma, mean, variance, *, layout):
    dgamma, dbeta = ops.bn_training_update_grad(dy, x, mean, variance, layout=layout)
    dx = ops.bn_training_reduce_grad(dy, x, dgamma, dbeta, gamma, mean, variance, layout=layout)
    return dx, dgamma, dbeta


@te_ops.op
def backward_in_stages(dy, x, gamma, mean, variance, *, layout):
    p, d, xc = ops.bn_grad1(dy, x, mean, layout=layout)
    count = np.prod([int(n) for n in x.shape]) // int(mean.shape[0])
    dgamma, dbeta, a, b, c = ops.bn_grad2(p, d, variance, gamma, count=count)
    return ops.bn_grad3(dy, a, b, c, xc, layout=layout), dgamma, dbeta


@te_ops.op
def inference_in_halves(dy, x, gamma, mean, variance, *, layout):
    dx = ops.bn_infer_grad(dy, gamma, variance, layout=layout)
    return dx, *ops.bn_training_update_grad(dy, x, mean, variance, layout=layout)


@te_ops.op
def inference_dx(dy, x, gamma, mean, variance, *, layout):
    return ops.batch_norm_grad(dy, x, gamma, mean, variance, layout=layout).dx


@te_ops.op
def inference_dx_alone(dy, x, gamma, mean, variance, *, layout):
    return ops.bn_infer_grad(dy, gamma, variance, layout=layout)


IDENTITIES = {
    "forward": (
        ops.batch_norm.bind(is_training=True, momentum=0.3),
        forward_in_halves.bind(momentum=0.3),
        2,
    ),
    "backward": (ops.batch_norm_grad.bind(is_training=True), backward_in_halves, 2),
    "backward in stages": (ops.batch_norm_grad.bind(is_training=True), backward_in_stages, 2),
    "inference": (ops.batch_norm_grad, inference_in_halves, 1),
    "inference dx": (inference_dx, inference_dx_alone, 1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("identity", IDENTITIES)
def test_identity(identity, layout):
    *sides, most_passes = IDENTITIES[identity]
    whole, composed = (op.bind(layout=layout) for op in sides)
    batch = Batch(layout, SHAPE)
    inputs = batch.forward if identity == "forward" else batch.backward
    assert_close(composed(*inputs), whole(*inputs))
    assert 1 <= passes(composed, *inputs) <= passes(whole, *inputs) <= most_passes


def average(per_shard):
    """Each vector's sum over the shards, times float32(1/K)."""
    return [sum(vectors) * np.float32(1 / len(vectors)) for vectors in zip(*per_shard, strict=True)]


@pytest.mark.parametrize(("layout", "devices"), [("NCHW", 2), ("NHWC", 4)])
def test_averaged_sums_synchronise_the_forward_pass(layout, devices):
    batch = Batch(layout, SHAPE)
    whole = ops.batch_norm(*batch.forward, layout=layout, is_training=True, momentum=0.3)
    shards = np.split(batch.x, devices)
    reduce = ops.bn_training_reduce.bind(layout=layout)
    update = ops.bn_training_update.bind(layout=layout, factor=0.3)
    sums = average(map(reduce, shards))
    # The update knows only its shard's count, and unbiases the running variance by that.
    local = batch.count // devices
    new_variance = 0.7 * batch.variance + 0.3 * whole.batch_variance * local / (local - 1)
    for x, y in zip(shards, np.split(whole.y, devices), strict=True):
        result = update(x, *sums, *batch.forward[1:])
        assert_close(result, whole._replace(y=y, new_variance=new_variance))
    assert passes(reduce, x) + passes(update, x, *sums, *batch.forward[1:]) == 2


@pytest.mark.parametrize(("layout", "devices"), [("NCHW", 2), ("NHWC", 4)])
def test_averaged_sums_synchronise_the_backward_pass(layout, devices):
    batch = Batch(layout, SHAPE)
    whole = ops.batch_norm_grad(*batch.backward, layout=layout, is_training=True)
    shards = list(zip(np.split(batch.dy, devices), np.split(batch.x, devices), strict=True))
    moments = batch.mean, batch.variance
    reduce = ops.bn_training_update_grad.bind(layout=layout)
    finish = ops.bn_training_reduce_grad.bind(layout=layout)
    dgamma, dbeta = average(reduce(*shard, *moments) for shard in shards)
    assert_close((dgamma * devices, dbeta * devices), whole[1:])
    vectors = dgamma, dbeta, batch.gamma, *moments
    assert_close(np.concatenate([finish(*shard, *vectors) for shard in shards]), whole.dx)
    assert passes(reduce, *shards[0], *moments) + passes(finish, *shards[0], *vectors) == 2


def test_a_variance_that_cancels_below_zero_is_clamped():
    x = np.float32([[1000], [1000]])
    sums = vector(2000), vector(1_999_999)
    result = ops.bn_training_update(x, *sums, *map(vector, (1, 0.5, 0, 1)))
    assert result.batch_variance.tolist() == [0]
    assert result.y.tolist() == [[0.5], [0.5]]


def test_the_forward_halves_have_true_derivatives():
    """Not the Grad ops that share their names, which are the halves of batch_norm_grad."""
    batch = Batch("NCHW", (6, 3), "float64")
    assert_matches_autograd(ops.bn_training_reduce, lambda x: (x.sum(0), (x * x).sum(0)), batch.x)

    def update(x, total, squares, gamma, beta, mean, variance):
        mu = total / 6
        v = squares / 6 - mu**2
        new = mean.lerp(mu, 0.1).detach(), variance.lerp(v * 6 / 5, 0.1).detach()
        return (x - mu) / (v + 1e-5).sqrt() * gamma + beta, *new, mu, v

    sums = ops.bn_training_reduce(batch.x)
    assert_matches_autograd(ops.bn_training_update, update, batch.x, *sums, *batch.forward[1:])


def test_the_composed_halves_have_batch_norms_gradient():
    inputs = Batch("NHWC", dtype="float64").forward
    formula = torch_batch_norm(3, True)
    assert_matches_autograd(forward_in_halves, formula, *inputs, order=1, layout="NHWC")


def r(variance):
    return torch.rsqrt(variance + 1e-5)


def update_grad(dy, x, mean, variance):
    return (dy * (x - mean)).sum((0, 1)) * r(variance), dy.sum((0, 1))


def reduce_grad(dy, x, dgamma, dbeta, gamma, mean, variance):
    return gamma * r(variance) * (dy - dbeta / 8 - (x - mean) * r(variance) * dgamma / 8)


def grad2(p, d, variance, gamma):
    dgamma, dbeta, a = r(variance) * p.sum(0), d.sum(0), gamma * r(variance)
    return dgamma, dbeta, a, -a * r(variance) * dgamma / 8, -a * dbeta / 8


FULL, IMAGES, VECTOR = (2, 4, 3), (2, 3), (3,)

BACKWARD_PIECES = {
    "bn_training_update_grad": (update_grad, [FULL] * 2 + [VECTOR] * 2),
    "bn_training_reduce_grad": (reduce_grad, [FULL] * 2 + [VECTOR] * 5),
    "bn_infer_grad": (lambda dy, gamma, variance: dy * gamma * r(variance), [FULL, VECTOR, VECTOR]),
    "bn_grad1": (
        lambda dy, x, mean: ((dy * (x - mean)).sum(1), dy.sum(1), x - mean),
        [FULL, FULL, VECTOR],
    ),
    "bn_grad2": (grad2, [IMAGES] * 2 + [VECTOR] * 2),
    "bn_grad3": (lambda dy, a, b, c, xc: dy * a + c + xc * b, [FULL, *[VECTOR] * 3, FULL]),
}


@pytest.mark.parametrize("name", BACKWARD_PIECES)
def test_gradients_of_the_backward_pieces_match_autograd(name):
    formula, shapes = BACKWARD_PIECES[name]
    random = np.random.default_rng(1)
    inputs = [random.uniform(0.5, 1.5, shape) for shape in shapes]
    attributes = {"count": 8} if name == "bn_grad2" else {"layout": "NHWC"}
    assert_matches_autograd(getattr(ops, name), formula, *inputs, **attributes)
