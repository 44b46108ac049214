"""Operations and moves for Python's operators, subscripts and methods, and `lang`'s functions."""

import math
import operator

import numpy as np

from te_ops import lang
from tests.programs import ranges
from tests.programs.moves import Misfit, _axes, _constant, _partner, _positive
from tests.programs.operations import OPERATIONS, _add, _apply, _like, _widened
from tests.programs.ranges import Range, cast, elementwise, is_float, working_dtype

# Each operator, under the name of the operation that it stands for.
_ARITHMETIC = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}
_DIVISIONS = {
    "divide": operator.truediv,
    "floor_divide": operator.floordiv,
    "floor_mod": operator.mod,
}
_BITWISE = {"bitwise_and": operator.and_, "bitwise_or": operator.or_, "bitwise_xor": operator.xor}
_SHIFTS = {"left_shift": operator.lshift, "right_shift": operator.rshift}
_RELATIONS = {
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "not_equal": operator.ne,
}
_UNARY = {"negative": operator.neg, "abs": abs, "bitwise_not": operator.invert}
_OPERATORS = _ARITHMETIC | _DIVISIONS | _BITWISE | _SHIFTS | _RELATIONS | _UNARY


def _operator(*arguments):
    *operands, name = arguments
    if name == "divide" and not is_float(operands[0].dtype):
        operands = [cast(x, "float32") for x in operands]
    if name.startswith("floor") and is_float(operands[0].dtype):
        return _widened(lambda *xs: elementwise(_OPERATORS[name], *xs, monotonic=False))(*operands)
    return _apply(name, *operands)


def _against_number(x, name, number):
    """A number takes the dtype of floats. Integers are compared with it exactly."""
    if is_float(x.dtype):
        return _apply(name, x, _like(x, number))
    return _apply(name, cast(x, "float64"), Range.of(np.array(float(number))))


def _power(x, exponent):
    if is_float(x.dtype):
        return _apply("power", x, float(exponent))
    return elementwise(lambda v: np.asarray(v**exponent), x, monotonic=False)


def _subscript_in_torch(t, x, key):
    """PyTorch has no negative steps."""
    return x.flatten()[t.tensor(np.arange(x.numel()).reshape(x.shape)[key].copy())]


def _mean(x, axes, keepdims):
    count = math.prod(x.shape[axis] for axis in axes)
    return _apply("divide", _apply("sum", x, axes, keepdims), _like(x, count))


def _reduction(x, name, axes, keepdims):
    if name in ("max", "min"):
        return _apply(name, x, axes, keepdims)
    dtype = getattr(np.ones(1, x.dtype), name)().dtype if not is_float(x.dtype) else x.dtype
    if name == "sum":
        return _apply("sum", cast(x, dtype), axes, keepdims)
    terms = cast(x, working_dtype(dtype))
    if name == "var":
        centered = _apply("subtract", terms, _mean(terms, axes, True))
        terms = _apply("multiply", centered, centered)
    return cast(_mean(terms, axes, keepdims), dtype)


def _reduction_in_torch(t, x, name, axes, keepdims):
    return (
        x.mean(axes, keepdims) if name == "mean" else OPERATIONS[name].torch(t, x, axes, keepdims)
    )


_add(
    "operator",
    _operator,
    lambda t, *arguments: _OPERATORS[arguments[-1]](*arguments[:-1]),
    lambda *arguments: _OPERATORS[arguments[-1]](*arguments[:-1]),
)
_add(
    "against_number",
    _against_number,
    lambda t, x, name, number: _RELATIONS[name](x, number),
    lambda x, name, number: _RELATIONS[name](x, number),
)
_add("**", _power, "pow", operator.pow)
_add("[]", lambda x, key: x.moved(lambda end: end[key]), _subscript_in_torch, operator.getitem)
_add(
    ".T",
    lambda x: x.moved(np.transpose),
    lambda t, x: x.permute(list(range(x.ndim))[::-1]),
    lambda x: x.T,
)
_add(".reshape", OPERATIONS["reshape"].numpy, "reshape", lambda x, shape: x.reshape(shape))
_add(
    ".reduce",
    _reduction,
    _reduction_in_torch,
    lambda x, name, axes, keepdims: getattr(x, name)(axes, keepdims=keepdims),
)


def _softplus_in_torch(t, x):
    return t.logaddexp(x, t.zeros_like(x))


for _name, _numpy, _torch in [
    ("log1p", np.log1p, "log1p"),
    ("expm1", np.expm1, "expm1"),
    ("softplus", lambda x: np.logaddexp(x, 0), _softplus_in_torch),
]:
    _add(_name, _widened(lambda x, f=_numpy: ranges.library(f, x)), _torch, getattr(lang, _name))


def _operator_names(draft, dtype):
    if dtype == "bool":
        return [*_BITWISE, *_RELATIONS, "divide"]
    if draft.differentiable:
        return [*_ARITHMETIC, "divide"]
    return [
        *_ARITHMETIC,
        *_DIVISIONS,
        *_RELATIONS,
        *([] if is_float(dtype) else _BITWISE | _SHIFTS),
    ]


def binary_operator(draft, x):
    name, y = draft.pick(_operator_names(draft, draft.values[x].dtype)), _partner(draft, x)
    draft.step("operator", [x, _positive(draft, y) if name == "divide" else y], name)


def unary_operator(draft, x):
    dtype = draft.values[x].dtype
    if dtype != "bool" and draft.one_in(3):
        draft.step("**", [x], draft.pick((2, 3) if is_float(dtype) else (2, 3, 0, 19)))
        return
    names = ["abs", *["negative"] * (dtype != "bool"), *["bitwise_not"] * (not is_float(dtype))]
    draft.step("operator", [x], draft.pick(names))


def masked(draft, x):
    numbers = (0, _constant(draft, x), 0.1, -2.5, 300)
    mask = draft.step("against_number", [x], draft.pick([*_RELATIONS]), draft.pick(numbers))
    if draft.differentiable or draft.one_in(2):
        draft.step("where", [mask, x, _partner(draft, x)])


def subscript(draft, x):
    limits, key = (None, None, None, 0, 1, 2, -1, -3, 100), []
    for extent in draft.values[x].shape:
        key += [None] * draft.one_in(6)
        if extent and draft.one_in(4):
            key.append(draft.number(-extent, extent - 1))
        else:
            step = draft.pick((None, None, 2, 3, -1, -2))
            start, stop = draft.pick(limits[:6]), draft.pick((*limits[:3], *limits[6:]))
            key.append(slice(*((stop, start) if step and step < 0 else (start, stop)), step))
    # The dots stand for a stretch of the axes, which may be none.
    first = draft.number(0, len(key))
    key[first : first + draft.pick((0, 0, 1, 2))] = [...]
    draft.step("[]", [x], tuple(key))


def rearrange(draft, x):
    size = draft.values[x].low.size
    if draft.one_in(2):
        draft.step(".T", [x])
    else:
        extent = draft.pick([n for n in range(1, 50) if size % n == 0])
        draft.step(".reshape", [x], draft.pick(((-1, extent), (extent, -1), (-1,))))


def reduce_by_method(draft, x):
    # PyTorch's variance takes no noise inside, so it would give no fair bound for a gradient.
    name = draft.pick(("sum", "mean", "max", "min", *["var"] * (not draft.differentiable)))
    if name != "sum" and not draft.values[x].low.size:
        raise Misfit
    draft.step(".reduce", [x], name, _axes(draft, x), draft.one_in(2))


def stable_function(draft, x):
    if not is_float(draft.values[x].dtype):
        raise Misfit
    name = draft.pick(("log1p", "expm1", "softplus"))
    draft.step(name, [_positive(draft, x) if name == "log1p" else x])


MOVES = (
    *(binary_operator, binary_operator, unary_operator, masked, subscript, rearrange),
    *(reduce_by_method, stable_function),
)
