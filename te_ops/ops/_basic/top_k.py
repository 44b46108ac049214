"""Top-k selection."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from te_ops._errors import BadValue
from te_ops._frontend.primitives import scatter_rows, select_largest
from te_ops._frontend.values import shape_of
from te_ops._symbolic.size import fix
from te_ops.lang import te
from te_ops.ops._core.checks import (
    FLOATS,
    check_dtype,
    check_flag,
    check_integer,
    check_rank,
    check_same_shape,
)
from te_ops.ops._core.common import catalogue_op
from te_ops.ops._core.record import Invalid, record
from te_ops.ops._core.reference import wide
from te_ops.ops._core.samples import Case, Draw, workloads

if TYPE_CHECKING:
    from tvm.te import Tensor

_DTYPES = (*FLOATS, "int32")
_LONGEST_ROW = int(np.iinfo(np.int32).max)

# Class scores for a large batch, and token scores for a small one.
_ROWS = ((4096, 1, 1, 1_000), (128, 1, 1, 50_000))


class Largest(NamedTuple):
    values: Tensor
    indices: Tensor


@catalogue_op
def top_k(x: Tensor, *, k: int, sorted: bool = True) -> Largest:
    """The k largest entries along the last axis, and their int32 indices.

    Equal values rank by the lower index, which also decides who makes the cut. +0 equals −0, and
    NaN ranks above +inf. `sorted=True` gives rank order, and `sorted=False` the same entries in
    the order of their indices. x is floating-point or int32. The gradient is `top_k_grad`.
    """
    check_dtype(_DTYPES, x=x)
    check_rank(1, x=x)
    n = _row_length(x)
    if not 1 <= n <= _LONGEST_ROW:
        raise BadValue(f"x must have rows of 1 to {_LONGEST_ROW} entries, got shape {shape_of(x)}")
    check_integer(1, n, k=k)
    check_flag(sorted=sorted)
    return Largest(*select_largest(x, int(k), by_rank=bool(sorted)))


def _row_length(x: Tensor) -> int:
    return fix(shape_of(x)[-1], "top_k is compiled for the length of its rows")


@top_k.bprop
def _top_k_bprop(x: Tensor, *, out: Largest, dout: Largest, k: int, sorted: bool) -> tuple[Tensor]:
    return (top_k_grad(dout.values, out.indices, n=_row_length(x)),)


@record(
    top_k,
    lambda draw: Case(draw.tensor(), k=min(5, draw.shape[-1])),
    samples=lambda draw: [
        Case(draw.tensor((20, 20, 10)), k=5, sorted=False),
        Case(draw.tensor((40,), "int32", deviation=5), k=7),
    ],
    invalid=[
        Invalid("k", 0),
        Invalid("k", 10**6),
        Invalid("k", 2.0),
        Invalid("sorted", "yes"),
        Invalid("x", lambda x: x[..., :0]),
        Invalid("x", lambda x: x[0, 0, 0, 0, ...]),
    ],
    workloads=workloads(_ROWS, ("NHWC",), k=5) + workloads(_ROWS, ("NHWC",), k=50),
    bandwidth_bound=False,
    exact=True,
)
def _top_k_reference(x: np.ndarray, *, k: int, sorted: bool) -> Any:
    value = wide(x)
    is_number = ~np.isnan(value)
    # The sort is stable, and its last key counts most.
    indices = np.lexsort((np.where(is_number, -value, 0), is_number))[..., :k]
    if not sorted:
        indices = np.sort(indices)
    return np.take_along_axis(x, indices, -1), indices.astype(np.int32)


@catalogue_op
def top_k_grad(dvalues: Tensor, indices: Tensor, *, n: int) -> Tensor:
    """The gradient of `top_k` on rows of n entries.

        dx[…, indices[…, j]] = dvalues[…, j]      dx = 0 elsewhere

    An index outside 0 to n − 1 is an error. Values at a repeated index, which `top_k` never
    gives, add up.
    """
    check_dtype(_DTYPES, dvalues=dvalues)
    check_dtype(("int32",), indices=indices)
    check_rank(1, dvalues=dvalues)
    check_same_shape(dvalues=dvalues, indices=indices)
    check_integer(0, _LONGEST_ROW, n=n)
    return scatter_rows(dvalues, indices, int(n))


@top_k_grad.bprop
def _top_k_grad_bprop(
    dvalues: Tensor, indices: Tensor, *, out: Tensor, dout: Tensor, n: int
) -> tuple[Tensor, None]:
    return _gather_rows(dout, indices), None


# Scatter and gather are each other's gradient, which gives top_k derivatives of every order.
@catalogue_op
def _gather_rows(x: Tensor, indices: Tensor) -> Tensor:
    return te.compute(indices.shape, lambda *at: x(*at[:-1], indices(*at)), name="gathered")


@_gather_rows.bprop
def _gather_bprop(x: Tensor, indices: Tensor, *, out: Tensor, dout: Tensor) -> tuple[Tensor, None]:
    return top_k_grad(dout, indices, n=_row_length(x)), None


def _grad_case(draw: Draw) -> Case:
    *rows, n = draw.shape
    k = min(5, n)
    first = draw.random.integers(max(n, 1), size=(*rows, 1))
    indices = (first + np.arange(k) * n // max(k, 1)) % max(n, 1)
    return Case(draw.tensor(indices.shape), indices.astype(np.int32), n=n)


@record(
    top_k_grad,
    _grad_case,
    invalid=[Invalid("n", -1), Invalid("indices", lambda indices: indices.astype("float32"))],
    workloads=workloads(_ROWS, ("NHWC",)),
    bandwidth_bound=False,
    exact=True,
)
def _top_k_grad_reference(dvalues: np.ndarray, indices: np.ndarray, *, n: int) -> Any:
    dx = np.zeros((*dvalues.shape[:-1], n), dvalues.dtype)
    np.put_along_axis(dx, indices, dvalues, -1)
    return dx
