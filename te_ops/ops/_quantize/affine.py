"""PyTorch's affine quantisers.

With `axis=None` one scale and zero point serve the whole tensor, and have one element. Otherwise
there is one of each for every index of `axis`. On float32 and 16-bit data y and dx have the bits
that PyTorch gives on the CPU, except that a NaN stays a NaN and a huge value always clamps to the
near end of the grid.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from te_ops._dtypes import INTEGERS
from te_ops.lang import exact, topi
from te_ops.ops._core.checks import check_floats, check_number
from te_ops.ops._core.common import (
    catalogue_op,
    clamp,
    masked,
    multiply_add,
    number,
    round_like,
    select,
    widen,
)
from te_ops.ops._core.record import Invalid, record
from te_ops.ops._core.samples import BENCHMARK_SIZES, Case, Draw, workloads
from te_ops.ops._quantize import affine_reference as reference
from te_ops.ops._quantize.affine_grid import AffineGrid, Groups, check_codes, nearest_code
from te_ops.ops._quantize.grid import round_even

if TYPE_CHECKING:
    from tvm.te import Tensor


def _given_grid(groups: Groups, scale: Tensor, zero_point: Tensor, *codes: int) -> AffineGrid:
    check_codes(*codes)
    (scale,), (zero_point,) = groups.take(scale=scale), groups.take(INTEGERS, zero_point=zero_point)
    return AffineGrid(groups.spread(scale), groups.spread(zero_point), *codes)


def _learnt_grid(groups: Groups, scale: Tensor, zero_point: Tensor, *codes: int) -> AffineGrid:
    check_codes(*codes)
    scale, zero_point = groups.take(scale=scale, zero_point=zero_point)
    return AffineGrid(groups.spread(scale), groups.spread(nearest_code(zero_point, *codes)), *codes)


@catalogue_op
def fake_quantize_affine(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    *,
    quant_min: int = 0,
    quant_max: int = 255,
    axis: int | None = None,
) -> Tensor:
    """`torch.fake_quantize_per_tensor_affine`, or with an axis `fake_quantize_per_channel_affine`.

        q = even(x·(1/scale)) + zero_point
        y = (clamp(q, quant_min, quant_max) − zero_point)·scale

    `zero_point` is an integer. The gradient is `fake_quantize_affine_grad`; the scale gets none.
    """
    grid = _given_grid(Groups.of(axis, x=x), scale, zero_point, quant_min, quant_max)
    return round_like(grid.nearest(widen(x)), x)


@catalogue_op
def fake_quantize_affine_grad(
    dy: Tensor,
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    *,
    quant_min: int = 0,
    quant_max: int = 255,
    axis: int | None = None,
) -> Tensor:
    """The gradient of `fake_quantize_affine`: dy where the rounded code is in range, else 0.

    dx = [quant_min ≤ q ≤ quant_max] dy
    """
    grid = _given_grid(Groups.of(axis, dy=dy, x=x), scale, zero_point, quant_min, quant_max)
    return masked(grid.holds(widen(x)), dy)


@fake_quantize_affine.bprop
def _affine_bprop(*inputs: Tensor, out: Tensor, dout: Tensor, **grid: Any) -> tuple[Any, ...]:
    return fake_quantize_affine_grad(dout, *inputs, **grid), None, None


@catalogue_op
def fake_quantize_learnable(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    *,
    quant_min: int = 0,
    quant_max: int = 255,
    axis: int | None = None,
    grad_factor: float = 1.0,
) -> Tensor:
    """`fake_quantize_affine` for a scale and a floating-point zero point that are trained.

        z = clamp(even(zero_point), quant_min, quant_max)      y = fake_quantize_affine(x, scale, z)

    It is `torch._fake_quantize_learnable_per_tensor_affine` and its per-channel twin. The gradient
    is `fake_quantize_learnable_grad`, and `grad_factor` matters only there.
    """
    check_number(grad_factor=grad_factor)
    grid = _learnt_grid(Groups.of(axis, x=x), scale, zero_point, quant_min, quant_max)
    return round_like(grid.nearest(widen(x)), x)


class LearnableGradients(NamedTuple):
    dx: Tensor
    dscale: Tensor
    dzero_point: Tensor


@catalogue_op
def fake_quantize_learnable_grad(
    dy: Tensor,
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    *,
    quant_min: int = 0,
    quant_max: int = 255,
    axis: int | None = None,
    grad_factor: float = 1.0,
) -> LearnableGradients:
    """The gradients of learned step size quantisation.

        q = even(x·(1/scale) + z)      inside = quant_min ≤ q ≤ quant_max      dx = [inside] dy
        dscale      = grad_factor·Σ dy·(clamp(q, quant_min, quant_max) − z − [inside] x·(1/scale))
        dzero_point = −grad_factor·scale·Σ [not inside] dy

    As in PyTorch, z is added before the rounding here and after it in the forward op, so at a tie
    the two may pick different codes. The product and that sum round once, as a fused multiply-add.
    """
    check_floats(dy=dy, x=x)
    check_number(grad_factor=grad_factor)
    groups = Groups.of(axis, x=x)
    grid = _learnt_grid(groups, scale, zero_point, quant_min, quant_max)
    code = round_even(multiply_add(widen(x), grid.inverse, grid.zero_point))
    clamped = clamp(code, number(quant_min, code), number(quant_max, code))
    inside, steps = topi.equal(clamped, code), clamped - grid.zero_point
    slope = select(inside, steps - exact(widen(x) * grid.inverse), steps)
    dscale = groups.reduce(topi.sum, widen(dy) * slope)
    outside = groups.reduce(topi.sum, masked(topi.logical_not(inside), widen(dy)))
    dzero_point = outside * groups.take(scale=scale)[0] * number(-grad_factor, outside)
    return LearnableGradients(
        masked(inside, dy),
        groups.shaped_like(dscale * number(grad_factor, dscale), scale),
        groups.shaped_like(dzero_point, zero_point),
    )


@fake_quantize_learnable.bprop
def _learnable_bprop(*inputs: Tensor, out: Tensor, dout: Tensor, **grid: Any) -> Any:
    return fake_quantize_learnable_grad(dout, *inputs, **grid)


#: The layout matters only with an axis.
WORKLOADS = (
    *workloads(BENCHMARK_SIZES[1::2], layouts=("NHWC",), axis=None),
    *workloads(BENCHMARK_SIZES[1::2], layouts=("NHWC",), dtypes=("float32",)),
)
_INVALID = [Invalid("quant_max", -1), Invalid("quant_min", 0.5), Invalid("axis", 4)]


def _register(op: Any, formula: Any, tensors: int, zero_dtype: str | None, **fields: Any) -> None:
    def arguments(draw: Draw, axis: int | None, shape: Any = None, **attributes: Any) -> Case:
        data = [draw.tensor(shape) for _ in range(tensors)]
        groups = (1,) if axis is None else (data[0].shape[axis],)
        zero_point = draw.uniform(groups, 90, 130).astype(zero_dtype or draw.compute_dtype)
        return Case(*data, draw.uniform(groups, 0.01, 0.02), zero_point, axis=axis, **attributes)

    record(
        op,
        lambda draw: arguments(draw, draw.attributes.get("axis", draw.channel_axis)),
        samples=lambda draw: [arguments(draw, None, quant_min=-128, quant_max=127)],
        invalid=_INVALID,
        workloads=WORKLOADS,
        **fields,
    )(formula)


_register(fake_quantize_affine, reference.affine, 1, "int32", exact=True)
_register(fake_quantize_affine_grad, reference.affine_grad, 2, "int32", exact=True)
_register(fake_quantize_learnable, reference.learnable, 1, None, exact=True)
_register(fake_quantize_learnable_grad, reference.learnable_grad, 2, None, exact=[0], reduces=True)
