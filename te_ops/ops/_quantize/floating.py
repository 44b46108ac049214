"""torchao's floating-point quantisers.

`e4m3(v)`, `e5m2(v)` and `e2m1(v)` are the nearest value of that format, ties to even. They stop at
its largest, which is 448, 57,344 or 6.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

from te_ops._errors import BadValue
from te_ops._frontend.values import dtype_of
from te_ops.lang import topi
from te_ops.ops._core.checks import FLOATS, check_choice, check_dtype, check_number
from te_ops.ops._core.common import (
    catalogue_op,
    clamp,
    compute_dtype,
    filled,
    masked,
    number,
    round_like,
    scalars,
    select,
    widen,
)
from te_ops.ops._core.record import Invalid, record
from te_ops.ops._core.samples import Case, Draw
from te_ops.ops._quantize import groups_reference as reference
from te_ops.ops._quantize.groups import (
    RowGroups,
    at_least,
    draw_rows,
    largest,
    largest_grad,
    rounded,
    total,
    transformer_workloads,
    within,
)
from te_ops.ops._quantize.minifloat import E2M1, E4M3, E5M2, Minifloat, binade, exponent

if TYPE_CHECKING:
    from tvm.te import Tensor

_FLOAT8 = {"e4m3": E4M3, "e5m2": E5M2}
_MX = {"mxfp4": E2M1, "mxfp8_e4m3": E4M3, "mxfp8_e5m2": E5M2}
#: The least and the greatest scale that e8m0 holds.
_LEAST, _GREATEST = 2.0**-127, 2.0**127
_LEAST_NORMAL_E4M3 = 2.0**-6


class _RowScale(NamedTuple):
    element: Minifloat
    amax: Tensor
    bounds: tuple[float, float]
    scale: Tensor

    @classmethod
    def of(
        cls, x: Tensor, format: str, amax_min: float | None, amax_max: float | None
    ) -> _RowScale:
        RowGroups.of(x, None)
        check_choice(_FLOAT8, format=format)
        low, high = amax_min or 0.0, math.inf if amax_max is None else amax_max
        check_number(0, amax_min=low)
        if amax_max is not None:
            check_number(low, amax_max=amax_max)
        element, amax = _FLOAT8[format], largest(x)
        bounded = widen(clamp(round_like(amax, x), number(low, x), number(high, x)))
        scale = rounded(bounded / number(element.largest, amax), dtype_of(x))
        return cls(element, amax, (low, high), scale)


@catalogue_op
def fake_quantize_float8(
    x: Tensor,
    *,
    format: str = "e4m3",
    amax_min: float | None = None,
    amax_max: float | None = None,
) -> Tensor:
    """torchao's `Float8FakeQuantizer` by row, to `"e4m3"` or `"e5m2"`.

        s = T(clamp(max|x|, amax_min, amax_max)/largest)      y = format(x/s)·s
        dx = ([|x/s| ≤ largest] format(dy·s))/s + the gradient through s, at a row's extremes

    The bounds are torchao's `hp_value_lb` and `hp_value_ub`. Two of its traits come with its bits.
    A row of zeros gives NaN, unless there is an `amax_min`. And dy·s is rounded to float8, so a
    small gradient vanishes: in e4m3, any with |dy|·max|x| under 0.44.
    """
    row = _RowScale.of(x, format, amax_min, amax_max)
    return round_like(row.element.nearest(widen(x) / row.scale) * row.scale, x)


@fake_quantize_float8.bprop
def _float8_bprop(x: Tensor, *, out: Tensor, dout: Tensor, **attributes: Any) -> tuple[Tensor]:
    return (float8_grad(dout, x, **attributes),)


def float8_grad(dy: Tensor, x: Tensor, **attributes: Any) -> Tensor:
    element, amax, bounds, scale = _RowScale.of(x, **attributes)
    dy, ratio, dtype = widen(dy), widen(x) / scale, dtype_of(x)
    in_range = topi.less_equal(topi.abs(ratio), number(element.largest, ratio))
    dratio = masked(in_range, element.cast(dy * scale))
    dscale = rounded(total(dy * element.nearest(ratio) - dratio * (ratio / scale)), dtype)
    damax = round_like(dscale / number(element.largest, dscale), x)
    if bounds != (0, math.inf):
        damax = masked(within(round_like(amax, x), *bounds), damax)
    return round_like(rounded(dratio / scale, dtype) + largest_grad(damax, x, amax), x)


@catalogue_op
def fake_quantize_block(
    x: Tensor, tensor_scale: Tensor | None = None, *, format: str = "mxfp4", scaling: str = "rceil"
) -> Tensor:
    """torchao's round trip through a block-scaled format: MXFP4, MXFP8 or NVFP4. dx is dy.

    `"mxfp4"`, `"mxfp8_e4m3"` and `"mxfp8_e5m2"` have groups of 32 and scales that are powers of
    two, as in `MXTensor.to_mx(x, ...).dequantize(dtype)`. `scaling` chooses the exponent. torchao
    trains with `"rceil"`, and the MX specification has `"floor"`:

        rceil   e = ceil(log2(max|x|/largest))
        floor   e = floor(log2(max|x|)) − floor(log2(largest))
        s = 2^clamp(e, −127, 127)      y = element(x/s)·s

    Where s is 2^−127, torchao divides by 1 or by 2^−126 instead, and so does this op.

    `"nvfp4"` has groups of 16, as in `NVFP4Tensor.to_nvfp4(x).dequantize(dtype)`. Only it takes
    a `tensor_scale` t, of one element, which is usually max|x|/2688 over the whole tensor:

        s = e4m3(max(max|x|/6/t, 2^−6))      y = e2m1(x·(1/t/s))·(t·s)
    """
    check_choice((*_MX, "nvfp4"), format=format)
    check_choice(("rceil", "floor"), scaling=scaling)
    if format != "nvfp4" and tensor_scale is not None:
        raise BadValue(f"tensor_scale is for the format 'nvfp4', got one with {format!r}")
    groups = RowGroups.of(x, 16 if format == "nvfp4" else 32)
    x = groups.split(x)
    if format == "nvfp4":
        element, (scale, inverse) = E2M1, _nvfp4_scales(largest(x), tensor_scale)
    else:
        element = _MX[format]
        scale, inverse = (_rceil if scaling == "rceil" else _floor)(largest(x), element)
    return groups.join(round_like(element.nearest(widen(x) * inverse) * scale, x))


@fake_quantize_block.bprop
def _block_bprop(*inputs: Tensor, out: Tensor, dout: Tensor, **_: Any) -> tuple[Tensor, None]:
    return dout, None


def _reciprocal(value: Tensor) -> Tensor:
    return topi.divide(number(1, value), value)


def _nvfp4_scales(amax: Tensor, tensor_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """What a group's elements are multiplied by after they are rounded, and before."""
    wanted = amax / number(E2M1.largest, amax)
    if tensor_scale is None:
        scale = E4M3.nearest(at_least(wanted, _LEAST_NORMAL_E4M3))
        return scale, _reciprocal(scale)
    check_dtype(FLOATS, tensor_scale=tensor_scale)
    (overall,) = scalars(compute_dtype(amax), tensor_scale=tensor_scale)
    scale = E4M3.nearest(at_least(wanted / overall, _LEAST_NORMAL_E4M3))
    return overall * scale, _reciprocal(overall) / scale


def _floor(amax: Tensor, element: Minifloat) -> tuple[Tensor, Tensor]:
    top = 2.0 ** math.floor(math.log2(element.largest))
    # Infinity counts as 2^128.
    bounds = number(_LEAST, amax), number(2 * _GREATEST / top, amax)
    scale = select(topi.isnan(amax), amax, clamp(binade(amax) / number(top, amax), *bounds))
    return scale, _reciprocal(at_least(scale, 2 * _LEAST))


def _rceil(amax: Tensor, element: Minifloat) -> tuple[Tensor, Tensor]:
    wanted = amax / number(element.largest, amax)
    # Doubled, the least scale is a normal number.
    doubled = at_least(wanted, _LEAST) * number(2, amax)
    power = binade(doubled)
    whole = exponent(power) - number(1, amax)
    # Just above a power of two, torchao's logarithm rounds to a whole number. This one does too.
    logarithm = whole + (doubled / power - number(1, amax)) * number(math.log2(math.e), amax)
    scale = select(topi.greater(logarithm, whole), power, power * number(0.5, amax))
    scale = select(topi.isnan(amax), amax, topi.minimum(scale, number(_GREATEST, amax)))
    is_least = topi.equal(scale, number(_LEAST, amax))
    return scale, select(is_least, filled(1, amax), _reciprocal(scale))


record(
    fake_quantize_float8,
    lambda draw: Case(draw.tensor()),
    samples=lambda draw: [Case(draw.tensor(), format="e5m2", amax_min=2.5, amax_max=3.0)],
    invalid=[Invalid("format", "e2m1"), Invalid("amax_min", -1.0), Invalid("amax_max", "1")],
    workloads=transformer_workloads({}),
    exact=True,
)(reference.float8)


def _block_case(draw: Draw, *tensor_scale: Any, **attributes: Any) -> Case:
    return Case(draw_rows(draw, 32), *tensor_scale, **attributes)


record(
    fake_quantize_block,
    _block_case,
    samples=lambda draw: [
        _block_case(draw, format="mxfp8_e5m2", scaling="floor"),
        _block_case(draw, draw.scalar(0.002), format="nvfp4"),
    ],
    invalid=[
        Invalid("format", "mxfp6"),
        Invalid("scaling", "even"),
        Invalid("x", lambda x: x[..., :48].copy()),
    ],
    workloads=transformer_workloads({}, {"format": "mxfp8_e4m3"}, {"format": "nvfp4"}),
    exact=True,
)(reference.block)
