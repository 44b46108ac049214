"""The ops on a QAT layer's weight: fold the batch norm in, observe and round.

A weight's first axis is its output channel. `std` is sqrt(running_var + eps) of the batch norm
that follows, and is None along with `gamma` for a layer that has none.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from te_ops._frontend.values import shape_of
from te_ops._jit.dynamic import follows
from te_ops.lang import exact, topi
from te_ops.ops._core.common import broadcast, cast, filled, layer_op, masked, number, select
from te_ops.ops._qat.quantizer import Rounding, State, choose_rounding
from te_ops.ops._quantize.affine_grid import Groups, Range

if TYPE_CHECKING:
    from tvm.te import Tensor

#: Below this a folded weight is lost to any grid, and its output's variance would soon underflow.
SMALLEST_FACTOR = 2.0**-40


class Fold(NamedTuple):
    """The factor by which each channel's weights are multiplied, and its outputs then divided.

    Where gamma is zero that would be 0/0. Such a channel is computed as in float training, with a
    factor of 1 and no rounding, so its statistics and the gradient of its gamma stay right.
    """

    factor: Tensor
    vanishes: Tensor

    @classmethod
    def of(cls, gamma: Tensor, std: Tensor) -> Fold:
        factor = gamma / std
        vanishes = topi.less(topi.abs(factor), number(SMALLEST_FACTOR, factor))
        return cls(select(vanishes, filled(1, factor), factor), vanishes)

    def unless_vanishing(self, value: Tensor) -> Tensor:
        return masked(topi.logical_not(self.vanishes), value)


def _folded(rows: Groups, weight: Tensor, gamma: Tensor | None, std: Tensor | None) -> Tensor:
    return weight if gamma is None else exact(weight * rows.spread(Fold.of(gamma, std).factor))


@layer_op
def round_weight(
    weight: Tensor,
    gamma: Tensor | None,
    std: Tensor | None,
    *rounding: Tensor,
    codes: tuple[int, int],
    dtype: str,
) -> Tensor:
    """The weight that the layer multiplies by, given the `Rounding` of each channel."""
    rows = Groups.of(0, weight=weight)
    return cast(Rounding(*rounding).apply(rows, _folded(rows, weight, gamma, std), codes), dtype)


@layer_op
def weight_range(weight: Tensor) -> tuple[Tensor, ...]:
    """The least and the greatest weight of each channel."""
    return tuple(Groups.of(0, weight=weight).range(weight))


@layer_op
def observe_weight(
    low: Tensor,
    high: Tensor,
    gamma: Tensor | None,
    std: Tensor | None,
    *state: Tensor | None,
    observer: tuple[Any, ...],
    axis: int | None,
) -> tuple[Tensor | None, ...]:
    """Whether the folded weight is finite, its `Rounding`, and the quantiser's new buffers.

    It takes the `weight_range`, so that layers of one width share this kernel, which is the slowest
    of them to compile. A range that is not finite is never stored.
    """
    seen = Range(low, high)
    if gamma is not None:
        # Rounding keeps the order of products with one factor, so these are the folded extremes.
        seen = Range.between(*(exact(end * (gamma / std)) for end in seen))
    finite = topi.all(seen.is_finite())
    seen = seen.overall() if axis is None else seen
    groups = Groups.of(axis, low=low)
    used, updated = choose_rounding(groups, seen, State(*state), observer, skip_nonfinite=True)
    scale, zero_point = (broadcast(value, shape_of(low)) for value in used)
    if gamma is not None:
        scale = Fold.of(gamma, std).unless_vanishing(scale)
    return finite, scale, zero_point, *updated


@layer_op
def round_weight_grad(
    weight: Tensor,
    d_rounded: Tensor,
    gamma: Tensor | None,
    std: Tensor | None,
    *rounding: Tensor,
    codes: tuple[int, int],
) -> tuple[Tensor, Tensor | None]:
    """The gradients of the weight and of gamma, in one pass."""
    rows = Groups.of(0, weight=weight)
    passes = Rounding(*rounding).passes_gradient(rows, _folded(rows, weight, gamma, std), codes)
    d_folded = masked(passes, cast(d_rounded, rows.dtype))
    if gamma is None:
        return d_folded, None
    fold = Fold.of(gamma, std)
    dgamma = rows.reduce(topi.sum, d_folded * weight) / std
    return d_folded * rows.spread(fold.factor), fold.unless_vanishing(dgamma)


@follows(round_weight)
def _(weight: Any, *folding: Any, out: Any, codes: tuple[int, int], dtype: str) -> Any:
    return round_weight_grad.bind(codes=codes), (weight, *out, *folding)
