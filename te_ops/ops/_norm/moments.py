"""The statistics of a batch: a stable mean and variance, and the running averages of both."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from te_ops._frontend.values import dtype_of, ratio
from te_ops._symbolic.size import is_nonnegative, maximum
from te_ops.lang import const, stop_gradient, te, topi
from te_ops.ops._core.common import Channels, masked, number, widen

if TYPE_CHECKING:
    from tvm.te import Tensor

# Sample i lies at the fraction (i·step) mod 1 of an axis. Unrelated irrational steps keep the
# samples from sharing an image, a row or a column, and away from the corners, where padding is.
_STEPS = tuple(math.sqrt(prime) for prime in (2, 3, 7, 13))
# The denominator of those fractions. As integers they also apply to an extent at run time.
_WHOLE = 2**24

# No element of M lies more than sqrt(M) deviations from the mean, so a short channel cannot hold
# a very bad pivot, and three samples do.
_SHORT_CHANNEL = 2048


class Moments(NamedTuple):
    mean: Tensor
    variance: Tensor


def batch_moments(channels: Channels, x: Tensor) -> Moments:
    """The mean and the biased variance of each channel, in one pass over x.

    Σx²/M − μ² loses (μ/σ)² units in the last place. Taken of x − p, for a pivot p among the
    channel's ordinary values, it loses almost none, and a constant channel gives exact results.
    """
    channels.check_not_empty()
    x = widen(x)
    pivot = _pivot(channels, x)
    shifted = x - channels.spread(pivot)
    offset, variance = from_sums(channels, channels.sum(shifted), channels.sum(shifted * shifted))
    return Moments(pivot + offset, variance)


def from_sums(channels: Channels, total: Tensor, squares: Tensor) -> Moments:
    """Moments from Σx and Σx². Cancellation can leave the variance negative, so it is clamped."""
    mean = channels.per_element(total)
    variance = channels.per_element(squares) - mean * mean
    return Moments(mean, topi.maximum(variance, number(0, variance)))


def running_moments(channels: Channels, old: Moments, batch: Moments, *, rate: float) -> Moments:
    """Move the running statistics toward the batch's. A state update carries no gradient."""

    def blend(running: Tensor, current: Tensor) -> Tensor:
        return stop_gradient(running * number(1 - rate, running) + current * number(rate, current))

    unbias = ratio(channels.count, maximum(channels.count - 1, 1), dtype_of(batch.variance))
    return Moments(blend(old.mean, batch.mean), blend(old.variance, batch.variance * unbias))


def moments_gradient(
    channels: Channels, x: Tensor, mean: Tensor, d_mean: Tensor, d_variance: Tensor
) -> Tensor:
    """What the cotangents of the moments send to x: (d_mean + 2·d_variance·(x − μ))/M."""
    offset, slope = channels.per_element(d_mean), channels.per_element(d_variance + d_variance)
    return centered(channels, x, mean) * channels.spread(slope) + channels.spread(offset)


def centered(channels: Channels, x: Tensor, mean: Tensor) -> Tensor:
    return widen(x) - channels.spread(mean)


def deviation(variance: Tensor, epsilon: float) -> Tensor:
    return topi.sqrt(variance + number(epsilon, variance))


def _pivot(channels: Channels, x: Tensor) -> Tensor:
    """A median of medians of scattered elements, so that an outlier is not chosen."""

    def of_three(first: int) -> Tensor:
        return _median(*(_sample(channels, x, first + i) for i in range(3)))

    pivot = of_three(1)
    if not is_nonnegative(_SHORT_CHANNEL - channels.count):
        short, long = pivot, _median(pivot, of_three(4), of_three(7))
        # A run-time count chooses at run time. For a fixed one, TVM folds the choice away.
        is_short = const(channels.count, "int64") <= _SHORT_CHANNEL
        pivot = te.compute(long.shape, lambda c: te.if_then_else(is_short, short(c), long(c)))
    # inf − inf would turn an infinite mean into NaN.
    return stop_gradient(masked(topi.isfinite(pivot), pivot))


def _sample(channels: Channels, x: Tensor, i: int) -> Tensor:
    extents = (channels.shape[axis] for axis in channels.other_axes)
    shares = (round(i * step % 1 * _WHOLE) for step in _STEPS)
    position = [n * share // _WHOLE for n, share in zip(extents, shares, strict=False)]
    before, after = position[: channels.axis], position[channels.axis :]
    return te.compute([x.shape[channels.axis]], lambda c: x(*before, c, *after), name="sample")


def _median(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return topi.maximum(topi.minimum(a, b), topi.minimum(topi.maximum(a, b), c))
