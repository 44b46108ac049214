"""The ops on a QAT layer's output: unscale, normalise, add, ReLU, observe and round.

Each direction takes at most two passes. An `observer` is an `Observer`, as a plain tuple.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from te_ops._jit.dynamic import follows
from te_ops.lang import exact, topi
from te_ops.ops._basic.relu import relu, relu_grad
from te_ops.ops._core.common import (
    Channels,
    filled,
    layer_op,
    masked,
    number,
    round_like,
    select,
    widen,
)
from te_ops.ops._norm.layer import Running, gradient_sums, track, updates_running
from te_ops.ops._norm.moments import Moments, batch_moments, centered, deviation
from te_ops.ops._qat.quantizer import UPDATED, Rounding, State, choose_rounding
from te_ops.ops._qat.weights import Fold
from te_ops.ops._quantize.affine_grid import Groups, Range

if TYPE_CHECKING:
    from tvm.te import Tensor


def _activate(x: Tensor, with_relu: bool) -> Tensor:
    return relu(x) if with_relu else x


def _gradient_mask(groups: Groups, x: Tensor, used: Rounding, codes: Any, relu: bool) -> Tensor:
    """Where the gradient gets back through the rounding and the ReLU to x."""
    passes = used.passes_gradient(groups, x, codes)
    return topi.logical_and(passes, topi.greater(x, number(0, x))) if relu else passes


@layer_op
def quantize_activation(
    x: Tensor,
    residual: Tensor | None,
    *state: Tensor | None,
    observer: tuple[Any, ...],
    axis: int | None,
    relu: bool,
    with_mask: bool,
    skip_nonfinite: bool,
) -> tuple[Tensor | None, ...]:
    """Rounded relu(x + residual), its gradient's mask, and the quantiser's new buffers.

    Nothing else saves x or the residual for the backward op, so a one-byte mask is cheaper.
    """
    groups, total = Groups.of(axis, x=x), widen(x if residual is None else x + residual)
    seen = Range(*(_activate(end, relu) for end in groups.range(total)))
    used, updated = choose_rounding(
        groups, seen, State(*state), observer, skip_nonfinite=skip_nonfinite
    )
    y = round_like(used.apply(groups, _activate(total, relu), observer[:2]), x)
    mask = _gradient_mask(groups, total, used, observer[:2], relu) if with_mask else None
    return y, mask, *updated


@layer_op
def quantize_activation_grad(passes: Tensor, dy: Tensor) -> Tensor:
    return masked(passes, dy)


class _Normaliser(NamedTuple):
    """batch_norm(x/factor + bias), as (x − centre)·slope + beta so that no element is divided."""

    channels: Channels
    gamma: Tensor
    beta: Tensor
    fold: Fold
    #: The mean, in the units of x.
    centre: Tensor
    #: The variance of x/factor.
    variance: Tensor
    epsilon: float

    @property
    def unit(self) -> Tensor:
        """What x − centre is divided by to standardise it."""
        return deviation(self.variance, self.epsilon) * self.fold.factor

    @property
    def slope(self) -> Tensor:
        return self.gamma / self.unit

    def apply(self, x: Tensor) -> Tensor:
        centre, slope, beta = map(self.channels.spread, (self.centre, self.slope, self.beta))
        return exact((widen(x) - centre) * slope) + beta

    def image(self, of_x: Range) -> Range:
        """The exact range of `apply`, from that of x: each of its roundings is monotonic."""
        return Range.between(*(exact((end - self.centre) * self.slope) + self.beta for end in of_x))


@updates_running(5)
@layer_op
def normalise_and_quantize(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    bias: Tensor | None,
    std: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    batches: Tensor | None,
    momentum: Tensor | None,
    *state: Tensor | None,
    observer: tuple[Any, ...] | None,
    training: bool,
    epsilon: float,
    relu: bool,
    skip_nonfinite: bool,
) -> tuple[Tensor | None, ...]:
    """Rounded relu(batch_norm(x/factor + bias)), for the x of a weight that `Fold` has scaled.

    After y come the centre, the variance and the `Rounding`, which the gradient needs; then the
    new `Running`, and the quantiser's new buffers. With no `observer` nothing is rounded.
    """
    channels, fold = Channels.along(1, x=x), Fold.of(gamma, std)
    bias = filled(0, gamma) if bias is None else bias
    running: tuple[Tensor | None, ...] = (None, None, None)
    if training:
        centre, spread = batch_moments(channels, x)
        variance = spread / fold.factor / fold.factor
        batch = Moments(centre / fold.factor + bias, variance)
        old = Running(running_mean, running_var, batches)
        running = track(old, batch, channels.count, momentum, skip_nonfinite=skip_nonfinite)
    else:
        centre, variance = (running_mean - bias) * fold.factor, running_var
    normaliser = _Normaliser(channels, gamma, beta, fold, centre, variance, epsilon)
    y = _activate(normaliser.apply(x), relu)
    if observer is None:
        return round_like(y, x), centre, variance, None, None, *running, *[None] * UPDATED

    # The extremes of x are reduced in the pass of its moments, so observing adds no pass.
    whole, image = Groups.of(None, x=x), normaliser.image(Groups.of(1, x=x).range(x))
    seen = Range(*(_activate(end, relu) for end in image.overall()))
    used, updated = choose_rounding(
        whole, seen, State(*state), observer, skip_nonfinite=skip_nonfinite
    )
    y = used.apply(whole, y, observer[:2])
    return round_like(y, x), centre, variance, *used, *running, *updated


def _gradient_at_norm(
    dy: Tensor, normalised: Tensor, rounding: tuple[Any, ...], codes: Any, relu: bool
) -> Tensor:
    if codes is None:
        return relu_grad(widen(dy), normalised) if relu else widen(dy)
    whole = Groups.of(None, dy=dy)
    return masked(_gradient_mask(whole, normalised, Rounding(*rounding), codes, relu), widen(dy))


@layer_op
def normalise_and_quantize_grad(
    x: Tensor,
    dy: Tensor,
    gamma: Tensor,
    beta: Tensor,
    std: Tensor,
    centre: Tensor,
    variance: Tensor,
    *rounding: Tensor | None,
    codes: tuple[int, int] | None,
    training: bool,
    epsilon: float,
    relu: bool,
    with_bias: bool,
) -> tuple[Tensor | None, ...]:
    """The gradients of x, gamma, beta and the bias. Both passes recompute the mask.

    Gamma acts twice, in the batch norm and through the factor that x is divided by. The two nearly
    cancel on running statistics, so their sum is taken in closed form.
    """
    channels, fold = Channels.along(1, x=x, dy=dy), Fold.of(gamma, std)
    normaliser = _Normaliser(channels, gamma, beta, fold, centre, variance, epsilon)
    unit, slope = normaliser.unit, normaliser.slope
    g = _gradient_at_norm(dy, normaliser.apply(x), rounding, codes, relu)
    dbeta, dot = gradient_sums(channels, g, x, centre)
    in_norm = dot / unit
    if training:
        offset, tilt = channels.per_element(dbeta), channels.per_element(in_norm) / unit
        g = g - channels.spread(offset) - centered(channels, x, centre) * channels.spread(tilt)
        in_both = in_norm * (variance / (variance + number(epsilon, variance)))
        dbias = filled(0, dbeta)
    else:
        in_both, dbias = -dbeta * (centre / unit), dbeta * (slope * fold.factor)
    dx = round_like(g * channels.spread(slope), x)
    return dx, select(fold.vanishes, in_norm, in_both), dbeta, dbias if with_bias else None


@follows(quantize_activation)
def _(*inputs: Any, out: Any, with_mask: bool, **attributes: Any) -> Any:
    y, passes, *_ = out
    return (quantize_activation_grad, (passes, y)) if with_mask else None


@follows(normalise_and_quantize)
def _(x: Any, gamma: Any, beta: Any, bias: Any, std: Any, *rest: Any, out: Any, **how: Any) -> Any:
    backward = normalise_and_quantize_grad.bind(
        **{name: how[name] for name in ("training", "epsilon", "relu")},
        codes=how["observer"] and how["observer"][:2],
        with_bias=bias is not None,
    )
    return (backward, (x, x, gamma, beta, std, *out[1:5])) if how["training"] else None
