"""PyTorch's fake quantisers whose scale and zero point are trained."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from te_ops.ops._core.common import filled
from te_ops.ops._quantize.affine import fake_quantize_learnable_grad
from te_ops.torch._backend.lowerings.quantizers import fake_quantize, why_not_codes, why_not_grid
from te_ops.torch._backend.lowerings.stages import elementwise, widen
from te_ops.torch._backend.lowerings.table import Kind, aten, decomposes_unless, lowers

if TYPE_CHECKING:
    from tvm.te import Tensor


def _why_not(x: Any, scale: Any, zero_point: Any, axis: Any, low: int, high: int, *_: Any) -> Any:
    if scale.ndim != 1 or zero_point.ndim != 1:
        return "its scale or its zero point is not a vector"
    return why_not_codes(x, low, high) or why_not_grid(x, scale, zero_point, axis, torch.float32)


@decomposes_unless(aten._fake_quantize_learnable_per_channel_affine.default, _why_not)
def _by_channel(
    x: Any, scale: Any, zero_point: Any, axis: Any, low: int, high: int, *_: Any
) -> Any:
    return fake_quantize(x, scale, zero_point.round().clamp(low, high), None, axis, low, high)


@decomposes_unless(
    aten._fake_quantize_learnable_per_tensor_affine.default,
    lambda x, scale, zero_point, *rest: _why_not(x, scale, zero_point, None, *rest),
)
def _by_tensor(x: Any, scale: Any, zero_point: Any, *rest: Any) -> Any:
    return _by_channel(x, scale, zero_point, None, *rest)


def _why_not_gradients(out: Any, dy: torch.Tensor, x: torch.Tensor, *rest: Any) -> str | None:
    if {dy.dtype, x.dtype} - {torch.float32, torch.bfloat16}:
        return f"it quantises {x.dtype}"
    return _why_not(x, *rest)


@lowers(
    aten._fake_quantize_learnable_per_channel_affine_backward.default,
    kind=Kind.REDUCTION,
    unless=_why_not_gradients,
)
def _gradients(out: Any, dy: Tensor, x: Tensor, scale: Tensor, zero: Tensor, *rest: Any) -> Any:
    dy, x = widen(dy), widen(x)
    how = dict(zip(("axis", "quant_min", "quant_max", "grad_factor"), rest, strict=True))
    # PyTorch multiplies by the mask, so an infinity that is masked leaves a NaN.
    passes = fake_quantize_learnable_grad(filled(1, x), x, scale, zero, **how).dx
    _, *learnt = fake_quantize_learnable_grad(dy, x, scale, zero, **how)
    return elementwise(lambda a, b: a * b, dy, passes), *learnt


@lowers(
    aten._fake_quantize_learnable_per_tensor_affine_backward.default,
    kind=Kind.REDUCTION,
    unless=lambda out, *args: _why_not_gradients(out, *args[:4], None, *args[4:]),
)
def _tensor_gradients(out: Any, dy: Any, x: Any, scale: Any, zero: Tensor, *rest: Any) -> Any:
    # Here alone PyTorch adds a half and truncates, so a negative zero point is too high by 1.
    zero = elementwise(lambda value: (value + 0.5).call("trunc"), zero)
    return _gradients(out, dy, x, scale, zero, None, *rest)
