"""The gradient of a scan, which is a scan in the other direction.

    h[i] = h[i - 1] * a[i] + b[i]   ->   db[i] = db[i + 1] * a[i + 1] + dh[i]
                                         da[i] = db[i] * h[i - 1]

A cumulative sum has no a, and a cumulative product no b. Nothing is divided, so a may have zeros.
"""

from collections.abc import Callable
from typing import Any

from tvm import te, tirx

from te_ops._autodiff.cotangent import predicated
from te_ops._autodiff.support import Supports
from te_ops._frontend.scans import Recurrence
from te_ops._frontend.topi_repairs.tensors import cast
from te_ops._frontend.values import dtype_of


def scan_gradients(h: te.Tensor, dh: te.Tensor, supports: Supports) -> list[te.Tensor]:
    """The gradient of each operand of the scan that made `h`."""
    forward = Recurrence.of(h.op)
    summing = Recurrence("add", forward.axis, not forward.reverse)
    # An operand is masked where all the results that follow from it are.
    support = supports.spread(dh, summing.scan)
    if forward.kind == "add":
        return [supports.known_to_have(summing.scan(dh), support)]

    def masked(element: Callable[..., Any], name: str) -> te.Tensor:
        if support is None:
            return te.compute(h.shape, lambda *at: element(*at), name)
        return te.compute(h.shape, lambda *at: predicated((support(*at),), element(*at)), name)

    # In float32, db could overflow or vanish where its product with h does not.
    backward, dtype = summing._replace(kind="affine"), dtype_of(h)
    factors = backward.delayed(masked(h.op.input_tensors[0], "factor"))
    db = backward.scan(cast(factors, "float64"), cast(dh, "float64"))
    before = cast(forward.delayed(h), "float64")
    da = masked(lambda *at: tirx.Mul(db(*at), before(*at)).astype(dtype), "d_factor")
    return [da] if forward.kind == "mul" else [da, supports.known_to_have(cast(db, dtype), support)]
