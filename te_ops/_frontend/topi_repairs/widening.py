"""TOPI functions that are right only in float32. 16-bit inputs are widened, and rounded once."""

import inspect
from typing import Any

from tvm import te, tirx, topi

from te_ops._dtypes import HALVES
from te_ops._frontend.topi_repairs.routing import Stock, repairs
from te_ops._frontend.topi_repairs.tensors import (
    axis_of,
    cast,
    compute,
    number,
    require_float,
    require_shape,
    widen,
)
from te_ops._frontend.values import dtype_of, shape_of
from te_ops._spec import is_float

# The other convolutions, and dense, call one of these.
_CONVOLUTIONS = (
    *("conv", "conv2d_hwcn", "conv2d_NCHWc", "conv2d_NCHWc_OIHWo", "conv2d_NCHWc_int8"),
    *("conv1d_transpose_ncw", "group_conv1d_transpose_ncw"),
    *("declaration_conv2d_transpose_impl", "group_conv2d_transpose_nchw"),
    *("declaration_conv3d_transpose_impl", "group_conv3d_transpose_ncdhw"),
    *("depthwise_conv2d_nchw", "depthwise_conv2d_nhwc"),
    *("depthwise_conv2d_backward_input_nhwc", "depthwise_conv2d_backward_weight_nhwc"),
    *("deformable_conv2d_nchw", "deformable_conv2d_nhwc"),
)


@repairs(*(f"nn.{name}" for name in _CONVOLUTIONS))
@repairs("matmul", "tensordot", "einsum", "nn.matmul", "nn.batch_matmul")
@repairs("elemwise_sum")
@repairs("nn.simulated_quantize")
@repairs("image.grid_sample", "vision.multibox_transform_loc")
@repairs("vision.roi_align_nchw", "vision.roi_align_nhwc", "vision.roi_pool_nchw")
@repairs("vision.get_valid_counts", "vision.non_max_suppression")
def _in_float32(stock: Stock, *arguments: Any) -> Any:
    """Run in float32, and cast to the dtypes that TOPI gives for the original arguments."""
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


@repairs("nn.scale_shift_nchw", "nn.scale_shift_nhwc", "nn.scale_shift_nchwc")
def _scale_shift(stock: Stock, x: Any, scale: Any, shift: Any) -> Any:
    layout = stock.__name__.rpartition("_")[2]
    channels = [n for n, letter in zip(shape_of(x), layout, strict=True) if letter == "c"]
    require_shape(scale, channels, "the scale")
    require_shape(shift, channels, "the shift")
    return _in_float32(stock, x, scale, shift)


@repairs("nn.simulated_dequantize")
def _dequantize(stock: Stock, x: Any, *rest: Any) -> Any:
    """Widen the integers first, since subtracting the zero point would wrap."""
    return _in_float32(
        stock, cast(x, "float32") if dtype_of(x) in ("uint32", "uint64") else x, *rest
    )


@repairs("nn.nll_loss")
def _nll_loss(stock: Stock, predictions: Any, *rest: Any) -> Any:
    require_float(predictions)
    return _in_float32(stock, predictions, *rest)


@repairs("nn.correlation_nchw")
def _correlation(stock: Stock, a: Any, b: Any, *rest: Any) -> Any:
    """The result is a mean, so its sum must not wrap."""
    if is_float(dtype_of(a)) or is_float(dtype_of(b)):
        return _in_float32(stock, a, b, *rest)
    return _rounded_like(stock(cast(a, "int64"), cast(b, "int64"), *rest), stock(a, b, *rest))


@repairs("vision.all_class_non_max_suppression")
def _suppression(stock: Stock, *arguments: Any) -> Any:
    """In ONNX's format, TOPI may leave rows past the count unwritten."""
    *rows, count = _in_float32(stock, *arguments)
    if len(rows) > 1:
        return [*rows, count]
    (found,), zero = rows, number(0, "int64")
    kept = te.compute(found.shape, lambda i, j: tirx.Select(i < count(0), found(i, j), zero))
    return [kept, count]


@repairs("nn.conv2d_winograd_nchw", "nn.conv2d_winograd_nhwc")
def _winograd(stock: Stock, x: Any, weights: Any, strides: Any, padding: Any, *rest: Any) -> Any:
    """Its matrices hold fractions. In NCHW it reads whole tiles of 4, also past the edge."""
    require_float(x)
    if stock.__name__.endswith("nhwc"):
        return _in_float32(stock, x, weights, strides, padding, *rest)
    top, left, bottom, right = map(int, topi.nn.get_pad_tuple(padding, (3, 3)))
    height, width = shape_of(x)[2] + top + bottom - 2, shape_of(x)[3] + left + right - 2
    whole = top, left, bottom + -height % 4, right + -width % 4
    y = _in_float32(stock, x, weights, strides, whole, *rest)
    return compute((*shape_of(y)[:2], height, width), y, "conv2d_winograd")


@repairs("nn.softmax", "nn.fast_softmax", "nn.log_softmax")
def _softmax(stock: Stock, x: Any, axis: Any) -> Any:
    require_float(x)
    return cast(stock(widen(x), axis_of(x, axis)), dtype_of(x))
