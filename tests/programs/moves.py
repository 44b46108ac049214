"""The ways to extend a draft program by a few steps, starting from its value number `x`."""

import math

from te_ops._dtypes import ARITHMETIC
from tests.programs.ranges import is_float, limits

_ON_FLOATS = ("add", "subtract", "multiply", "divide", "maximum", "minimum")
_BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor")
_ON_INTEGERS = (
    *("add", "subtract", "multiply", "maximum", "minimum", "floor_divide", "floor_mod", "mod"),
    *(*_BITWISE, "left_shift", "right_shift"),
)
_ON_BOOLEANS = ("logical_and", "logical_or", "logical_xor", "maximum", "minimum", *_BITWISE)
_COMPARISONS = ("greater", "less", "greater_equal", "less_equal", "equal", "not_equal")
_FUNCTIONS = (
    *("negative", "abs", "exp", "tanh", "sigmoid", "erf", "sin", "cos", "sqrt", "rsqrt", "log"),
    *("floor", "ceil", "trunc", "round", "exact", "stop_gradient"),
)
#: Operands of different dtypes within one of these are promoted by TOPI as by NumPy.
_FAMILIES = ({"float16", "float32", "float64"}, {"int8", "int16", "int32", "int64"})


class Misfit(Exception):
    """The move does not apply here."""


def is_material(draft):
    return lambda value: not draft.differentiable or is_float(value.dtype)


def _name(draft, x, floats, integers, booleans):
    dtype = draft.values[x].dtype
    names = floats if is_float(dtype) else booleans if dtype == "bool" else integers
    return draft.pick([name for name in names if draft.allows(name)])


def _axis(draft, x):
    if not draft.values[x].shape:
        raise Misfit
    return draft.number(0, len(draft.values[x].shape) - 1)


def _axes(draft, x):
    first = _axis(draft, x)
    return tuple(i for i in range(len(draft.values[x].shape)) if i == first or draft.one_in(3))


def _constant(draft, x):
    """Not 0, since TVM folds arithmetic with a literal zero while tracing."""
    dtype = draft.values[x].dtype
    if dtype == "bool":
        return 1
    if not is_float(dtype):
        return draft.pick((2, 1, 3, 7, *([-1, -5] if limits(dtype)[0] else []), 127))
    return draft.pick((2.0, 1.0, -1.0, 0.5, 3.0, 0.1, -7.25))


def _positive(draft, x):
    """Keeps a program whose gradient is wanted away from poles."""
    if not draft.differentiable:
        return x
    return draft.step("scalar", [draft.step("abs", [x])], "add", 0.5)


def _partner(draft, x, *, promotes=False):
    """A value that broadcasts with x: an earlier one, or a new input."""
    shape, dtype = draft.values[x].shape, draft.values[x].dtype.name

    def fits(other):
        pairs = zip(shape[::-1], other.shape[::-1], strict=False)
        return is_material(draft)(other) and all(a == b or 1 in (a, b) for a, b in pairs)

    if draft.one_in(3):
        others = [1 if draft.one_in(3) else n for n in shape]
        return draft.input(tuple(others[draft.one_in(4) :]), dtype)
    y = draft.pick([i for i, value in enumerate(draft.values) if fits(value)])
    if math.prod(map(max, shape[::-1], draft.values[y].shape[::-1])) > 3 * draft.most:
        raise Misfit
    both = {dtype, draft.values[y].dtype.name}
    if len(both) == 1 or (promotes and any(both <= family for family in _FAMILIES)):
        return y
    return draft.step("cast", [y], dtype)


def _combine(draft, x, y):
    name = _name(draft, x, _ON_FLOATS, _ON_INTEGERS, _ON_BOOLEANS)
    x, y = (y, x) if draft.one_in(3) else (x, y)
    draft.step(name, [x, _positive(draft, y) if name == "divide" else y])


def binary(draft, x):
    _combine(draft, x, _partner(draft, x, promotes=True))


def scalar(draft, x):
    name = _name(draft, x, _ON_FLOATS, _ON_INTEGERS[:8], ("maximum", "minimum"))
    draft.step("scalar", [x], name, _constant(draft, x))


def unary(draft, x):
    dtype = draft.values[x].dtype
    on_integers = ("bitwise_not", "abs", *(["negative"] if dtype.kind == "i" else []))
    name = _name(draft, x, _FUNCTIONS, on_integers, ("logical_not",))
    draft.step(name, [_positive(draft, x) if name in ("sqrt", "rsqrt", "log") else x])


def bounded(draft, x):
    if not is_float(draft.values[x].dtype):
        raise Misfit
    if draft.values[x].dtype != "bfloat16" and draft.one_in(2):
        draft.step("power", [_positive(draft, x)], draft.pick((2.0, 3.0, -1.0, 1.5)))
    else:
        draft.step("clip", [x], draft.pick((-1.0, 0.0)), draft.pick((1.0, 2.5)))


def choice(draft, x):
    name, dtype = _name(draft, x, *[_COMPARISONS] * 3), draft.values[x].dtype
    y = draft.step("full_like", [x], _constant(draft, x)) if draft.one_in(3) else _partner(draft, x)
    if dtype.name in _FAMILIES[0] and not draft.differentiable and draft.one_in(5):
        condition = draft.step(draft.pick(("isnan", "isfinite")), [x])
    elif draft.one_in(2):
        condition = draft.step(name, [x, y])
    else:
        condition = draft.step("scalar", [x], name, 0)
    if draft.differentiable or not draft.one_in(5):
        draft.step("where", [condition, *((y, x) if draft.one_in(2) else (x, y))])


def cast(draft, x):
    if draft.differentiable:
        raise Misfit
    draft.step("cast", [x], draft.pick(("float32", "float32", "float16", "bfloat16", *ARITHMETIC)))


def _reduced(draft, x, keepdims):
    on_floats = ("sum", "sum", "sum", "sum", "max", "min", "argmax", "argmin")
    name = _name(draft, x, on_floats, (*on_floats, "prod"), ("any", "all", "sum"))
    if name.startswith(("max", "min", "arg")) and 0 in draft.values[x].shape:
        raise Misfit
    return draft.step(name, [x], (_axis if "arg" in name else _axes)(draft, x), keepdims)


def reduce(draft, x):
    """Sometimes with a sibling, which may share its sweep."""
    for _ in range(1 + draft.one_in(3)):
        _reduced(draft, x, draft.one_in(2))


def normalise(draft, x):
    """A reduction that is broadcast back, as in softmax."""
    y, dtype = _reduced(draft, x, True), draft.values[x].dtype
    _combine(draft, x, y if draft.values[y].dtype == dtype else draft.step("cast", [y], dtype.name))


def window(draft, x):
    axis = _axis(draft, x)
    width = draft.pick((2, 3, 1, 5, 11))
    if width > draft.values[x].shape[axis] or draft.values[x].dtype == "bool":
        raise Misfit
    draft.step("window", [x], draft.pick(("sum", "max")), axis, width, draft.pick((1, 2, 3)))


def transpose(draft, x):
    _axis(draft, x)
    draft.step("transpose", [x], draft.permutation(len(draft.values[x].shape)))


def reshape(draft, x):
    shape, rest = [], draft.values[x].low.size
    for _ in range(draft.number(0, 3)):
        shape.append(draft.pick([n for n in range(1, 300 if rest else 9) if rest % n == 0]))
        rest //= shape[-1]
    shape.insert(draft.number(0, len(shape)), rest)
    draft.step("reshape", [x], tuple(shape))


def strided_slice(draft, x):
    axis = _axis(draft, x)
    extent, step = draft.values[x].shape[axis], draft.pick((1, 1, 2, 3, 7, -1, -2))
    if not extent:
        raise Misfit
    low, high = draft.number(0, min(extent - 1, 3)), extent - draft.number(0, min(extent - 1, 2))
    # TOPI takes an empty slice, but refuses one whose limits have crossed.
    high = max(high, low + (step < 0))
    draft.step("slice", [x], axis, *((low, high) if step > 0 else (high - 1, low)), step)


def flip(draft, x):
    draft.step("flip", [x], _axis(draft, x))


def expand(draft, x):
    axis, count, shape = _axis(draft, x), draft.pick((2, 3)), draft.values[x].shape
    match draft.pick(("repeat", "tile", "broadcast_to")):
        case "repeat":
            draft.step("repeat", [x], count, axis)
        case "tile":
            draft.step("tile", [x], tuple(count if i == axis else 1 for i in range(len(shape))))
        case "broadcast_to":
            draft.step("broadcast_to", [x], (count, *(3 if n == 1 else n for n in shape)))


def pad(draft, x):
    _axis(draft, x)
    widths = (0, 0, 0, 1, 2)
    pairs = tuple((draft.pick(widths), draft.pick(widths)) for _ in draft.values[x].shape)
    draft.step("pad", [x], pairs, _constant(draft, x))


def join(draft, x):
    axis, first = _axis(draft, x), draft.values[x]
    name = draft.pick(("concatenate", "concatenate", "stack"))

    def outline(value):
        free = axis if name == "concatenate" else None
        return value.dtype, [None if i == free else n for i, n in enumerate(value.shape)]

    alike = [i for i, value in enumerate(draft.values) if outline(value) == outline(first)]
    draft.step(name, [x, *(draft.pick(alike) for _ in range(1 + draft.one_in(4)))], axis)


def take(draft, x):
    axis = _axis(draft, x)
    if not draft.allows("take") or not draft.values[x].shape[axis]:
        raise Misfit
    at = draft.input((draft.pick((3, 1, 8, 17)),), draft.pick(("int32", "int64")), "normal")
    draft.step("take", [x, at], axis, draft.pick(("wrap", "clip")))


MOVES = (
    *(binary, binary, binary, binary, scalar, unary, unary, bounded, choice, choice, cast, cast),
    *(reduce, reduce, reduce, normalise, normalise, normalise, window),
    *(transpose, transpose, reshape, reshape, strided_slice, flip, expand, pad, join, take),
)
