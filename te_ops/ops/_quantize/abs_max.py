"""Abs-max quantise-dequantise, as in PaddlePaddle."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from te_ops.lang import exact, topi
from te_ops.ops._core.checks import (
    check_axis,
    check_flag,
    check_floats,
    check_integer,
    check_not_empty,
    check_number,
)
from te_ops.ops._core.common import (
    Channels,
    add_axis,
    catalogue_op,
    clamp,
    compute_dtype,
    number,
    round_like,
    scalars,
    select,
    widen,
)
from te_ops.ops._core.record import Invalid, record
from te_ops.ops._core.samples import Case, Draw, workloads
from te_ops.ops._quantize import reference
from te_ops.ops._quantize.grid import round_away, round_even

if TYPE_CHECKING:
    from tvm.te import Tensor


def _check_rounding(bit_length: int, round_type: int) -> None:
    check_integer(2, 16, bit_length=bit_length)
    check_integer(0, 1, round_type=round_type)


def _check_averaging(moving_rate: float, is_test: bool) -> None:
    check_number(0, 1, moving_rate=moving_rate)
    check_flag(is_test=is_test)


def _quantize_dequantize(x: Tensor, scale: Tensor, bit_length: int, round_type: int) -> Tensor:
    """QDQ(x, scale), for a scale that broadcasts against x."""
    _check_rounding(bit_length, round_type)
    largest = 2 ** (bit_length - 1) - 1
    tiny = topi.less_equal(scale, number(1e-30, scale))
    inverse = topi.divide(number(1, scale), select(tiny, scale + number(1e-6, scale), scale))
    factor = inverse * number(largest, scale)
    if round_type == 0:
        code = round_even(widen(x) * factor)
        code = clamp(code, number(-largest - 1, code), number(largest, code))
    else:
        code = round_away(exact(clamp(widen(x), -scale, scale) * factor))
    return round_like((code * scale) / number(largest, scale), x)


def _largest_magnitude(x: Tensor) -> Tensor:
    check_not_empty(x=x)
    magnitude = topi.abs(widen(x))
    return topi.max(magnitude) if x.ndim else magnitude


class Scaled(NamedTuple):
    y: Tensor
    scale: Tensor


@catalogue_op
def fake_quantize_dequantize_abs_max(
    x: Tensor, *, bit_length: int = 8, round_type: int = 1
) -> Scaled:
    """Round x to a symmetric grid that just holds it.

        scale = max |x|      y = QDQ(x, scale)

    `scale` has shape (1,). The gradient is dx = dy.
    """
    check_floats(x=x)
    scale = _largest_magnitude(x)
    return Scaled(_quantize_dequantize(x, scale, bit_length, round_type), add_axis(scale))


@catalogue_op
def fake_channel_wise_quantize_dequantize_abs_max(
    x: Tensor, *, bit_length: int = 8, round_type: int = 1, quant_axis: int = 0
) -> Scaled:
    """`fake_quantize_dequantize_abs_max` with a scale for each index of `quant_axis`.

    `scale` has shape (C,). The gradient is dx = dy.
    """
    channels = Channels.along(check_axis(x, quant_axis=quant_axis), x=x)
    channels.check_not_empty()
    scale = channels.reduce(topi.max, topi.abs(widen(x)))
    return Scaled(_quantize_dequantize(x, channels.spread(scale), bit_length, round_type), scale)


class MovingAverage(NamedTuple):
    y: Tensor
    scale: Tensor
    state: Tensor | None
    accum: Tensor | None


@catalogue_op
def fake_quantize_dequantize_moving_average_abs_max(
    x: Tensor,
    in_scale: Tensor,
    in_accum: Tensor | None = None,
    in_state: Tensor | None = None,
    *,
    bit_length: int = 8,
    round_type: int = 1,
    moving_rate: float = 0.9,
    is_test: bool = False,
) -> MovingAverage:
    """`fake_quantize_dequantize_abs_max` with a scale that is averaged over training steps.

        training:  state = ρ·in_state + 1      accum = ρ·in_accum + max |x|      ρ = moving_rate
                   scale = accum / state       y = QDQ(x, scale)
        is_test:   y = QDQ(x, in_scale)        scale, state and accum are unchanged

    All but x and y have one element. Start `in_accum` and `in_state` at 0 for an unbiased average.
    With `is_test` they may be left out, and their outputs are then None. Note that accum comes
    before state in the inputs, and after it in the outputs.

    The gradient is dx = dy, even where x was clipped.
    """
    check_floats(x=x)
    _check_averaging(moving_rate, is_test)
    dtype = compute_dtype(x)
    (scale,) = scalars(dtype, in_scale=in_scale)
    state = None if is_test and in_state is None else scalars(dtype, in_state=in_state)[0]
    accum = None if is_test and in_accum is None else scalars(dtype, in_accum=in_accum)[0]
    if not is_test:
        rate = number(moving_rate, scale)
        state = exact(topi.multiply(state, rate)) + number(1, scale)
        accum = exact(topi.multiply(accum, rate)) + _largest_magnitude(x)
        scale = accum / state
    y = _quantize_dequantize(x, scale, bit_length, round_type)
    state, accum = (None if value is None else add_axis(value) for value in (state, accum))
    return MovingAverage(y, add_axis(scale), state, accum)


@catalogue_op
def fake_quantize_dequantize_abs_max_grad(
    dy: Tensor, *, bit_length: int = 8, round_type: int = 1
) -> Tensor:
    """The straight-through gradient, with no mask and nothing through the scale.

    dx = dy
    """
    check_floats(dy=dy)
    _check_rounding(bit_length, round_type)
    return dy


@catalogue_op
def fake_channel_wise_quantize_dequantize_abs_max_grad(
    dy: Tensor, *, bit_length: int = 8, round_type: int = 1, quant_axis: int = 0
) -> Tensor:
    """The straight-through gradient of the channel-wise abs-max op, which is dy itself."""
    check_axis(dy, quant_axis=quant_axis)
    return fake_quantize_dequantize_abs_max_grad(dy, bit_length=bit_length, round_type=round_type)


@catalogue_op
def fake_quantize_dequantize_moving_average_abs_max_grad(
    dy: Tensor,
    *,
    bit_length: int = 8,
    round_type: int = 1,
    moving_rate: float = 0.9,
    is_test: bool = False,
) -> Tensor:
    """The straight-through gradient of the moving-average abs-max op, which is dy itself."""
    _check_averaging(moving_rate, is_test)
    return fake_quantize_dequantize_abs_max_grad(dy, bit_length=bit_length, round_type=round_type)


@fake_quantize_dequantize_abs_max.bprop
@fake_channel_wise_quantize_dequantize_abs_max.bprop
@fake_quantize_dequantize_moving_average_abs_max.bprop
def _straight_through(
    x: Tensor, *state: Tensor | None, out: Any, dout: Any, **attributes: Any
) -> tuple[Tensor | None, ...]:
    return dout.y, *(None for _ in state)


def _averaged(draw: Draw, **attributes: Any) -> Case:
    return Case(draw.tensor(), draw.scalar(1.7), draw.scalar(11.3), draw.scalar(6.1), **attributes)


_INVALID = [Invalid("bit_length", 1), Invalid("bit_length", 17), Invalid("round_type", 2)]
_INVALID_AXIS = [*_INVALID, Invalid("quant_axis", 4)]
_INVALID_AVERAGING = [*_INVALID, Invalid("moving_rate", 1.1), Invalid("is_test", "no")]
_ANY_LAYOUT = workloads(layouts=("NHWC",))
_FORWARD = {
    "passes": 2,
    "rereads": ["x"],
    "reduces": True,
    "refuses_empty": True,
    "exact": True,
    "nonfinite": False,
}

record(
    fake_quantize_dequantize_abs_max,
    lambda draw: Case(draw.tensor()),
    samples=lambda draw: [Case(draw.tensor(), bit_length=2, round_type=0), Case(draw.tensor(()))],
    invalid=_INVALID,
    workloads=_ANY_LAYOUT,
    **_FORWARD,
)(reference.abs_max)

record(
    fake_channel_wise_quantize_dequantize_abs_max,
    lambda draw: Case(draw.tensor(), quant_axis=draw.channel_axis),
    samples=lambda draw: [
        Case(draw.tensor(), bit_length=16, round_type=0),
        Case(draw.tensor((5,))),
    ],
    invalid=_INVALID_AXIS,
    **_FORWARD,
)(reference.abs_max)

record(
    fake_quantize_dequantize_moving_average_abs_max,
    _averaged,
    samples=lambda draw: [
        _averaged(draw, moving_rate=0.7, round_type=0),
        _averaged(draw, is_test=True, bit_length=4),
        Case(draw.tensor(), 0.8, is_test=True),
    ],
    invalid=[*_INVALID_AVERAGING, Invalid("in_accum", None), Invalid("in_state", None)],
    workloads=_ANY_LAYOUT,
    **_FORWARD,
)(reference.moving_average_abs_max)

for _gradient, _invalid in (
    (fake_quantize_dequantize_abs_max_grad, _INVALID),
    (fake_channel_wise_quantize_dequantize_abs_max_grad, _INVALID_AXIS),
    (fake_quantize_dequantize_moving_average_abs_max_grad, _INVALID_AVERAGING),
):
    record(
        _gradient,
        lambda draw: Case(draw.tensor()),
        invalid=_invalid,
        workloads=_ANY_LAYOUT,
        exact=True,
    )(reference.straight_through)
