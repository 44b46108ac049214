"""Random numbers: dropout, and noise that is added."""

import numpy as np

from te_ops import lang
from te_ops.lang import const, topi
from tests.philox import uniform
from tests.programs.operations import OPERATIONS, Operation
from tests.programs.ranges import Range


def _dropout_in_topi(x, seed, stream):
    return topi.where(lang.random(seed, x.shape, stream=stream) < 0.75, x, const(0, x.dtype))


def _dropout(x, seed, stream):
    kept = uniform(seed, x.shape, stream) < 0.75
    return x.moved(lambda end: np.where(kept, end, np.zeros_like(end)))


def _dropout_in_torch(t, x, seed, stream):
    return t.where(t.tensor(uniform(seed, x.shape, stream) < 0.75), x, 0)


OPERATIONS["dropout"] = Operation(_dropout_in_topi, _dropout, _dropout_in_torch)
# Its seed is an input, so it is known.
OPERATIONS["random_like"] = Operation(
    lambda x, seed, stream: lang.random(seed, x.shape, stream=stream),
    lambda x, seed, stream: Range.of(uniform(seed.low, x.shape, stream)),
)


def noise(draft, x):
    stream = draft.pick((0, 1, 2**40))
    if draft.differentiable or draft.one_in(2):
        draft.step("dropout", [x], draft.pick((0, -1, 2**32 + 5)), stream)
        return
    seed = draft.input((), draft.pick(("int64", "int32", "uint64", "uint8")), "wild")
    numbers = draft.step("random_like", [x, seed], stream)
    if draft.values[x].dtype == "float32":
        draft.step("add", [x, numbers])


MOVES = (noise,)
