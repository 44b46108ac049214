"""torchao's integer quantisers.

These ops and the floating-point ones below find their own scales, one for each group: `group_size`
neighbours along the last axis, which it must divide, or with `group_size=None` a whole row. `min`
and `max` are over a group, and a NaN makes its whole group NaN. With run-time extents, a kernel
that cuts rows into groups is compiled for their length.

On float32 and bfloat16 data, y and dx have the bits that torchao 0.18 gives in eager mode on an x86
CPU. The exception is a gradient that goes through the scale. That is a sum, here taken in float32
and in another order, which reaches a group's extremes and the sign of a zero.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from te_ops._frontend.values import dtype_of
from te_ops.lang import topi
from te_ops.ops._core.checks import check_choice, check_integer, check_number
from te_ops.ops._core.common import (
    cast,
    catalogue_op,
    clamp,
    compute_dtype,
    filled,
    masked,
    number,
    round_like,
    select,
    widen,
)
from te_ops.ops._core.record import Invalid, record
from te_ops.ops._core.samples import Case, Draw
from te_ops.ops._quantize import groups_reference as reference
from te_ops.ops._quantize.affine_grid import nearest_code
from te_ops.ops._quantize.floating import fake_quantize_float8, float8_grad
from te_ops.ops._quantize.grid import round_even
from te_ops.ops._quantize.groups import (
    RowGroups,
    at_least,
    draw_rows,
    extreme_grad,
    extremes,
    largest,
    largest_grad,
    rounded,
    total,
    transformer_workloads,
    within,
)

if TYPE_CHECKING:
    from tvm.te import Tensor

_SMALLEST_NORMAL = {"float16": 2.0**-14, "float64": 2.0**-1022}
#: The least scale of the schemes that come from GPU kernels.
_KERNEL_EPS = 1e-6
_FLOAT8_ROWS: dict[str, Any] = {"format": "e4m3", "amax_min": 1e-12, "amax_max": None}


class _Grid(NamedTuple):
    """Signed codes of so many bits. The tensors are in the compute dtype."""

    scale: Tensor
    zero_point: Tensor
    bits: int
    #: What torchao holds the scale in, and so rounds its products to.
    dtype: str

    @property
    def codes(self) -> tuple[int, int]:
        return -(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1

    @property
    def inverse(self) -> Tensor:
        return rounded(topi.divide(number(1, self.scale), self.scale), self.dtype)

    def code(self, x: Tensor) -> Tensor:
        return round_even(rounded(widen(x) * self.inverse, self.dtype)) + self.zero_point

    def steps(self, x: Tensor) -> Tensor:
        low, high = (number(code, self.scale) for code in self.codes)
        return clamp(self.code(x), low, high) - self.zero_point

    def code_grad(self, dy: Tensor, x: Tensor) -> Tensor:
        dsteps = rounded(widen(dy) * self.scale, dtype_of(x))
        return masked(within(self.code(x), *self.codes), dsteps)


def _grid(x: Tensor, bits: int, scheme: str, eps: float | None, scale_dtype: str | None) -> _Grid:
    check_integer(2, 8, bits=bits)
    check_choice(("symmetric", "asymmetric", "midpoint"), scheme=scheme)
    check_choice(("float32", None), scale_dtype=scale_dtype)
    dtype, half = dtype_of(x), 2 ** (bits - 1)
    if eps is None:
        eps = _KERNEL_EPS if scheme == "midpoint" else _SMALLEST_NORMAL.get(dtype, 2.0**-126)
    check_number(0, eps=eps)

    def scale_of(span: Tensor, steps: float) -> Tensor:
        return widen(at_least(cast(rounded(span, dtype) / number(steps, span), dtype), eps))

    if scheme == "symmetric":
        scale = scale_of(largest(x), half - 0.5)
        zero_point = filled(0, scale)
    elif scheme == "asymmetric":
        low, high = extremes(x)
        low = topi.minimum(low, number(0, low))
        scale = scale_of(at_least(high, 0) - low, 2 * half - 1)
        first = topi.subtract(number(-half, low), round_even(rounded(low / scale, dtype)))
        zero_point = _as_int32(nearest_code(first, -half, half - 1))
    else:
        low, high = extremes(x)
        scale = scale_of(high - low, 2 * half - 1)
        middle = low + rounded(scale * number(half, scale), dtype)
        zero_point = _as_int32(topi.trunc(rounded(middle, dtype)))
    return _Grid(scale, zero_point, bits, compute_dtype(x) if scale_dtype else dtype)


def _as_int32(whole: Tensor) -> Tensor:
    """What a whole number is after x86 converts it to int32: the lowest, if it does not fit."""
    fits = topi.less(topi.abs(whole), number(2.0**31, whole))
    return select(fits, whole + filled(0, whole), filled(-(2.0**31), whole))


@catalogue_op
def fake_quantize_int(
    x: Tensor,
    *,
    bits: int = 4,
    group_size: int | None = 32,
    scheme: str = "symmetric",
    eps: float | None = None,
    scale_dtype: str | None = "float32",
) -> Tensor:
    """torchao's dynamic `IntxFakeQuantizer`, to signed integers of 2 to 8 bits.

        h = 2^(bits − 1)      lo = min(min x, 0)      hi = max(max x, 0)
        symmetric    s = max(T(max|x|/(h − ½)), eps)                z = 0
        asymmetric   s = max(T(T(hi − lo)/(2h − 1)), eps)           z = clamp(−h − even(T(lo/s)))
        midpoint     s = max(T(T(max x − min x)/(2h − 1)), eps)     z = trunc(T(min x + T(s·h)))

        q = even(x·(1/s)) + z      y = T(clamp(q) − z)·s      clamp is to [−h, h − 1]
        dx = ([q is in range] T(dy·s))·(1/s)

    torchao's `is_symmetric=False` is `"asymmetric"` by token, and `"midpoint"` by group or channel.
    The latter takes a value of x for a code, so it suits only groups that are centred on zero.
    `eps` defaults to the dtype's smallest normal number, or for `"midpoint"` to 1e-6.
    `scale_dtype` is torchao's `scale_precision`: with None, 1/s and x·(1/s) are rounded by T too.
    """
    groups = RowGroups.of(x, group_size)
    x = groups.split(x)
    grid = _grid(x, bits, scheme, eps, scale_dtype)
    steps = grid.steps(x)
    if scheme == "midpoint":  # Any other zero point is a code, and the difference is exact.
        steps = rounded(steps, dtype_of(x))
    return groups.join(round_like(steps * grid.scale, x))


@fake_quantize_int.bprop
def _int_bprop(
    x: Tensor, *, out: Tensor, dout: Tensor, group_size: int | None, **attributes: Any
) -> tuple[Tensor]:
    groups = RowGroups.of(x, group_size)
    x, dy = groups.split(x), groups.split(dout)
    grid = _grid(x, **attributes)
    return (groups.join(round_like(grid.code_grad(dy, x) * grid.inverse, x)),)


@catalogue_op
def fake_quantize_int4_weight(
    x: Tensor, *, group_size: int = 128, activation_dtype: str = "float8_e4m3fn"
) -> Tensor:
    """torchao's `Int4WeightFakeQuantizer`, which follows MSLK's int4 kernels.

    Beside `"bfloat16"` activations the grid is asymmetric:

        s = max(max x − min x, 1e-6)/15      q = even((x − min x)/s)
        y = (q − 8)·s + (min x + 8·s)

    Beside `"float8_e4m3fn"` activations it is symmetric, and follows a rounding of each row:

        w = fake_quantize_float8(x, amax_min=1e-12)      s = max(T(max|w|/8), 1e-6)
        y = clamp(even(T(w·T(1/s))), −8, 7)·s

    The gradient passes straight through `even`, and also through s and min x to a group's extremes.
    """
    check_choice(("float8_e4m3fn", "bfloat16"), activation_dtype=activation_dtype)
    check_integer(1, group_size=group_size)
    groups = RowGroups.of(x, group_size)
    if activation_dtype == "bfloat16":
        return groups.join(_asymmetric_int4(groups.split(x)))
    return groups.join(_symmetric_int4(groups.split(fake_quantize_float8(x, **_FLOAT8_ROWS))))


@fake_quantize_int4_weight.bprop
def _int4_weight_bprop(
    x: Tensor, *, out: Tensor, dout: Tensor, group_size: int, activation_dtype: str
) -> tuple[Tensor]:
    groups = RowGroups.of(x, group_size)
    dy = groups.split(dout)
    if activation_dtype == "bfloat16":
        return (groups.join(_asymmetric_int4_grad(dy, groups.split(x))),)
    w = groups.split(fake_quantize_float8(x, **_FLOAT8_ROWS))
    return (float8_grad(groups.join(_symmetric_int4_grad(dy, w)), x, **_FLOAT8_ROWS),)


class _Span(NamedTuple):
    """Sixteen values, from each group's least element to its greatest."""

    low: Tensor
    high: Tensor

    @property
    def scale(self) -> Tensor:
        return at_least(self.high - self.low, _KERNEL_EPS) / number(15, self.low)

    def position(self, x: Tensor) -> Tensor:
        return (widen(x) - self.low) / self.scale


def _asymmetric_int4(x: Tensor) -> Tensor:
    span = _Span(*extremes(x))
    middle = span.low + span.scale * number(8, span.low)
    steps = round_even(span.position(x)) - number(8, middle)
    return round_like(steps * span.scale + middle, x)


def _asymmetric_int4_grad(dy: Tensor, x: Tensor) -> Tensor:
    span, dy = _Span(*extremes(x)), widen(dy)
    position, scale = span.position(x), span.scale
    dposition = dy * scale
    # y is x + (q − position)·s. Each v − v is 0, or NaN where torchao's sums are not finite.
    dscale = total(dy * (round_even(position) - position) + (dposition - dposition))
    is_wide = topi.greater_equal(span.high - span.low, number(_KERNEL_EPS, scale))
    dhigh = masked(is_wide, dscale / number(15, scale))
    dlow = (dscale - dscale) - dhigh
    through_range = extreme_grad(dlow, x, span.low) + extreme_grad(dhigh, x, span.high)
    return round_like(dposition / scale + through_range, x)


def _symmetric_grid(x: Tensor, amax: Tensor) -> tuple[_Grid, Tensor]:
    """The grid, and its scale before that is kept from zero."""
    eighth = round_like(amax / number(8, amax), x)
    scale = widen(at_least(eighth, _KERNEL_EPS))
    return _Grid(scale, filled(0, scale), 4, dtype_of(x)), eighth


def _symmetric_int4(x: Tensor) -> Tensor:
    grid, _ = _symmetric_grid(x, largest(x))
    return round_like(grid.steps(x) * grid.scale, x)


def _symmetric_int4_grad(dy: Tensor, x: Tensor) -> Tensor:
    amax, dtype = largest(x), dtype_of(x)
    grid, eighth = _symmetric_grid(x, amax)
    dcode, inverse = grid.code_grad(dy, x), grid.inverse
    dinverse = total(dcode * widen(x))
    dscale = total(widen(dy) * grid.steps(x)) - dinverse * (inverse * inverse)
    dscale = masked(topi.greater_equal(eighth, number(_KERNEL_EPS, eighth)), dscale)
    through_range = largest_grad(round_like(dscale / number(8, dscale), x), x, amax)
    return round_like(rounded(dcode * inverse, dtype) + through_range, x)


def _case(usual_size: int, draw: Draw, **attributes: Any) -> Case:
    given = {"group_size": usual_size, **draw.attributes, **attributes}
    return Case(draw_rows(draw, given["group_size"]), **attributes)


_BY_TOKEN = {"bits": 8, "group_size": None, "scheme": "asymmetric"}

record(
    fake_quantize_int,
    lambda draw: _case(32, draw),
    samples=lambda draw: [_case(32, draw, **_BY_TOKEN)],
    invalid=[
        Invalid("bits", 9),
        Invalid("group_size", 5),
        Invalid("group_size", 0),
        Invalid("scheme", "affine"),
        Invalid("eps", -1.0),
        Invalid("scale_dtype", "int8"),
    ],
    workloads=transformer_workloads({}, _BY_TOKEN),
    exact=True,
)(reference.integer)

record(
    fake_quantize_int4_weight,
    lambda draw: _case(128, draw),
    samples=lambda draw: [_case(128, draw, activation_dtype="bfloat16")],
    invalid=[Invalid("group_size", None), Invalid("activation_dtype", "float32")],
    workloads=transformer_workloads({}, {"activation_dtype": "bfloat16"}),
    exact=True,
)(reference.int4_weight)
