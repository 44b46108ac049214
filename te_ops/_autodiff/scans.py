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

    backward = summing._replace(kind="affine")
    db = backward.scan(backward.delayed(masked(h.op.input_tensors[0], "factor")), dh)
    before = forward.delayed(h)
    da = masked(lambda *at: tirx.Mul(db(*at), before(*at)), "d_factor")
    return [da] if forward.kind == "mul" else [da, supports.known_to_have(db, support)]
