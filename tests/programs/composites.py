"""Composite TOPI calls. Each is held to its formula in float32, rounded to 16 bits once."""

import math

import numpy as np

from te_ops.lang import topi
from tests.programs import moves, ranges
from tests.programs.operations import OPERATIONS, Operation
from tests.programs.ranges import cast, is_float, working_dtype

_EPSILON = 0.25


def _do(name, *arguments):
    return OPERATIONS[name].numpy(*arguments)


def _add(name, in_topi, formula, in_torch=None):
    def on_ranges(x, *settings):
        return cast(formula(cast(x, working_dtype(x.dtype)), *settings), x.dtype)

    OPERATIONS[name] = Operation(in_topi, on_ranges, in_torch)


def _less_maximum(x, axis):
    return _do("subtract", x, _do("max", x, (axis,), True))


def _softmax(x, axis):
    powers = _do("exp", _less_maximum(x, axis))
    return _do("divide", powers, _do("sum", powers, (axis,), True))


def _log_softmax(x, axis):
    shifted = _less_maximum(x, axis)
    return _do("subtract", shifted, _do("log", _do("sum", _do("exp", shifted), (axis,), True)))


def _rms_norm(x, axis):
    mean = _do("scalar", _do("sum", _do("multiply", x, x), (axis,), True), "divide", x.shape[axis])
    return _do("multiply", x, _do("rsqrt", _do("scalar", mean, "add", _EPSILON)))


def _pool_in_topi(x, axis, kind, width, step):
    """The axis becomes the W of a layout of its own."""
    shape = x.shape
    planes = topi.reshape(x, (math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])))
    pooled = topi.nn.pool1d(planes, width, step, [1], [0, 0], kind, layout="NWC")
    return topi.reshape(pooled, (*shape[:axis], pooled.shape[1], *shape[axis + 1 :]))


def _pool(x, axis, kind, width, step):
    pooled = _do("window", x, "sum" if kind == "avg" else "max", axis, width, step)
    return _do("scalar", pooled, "divide", width) if kind == "avg" else pooled


def _pool_in_torch(t, x, axis, kind, width, step):
    pooled = OPERATIONS["window"].torch(t, x, "sum" if kind == "avg" else "max", axis, width, step)
    return pooled / width if kind == "avg" else pooled


def _softplus(x):
    smooth = ranges.library(lambda x: np.logaddexp(0, x), x)
    # A logarithm of an exponential, and a sum: the errors of two library functions and a rounding.
    for _ in range(2):
        smooth = ranges.library(np.positive, smooth)
    return _do("where", _do("scalar", x, "greater", 20), x, smooth)


_add("softmax", lambda *a: topi.nn.softmax(*a), _softmax, lambda t, x, axis: x.softmax(axis))
_add(
    "log_softmax",
    lambda *a: topi.nn.log_softmax(*a),
    _log_softmax,
    lambda t, x, axis: x.log_softmax(axis),
)
_add(
    "rms_norm",
    lambda x, axis: topi.nn.rms_norm(
        x, topi.full((x.shape[axis],), str(x.dtype), 1), [axis], _EPSILON
    ),
    _rms_norm,
    lambda t, x, axis: x * (x.square().mean(axis, keepdim=True) + _EPSILON).rsqrt(),
)
_add("pool", _pool_in_topi, _pool, _pool_in_torch)
_add(
    "nn.softplus",
    lambda x: topi.nn.softplus(x),
    _softplus,
    lambda t, x: t.nn.functional.softplus(x),
)
_add(
    "leaky_relu",
    lambda x: topi.nn.leaky_relu(x, 0.1),
    lambda x: _do("where", _do("scalar", x, "greater", 0), x, _do("scalar", x, "multiply", 0.1)),
    lambda t, x: t.nn.functional.leaky_relu(x, 0.1),
)
#: PyTorch's results of these are disturbed, as those of any rounded step are.
ROUNDED = ("softmax", "log_softmax", "rms_norm", "pool", "nn.softplus", "leaky_relu")


def composite(draft, x):
    value, name = draft.values[x], draft.pick(ROUNDED)
    if not is_float(value.dtype) or not value.shape or 0 in value.shape:
        raise moves.Misfit
    axis = draft.number(0, len(value.shape) - 1)
    if name == "pool":
        width = min(draft.pick((2, 3, 5, 11)), value.shape[axis])
        draft.step(name, [x], axis, draft.pick(("avg", "max")), width, draft.pick((1, 2, 3)))
    else:
        draft.step(name, [x], *([] if name in ("nn.softplus", "leaky_relu") else [axis]))


MOVES = (composite, composite)
