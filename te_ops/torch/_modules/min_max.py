"""Min/max fake quantisation as a module."""

import torch
from torch import Tensor

from te_ops import ops
from te_ops._errors import naming
from te_ops.ops._core.checks import check_flag, check_integer, check_number
from te_ops.torch._bridge.wrapped import wrap
from te_ops.torch._core.state import Tracking

_per_tensor = wrap(ops.fake_quant_with_min_max)
_per_channel = wrap(ops.fake_quant_with_min_max_per_channel)

_ATTRIBUTES = ("num_bits", "narrow_range", "symmetric", "ema", "ema_decay", "quant_delay")


class FakeQuantWithMinMax(Tracking):
    """Rounds to the grid of a range that it tracks, as `ops.fake_quant_with_min_max` does.

    With `channels` there is a range for each index of `channel_axis`. The buffers are `min`, `max`
    and `step`, which counts training calls. Eval mode changes none, and quantises even during
    `quant_delay`.
    """

    min: Tensor
    max: Tensor
    step: Tensor

    def __init__(
        self,
        num_bits: int = 8,
        *,
        channels: int | None = None,
        channel_axis: int = 0,
        narrow_range: bool = False,
        symmetric: bool = False,
        ema: bool = False,
        ema_decay: float = 0.999,
        quant_delay: int = 0,
        min_init: float = -6.0,
        max_init: float = 6.0,
        skip_nonfinite: bool = False,
    ) -> None:
        super().__init__()
        size = 1 if channels is None else channels
        with naming(type(self).__name__):
            check_integer(2, 16, num_bits=num_bits)
            check_integer(1, 2**63 - 1, channels=size)
            check_integer(0, 2**63 - 1, quant_delay=quant_delay)
            check_flag(narrow_range=narrow_range, symmetric=symmetric, ema=ema)
            check_flag(skip_nonfinite=skip_nonfinite)
            check_number(0, 1, ema_decay=ema_decay)
            check_number(min_init=min_init)
            check_number(min_init, max_init=max_init)
        self.num_bits, self.narrow_range, self.symmetric = num_bits, narrow_range, symmetric
        self.channels, self.channel_axis = channels, channel_axis
        self.ema, self.ema_decay, self.quant_delay = ema, ema_decay, quant_delay
        self.skip_nonfinite = skip_nonfinite
        self.register_buffer("min", torch.full((size,), min_init, dtype=torch.float32))
        self.register_buffer("max", torch.full((size,), max_init, dtype=torch.float32))
        self.register_buffer("step", torch.zeros((), dtype=torch.int64))

    def forward(self, x: Tensor) -> Tensor:
        tensors = x, self.min, self.max, self.step
        attributes = {name: getattr(self, name) for name in _ATTRIBUTES}
        if self.channels is None:
            result = _per_tensor(*tensors, training=self.training, **attributes)
        else:
            axis = self.channel_axis
            result = _per_channel(*tensors, training=self.training, channel_axis=axis, **attributes)
        if self.training:
            self._update((self.min, result.new_min), (self.max, result.new_max))
            self.step.add_(1)
        return result.y

    def extra_repr(self) -> str:
        names = _ATTRIBUTES if self.channels is None else ("channels", "channel_axis", *_ATTRIBUTES)
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)
