"""Gathers and scatters along an axis. Their indices are an input, and so are known."""

import numpy as np

from te_ops.lang import topi
from tests.programs import moves, ranges
from tests.programs.operations import OPERATIONS, Operation
from tests.programs.ranges import Range


def _shape_for(x, at, axis):
    return [at.shape[axis] if i == axis else n for i, n in enumerate(x.shape)]


def _in_topi(x, at, axis):
    wrapped = topi.floor_mod(topi.cast(at, "int64"), x.shape[axis])
    return topi.broadcast_to(wrapped, _shape_for(x, at, axis))


def _in_numpy(x, at, axis):
    return np.broadcast_to(at.low.astype("int64") % x.shape[axis], _shape_for(x, at, axis))


def _in_torch(x, at, axis):
    return (at.long() % x.shape[axis]).expand(_shape_for(x, at, axis))


def _scatter_add(x, updates, at, axis):
    """Each update is a term of the data's shape, which is 0 but at its position."""
    at = _in_numpy(x, at, axis)
    if at.shape != updates.shape:
        raise ValueError("the updates do not have the indices' shape")

    def terms(old, new):
        spread = np.zeros((at.shape[axis], *x.shape), x.dtype)
        for k, term in enumerate(spread):
            np.put_along_axis(term, at.take([k], axis), new.take([k], axis), axis)
        return np.concatenate([old[None], spread])

    return ranges.total(Range(terms(x.low, updates.low), terms(x.high, updates.high)), (0,), False)


OPERATIONS["gather"] = Operation(
    lambda x, at, axis: topi.gather(x, axis, _in_topi(x, at, axis)),
    lambda x, at, axis: x.moved(lambda end: np.take_along_axis(end, _in_numpy(x, at, axis), axis)),
    lambda t, x, at, axis: x.gather(axis, _in_torch(x, at, axis)),
)
OPERATIONS["scatter_add"] = Operation(
    lambda x, new, at, axis: topi.scatter_elements(x, _in_topi(x, at, axis), new, axis, "add"),
    _scatter_add,
    lambda t, x, new, at, axis: x.scatter_add(axis, _in_torch(x, at, axis), new),
)


def _indices(draft, x, axis, count):
    """They vary along some of the other axes, which the compiler then treats as batches."""
    shape = [n if draft.one_in(3) else 1 for n in draft.values[x].shape]
    shape[axis] = count
    return draft.input(tuple(shape), draft.pick(("int64", "int32")), "normal")


def gather_and_scatter(draft, x):
    shape = draft.values[x].shape
    if not shape or 0 in shape:
        raise moves.Misfit
    axis, count = draft.number(0, len(shape) - 1), draft.pick((5, 1, 3, 17, 40))
    picked = draft.step("gather", [x, _indices(draft, x, axis, count)], axis)
    if draft.one_in(2) and draft.values[x].dtype != "bool":
        draft.step("scatter_add", [x, picked, _indices(draft, x, axis, count)], axis)


MOVES = (gather_and_scatter,)
