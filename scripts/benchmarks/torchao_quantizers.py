"""torchao's own fake quantisers, chosen by the name and attributes of the op that follows each."""

from collections.abc import Callable
from typing import Any

import torch
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
from torchao.quantization.qat import fake_quantize_config as configs
from torchao.quantization.qat.fake_quantizer import FakeQuantizerBase

from te_ops.ops._core.record import RECORDS

Quantizer = Callable[..., torch.Tensor]

_ELEMENTS = {
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "mxfp4": torch.float4_e2m1fn_x2,
}


def quantizer(name: str, **attributes: Any) -> Quantizer:
    """It takes a matrix."""
    return _MAKERS[name](**{**RECORDS[name].defaults, **attributes})


def _int(
    bits: int, group_size: int | None, scheme: str, eps: float | None, scale_dtype: str | None
) -> Quantizer:
    if group_size and scheme == "asymmetric":
        raise ValueError("torchao's quantiser has this scheme only by token")
    whole_row = "per_token" if scheme == "asymmetric" else "per_channel"
    config = configs.IntxFakeQuantizeConfig(
        getattr(torch, f"int{bits}"),
        "per_group" if group_size else whole_row,
        group_size=group_size,
        is_symmetric=scheme == "symmetric",
        eps=eps,
        scale_precision=scale_dtype and getattr(torch, scale_dtype),
    )
    return FakeQuantizerBase.from_config(config)


def _int4_weight(group_size: int, activation_dtype: str) -> Quantizer:
    config = configs.Int4WeightFakeQuantizeConfig(group_size, getattr(torch, activation_dtype))
    return FakeQuantizerBase.from_config(config)


def _float8(format: str, amax_min: float | None, amax_max: float | None) -> Quantizer:
    config = configs.Float8FakeQuantizeConfig(
        _ELEMENTS[format], hp_value_lb=amax_min, hp_value_ub=amax_max
    )
    return FakeQuantizerBase.from_config(config)


def _block(format: str, scaling: str) -> Quantizer:
    def round_trip(x: torch.Tensor, tensor_scale: torch.Tensor | None) -> torch.Tensor:
        if format == "nvfp4":
            return NVFP4Tensor.to_nvfp4(x, per_tensor_scale=tensor_scale).dequantize(x.dtype)
        element = _ELEMENTS[format.removeprefix("mxfp8_")]
        return MXTensor.to_mx(x, element, 32, mode).dequantize(x.dtype)

    class StraightThrough(torch.autograd.Function):
        """What torchao's MX and NVFP4 linear layers do to each operand."""

        @staticmethod
        def forward(ctx: Any, x: torch.Tensor, tensor_scale: torch.Tensor | None) -> torch.Tensor:
            return round_trip(x, tensor_scale)

        @staticmethod
        def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor, None]:
            return dy, None

    mode = ScaleCalculationMode(scaling)
    return lambda x, tensor_scale=None: StraightThrough.apply(x, tensor_scale)


_MAKERS: dict[str, Callable[..., Quantizer]] = {
    "fake_quantize_int": _int,
    "fake_quantize_int4_weight": _int4_weight,
    "fake_quantize_float8": _float8,
    "fake_quantize_block": _block,
}
