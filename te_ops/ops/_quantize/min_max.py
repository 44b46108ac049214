"""Min/max fake quantisation that tracks its range."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from te_ops._jit.op import Op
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
    drop_axis,
    filled,
    masked,
    number,
    round_like,
    scalars,
    select,
    widen,
)
from te_ops.ops._core.record import Invalid, record
from te_ops.ops._core.samples import Case, Draw, workloads
from te_ops.ops._quantize import reference
from te_ops.ops._quantize.grid import Grid, code_range, nudge, round_up

if TYPE_CHECKING:
    from tvm.te import Tensor


class Quantised(NamedTuple):
    y: Tensor
    new_min: Tensor
    new_max: Tensor


@dataclass(frozen=True)
class _Quantizer:
    """The attributes that a forward op and its gradient share, and the maths of both."""

    num_bits: int
    narrow_range: bool
    symmetric: bool
    ema: bool
    ema_decay: float
    quant_delay: int
    training: bool

    def __post_init__(self) -> None:
        check_flag(symmetric=self.symmetric, ema=self.ema, training=self.training)
        check_number(0, 1, ema_decay=self.ema_decay)
        check_integer(0, 2**63 - 1, quant_delay=self.quant_delay)

    def forward(
        self, channels: Channels, x: Tensor, low: Tensor, high: Tensor, step: Tensor
    ) -> Quantised:
        low, high = channels.vectors(min=low, max=high)
        values, zero = widen(x), number(0, low)
        if self.training:
            channels.check_not_empty()
            low = topi.minimum(self._follow(low, channels.reduce(topi.min, values)), zero)
            high = topi.maximum(self._follow(high, channels.reduce(topi.max, values)), zero)
        grid = self._grid(low, high).spread(channels)
        code = round_up((clamp(values, grid.low, grid.high) - grid.low) / grid.scale)
        # Unlike code·scale + low, this form sends 0 to exactly 0.
        y = grid.zero_if_degenerate(exact((code + grid.first) * grid.scale))
        return Quantised(round_like(self._unless_delayed(step, y, values), x), low, high)

    def backward(
        self, channels: Channels, dy: Tensor, x: Tensor, low: Tensor, high: Tensor, step: Tensor
    ) -> Tensor:
        grid = self._grid(*channels.vectors(min=low, max=high)).spread(channels)
        return self._unless_delayed(step, masked(grid.passes_gradient(widen(x)), dy), dy)

    def _follow(self, bound: Tensor, extreme: Tensor) -> Tensor:
        if not self.ema:
            return extreme
        decay = filled(self.ema_decay, bound)
        return exact(topi.subtract(number(1, bound), decay) * extreme) + exact(decay * bound)

    def _grid(self, low: Tensor, high: Tensor) -> Grid:
        codes = code_range(self.num_bits, self.narrow_range)
        return nudge(low, high, codes, symmetric=self.symmetric)

    def _unless_delayed(self, step: Tensor, result: Tensor, unchanged: Tensor) -> Tensor:
        (step,) = scalars("int64", step=step)
        if not self.training:
            return result
        return select(topi.less(step, number(self.quant_delay, step)), unchanged, result)


@catalogue_op
def fake_quant_with_min_max(
    x: Tensor,
    min: Tensor,
    max: Tensor,
    step: Tensor,
    *,
    num_bits: int = 8,
    narrow_range: bool = False,
    symmetric: bool = False,
    ema: bool = False,
    ema_decay: float = 0.999,
    quant_delay: int = 0,
    training: bool = True,
) -> Quantised:
    """Update a tensor's range, then round the tensor to that range's grid.

        training:  new_min = min(0, min x)                      new_max = max(0, max x)
        with ema:  new_min = min(0, (1−d)·min x + d·min)        and so for new_max; d = ema_decay
        q = floor(((clamp(x, lo, hi) − lo) / s) + 0.5)          on the grid of new_min and new_max
        y = (q + (qmin − z))·s                                  0 if the range is degenerate

    `min`, `max` and `step` have one element, and the new bounds have shape (1,). `step` is an
    integer that counts earlier training calls. While it is below `quant_delay`, training updates
    the range but returns y = x. Outside training the bounds pass through unchanged.

    The gradient is `fake_quant_with_min_max_grad` on the new bounds. The bounds get none.
    """
    quantizer = _Quantizer(num_bits, narrow_range, symmetric, ema, ema_decay, quant_delay, training)
    check_floats(x=x)
    if training:
        check_not_empty(x=x)
    low, high = map(add_axis, scalars(compute_dtype(x), min=min, max=max))
    x = add_axis(x)
    y, new_min, new_max = quantizer.forward(Channels.along(0, x=x), x, low, high, step)
    return Quantised(drop_axis(y), new_min, new_max)


@catalogue_op
def fake_quant_with_min_max_grad(
    dy: Tensor,
    x: Tensor,
    min: Tensor,
    max: Tensor,
    step: Tensor,
    *,
    num_bits: int = 8,
    narrow_range: bool = False,
    symmetric: bool = False,
    ema: bool = False,
    ema_decay: float = 0.999,
    quant_delay: int = 0,
    training: bool = True,
) -> Tensor:
    """The straight-through gradient of `fake_quant_with_min_max`.

        dx = dy                    if the forward op was delayed, or the range is degenerate
        dx = [lo ≤ x ≤ hi] dy      otherwise

    Pass the bounds that the forward op returned, with its step and its attributes.
    """
    quantizer = _Quantizer(num_bits, narrow_range, symmetric, ema, ema_decay, quant_delay, training)
    check_floats(dy=dy, x=x)
    low, high = map(add_axis, scalars(compute_dtype(x), min=min, max=max))
    dy, x = add_axis(dy), add_axis(x)
    return drop_axis(quantizer.backward(Channels.along(0, x=x), dy, x, low, high, step))


@catalogue_op
def fake_quant_with_min_max_per_channel(
    x: Tensor,
    min: Tensor,
    max: Tensor,
    step: Tensor,
    *,
    num_bits: int = 8,
    narrow_range: bool = False,
    symmetric: bool = False,
    ema: bool = False,
    ema_decay: float = 0.999,
    quant_delay: int = 0,
    training: bool = True,
    channel_axis: int = 0,
) -> Quantised:
    """`fake_quant_with_min_max` with a range for each index of `channel_axis`.

    The bounds have shape (C,). The default axis is a weight's output channels.
    """
    quantizer = _Quantizer(num_bits, narrow_range, symmetric, ema, ema_decay, quant_delay, training)
    channels = Channels.along(check_axis(x, channel_axis=channel_axis), x=x)
    return quantizer.forward(channels, x, min, max, step)


@catalogue_op
def fake_quant_with_min_max_per_channel_grad(
    dy: Tensor,
    x: Tensor,
    min: Tensor,
    max: Tensor,
    step: Tensor,
    *,
    num_bits: int = 8,
    narrow_range: bool = False,
    symmetric: bool = False,
    ema: bool = False,
    ema_decay: float = 0.999,
    quant_delay: int = 0,
    training: bool = True,
    channel_axis: int = 0,
) -> Tensor:
    """`fake_quant_with_min_max_grad` with a range for each index of `channel_axis`."""
    quantizer = _Quantizer(num_bits, narrow_range, symmetric, ema, ema_decay, quant_delay, training)
    channels = Channels.along(check_axis(x, channel_axis=channel_axis), dy=dy, x=x)
    return quantizer.backward(channels, dy, x, min, max, step)


def _straight_through(
    gradient: Op,
    x: Tensor,
    min: Tensor,
    max: Tensor,
    step: Tensor,
    *,
    out: Quantised,
    dout: Quantised,
    **attributes: Any,
) -> tuple[Tensor | None, ...]:
    return gradient(dout.y, x, out.new_min, out.new_max, step, **attributes), None, None, None


fake_quant_with_min_max.bprop(partial(_straight_through, fake_quant_with_min_max_grad))
fake_quant_with_min_max_per_channel.bprop(
    partial(_straight_through, fake_quant_with_min_max_per_channel_grad)
)


def _per_tensor(draw: Draw, *tensors: np.ndarray, **attributes: Any) -> Case:
    return Case(
        *tensors, draw.scalar(-1.3), draw.scalar(2.2), draw.scalar(5, "int32"), **attributes
    )


def _per_channel(draw: Draw, *tensors: np.ndarray, **attributes: Any) -> Case:
    state = draw.vector(-2, -1), draw.vector(1, 3), draw.scalar(5, "int32")
    return Case(*tensors, *state, channel_axis=draw.channel_axis, **attributes)


def _samples(make: Callable[..., Case], draw: Draw, *tensors: np.ndarray) -> list[Case]:
    return [
        make(draw, *tensors, num_bits=4, narrow_range=True, symmetric=True, quant_delay=5),
        make(draw, *tensors, num_bits=16, training=False, quant_delay=6),
    ]


_INVALID = [
    Invalid("num_bits", 1),
    Invalid("num_bits", 17),
    Invalid("narrow_range", "false"),
    Invalid("ema_decay", 1.5),
    Invalid("quant_delay", -1),
    Invalid("step", lambda step: step.astype(np.float32)),
]
_FORWARD = {"passes": 2, "rereads": ["x"], "reduces": True, "refuses_empty": True, "exact": True}

record(
    fake_quant_with_min_max,
    lambda draw: _per_tensor(draw, draw.tensor(), ema=True),
    samples=lambda draw: [
        *_samples(_per_tensor, draw, draw.tensor()),
        Case(draw.tensor(()), -1, 2.5, 0),
    ],
    invalid=_INVALID,
    workloads=workloads(layouts=("NHWC",)),
    **_FORWARD,
)(reference.min_max)

record(
    fake_quant_with_min_max_grad,
    lambda draw: _per_tensor(draw, draw.tensor(), draw.tensor()),
    samples=lambda draw: _samples(_per_tensor, draw, draw.tensor(), draw.tensor()),
    invalid=_INVALID,
    workloads=workloads(layouts=("NHWC",)),
    exact=True,
)(reference.min_max_grad)

record(
    fake_quant_with_min_max_per_channel,
    lambda draw: _per_channel(draw, draw.tensor(), ema=True),
    samples=lambda draw: _samples(_per_channel, draw, draw.tensor()),
    invalid=[*_INVALID, Invalid("channel_axis", 4)],
    **_FORWARD,
)(reference.min_max)

record(
    fake_quant_with_min_max_per_channel_grad,
    lambda draw: _per_channel(draw, draw.tensor(), draw.tensor()),
    samples=lambda draw: _samples(_per_channel, draw, draw.tensor(), draw.tensor()),
    invalid=[*_INVALID, Invalid("channel_axis", -5)],
    exact=True,
)(reference.min_max_grad)
