"""PyTorch's own ops on the CPU, for the ops whose eager peer is a formula.

Its quantisers round ties to even, which a rival may.
"""

import functools
import math
from typing import Any

import torch

from te_ops._bench.peers import abs_max, min_max, resnet, tensor
from te_ops._bench.peers.arrays import Array, Arrays, Channels, channels
from te_ops._torch_internals import learnable_fake_quantize_op


def _fake_quantize(
    x: Array, step: Array, zero: Array, least: int, most: int, by: Channels | None
) -> Array:
    step, zero = step.reshape(-1).float(), zero.reshape(-1).int()
    if by:
        return torch.fake_quantize_per_channel_affine(x, step, zero, by.axis, least, most)
    return torch.fake_quantize_per_tensor_affine(x, float(step), int(zero), least, most)


def _on_grid(
    by: Channels | None, attributes: dict[str, Any], xp: Arrays, x: Array, grid: min_max._Grid
) -> Array:
    least, most = int(attributes["narrow_range"]), 2 ** attributes["num_bits"] - 1
    return _fake_quantize(x, grid.step, least - grid.first, least, most, by)


def _min_max(
    xp: Arrays, inputs: tuple[Array, ...], by: Channels | None, attributes: dict[str, Any]
) -> Array:
    return min_max._forward(xp, inputs, by, attributes, functools.partial(_on_grid, by, attributes))


def fake_quant_with_min_max(xp: Arrays, *inputs: Array, **attributes: Any) -> Array:
    return _min_max(xp, inputs, None, attributes)


def fake_quant_with_min_max_per_channel(xp: Arrays, *inputs: Array, **attributes: Any) -> Array:
    return _min_max(xp, inputs, Channels(inputs[0], attributes["channel_axis"]), attributes)


def fake_quant_with_min_max_vars_per_channel(
    xp: Arrays, x: Array, low: Array, high: Array, **attributes: Any
) -> Array:
    return _on_grid(Channels(x, -1), attributes, xp, x, min_max._nudge(xp, low, high, attributes))


def fake_quant_with_min_max_grad(xp: Arrays, *inputs: Array, **attributes: Any) -> Array:
    dy, x, low, high, step = inputs
    if min_max._delayed(step, attributes):
        return xp.copy(dy)
    low, high = min_max._mask_bounds(xp, min_max._nudge(xp, low, high, attributes))
    # hardtanh's gradient stops at the bounds, and the quantiser's passes there.
    below, above = low.nextafter(low - math.inf), high.nextafter(high + math.inf)
    return torch.ops.aten.hardtanh_backward(dy, x, float(below), float(above))


def _symmetric(x: Array, scale: Array, bit_length: int, by: Channels | None) -> Array:
    most = 2 ** (bit_length - 1) - 1
    return _fake_quantize(x, scale / most, torch.zeros_like(scale), -most, most, by)


def fake_quantize_dequantize_abs_max(xp: Arrays, x: Array, *, bit_length: int) -> Array:
    scale = abs_max._largest(xp, x, None)
    return _symmetric(x, scale, bit_length, None), scale


def fake_channel_wise_quantize_dequantize_abs_max(
    xp: Arrays, x: Array, *, bit_length: int, quant_axis: int
) -> Array:
    by = Channels(x, quant_axis)
    scale = abs_max._largest(xp, x, by)
    return _symmetric(x, scale, bit_length, by), scale


def fake_quantize_dequantize_moving_average_abs_max(
    xp: Arrays, *inputs: Array, bit_length: int, moving_rate: float, is_test: bool
) -> Array:
    scale, state, accum = abs_max._moving_average(xp, inputs, moving_rate, is_test)
    return _symmetric(inputs[0], scale, bit_length, None), scale, state, accum


def reduction_layer(xp: Arrays, x: Array, *, axis: int, op: str, coeff: float) -> Array:
    order = {"ASUM": 1, "SUMSQ": 2}.get(op.upper())
    if not order:
        return tensor.reduction_layer(xp, x, axis=axis, op=op, coeff=coeff)
    norm = torch.linalg.vector_norm(x, order, tuple(range(axis % x.ndim, x.ndim)))
    return xp.cast(xp.widen(norm) ** order * coeff, x.dtype)


def fused_bn_follow_relu_avgpool(
    xp: Arrays, residual: Array, *branch: Array, layout: str, out_dtype: str | None
) -> Array:
    y = resnet._follow(xp, branch, layout).add_(residual).relu_()
    pooled = torch.nn.functional.adaptive_avg_pool2d(y.movedim(channels(y, layout).axis, 1), 1)
    return xp.cast(pooled.flatten(1), xp.dtype(out_dtype, y.dtype))


def fake_quantize_affine(
    xp: Arrays, x: Array, *grid: Array, quant_min: int, quant_max: int, axis: int | None
) -> Array:
    by = None if axis is None else Channels(x, axis)
    return _fake_quantize(x, grid[0], grid[1], quant_min, quant_max, by)


def _learnable(backward: bool, tensors: tuple[Array, ...], axis: int | None, *rest: float) -> Array:
    """PyTorch's learnable fake quantisers, which take float32 only."""
    axes = () if axis is None else (axis,)
    native = learnable_fake_quantize_op(per_channel=axis is not None, backward=backward)
    return native(*(tensor.float() for tensor in tensors), *axes, *rest)


def fake_quantize_learnable(
    xp: Arrays, *inputs: Array, quant_min: int, quant_max: int, axis: int | None
) -> Array:
    return xp.cast(_learnable(False, inputs, axis, quant_min, quant_max), inputs[0].dtype)


def fake_quantize_learnable_grad(
    xp: Arrays, *inputs: Array, quant_min: int, quant_max: int, axis: int | None, grad_factor: float
) -> Array:
    dx, *learnt = _learnable(True, inputs, axis, quant_min, quant_max, grad_factor)
    return xp.cast(dx, inputs[0].dtype), *learnt
