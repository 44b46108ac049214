"""Min/max fake quantisation with learnt ranges, as in TensorFlow."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from te_ops.lang import exact, topi
from te_ops.ops._core.common import Channels, catalogue_op, clamp, masked, number, round_like, widen
from te_ops.ops._core.record import Invalid, record
from te_ops.ops._core.samples import Case, Draw
from te_ops.ops._quantize import reference
from te_ops.ops._quantize.grid import code_range, nudge, round_up

if TYPE_CHECKING:
    from tvm.te import Tensor


@catalogue_op
def fake_quant_with_min_max_vars_per_channel(
    x: Tensor, min: Tensor, max: Tensor, *, num_bits: int = 8, narrow_range: bool = False
) -> Tensor:
    """Round x to the grid of a given range for each index of its last axis.

        inv = (qmax − qmin) / (max − min)      k = floor((−lo·inv) + 0.5)
        y = floor((((clamp(x, lo, hi) − lo)·inv) − k) + 0.5)·s      0 if the range is degenerate

    The gradient is `fake_quant_with_min_max_vars_per_channel_gradient`.
    """
    low, high = Channels.along(-1, x=x).vectors(min=min, max=max)
    qmin, qmax = code_range(num_bits, narrow_range)
    grid = nudge(low, high, (qmin, qmax))
    inverse = topi.divide(number(qmax - qmin, low), high - low)
    zero_code = round_up(exact(-grid.low * inverse))
    code = exact((clamp(widen(x), grid.low, grid.high) - grid.low) * inverse)
    y = exact(round_up(code - zero_code) * grid.scale)
    return round_like(grid.zero_if_degenerate(y), x)


class RangeGradients(NamedTuple):
    dx: Tensor
    dmin: Tensor
    dmax: Tensor


@catalogue_op
def fake_quant_with_min_max_vars_per_channel_gradient(
    dy: Tensor,
    x: Tensor,
    min: Tensor,
    max: Tensor,
    *,
    num_bits: int = 8,
    narrow_range: bool = False,
) -> RangeGradients:
    """The gradients of a plain clamp to the nudged range. How nudging moves it is ignored.

        dx = [lo ≤ x ≤ hi] dy      dmin = Σ [x < lo] dy      dmax = Σ [x > hi] dy

    A degenerate channel has dx = dy and dmin = dmax = 0. A NaN in x counts in neither sum.
    """
    channels = Channels.along(-1, dy=dy, x=x)
    low, high = channels.vectors(min=min, max=max)
    grid = nudge(low, high, code_range(num_bits, narrow_range))
    x = widen(x)
    below = channels.sum(masked(topi.less(x, grid.low), widen(dy)))
    above = channels.sum(masked(topi.greater(x, grid.high), widen(dy)))
    dx = masked(grid.passes_gradient(x), dy)
    return RangeGradients(dx, grid.zero_if_degenerate(below), grid.zero_if_degenerate(above))


@fake_quant_with_min_max_vars_per_channel.bprop
def _bprop(
    x: Tensor, min: Tensor, max: Tensor, out: Tensor, dout: Tensor, **attributes: Any
) -> RangeGradients:
    return fake_quant_with_min_max_vars_per_channel_gradient(dout, x, min, max, **attributes)


def _case(draw: Draw, tensor_count: int) -> Case:
    """In NCHW the channel is still the last axis: only the order in memory differs."""
    tensors = (np.moveaxis(draw.tensor(), draw.channel_axis, -1) for _ in range(tensor_count))
    return Case(*tensors, draw.vector(-2, -1), draw.vector(1, 3))


def _samples(draw: Draw, tensor_count: int) -> Iterator[Case]:
    # Ordinary, degenerate, above zero and below zero.
    bounds = np.array([[-1, 0, 0.5, -2], [1, 0, 1.5, -0.25]], np.float32)
    for shape, attributes in ((4,), {"narrow_range": True}), ((19, 4), {"num_bits": 3}):
        yield Case(*(draw.tensor(shape) for _ in range(tensor_count)), *bounds, **attributes)


_INVALID = [Invalid("num_bits", 17), Invalid("num_bits", 8.0), Invalid("narrow_range", None)]

record(
    fake_quant_with_min_max_vars_per_channel,
    lambda draw: _case(draw, 1),
    samples=lambda draw: _samples(draw, 1),
    invalid=[*_INVALID, Invalid("x", np.array(1, np.float32))],
    exact=True,
)(reference.min_max_vars)

record(
    fake_quant_with_min_max_vars_per_channel_gradient,
    lambda draw: _case(draw, 2),
    samples=lambda draw: _samples(draw, 2),
    invalid=_INVALID,
    reduces=True,
    exact=[0],
)(reference.min_max_vars_gradient)
