"""Checks a peer's results against the reference.

The bar is far lower than te-ops' own, on purpose. A peer that sums less carefully, or misses a
quantisation step on rare ties, is still one that a user could choose, and so still a rival.
"""

import math
from typing import Any

import numpy as np

from te_ops._spec import is_float
from te_ops.ops._core.record import Record
from te_ops.ops._core.samples import Case

#: The largest root-mean-square error of an output, as a share of its root mean square.
_RIVAL_ERROR = 0.02
#: Elements compared at a time: few enough to stay in the cache.
_BLOCK = 1 << 16

Outputs = tuple[Any, ...]


def judge_peer(record: Record, case: Case, outputs: Outputs, expected: Outputs) -> dict[str, Any]:
    got, wanted = _signature(outputs), _signature(expected)
    if got != wanted:
        return {"status": "wrong", "detail": f"returned {got}, expected {wanted}"}
    pairs = zip(comparable(record, case, outputs), comparable(record, case, expected), strict=True)
    error = max(relative_error(*pair) for pair in pairs if pair[1] is not None)
    if error > _RIVAL_ERROR:
        return {"status": "wrong", "detail": f"relative error {error:.2g}"}
    return {"status": "ok", "error": error}


def comparable(record: Record, case: Case, outputs: Outputs) -> Outputs:
    """The outputs less what a peer is not held to, such as which of equal entries top_k names."""
    if record.name == "vjp(layer_norm)":
        # In bfloat16 PyTorch's dgamma and dbeta are off by several percent. It is still the rival.
        return outputs[:1]
    if record.name != "top_k":
        return outputs
    values, indices = outputs
    return np.sort(values), np.sort(np.take_along_axis(case.inputs[0], indices, -1))


def _signature(outputs: Outputs) -> str:
    return ", ".join("None" if a is None else f"{a.dtype.name}{list(a.shape)}" for a in outputs)


def relative_error(output: np.ndarray, expected: np.ndarray) -> float:
    """‖output − expected‖ / ‖expected‖; infinite if they differ in an integer, a NaN or an inf."""
    bits = f"u{expected.itemsize}"
    if output.dtype == expected.dtype and np.array_equal(output.view(bits), expected.view(bits)):
        return 0.0
    if not is_float(expected.dtype.name):
        return math.inf
    error = norm = 0.0
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    blocks = np.nditer([output, expected], flags, op_dtypes=[np.float64] * 2, buffersize=_BLOCK)
    for got, wanted in blocks:
        squares = _squares(got, wanted)
        if not math.isfinite(sum(squares)):
            finite = np.isfinite(got) & np.isfinite(wanted)
            if not np.array_equal(got[~finite], wanted[~finite], equal_nan=True):
                return math.inf
            squares = _squares(got[finite], wanted[finite])
        error, norm = error + squares[0], norm + squares[1]
    return math.sqrt(error / norm) if norm else (math.inf if error else 0.0)


def _squares(got: np.ndarray, wanted: np.ndarray) -> tuple[float, float]:
    """The sums of squares of the error and of `wanted`. `dot` would leave BLAS spinning."""
    with np.errstate(invalid="ignore"):
        difference = got - wanted
    return float(np.einsum("i,i", difference, difference)), float(np.einsum("i,i", wanted, wanted))
