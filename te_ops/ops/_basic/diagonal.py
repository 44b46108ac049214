"""Diagonals."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from te_ops._frontend.values import shape_of
from te_ops._spec import ITEMSIZE
from te_ops._symbolic.size import is_nonnegative, minimum
from te_ops.lang import const, te
from te_ops.ops._core.checks import check_dtype, check_rank
from te_ops.ops._core.common import catalogue_op, number
from te_ops.ops._core.record import Invalid, record
from te_ops.ops._core.samples import Case

if TYPE_CHECKING:
    from tvm.te import Tensor


@catalogue_op
def matrix_diag_part(x: Tensor) -> Tensor:
    """The main diagonal of each matrix in x, of shape (…, m, n) and any dtype.

        y[…, i] = x[…, i, i]      for i < min(m, n)

    Values are copied bit for bit. The gradient puts dy on the diagonal of a zero tensor.
    """
    check_dtype(ITEMSIZE, x=x)
    check_rank(2, x=x)
    *batch, _, _ = x.shape
    length = const(minimum(*shape_of(x)[-2:]), "int64")
    return te.compute((*batch, length), lambda *index: x(*index, index[-1]), name="diagonal")


@matrix_diag_part.bprop
def _diag_part_bprop(x: Tensor, out: Tensor, dout: Tensor) -> tuple[Tensor]:
    def element(*index: Any) -> Any:
        *batch, row, column = index
        # Index by the shorter side, which cannot run past the end of the diagonal.
        position = row if is_nonnegative(shape_of(x)[-1] - shape_of(x)[-2]) else column
        return te.if_then_else(row == column, dout(*batch, position), number(0, dout))

    return (te.compute(x.shape, element, name="on_diagonal"),)


@record(
    matrix_diag_part,
    lambda draw: Case(draw.tensor()),
    samples=lambda draw: [
        Case(draw.integers((2, 3), "int32")),
        Case(draw.integers((4, 4, 2), "int8")),
        Case(draw.integers((3, 2, 2, 3), "uint8")),
    ],
    invalid=[Invalid("x", np.ravel)],
    gathers=True,
    bandwidth_bound=False,
    exact=True,
)
def _diag_part_reference(x: np.ndarray) -> Any:
    return np.diagonal(x, axis1=-2, axis2=-1)
