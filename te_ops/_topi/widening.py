"""Formulas that are right in float32. On 16-bit floats they run in float32 and round once."""

import inspect
from typing import Any

from tvm import te

from te_ops._spec import is_float
from te_ops._topi.routing import Stock, repairs
from te_ops._topi.tensors import HALVES, axis_of, cast, dtype_of, require_float, wide, widen

# The other convolutions, and dense, call one of these.
_CONVOLUTIONS = (
    *("conv", "conv2d_hwcn", "conv2d_NCHWc", "conv2d_NCHWc_OIHWo", "correlation_nchw"),
    *("conv1d_transpose_ncw", "group_conv1d_transpose_ncw"),
    *("declaration_conv2d_transpose_impl", "group_conv2d_transpose_nchw"),
    *("declaration_conv3d_transpose_impl", "group_conv3d_transpose_ncdhw"),
    *("conv2d_winograd_nchw", "conv2d_winograd_nchw_without_weight_transform"),
    *("conv2d_winograd_nhwc", "conv2d_winograd_nhwc_without_weight_transform"),
    *("conv2d_winograd_weight_transform", "conv3d_winograd_weight_transform"),
    *("depthwise_conv2d_nchw", "depthwise_conv2d_nhwc"),
    *("depthwise_conv2d_backward_input_nhwc", "depthwise_conv2d_backward_weight_nhwc"),
    *("deformable_conv2d_nchw", "deformable_conv2d_nhwc"),
)


@repairs(*(f"nn.{name}" for name in _CONVOLUTIONS))
@repairs("matmul", "tensordot", "einsum", "nn.matmul", "nn.batch_matmul", "nn.dense_pack")
@repairs("elemwise_sum", "nn.scale_shift_nchw", "nn.scale_shift_nhwc", "nn.scale_shift_nchwc")
@repairs("nn.nll_loss", "nn.simulated_quantize", "nn.simulated_dequantize")
@repairs("image.grid_sample", "vision.multibox_transform_loc")
@repairs("vision.roi_align_nchw", "vision.roi_align_nhwc", "vision.roi_pool_nchw")
def in_float32(stock: Stock, *arguments: Any) -> Any:
    """TOPI's own graph, which is then dropped, says what dtypes the results have."""
    given = stock(*arguments)
    bound = inspect.signature(stock).bind(*arguments)
    if (asked := bound.arguments.get("out_dtype")) is not None and str(asked) in HALVES:
        bound.arguments["out_dtype"] = "float32"
    elif not any(map(_has_halves, arguments)):
        return given
    return _rounded_like(stock(*map(_widened, bound.args)), given)


def _has_halves(argument: Any) -> bool:
    if isinstance(argument, list | tuple):
        return any(map(_has_halves, argument))
    return isinstance(argument, te.Tensor) and dtype_of(argument) in HALVES


def _widened(argument: Any) -> Any:
    if not _has_halves(argument):
        return argument
    return widen(argument) if isinstance(argument, te.Tensor) else list(map(_widened, argument))


def _rounded_like(result: Any, model: Any) -> Any:
    if isinstance(result, te.Tensor):
        return cast(result, dtype_of(model))
    return [_rounded_like(*pair) for pair in zip(result, model, strict=True)]


@repairs("nn.softmax_common", "nn.log_softmax")
def _softmax(stock: Stock, x: Any, axis: Any, *options: Any) -> Any:
    require_float(x)
    return cast(stock(widen(x), axis_of(x, axis), *options), dtype_of(x))


@repairs("scanop")
def _scan(
    stock: Stock, x: Any, combine: Any, start: Any, name: str, axis: Any, dtype: Any, exclusive: Any
) -> Any:
    """Behind `cumsum` and `cumprod`. TVM would add booleans modulo 2."""
    dtype = str(dtype or dtype_of(x))
    running = "int64" if dtype == "bool" else wide(dtype)
    if is_float(dtype) or dtype == "bool" or dtype_of(x) in HALVES:
        x = cast(cast(x, dtype), running)
    axis = None if axis is None else axis_of(x, axis)
    return cast(stock(x, combine, start, name, axis, running, exclusive), dtype)
