"""Cumulative sums and products."""

import numpy as np

from te_ops.lang import topi
from tests.programs import moves
from tests.programs.operations import OPERATIONS, Operation
from tests.programs.ranges import Range, is_float, working_dtype

# Factors whose logarithms add up to less than this stay within float64 however they are grouped.
_LOG_RANGE = 700


def _so_far(flags, axis):
    return np.logical_or.accumulate(flags, axis)


def _floats(ufunc, terms, axis):
    working = working_dtype(terms.dtype)
    precise = terms.moved(lambda end: end.astype("f8").astype("longdouble"))
    low, high = (ufunc.accumulate(end, axis) for end in (precise.low, precise.high))
    largest = np.maximum(np.abs(precise.low), np.abs(precise.high))
    largest = np.where(np.isfinite(largest), largest, 1)
    size, unknown = ufunc.accumulate(largest, axis), _so_far(terms.unknown, axis)
    if ufunc is np.add:
        unknown |= size > np.finfo("float64").max
    else:
        reach = np.cumsum(np.abs(np.log(np.where(largest == 0, 1, largest))), axis)
        unknown |= (reach > _LOG_RANGE) | _so_far(terms.loose, axis)
    # Each step rounds to float64, and the result to its own dtype.
    error = np.where(np.isfinite(low + high), size * terms.shape[axis] * 2.0**-53, 0)
    result = Range.of(*(e.astype(working).astype(terms.dtype) for e in (low - error, high + error)))
    return result.with_either_zero().unknown_where(unknown)


def _add(name, ufunc):
    def on_ranges(x, axis, exclusive):
        if axis is None:
            x, axis = x.moved(np.ravel), 0
        if exclusive:
            is_first = np.indices(x.shape)[axis] == 0
            identity = np.array(ufunc.identity, x.dtype)
            x = x.moved(lambda end: np.where(is_first, identity, np.roll(end, 1, axis)))
        if is_float(x.dtype):
            return _floats(ufunc, x, axis)
        result = Range.of(ufunc.accumulate(x.low, axis, x.dtype))
        return result.unknown_where(_so_far(x.loose, axis))

    def in_torch(t, x, axis, exclusive):
        if axis is None:
            x, axis = x.reshape(-1), 0
        if exclusive and x.numel():
            first = t.full_like(x.narrow(axis, 0, 1), ufunc.identity)
            x = t.cat([first, x.narrow(axis, 0, x.shape[axis] - 1)], axis)
        return getattr(x, name)(axis)

    def in_topi(x, axis, exclusive):
        return getattr(topi, name)(x, axis, exclusive=exclusive)

    OPERATIONS[name] = Operation(in_topi, on_ranges, in_torch)


_add("cumsum", np.add)
_add("cumprod", np.multiply)
ROUNDED = ("cumsum", "cumprod")


def length(x, axis, exclusive):
    return x.numel() if axis is None else x.shape[axis]


def scan(draft, x):
    if not (rank := len(draft.values[x].shape)):
        raise moves.Misfit
    axis = None if draft.one_in(6) else draft.number(0, rank - 1)
    draft.step(draft.pick(("cumsum", "cumsum", "cumprod")), [x], axis, draft.one_in(4))


MOVES = (scan,)
