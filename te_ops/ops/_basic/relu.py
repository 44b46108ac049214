"""ReLU."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from te_ops._dtypes import INTEGERS
from te_ops._frontend.values import dtype_of
from te_ops.lang import topi
from te_ops.ops._core.checks import FLOATS, check_dtype, check_same_shape
from te_ops.ops._core.common import catalogue_op, masked, number
from te_ops.ops._core.record import Invalid, record
from te_ops.ops._core.samples import Case, workloads

if TYPE_CHECKING:
    from tvm.te import Tensor


@catalogue_op
def relu(x: Tensor) -> Tensor:
    """max(x, 0) of floats or integers. NaN gives NaN. The gradient is `relu_grad`."""
    check_dtype(FLOATS + INTEGERS, x=x)
    return topi.maximum(x, number(0, x))


@relu.bprop
def _relu_bprop(x: Tensor, *, out: Tensor, dout: Tensor) -> tuple[Tensor]:
    return (relu_grad(dout, out),)


@record(
    relu,
    lambda draw: Case(draw.tensor()),
    samples=lambda draw: [Case(draw.tensor((70,), "int8", deviation=20))],
    workloads=workloads(layouts=("NHWC",)),
    exact=True,
)
def _relu_reference(x: np.ndarray) -> Any:
    return np.maximum(x, np.zeros((), x.dtype))


@catalogue_op
def relu_grad(dy: Tensor, y: Tensor) -> Tensor:
    """The gradient of `relu`. y may be its input or its output.

        dx = dy where y > 0, else 0

    So dx is 0 where y is 0 or NaN, whatever dy is.
    """
    check_dtype(FLOATS + INTEGERS, dy=dy)
    check_dtype([dtype_of(dy)], y=y)
    check_same_shape(dy=dy, y=y)
    return masked(topi.greater(y, number(0, y)), dy)


@relu_grad.bprop
def _relu_grad_bprop(dy: Tensor, y: Tensor, *, out: Tensor, dout: Tensor) -> tuple[Tensor, None]:
    return relu_grad(dout, y), None


@record(
    relu_grad,
    lambda draw: Case(draw.tensor(), draw.tensor(relu=True)),
    invalid=[Invalid("y", lambda y: y.astype("float16"))],
    workloads=workloads(layouts=("NHWC",)),
    exact=True,
)
def _relu_grad_reference(dy: np.ndarray, y: np.ndarray) -> Any:
    return np.where(y > 0, dy, np.zeros((), dy.dtype))
