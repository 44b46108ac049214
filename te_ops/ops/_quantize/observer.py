"""PyTorch's moving-average observer."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

from te_ops.lang import exact, stop_gradient, topi
from te_ops.ops._core.checks import (
    check_choice,
    check_flag,
    check_integer,
    check_not_empty,
    check_number,
)
from te_ops.ops._core.common import add_axis, cast, catalogue_op, filled, masked, number, select
from te_ops.ops._core.record import Invalid, record
from te_ops.ops._core.samples import Case, Draw
from te_ops.ops._quantize import affine_reference as reference
from te_ops.ops._quantize.affine import WORKLOADS
from te_ops.ops._quantize.affine_grid import Groups, Range, check_codes, nearest_code
from te_ops.ops._quantize.grid import round_even

if TYPE_CHECKING:
    from tvm.te import Tensor

# The fused flavour keeps its scale a normal float16, and has a scale for an empty range.
SMALLEST_FUSED_SCALE = 6.1e-5
_EMPTY_FUSED_SCALE = 0.1


class Observer(NamedTuple):
    """The settings of a moving-average range and of its grid. See `moving_average_observer`."""

    quant_min: int
    quant_max: int
    averaging_constant: float | None
    fused: bool
    symmetric: bool
    symmetric_zero_point: int

    def follow(self, old: Range, seen: Range) -> Range:
        if self.averaging_constant is None:
            return Range(topi.minimum(old.low, seen.low), topi.maximum(old.high, seen.high))
        rate = number(self.averaging_constant, old.low)
        is_first = [*map(topi.isinf, old)] if self.fused else [_is_unseen(old)] * 2
        return Range(
            *(
                select(first, now, was + exact((now - was) * rate))
                for first, was, now in zip(is_first, old, seen, strict=True)
            )
        )

    def grid(
        self, observed: Range, eps: Any, fused_floor: float = SMALLEST_FUSED_SCALE
    ) -> tuple[Tensor, Tensor]:
        """The scale, and the zero point as a float."""
        zero = number(0, observed.low)
        low, high = topi.minimum(observed.low, zero), topi.maximum(observed.high, zero)
        if self.fused:
            scale, zero_point = self._fused_grid(low, high, fused_floor)
        else:
            scale, zero_point = self._python_grid(low, high, eps)
            unseen = _is_unseen(observed)
            scale = select(unseen, filled(1, scale), scale)
            zero_point = masked(topi.logical_not(unseen), zero_point)
        # Targets disagree on the integer that a NaN becomes. The scale still shows it.
        return scale, masked(topi.isfinite(scale), zero_point)

    def _python_grid(self, low: Tensor, high: Tensor, eps: Any) -> tuple[Tensor, Tensor]:
        steps = self.quant_max - self.quant_min
        if self.symmetric:
            scale = topi.maximum(topi.maximum(-low, high) / number(steps / 2, low), eps)
            return scale, filled(self.symmetric_zero_point, low)
        scale = topi.maximum((high - low) / number(steps, low), eps)
        zero_point = topi.subtract(number(self.quant_min, low), round_even(low / scale))
        return scale, nearest_code(zero_point, self.quant_min, self.quant_max)

    def _fused_grid(self, low: Tensor, high: Tensor, floor: float) -> tuple[Tensor, Tensor]:
        steps, dtype = self.quant_max - self.quant_min, str(low.dtype)
        if self.symmetric:
            centred = _has_both_signs(low, high)
            below, above = number(-(steps // 2 + 1), low), number(steps // 2, low)
            step = topi.maximum(low / below, high / above)
            low = select(centred, exact(step * below), low)
            high = select(centred, exact(step * above), high)

        width = cast(high, "float64") - cast(low, "float64")
        scale = cast(width / number(steps, width), dtype)
        is_empty = topi.isinf(topi.divide(number(1, scale), scale))
        scale = select(is_empty, filled(_EMPTY_FUSED_SCALE, scale), scale)
        floored = topi.maximum(scale, number(floor, scale))
        stretch = floored / scale
        zero_point = cast(self._fused_zero_point(low * stretch, high * stretch, floored), dtype)
        if self.symmetric:
            middle = round((self.quant_min + self.quant_max) / 2)
            # Asked again, since a step that underflows leaves the range empty.
            zero_point = select(_has_both_signs(low, high), filled(middle, scale), zero_point)
        return floored, zero_point

    def _fused_zero_point(self, low: Tensor, high: Tensor, scale: Tensor) -> Tensor:
        """The zero point, in float64, from the end of the range that has the smaller terms."""
        low, high, scale = (cast(value, "float64") for value in (low, high, scale))
        below, above = -low / scale, high / scale
        first, last = number(self.quant_min, scale), number(self.quant_max, scale)
        from_low = topi.less(
            below + number(abs(self.quant_min), scale), above + number(abs(self.quant_max), scale)
        )
        unrounded = select(from_low, below + first, topi.subtract(last, above))
        return nearest_code(unrounded, self.quant_min, self.quant_max)


def _has_both_signs(low: Tensor, high: Tensor) -> Tensor:
    return topi.logical_and(topi.less(low, number(0, low)), topi.greater(high, number(0, high)))


def _is_unseen(observed: Range) -> Tensor:
    return topi.logical_and(
        topi.equal(observed.low, number(math.inf, observed.low)),
        topi.equal(observed.high, number(-math.inf, observed.low)),
    )


class Observed(NamedTuple):
    min_val: Tensor
    max_val: Tensor
    scale: Tensor
    zero_point: Tensor


@catalogue_op
def moving_average_observer(
    x: Tensor,
    min_val: Tensor,
    max_val: Tensor,
    *,
    averaging_constant: float | None = 0.01,
    quant_min: int = 0,
    quant_max: int = 255,
    axis: int | None = None,
    flavour: str = "python",
    symmetric: bool = False,
    symmetric_zero_point: int = 0,
    eps: float = 2.0**-23,
) -> Observed:
    """Follow the range of x, and choose the scale and zero point of `fake_quantize_affine` for it.

        min_val += averaging_constant·(min x − min_val)      and the same for max_val
        lo = min(min_val, 0)      hi = max(max_val, 0)      n = quant_max − quant_min

        "python":    scale = max((hi − lo)/n, eps)        zero_point = quant_min − even(lo/scale)
        symmetric:   scale = max(max(−lo, hi)/(n/2), eps) zero_point = symmetric_zero_point
        "fused":     scale = max((hi − lo)/n, 6.1e-5)     zero_point = even(quant_min − lo/scale)
        symmetric:   scale = max(−lo/(n//2 + 1), hi/(n//2), 6.1e-5), and the middle code

    Start `min_val` at inf and `max_val` at −inf: the first batch's range is then copied.
    `averaging_constant=None` keeps the widest range so far, as `MinMaxObserver` does. With an
    `axis` each of its indices has a range; without one, `scale` and the int32 `zero_point` have
    shape (1,).

    The flavour "python" is `MovingAverageMinMaxObserver.calculate_qparams`, which `convert` uses.
    "fused" is `torch.fused_moving_avg_obs_fake_quant` on x86, which has no use for `eps` or
    `symmetric_zero_point`. It gives an empty range the scale 0.1, and is symmetric only where the
    range has both signs. A NaN in x makes the range and the scale NaN, and the zero point 0.
    No gradient passes.
    """
    check_codes(quant_min, quant_max)
    check_choice(("python", "fused"), flavour=flavour)
    check_flag(symmetric=symmetric)
    check_integer(quant_min if symmetric else 0, symmetric_zero_point=symmetric_zero_point)
    check_number(0, eps=eps)
    if averaging_constant is not None:
        check_number(0, 1, averaging_constant=averaging_constant)
    groups = Groups.of(axis, x=x)
    check_not_empty(x=x)
    fused = flavour == "fused"
    observer = Observer(
        quant_min, quant_max, averaging_constant, fused, symmetric, symmetric_zero_point
    )
    new = observer.follow(Range(*groups.take(min_val=min_val, max_val=max_val)), groups.range(x))
    scale, zero_point = observer.grid(new, number(eps, new.low))
    if axis is None:
        scale, zero_point = add_axis(scale), add_axis(zero_point)
    low, high = groups.shaped_like(new.low, min_val), groups.shaped_like(new.high, max_val)
    low, high, scale = stop_gradient((low, high, scale))
    return Observed(low, high, scale, cast(zero_point, "int32"))


def _arguments(draw: Draw, axis: int | None, **attributes: Any) -> Case:
    shape = () if axis is None else (draw.shape[axis],)
    ends = draw.uniform(shape, -3, -2), draw.uniform(shape, 2, 3)
    return Case(draw.tensor(), *ends, axis=axis, **attributes)


record(
    moving_average_observer,
    lambda draw: _arguments(draw, draw.attributes.get("axis", draw.channel_axis)),
    samples=lambda draw: [
        _arguments(draw, None, flavour="fused", averaging_constant=None),
        _arguments(draw, 0, flavour="fused", symmetric=True, quant_min=-128, quant_max=127),
    ],
    invalid=[Invalid("flavour", "c"), Invalid("averaging_constant", 2), Invalid("quant_max", 0)],
    workloads=WORKLOADS,
    reduces=True,
    refuses_empty=True,
    exact=True,
    nonfinite=False,
)(reference.observer)
