"""Batch norm as a framework's layer needs it: one kernel for each direction.

Parameters may be absent or 16-bit, and the running statistics come with a count of batches. The
plain functions leave their results in the compute dtype, for a larger op to go on with.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from te_ops._errors import BadValue
from te_ops._frontend.values import dtype_of, same_shape, shape_of
from te_ops._jit.dynamic import follows
from te_ops._symbolic.size import Size
from te_ops.lang import const, stop_gradient, te, topi
from te_ops.ops._core.checks import FLOATS, check_dtype
from te_ops.ops._core.common import Channels, cast, layer_op, number, round_like, select, widen
from te_ops.ops._norm.batch_norm import Gradients
from te_ops.ops._norm.moments import Moments, batch_moments, centered, deviation

if TYPE_CHECKING:
    from collections.abc import Callable

    from tvm.te import Tensor

    from te_ops._jit.op import Op


class Running(NamedTuple):
    """A layer's running statistics, and the number of batches that went into them."""

    mean: Tensor
    variance: Tensor
    batches: Tensor | None


def updates_running(position: int) -> Callable[[Op], Op]:
    """Mark a layer's op that returns a `Running`, whose fields start at this position.

    PyTorch's batch norm saves its running mean and variance for backward, and so must change them
    without bumping their version counters. A layer that may share them with it does the same.
    """

    def mark(op: Op) -> Op:
        op._definition.unversioned = position, position + 1
        return op

    return mark


def vector(channels: Channels, tensor: Tensor | None, default: float = 0) -> Tensor:
    """A per-channel input in the compute dtype. `default` stands in for one that is absent."""
    if tensor is None:
        shape = [const(channels.size, "int64")]
        return te.compute(shape, lambda _: const(default, channels.dtype), name="absent")
    _check_vector(tensor, (channels.size,))
    return cast(tensor, channels.dtype)


def affine(
    channels: Channels,
    x: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    moments: Moments,
    epsilon: float,
) -> Tensor:
    """(x − μ)·gamma/sqrt(v + epsilon) + beta."""
    scale = vector(channels, gamma, 1) / deviation(moments.variance, epsilon)
    scaled = centered(channels, x, moments.mean) * channels.spread(scale)
    return scaled if beta is None else scaled + channels.spread(vector(channels, beta))


def track(
    old: Running,
    batch: Moments,
    count: int | Tensor,
    momentum: Tensor | None,
    *,
    skip_nonfinite: bool = False,
) -> Running:
    """Move the running statistics toward those of a batch with `count` elements in a channel.

    `momentum` weights the batch; None makes the plain average of all batches. An empty batch is
    counted and changes nothing else. With `skip_nonfinite`, a batch whose statistics are not all
    finite changes nothing at all.
    """
    dtype = dtype_of(batch.mean)
    for running in old[:2]:
        _check_vector(running, shape_of(batch.mean))
    size = _scalar(count, "float64") if isinstance(count, int | Size) else count
    one = number(1, size)
    unbiased = batch.variance * cast(size / topi.maximum(size - one, one), dtype)
    batches = None if old.batches is None else old.batches + number(1, old.batches)
    if momentum is not None:
        rate = cast(momentum, dtype)
    else:
        rate = _scalar(0, dtype) if batches is None else const(1, dtype) / cast(batches, dtype)

    def blend(running: Tensor, current: Tensor) -> Tensor:
        blended = cast(running, dtype) * (const(1, dtype) - rate) + current * rate
        return select(topi.greater_equal(size, one), round_like(blended, running), running)

    new = Running(blend(old.mean, batch.mean), blend(old.variance, unbiased), batches)
    if skip_nonfinite:
        finite = topi.all(topi.logical_and(topi.isfinite(batch.mean), topi.isfinite(unbiased)))
        pairs = zip(new, old, strict=True)
        new = Running(*(None if now is None else select(finite, now, was) for now, was in pairs))
    return stop_gradient(new)


def gradient_sums(channels: Channels, dy: Tensor, x: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
    """Σdy and Σdy·(x − μ), which are all that the gradients need of the whole batch."""
    return channels.sum(dy), channels.sum(widen(dy) * centered(channels, x, mean))


def input_gradient(
    channels: Channels,
    dy: Tensor,
    x: Tensor,
    gamma: Tensor | None,
    moments: Moments,
    epsilon: float,
    averages: tuple[Tensor, Tensor] | None,
) -> Tensor:
    """dx. `averages` are `gradient_sums` over M, or None if the moments do not depend on x."""
    std = deviation(moments.variance, epsilon)
    scale = vector(channels, gamma, 1) / std
    direct = widen(dy) * channels.spread(scale)
    if averages is None:
        return direct
    offset, slope = scale * averages[0], scale / std * (averages[1] / std)
    through_variance = centered(channels, x, moments.mean) * channels.spread(slope)
    return (direct - channels.spread(offset)) - through_variance


def gradients(
    channels: Channels,
    dy: Tensor,
    x: Tensor,
    gamma: Tensor | None,
    moments: Moments,
    epsilon: float,
    *,
    training: bool,
) -> Gradients:
    """The gradients of `affine`. In training the moments are those of x."""
    total, dot = gradient_sums(channels, dy, x, moments.mean)
    averages = (channels.per_element(total), channels.per_element(dot)) if training else None
    dx = input_gradient(channels, dy, x, gamma, moments, epsilon, averages)
    return Gradients(dx, dot / deviation(moments.variance, epsilon), total)


@updates_running(3)
@layer_op
def batch_norm_training(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    batches: Tensor | None,
    momentum: Tensor | None,
    *,
    epsilon: float,
    skip_nonfinite: bool,
) -> tuple[Tensor | None, ...]:
    """y, the batch's mean and biased variance, and the new `Running` if there is an old one."""
    channels = Channels.along(1, x=x)
    batch = batch_moments(channels, x)
    y = round_like(affine(channels, x, weight, bias, batch, epsilon), x)
    if running_mean is None:
        return y, *batch, None, None, None
    old = Running(running_mean, running_var, batches)
    return y, *batch, *track(old, batch, channels.count, momentum, skip_nonfinite=skip_nonfinite)


@layer_op
def batch_norm_inference(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    *,
    epsilon: float,
    keep: bool,
) -> tuple[Tensor, ...]:
    """y, and with `keep` copies of the statistics, which may change before the backward pass."""
    channels = Channels.along(1, x=x)
    used = Moments(vector(channels, running_mean), vector(channels, running_var))
    y = round_like(affine(channels, x, weight, bias, used, epsilon), x)
    return (y, *used) if keep else (y,)


@layer_op
def batch_norm_backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    *,
    training: bool,
    epsilon: float,
    wanted: tuple[bool, bool, bool],
) -> tuple[Tensor | None, ...]:
    """dx, dweight and dbias, as far as each is wanted."""
    channels = Channels.along(1, dy=dy, x=x)
    moments = Moments(mean, variance)
    dx, dweight, dbias = gradients(channels, dy, x, weight, moments, epsilon, training=training)
    pairs = zip(wanted, (round_like(dx, x), dweight, dbias), strict=True)
    return tuple(gradient if is_wanted else None for is_wanted, gradient in pairs)


def _check_vector(tensor: Tensor, shape: tuple[int, ...]) -> None:
    check_dtype(FLOATS, **{tensor.name: tensor})
    if not same_shape(shape_of(tensor), shape):
        raise BadValue(
            f"{tensor.name} must have shape {shape}, one value for each channel of the input, "
            f"got {shape_of(tensor)}"
        )


def _scalar(value: float, dtype: str) -> Tensor:
    return te.compute((), lambda: const(value, dtype), name="scalar")


@follows(batch_norm_training)
def _(x: Any, weight: Any, bias: Any, *rest: Any, out: Any, epsilon: float, **how: Any) -> Any:
    wanted = True, weight is not None, bias is not None
    backward = batch_norm_backward.bind(training=True, epsilon=epsilon, wanted=wanted)
    return backward, (x, x, weight, *out[1:3])
