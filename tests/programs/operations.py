"""Each operation three times: in TOPI, in NumPy on ranges, and in PyTorch if it has a gradient.

A function takes the operands, and then the step's settings.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import ml_dtypes  # noqa: F401  Teaches NumPy the name "bfloat16".
import numpy as np

from te_ops import lang
from te_ops.lang import const, te, topi
from tests.programs import ranges
from tests.programs.ranges import Range, cast, elementwise, is_float, working_dtype


class Operation(NamedTuple):
    topi: Callable
    numpy: Callable
    #: Its first argument is the torch module, which most users of this table never load.
    torch: Callable | None = None


OPERATIONS: dict[str, Operation] = {}


def _add(name, numpy, torch=None, in_topi=None):
    """By default TOPI has it under the same name. `torch` may be a name too."""
    OPERATIONS[name] = Operation(
        in_topi or (lambda *arguments: getattr(topi, name)(*arguments)),
        numpy,
        (lambda t, *arguments: getattr(t, torch)(*arguments)) if isinstance(torch, str) else torch,
    )


def _widened(function):
    """For ranges of any dtype: operands are promoted, and 16-bit floats computed in float32."""

    def on_ranges(*operands):
        dtype = np.result_type(*(operand.dtype for operand in operands))
        result = function(*(cast(operand, working_dtype(dtype)) for operand in operands))
        return result if result.dtype == "bool" else cast(result, dtype)

    return on_ranges


def _rounded(function):
    """An operation that IEEE 754 defines to the bit. On integers it may wrap."""
    return _widened(lambda *xs: elementwise(function, *xs, monotonic=is_float(xs[0].dtype)))


def _monotonic(function):
    return _widened(partial(elementwise, function))


def _library(function, **options):
    return _widened(partial(ranges.library, function, **options))


def _apply(name, *arguments):
    return OPERATIONS[name].numpy(*arguments)


def _like(x, value):
    return Range.of(np.array(value, x.dtype))


# Arithmetic

for _name, _torch in [
    *[("add", "add"), ("subtract", "sub"), ("multiply", "mul"), ("divide", "div")],
    *[("negative", "neg"), ("abs", "abs"), ("sqrt", "sqrt"), ("floor", "floor")],
    *[("ceil", "ceil"), ("trunc", "trunc"), ("round", "round"), ("floor_divide", None)],
    *[(name, None) for name in ("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not")],
    *[("left_shift", None), ("right_shift", None)],
]:
    _add(_name, _rounded(getattr(np, _name)), _torch)
_add("floor_mod", _rounded(np.mod))
_add("mod", _rounded(np.fmod))

for _name in ("exp", "log", "tanh"):
    _add(_name, _library(getattr(np, _name)), _name)
_add("erf", _library(np.vectorize(math.erf, otypes="d")), "erf")
_add("sin", _library(np.sin, monotonic=False), "sin")
_add("cos", _library(np.cos, monotonic=False), "cos")
_add(
    "power",
    lambda x, y: _library(lambda x: np.power(x, y))(x),
    "pow",
    lambda x, y: topi.power(x, const(y, x.dtype)),
)
_add("rsqrt", _widened(lambda x: _apply("divide", _like(x, 1), _apply("sqrt", x))), "rsqrt")


def _sigmoid(x):
    """A library function of its own, or the formula, which reaches 0 when exp overflows."""
    one = _like(x, 1)
    formula = _apply("divide", one, _apply("add", one, _apply("exp", _apply("negative", x))))
    whole = ranges.library(lambda x: 1 / (1 + np.exp(-x)), x)
    return Range.of(formula.low, formula.high, whole.low, whole.high)


_add("sigmoid", _widened(_sigmoid), "sigmoid")

# Conditions and choices

for _name in ("less", "less_equal", "greater", "greater_equal"):
    _add(_name, _monotonic(getattr(np, _name)), _name)
for _name in ("logical_and", "logical_or", "logical_xor", "logical_not"):
    _add(_name, _monotonic(getattr(np, _name)), _name)
_add("isnan", _monotonic(np.isnan))
_add("isfinite", _monotonic(np.isfinite))


def _equal(x, y):
    return _apply("logical_and", _apply("less_equal", x, y), _apply("greater_equal", x, y))


def _extremum(beats):
    """NaN passes. Of two zeros, NumPy returns either."""
    return _monotonic(
        lambda x, y: (
            np.where(beats(x, y) | (x != x), x, y),
            np.where(beats(y, x) | (y != y), y, x),
        )
    )


_add("equal", _equal)
_add("not_equal", lambda x, y: _apply("logical_not", _equal(x, y)))
_add("where", partial(elementwise, np.where), "where")
# At a tie the gradient goes to the first operand, where torch.maximum would share it.
_add("maximum", _extremum(np.greater), lambda t, x, y: t.where(x >= y, x, y))
_add("minimum", _extremum(np.less), lambda t, x, y: t.where(x <= y, x, y))
_add(
    "clip",
    lambda x, low, high: _apply("maximum", _apply("minimum", x, _like(x, high)), _like(x, low)),
    "clamp",
)
_add("cast", cast, lambda t, x, dtype: x.clone())
_add("exact", lambda x: x, "clone", lang.exact)
_add("stop_gradient", lambda x: x, "detach", lang.stop_gradient)
_add(
    "full_like",
    lambda x, value: Range.of(np.full(x.shape, value, x.dtype)),
    "full_like",
    lambda x, value: topi.full_like(x, const(value, x.dtype)),
)
_add(
    "scalar",
    lambda x, name, value: _apply(name, x, _like(x, value)),
    lambda t, x, name, value: OPERATIONS[name].torch(t, x, t.full_like(x, value)),
    lambda x, name, value: OPERATIONS[name].topi(x, const(value, x.dtype)),
)

# Reductions


def _first_extreme(name, t, x, axes, keepdims):
    """`torch.max` along one axis sends the gradient to the first extreme, as te-ops does."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    result = getattr(t, name)(x.permute(*kept, *axes).flatten(len(kept)), -1).values
    shape = [1 if axis in axes else n for axis, n in enumerate(x.shape)]
    return result.reshape(shape) if keepdims else result


def _position_in_topi(name, x, axis, keepdims):
    return topi.cast(getattr(topi, name)(x, axis, keepdims), "int64")


_add("sum", ranges.total, "sum")
_add("prod", partial(ranges.wrapping, np.multiply))
_add("any", partial(ranges.extreme, np.any))
_add("all", partial(ranges.extreme, np.all))
for _name in ("max", "min"):
    _add(_name, partial(ranges.extreme, getattr(np, _name)), partial(_first_extreme, _name))
for _name in ("argmax", "argmin"):
    _numpy = partial(ranges.position, getattr(np, _name))
    _add(_name, _numpy, in_topi=partial(_position_in_topi, _name))


def _window_in_topi(x, name, axis, width, step):
    shape = [(n - width) // step + 1 if i == axis else n for i, n in enumerate(x.shape)]
    k = te.reduce_axis((0, width), "k")

    def element(*at):
        return getattr(te, name)(x(*at[:axis], at[axis] * step + k, *at[axis + 1 :]), axis=k)

    return te.compute(shape, element)


def _window(x, name, axis, width, step):
    windows = x.moved(lambda end: np.lib.stride_tricks.sliding_window_view(end, width, axis))
    return _apply(name, _apply("slice", windows, axis, 0, None, step), (len(x.shape),), False)


def _window_in_torch(t, x, name, axis, width, step):
    return OPERATIONS[name].torch(t, x.unfold(axis, width, step), (x.ndim,), False)


_add("window", _window, _window_in_torch, _window_in_topi)

# Moves


def _move(name, numpy, torch, in_topi=None):
    _add(name, lambda x, *settings: x.moved(lambda end: numpy(end, *settings)), torch, in_topi)


def _along(axis, index):
    return (*[slice(None)] * axis, index)


def _slice_in_topi(x, axis, start, stop, step):
    return topi.strided_slice(x, [start], [stop], [step], [axis])


def _slice_in_torch(t, x, axis, *limits):
    return x.index_select(axis, t.tensor(range(x.shape[axis])[slice(*limits)], dtype=t.int64))


def _pad_in_torch(t, x, widths, value):
    return t.nn.functional.pad(x, [n for pair in widths[::-1] for n in pair], value=value)


def _pad_in_topi(x, widths, value):
    return topi.nn.pad(x, *map(list, zip(*widths, strict=True)), const(value, x.dtype))


def _joined(function, *arguments):
    *operands, axis = arguments
    return Range(*(function([getattr(x, e) for x in operands], axis) for e in ("low", "high")))


def _take(x, indices, axis, mode):
    return x.moved(lambda end: np.take(end, indices.low, axis, mode=mode))


def _take_in_torch(t, x, at, axis, mode):
    count = x.shape[axis]
    return x.index_select(axis, at % count if mode == "wrap" else at.clamp(0, count - 1))


_move("transpose", np.transpose, "permute")
_move("reshape", np.reshape, "reshape")
_move("broadcast_to", np.broadcast_to, "broadcast_to")
_move("flip", np.flip, lambda t, x, axis: x.flip(axis))
_move("repeat", np.repeat, "repeat_interleave")
_move("tile", np.tile, "tile")
_move("slice", lambda x, axis, *s: x[_along(axis, slice(*s))], _slice_in_torch, _slice_in_topi)
_move(
    "pad",
    lambda x, widths, value: np.pad(x, widths, constant_values=np.array(value, x.dtype)),
    _pad_in_torch,
    _pad_in_topi,
)
for _name in ("concatenate", "stack"):
    _add(
        _name,
        partial(_joined, getattr(np, _name)),
        lambda t, *arguments, name=_name: getattr(t, name)(arguments[:-1], arguments[-1]),
        lambda *arguments, name=_name: getattr(topi, name)(arguments[:-1], arguments[-1]),
    )
# Its indices are an input, so they are known.
_add("take", _take, _take_in_torch, lambda x, at, axis, mode: topi.take(x, at, axis, mode=mode))
