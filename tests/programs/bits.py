"""Round trips through float8, and reinterpreted bits."""

import numpy as np

from te_ops._dtypes import ARITHMETIC, FLOAT8
from te_ops.lang import topi
from tests.programs import moves
from tests.programs.operations import OPERATIONS, Operation
from tests.programs.ranges import cast, elementwise


def _nearest_power_of_two(x):
    """e8m0 has no sign, no zero and no infinity. A tie rounds up."""
    fraction, exponent = np.frexp(np.abs(x.astype("float64")))
    power = np.ldexp(1.0, np.maximum(exponent - (fraction < 0.75), -126))
    power = np.where(np.abs(x) <= 2.0**-127, 2.0**-127, power)
    return np.where(np.isfinite(x) & (power < 2.0**128), power, np.nan).astype("float32")


def _through_float8(x, dtype):
    x = cast(x, "float32")
    if dtype == "float8_e8m0fnu":
        return elementwise(_nearest_power_of_two, x, monotonic=False)
    limit = np.float32(448 if dtype == "float8_e4m3fn" else np.inf)
    rounded = elementwise(lambda x: np.clip(x, -limit, limit).astype(dtype).astype("float32"), x)
    return rounded.unknown_where(x.unknown)


def _viewed(x, dtype):
    """The bits of a computed NaN are unspecified."""
    if x.dtype == dtype:
        return x
    viewed = elementwise(lambda x: np.asarray(x).view(dtype), x, monotonic=False)
    return viewed.unknown_where(x.low != x.low)


OPERATIONS["float8"] = Operation(
    lambda x, dtype: topi.cast(x, dtype).astype("float32"), _through_float8
)
OPERATIONS[".view"] = Operation(lambda x, dtype: x.view(dtype), _viewed)


def reinterpreted(draft, x):
    if draft.differentiable:
        raise moves.Misfit
    if draft.one_in(3):
        width = draft.values[x].dtype.itemsize
        alike = [d for d in ARITHMETIC if d != "bool" and np.dtype(d).itemsize == width]
        draft.step(".view", [x], draft.pick(alike))
    else:
        draft.step("float8", [x], draft.pick(FLOAT8))


MOVES = (reinterpreted,)
