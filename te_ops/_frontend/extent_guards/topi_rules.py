"""The TOPI functions that may get run-time extents, each with the rule that makes it safe.

Before you list one, read it and its repair for any branch on an extent, and run
`python -m tests.frontend.extents.sweep`.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import tvm_ffi
from tvm import te

from te_ops._frontend.counts import Count, uncounted
from te_ops._frontend.extents import fixed, is_run_time_constant, size_of
from te_ops._frontend.syntax.indexing import subscript
from te_ops._frontend.topi_repairs.routing import Stock
from te_ops._frontend.topi_repairs.tensors import as_number, compute, index, spatial_axes
from te_ops._frontend.values import broadcast_shapes, is_spread, same_shape, shape_of
from te_ops._symbolic import size as sizes
from te_ops._symbolic.size import Size, are_constant, equal

#: `with_fixed_extents`, with a reason that names the function.
Fix = Callable[..., Any]
#: Gets the function, a `Fix`, and then every argument by position. It makes the call.
Rule = Callable[..., Any]

RULES: dict[str, Rule] = {}
_SEQUENCES = (tuple, list, tvm_ffi.Array)


def with_fixed_extents(value: Any, axes: Collection[int] | None = None, *, reason: str) -> Any:
    """An argument as it is for fixed extents. Of a tensor, only `axes` are fixed, or else all."""
    if isinstance(value, te.Tensor):
        own = [*shape_of(value)]
        chosen = [axes is None or i in axes or i - len(own) in axes for i in range(len(own))]
        shape = [sizes.fix(n, reason) if is_in else n for n, is_in in zip(own, chosen, strict=True)]
        return value if shape == own else compute(shape, value, value.op.name)
    if isinstance(value, _SEQUENCES):
        items = [with_fixed_extents(item, axes, reason=reason) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return tuple(items) if isinstance(value, tuple) else items
    if type(value) in (Size, Count):
        return sizes.fix(uncounted(value), reason)
    return fixed(value, reason) if is_run_time_constant(value) else value


def _listing(*names: str) -> Callable[[Rule], Rule]:
    def enter(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return enter


@_listing("identity", "negative", "abs", "sign", "floor", "ceil", "trunc", "round", "reinterpret")
@_listing("exp", "log", "log2", "log10", "sqrt", "rsqrt", "erf", "sigmoid", "tanh", "sinh", "cosh")
@_listing("sin", "cos", "tan", "asin", "acos", "atan", "asinh", "acosh", "atanh")
@_listing("fast_exp", "fast_tanh", "fast_erf", "isnan", "isinf", "isfinite")
@_listing("logical_not", "bitwise_not", "clip", "elemwise_sum")
@_listing("sum", "prod", "max", "min", "all", "any", "argmax", "argmin")
@_listing("transpose", "flip", "expand_dims", "concatenate", "stack", "trilu", "matmul")
@_listing("repeat", "tile", "gather", "one_hot", "sequence_mask")
@_listing("scatter_elements", "index_put")
@_listing("nn.relu", "nn.leaky_relu", "nn.softplus", "nn.flatten", "nn.pad", "nn.dense")
@_listing("nn.softmax", "nn.fast_softmax", "nn.softmax_common", "nn.log_softmax")
@_listing("nn.layer_norm", "nn.rms_norm", "nn.group_norm", "nn.instance_norm", "nn.batch_norm")
@_listing("cumsum", "cumprod")
@_listing("nn.lrn", "nn.global_pool")
def _any_tensors(stock: Stock, fix: Fix, *arguments: Any) -> Any:
    """The tensors may have any shape. The other arguments must be constants."""
    return stock(*fix(arguments, axes=()))


@_listing("cast", "full_like")
def _any_scalar(stock: Stock, fix: Fix, *arguments: Any) -> Any:
    return stock(*(fix(value) if type(value) is Count else value for value in arguments))


@_listing("add", "subtract", "multiply", "divide", "floor_divide", "mod", "floor_mod", "atan2")
@_listing("maximum", "minimum", "log_add_exp", "left_shift", "right_shift", "where", "nn.add")
@_listing("greater", "less", "equal", "not_equal", "greater_equal", "less_equal")
@_listing("logical_and", "logical_or", "logical_xor", "bitwise_and", "bitwise_or", "bitwise_xor")
def _broadcasting(stock: Stock, fix: Fix, *operands: Any) -> Any:
    """TOPI takes a run-time extent to equal whichever it meets, though it may be 1, or differ."""
    shape = broadcast_shapes(*(shape_of(x) for x in operands if isinstance(x, te.Tensor)))
    return _any_scalar(stock, fix, *(_with_ones_fixed(x, shape, fix) for x in operands))


def _with_ones_fixed(x: Any, shape: Sequence[int], fix: Fix) -> Any:
    if not isinstance(x, te.Tensor):
        return x
    own = shape_of(x)
    return fix(x, [i for i in range(-x.ndim, 0) if is_spread(own[i], shape[i])])


@_listing("power")
def _power(stock: Stock, fix: Fix, base: Any, exponent: Any) -> Any:
    """A constant exponent gets a formula of its own, which rounds differently."""
    return _broadcasting(stock, fix, base, fix(exponent, axes=()))


def _as_shape(given: Any, fix: Fix) -> Any:
    return [fix(n) if type(n) is Count else n for n in given]


@_listing("reshape")
def _reshape(stock: Stock, fix: Fix, x: Any, shape: Any) -> Any:
    return stock(x, _as_shape(shape, fix) if isinstance(shape, _SEQUENCES) else fix(shape))


@_listing("full")
def _full(stock: Stock, fix: Fix, shape: Any, dtype: Any, value: Any) -> Any:
    return _any_scalar(stock, fix, shape, dtype, value)


@_listing("broadcast_to")
def _broadcast_to(stock: Stock, fix: Fix, x: Any, shape: Any) -> Any:
    wanted = [_integer(n) for n in shape]
    if None in wanted or not same_shape(broadcast_shapes(wanted, shape_of(x)), wanted):
        return stock(fix(x), fix(shape))
    return stock(_with_ones_fixed(x, wanted, fix), _as_shape(shape, fix))


def _integer(value: Any) -> Any:
    """An int or a `Size`, or else None."""
    value = as_number(uncounted(value))
    return value if isinstance(value, int | Size) else size_of(value)


def _axes(given: Any) -> list[int]:
    return [int(axis) for axis in (given if hasattr(given, "__len__") else [given])]


@_listing("squeeze")
def _squeeze(stock: Stock, fix: Fix, x: Any, axis: Any) -> Any:
    """TOPI drops only the axes that are the constant 1."""
    axis = fix(axis)
    ones = _axes(axis) if axis is not None else []
    return stock(fix(x, ones or [i for i, n in enumerate(shape_of(x)) if equal(n, 1)]), axis)


@_listing("split")
def _split(stock: Stock, fix: Fix, x: Any, sections: Any, axis: Any) -> Any:
    return stock(fix(x, _axes(fix(axis))), fix(sections), fix(axis))


@_listing("strided_slice")
def _strided_slice(stock: Stock, fix: Fix, x: Any, *rest: Any) -> Any:
    """TOPI clamps and wraps the limits as Python does, but only if all the extents are fixed."""
    begin, end, strides, axes, mode, _ = rest
    is_plain = mode == "end" and all(isinstance(limits, _SEQUENCES) for limits in (begin, end))
    if not is_plain or isinstance(strides, te.Tensor) or not _has_run_time_extents([x, begin, end]):
        return stock(fix(x), *fix(rest))
    strides = fix(strides) if strides is not None and len(strides) else [1] * len(begin)
    axes = _axes(fix(axes)) if axes is not None and len(axes) else range(len(begin))
    if not len(begin) == len(end) == len(strides) == len({axis % x.ndim for axis in axes}):
        return stock(fix(x), *fix(rest))
    slices = [slice(None)] * x.ndim
    for axis, *limits in zip(axes, begin, end, strides, strict=True):
        slices[axis] = slice(*limits)
    view = subscript(x, tuple(slices))
    # An axis that is not sliced keeps the dtype of its extent.
    shape = [(view if {i, i - x.ndim} & {*axes} else x).shape[i] for i in range(x.ndim)]
    return te.compute(shape, lambda *at: view(*at), "strided_slice")


def _has_run_time_extents(value: Any) -> bool:
    if isinstance(value, te.Tensor):
        return not are_constant(*shape_of(value))
    if isinstance(value, _SEQUENCES):
        return any(map(_has_run_time_extents, value))
    return isinstance(_integer(value), Size)


@_listing("take")
def _take(stock: Stock, fix: Fix, x: Any, indices: Any, axis: Any, batch: Any, mode: str) -> Any:
    """TOPI compares the batch axes only if they are constant."""
    return stock(*fix((x, indices, axis, batch, mode), axes=None if fix(batch) else ()))


@_listing("gather_nd", "scatter_nd")
def _by_tuples(stock: Stock, fix: Fix, x: Any, indices: Any, *rest: Any) -> Any:
    """The first axis of the indices says how many axes they index."""
    return stock(x, fix(indices, [0]), *fix(rest, axes=()))


@_listing("arange")
def _arange(stock: Stock, fix: Fix, start: Any, stop: Any, step: Any, dtype: Any) -> Any:
    first, last = (0, _integer(start)) if stop is None else (_integer(start), _integer(stop))
    if first is None or last is None or are_constant(first, last) or _integer(step) != 1:
        return stock(*fix((start, stop, step, dtype)))
    count = sizes.maximum(last - first, 0)
    return compute([count], lambda i: (index(first) + i).astype(str(dtype)), "arange")


@_listing("nn.matmul")
def _matmul(stock: Stock, fix: Fix, a: Any, b: Any, *rest: Any) -> Any:
    """TOPI compares no variable extents, and needs any others, but for the rows, to be constant."""
    _, _, transpose_a, transpose_b, *_ = rest
    if min(a.ndim, b.ndim) < 2:
        return stock(*fix((a, b, *rest)))
    inner = -2 if transpose_a else -1, -1 if transpose_b else -2
    batch = broadcast_shapes(shape_of(a)[:-2], shape_of(b)[:-2])
    fits = equal(shape_of(a)[inner[0]], shape_of(b)[inner[1]])

    def admitted(x: Any, axis: int) -> Any:
        own = shape_of(x)
        doubtful = [i for i in (*range(-x.ndim, -2), axis) if not sizes.as_symbol(own[i])]
        spread = [i for i in range(-x.ndim, -2) if is_spread(own[i], batch[i + 2])]
        # Where `b` lacks the axis, a constant 1 becomes an int32.
        ones = [i for i in range(-x.ndim, -b.ndim) if equal(own[i], 1)]
        return fix(x, doubtful + spread + ones if fits else None)

    return stock(admitted(a, inner[0]), admitted(b, inner[1]), *fix(rest, axes=()))


@_listing("nn.pool1d", "nn.pool2d", "nn.pool3d")
def _pool(stock: Stock, fix: Fix, x: Any, kernel: Any, *rest: Any) -> Any:
    """With `ceil_mode`, TOPI decides about the last window by the extent."""
    *_, ceil_mode, layout, _ = rest
    axes = spatial_axes(x, layout, len(_axes(fix(kernel)))) if ceil_mode else ()
    return stock(fix(x, axes), fix(kernel), *fix(rest))


@_listing("image.resize1d", "image.resize2d", "image.resize3d")
def _resize(stock: Stock, fix: Fix, x: Any, roi: Any, size: Any, layout: str, *rest: Any) -> Any:
    """The coordinates are fractions of the resized extents, in their lowest terms."""
    axes = spatial_axes(x, layout, int(stock.__name__[-2])) if rest[-1] is None else None
    return stock(fix(x, axes), *fix((roi, size, layout, *rest)))


@_listing("nn.adaptive_pool", "nn.adaptive_pool1d", "nn.adaptive_pool3d")
def _adaptive_pool(stock: Stock, fix: Fix, x: Any, size: Any, kind: str, layout: str) -> Any:
    """The windows' widths vary with the extent, unless there is only one."""
    counts = _axes(fix(size))
    axes = spatial_axes(x, layout, int(stock.__name__[-2]) if stock.__name__[-1] == "d" else 2)
    return stock(fix(x, () if set(counts) == {1} else axes), fix(size), kind, layout)
