"""One call of PyTorch's learnable fake-quantise module, and its gradient."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from te_ops.lang import switch, topi
from te_ops.ops._core.common import drop_axis, filled, layer_op, masked, round_like, widen
from te_ops.ops._qat.quantizer import UPDATED, State, observe, rounding
from te_ops.ops._quantize.affine import fake_quantize_learnable_grad
from te_ops.ops._quantize.affine_grid import Groups, nearest_code
from te_ops.ops._quantize.observer import Observer

if TYPE_CHECKING:
    from tvm.te import Tensor


@layer_op
def learn_and_quantize(
    x: Tensor,
    least_scale: Tensor,
    *buffers: Tensor,
    observer: tuple[Any, ...],
    axis: int | None,
    skip_nonfinite: bool,
) -> tuple[Tensor, ...]:
    """Rounded x, its `Rounding`, and the new range, scale and zero point of the `State`.

    While the module observes, the observer sets its parameters. While it learns, the scale is
    clamped from below.
    """
    groups, state, how = Groups.of(axis, x=x), State(*buffers), Observer(*observer)
    new, (scale, zero_point) = observe(
        groups, groups.range(x), state, how, skip_nonfinite=skip_nonfinite
    )
    scale = switch(state.observer_enabled, scale, topi.maximum(scale, drop_axis(least_scale)))
    if how.symmetric:
        zero_point = switch(state.fake_quant_enabled, filled(0, scale), zero_point)
    used = rounding(state, scale, nearest_code(zero_point, how.quant_min, how.quant_max))
    y = round_like(used.apply(groups, widen(x), observer[:2]), x)
    return y, *used, *map(groups.shaped_like, (*new, scale, zero_point), state[-UPDATED:])


@layer_op
def learn_and_quantize_grad(
    x: Tensor, dy: Tensor, scale: Tensor, zero_point: Tensor, factor: Tensor, **grid: Any
) -> tuple[Tensor, ...]:
    """The gradients of x and of the parameters, given the `Rounding`. `factor` scales theirs."""
    dx, *learnt = fake_quantize_learnable_grad(dy, x, scale, zero_point, **grid)
    rounds = topi.cast(scale, "bool")
    passed = topi.all(rounds) if scale.ndim else rounds
    return switch(passed, dx, dy), *(masked(rounds, gradient * factor) for gradient in learnt)
