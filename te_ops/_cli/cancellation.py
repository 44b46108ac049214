"""Tells a wrong result from the rounding of a sum whose terms cancel.

The catalogue's own inputs have a mean, so an error is measured against the result. A user's may be
centred: their sum is then all rounding, and the promise is about the size of its terms.
"""

import numpy as np

from te_ops._bench.accuracy import Outputs
from te_ops._spec import is_float
from te_ops.ops._core.record import Record
from te_ops.ops._core.samples import Case
from te_ops.testing import assert_close


def explains(record: Record, case: Case, outputs: Outputs) -> bool:
    """Whether the error is small beside the op's result on the inputs' absolute values."""
    if not record.reduces or record.exact is True:
        return False
    sizes = record.expected(Case(*map(_absolute, case.inputs), **case.attributes))
    for position, (got, wanted) in enumerate(zip(outputs, record.expected(case), strict=True)):
        exact = position in (record.exact or ())
        try:
            assert_close(got, wanted, exact=exact, scale=_largest(sizes[position], wanted))
        except AssertionError:
            return False
    return True


def _absolute(array: np.ndarray | None) -> np.ndarray | None:
    return np.abs(array) if array is not None and is_float(array.dtype.name) else array


def _largest(*arrays: np.ndarray | None) -> float:
    wide = [np.abs(array.astype(np.float64)) for array in arrays if array is not None]
    return max((float(a.max(where=np.isfinite(a), initial=0)) for a in wide), default=0)
