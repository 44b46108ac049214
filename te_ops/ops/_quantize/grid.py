"""What the quantisers share: rounding, and the grid that a range is nudged onto."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from te_ops._frontend.lazy_tvm import tirx
from te_ops._frontend.values import dtype_of
from te_ops.lang import exact, te, topi
from te_ops.ops._core.checks import check_flag, check_integer
from te_ops.ops._core.common import Channels, clamp, masked, number

if TYPE_CHECKING:
    from tvm.te import Tensor


def round_even(value: Tensor) -> Tensor:
    """Round to the nearest integer, ties to even. `te.round` breaks ties differently by target."""
    return te.compute(value.shape, lambda *index: te.nearbyint(value(*index)), name="even")


def round_away(value: Tensor) -> Tensor:
    """To the nearest integer, ties away from zero."""
    # A whole half would carry the float just below a tie over it too.
    almost_half = number(float(np.nextafter(np.array(0.5, dtype_of(value)), 0)), value)
    away = te.compute(value.shape, lambda *i: tirx.copysign(almost_half, value(*i)), name="away")
    return topi.trunc(value + away)


def round_up(value: Tensor) -> Tensor:
    """floor(value + 0.5): ties go up, and so does the float just below 0.5."""
    return topi.floor(value + number(0.5, value))


class Grid(NamedTuple):
    """The values that a quantiser can give: the multiples of `scale` from `low` to `high`."""

    scale: Tensor
    #: low/scale, an integer.
    first: Tensor
    low: Tensor
    high: Tensor
    #: Where the scale is zero. There the bounds may be NaN, and must be selected around.
    degenerate: Tensor

    def spread(self, channels: Channels) -> Grid:
        return Grid(*map(channels.spread, self))

    def zero_if_degenerate(self, value: Tensor) -> Tensor:
        return masked(topi.logical_not(self.degenerate), value)

    def passes_gradient(self, x: Tensor) -> Tensor:
        """Where the straight-through estimator lets the gradient through."""
        inside = topi.logical_and(topi.less_equal(self.low, x), topi.less_equal(x, self.high))
        return topi.logical_or(inside, self.degenerate)


def code_range(num_bits: int, narrow_range: bool) -> tuple[int, int]:
    """qmin and qmax."""
    check_integer(2, 16, num_bits=num_bits)
    check_flag(narrow_range=narrow_range)
    return int(narrow_range), 2**num_bits - 1


def nudge(low: Tensor, high: Tensor, codes: tuple[int, int], *, symmetric: bool = False) -> Grid:
    """Shift a range until zero lies on its grid."""
    if symmetric:
        high = topi.maximum(topi.abs(low), topi.abs(high))
        low = -high
    qmin, qmax = (number(code, low) for code in codes)
    scale = (high - low) / (qmax - qmin)
    zero_point = round_away(clamp(topi.subtract(qmin, low / scale), qmin, qmax))
    first, last = topi.subtract(qmin, zero_point), topi.subtract(qmax, zero_point)
    degenerate = topi.equal(scale, number(0, scale))
    return Grid(scale, first, exact(first * scale), exact(last * scale), degenerate)
