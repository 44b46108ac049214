"""The abs-max quantisers as modules. Each passes its gradient straight through, with no mask."""

import torch
from torch import Tensor

from te_ops import ops
from te_ops._errors import BadValue, naming
from te_ops.ops._core.checks import check_flag, check_integer, check_number
from te_ops.torch._bridge.wrapped import wrap
from te_ops.torch._core.state import Tracking

_abs_max = wrap(ops.fake_quantize_dequantize_abs_max)
_channel_wise = wrap(ops.fake_channel_wise_quantize_dequantize_abs_max)
_moving_average = wrap(ops.fake_quantize_dequantize_moving_average_abs_max)


class _AbsMax(Tracking):
    scale: Tensor

    def __init__(self, channels: int, bit_length: int, round_type: int) -> None:
        super().__init__()
        with naming(type(self).__name__):
            check_integer(1, 2**63 - 1, channels=channels)
            check_integer(2, 16, bit_length=bit_length)
            check_integer(0, 1, round_type=round_type)
        self.bit_length, self.round_type = bit_length, round_type
        self.register_buffer("scale", torch.ones(channels, dtype=torch.float32))

    def _attributes(self) -> dict[str, float]:
        return {"bit_length": self.bit_length, "round_type": self.round_type}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self._attributes().items())


class FakeQuantAbsMax(_AbsMax):
    """Rounds to a symmetric grid that just holds the input. `scale` is the last one in training."""

    def __init__(self, bit_length: int = 8, *, round_type: int = 1) -> None:
        super().__init__(1, bit_length, round_type)

    def forward(self, x: Tensor) -> Tensor:
        y, scale = _abs_max(x, **self._attributes())
        if self.training:
            self._update((self.scale, scale))
        return y


class FakeQuantChannelWiseAbsMax(_AbsMax):
    """`FakeQuantAbsMax` with a scale for each of the `channels` indices of `quant_axis`."""

    def __init__(
        self, channels: int, bit_length: int = 8, *, round_type: int = 1, quant_axis: int = 0
    ) -> None:
        super().__init__(channels, bit_length, round_type)
        self.quant_axis = quant_axis

    def _attributes(self) -> dict[str, float]:
        return {**super()._attributes(), "quant_axis": self.quant_axis}

    def forward(self, x: Tensor) -> Tensor:
        y, scale = _channel_wise(x, **self._attributes())
        if scale.shape != self.scale.shape:
            raise BadValue(
                f"{type(self).__name__}: expected {len(self.scale)} channels on axis "
                f"{self.quant_axis}, got shape {tuple(x.shape)}"
            )
        if self.training:
            self._update((self.scale, scale))
        return y


class FakeQuantMovingAverageAbsMax(_AbsMax):
    """`FakeQuantAbsMax` with `scale = accum / state`, an unbiased average over training calls.

    `moving_rate` weights the old value. Eval mode uses `scale` as it is, which starts at 1.
    """

    accum: Tensor
    state: Tensor

    def __init__(
        self,
        bit_length: int = 8,
        *,
        round_type: int = 1,
        moving_rate: float = 0.9,
        skip_nonfinite: bool = False,
    ) -> None:
        super().__init__(1, bit_length, round_type)
        with naming(type(self).__name__):
            check_number(0, 1, moving_rate=moving_rate)
            check_flag(skip_nonfinite=skip_nonfinite)
        self.moving_rate, self.skip_nonfinite = moving_rate, skip_nonfinite
        self.register_buffer("accum", torch.zeros(1, dtype=torch.float32))
        self.register_buffer("state", torch.zeros(1, dtype=torch.float32))

    def _attributes(self) -> dict[str, float]:
        return {**super()._attributes(), "moving_rate": self.moving_rate}

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return _moving_average(x, self.scale, is_test=True, **self._attributes()).y
        new = _moving_average(x, self.scale, self.accum, self.state, **self._attributes())
        self._update((self.scale, new.scale), (self.accum, new.accum), (self.state, new.state))
        return new.y
