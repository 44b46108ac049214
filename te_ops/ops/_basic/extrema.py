"""Maximum and minimum."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from te_ops._dtypes import INTEGERS
from te_ops._errors import BadType, BadValue
from te_ops._frontend.values import broadcast_shapes, dtype_of, is_spread, shape_of
from te_ops.lang import topi
from te_ops.ops._core.checks import FLOATS, check_dtype, check_flag, check_same_shape
from te_ops.ops._core.common import (
    broadcast,
    cast,
    catalogue_op,
    clamp,
    filled,
    number,
    round_like,
    select,
    widen,
)
from te_ops.ops._core.record import Invalid, record
from te_ops.ops._core.samples import Case, Draw, workloads

if TYPE_CHECKING:
    from collections.abc import Callable

    from tvm.te import Tensor

    Comparison = Callable[[Tensor, Tensor], Tensor]

_NUMBERS = FLOATS + INTEGERS
_WORKLOADS = workloads(layouts=("NHWC",))


def _operands(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Check the two operands, and return them with one shape and dtype."""
    check_dtype(_NUMBERS, x=x, y=y)
    try:
        shape = broadcast_shapes(shape_of(x), shape_of(y))
    except ValueError:
        raise BadValue(
            f"x and y must broadcast together, got shapes {shape_of(x)} and {shape_of(y)}"
        ) from None
    if _adapts(y, to=x):
        y = _convert(y, dtype_of(x))
    elif _adapts(x, to=y):
        x = _convert(x, dtype_of(y))
    elif dtype_of(x) != dtype_of(y):
        raise BadType(f"y must have the dtype of x, {dtype_of(x)}, got {dtype_of(y)}")
    return broadcast(x, shape), broadcast(y, shape)


def _adapts(operand: Tensor, *, to: Tensor) -> bool:
    """Whether an operand takes the other's dtype, as a 0-d one may: it may have been a number."""
    return operand.ndim == 0 and (dtype_of(to) in FLOATS or dtype_of(operand) in INTEGERS)


def _convert(scalar: Tensor, dtype: str) -> Tensor:
    """Cast, saturating integers: a bound beyond the range would otherwise wrap into it."""
    if dtype in INTEGERS and dtype != dtype_of(scalar):
        source, target = np.iinfo(dtype_of(scalar)), np.iinfo(dtype)
        limits = max(source.min, target.min), min(source.max, target.max)
        scalar = clamp(scalar, *(number(limit, scalar) for limit in limits))
    return cast(scalar, dtype)


@catalogue_op
def maximum(x: Tensor, y: Tensor) -> Tensor:
    """The larger of x and y, which broadcast together. A NaN in either gives NaN.

    Both are floats or integers of one dtype, except that a number or a 0-d operand takes the
    other's dtype; an integer saturates to it. The gradient is `maximum_grad`.
    """
    return topi.maximum(*_operands(x, y))


@catalogue_op
def minimum(x: Tensor, y: Tensor) -> Tensor:
    """The smaller of x and y, taken as `maximum` takes them. The gradient is `minimum_grad`."""
    return topi.minimum(*_operands(x, y))


class OperandGradients(NamedTuple):
    dx: Tensor | None
    dy: Tensor | None


@catalogue_op
def maximum_grad(
    x: Tensor, y: Tensor, dz: Tensor, *, grad_x: bool = True, grad_y: bool = True
) -> OperandGradients:
    """The gradient of `maximum`.

        dx = dz where x ≥ y, else 0      dy = 0 where x ≥ y, else dz

    Each is summed over the axes along which its operand was broadcast. A tie sends everything to
    x, and a NaN everything to y. `grad_x=False` or `grad_y=False` makes that output None.
    """
    return _route(topi.greater_equal, x, y, dz, grad_x, grad_y)


@catalogue_op
def minimum_grad(
    x: Tensor, y: Tensor, dz: Tensor, *, grad_x: bool = True, grad_y: bool = True
) -> OperandGradients:
    """The gradient of `minimum`: `maximum_grad` with x ≤ y as the condition."""
    return _route(topi.less_equal, x, y, dz, grad_x, grad_y)


def _route(
    x_wins: Comparison, x: Tensor, y: Tensor, dz: Tensor, grad_x: bool, grad_y: bool
) -> OperandGradients:
    check_flag(grad_x=grad_x, grad_y=grad_y)
    if not (grad_x or grad_y):
        raise BadValue("at least one of grad_x and grad_y must be True, got neither")
    left, right = _operands(x, y)
    check_dtype([dtype_of(left)], dz=dz)
    check_same_shape(**{"x and y broadcast together": left}, dz=dz)
    to_x, zero = x_wins(left, right), filled(0, dz)
    return OperandGradients(
        _unbroadcast(select(to_x, dz, zero), x) if grad_x else None,
        _unbroadcast(select(to_x, zero, dz), y) if grad_y else None,
    )


def _unbroadcast(gradient: Tensor, operand: Tensor) -> Tensor:
    dtype = dtype_of(operand if dtype_of(operand) in FLOATS else gradient)
    padded = (1,) * (gradient.ndim - operand.ndim) + shape_of(operand)
    axes = [axis for axis, n in enumerate(shape_of(gradient)) if is_spread(padded[axis], n)]
    if not axes or shape_of(gradient) == shape_of(operand):
        return cast(gradient, dtype)
    total = topi.sum(widen(gradient) if dtype in FLOATS else gradient, axes, keepdims=True)
    added = gradient.ndim - operand.ndim
    return cast(topi.squeeze(total, list(range(added))) if added else total, dtype)


def _second_order(
    x_wins: Comparison, inputs: tuple[Tensor, ...], dout: OperandGradients
) -> tuple[None, None, Tensor]:
    """The second-order rule. It compares x and y again, as the first gradient is 0 where dz is."""
    x, y, dz = inputs
    gx, gy = (filled(0, dz) if g is None else round_like(g, dz) for g in dout)
    return None, None, select(x_wins(*_operands(x, y)), gx, gy)


@maximum.bprop
def _maximum_bprop(x: Tensor, y: Tensor, *, out: Tensor, dout: Tensor) -> OperandGradients:
    return maximum_grad(x, y, dout, **_wanted(x, y))


@minimum.bprop
def _minimum_bprop(x: Tensor, y: Tensor, *, out: Tensor, dout: Tensor) -> OperandGradients:
    return minimum_grad(x, y, dout, **_wanted(x, y))


def _wanted(x: Tensor, y: Tensor) -> dict[str, bool]:
    return {"grad_x": dtype_of(x) in FLOATS, "grad_y": dtype_of(y) in FLOATS}


@maximum_grad.bprop
def _maximum_grad_bprop(*inputs: Tensor, out: Any, dout: OperandGradients, **flags: bool) -> Any:
    return _second_order(topi.greater_equal, inputs, dout)


@minimum_grad.bprop
def _minimum_grad_bprop(*inputs: Tensor, out: Any, dout: OperandGradients, **flags: bool) -> Any:
    return _second_order(topi.less_equal, inputs, dout)


def _pairs(draw: Draw) -> list[tuple[np.ndarray, np.ndarray]]:
    """Operands that each broadcast along some axis; then integers, with many ties."""
    integers = partial(draw.tensor, dtype="int32", deviation=2)
    return [(draw.tensor((3, 1, 5)), draw.tensor((4, 1))), (integers((9, 7)), integers((7,)))]


def _grad_samples(draw: Draw) -> list[Case]:
    cases = [
        Case(x, y, draw.tensor(np.broadcast_shapes(x.shape, y.shape), x.dtype.name, deviation=9))
        for x, y in _pairs(draw)
    ]
    return [*cases, Case(*cases[0].inputs, grad_x=False)]


def _route_reference(x_wins: np.ufunc, *inputs: np.ndarray, grad_x: bool, grad_y: bool) -> Any:
    x, y, dz = inputs

    def gradient(chosen: np.ndarray, operand: np.ndarray) -> np.ndarray:
        share = np.where(chosen, dz, np.zeros((), dz.dtype))
        if share.shape == operand.shape:
            return share
        share = share.astype(np.int64 if dz.dtype.kind in "iu" else np.float64)
        share = share.sum(tuple(range(dz.ndim - operand.ndim)))
        ones = tuple(axis for axis, extent in enumerate(operand.shape) if extent == 1)
        return share.sum(ones, keepdims=True).astype(dz.dtype)

    to_x = x_wins(x, y)
    return gradient(to_x, x) if grad_x else None, gradient(~to_x, y) if grad_y else None


_MISMATCHED = [Invalid("y", lambda y: y[..., :2]), Invalid("y", lambda y: y.astype("float16"))]

for _op, _reference in ((maximum, np.maximum), (minimum, np.minimum)):
    record(
        _op,
        lambda draw: Case(draw.tensor(), draw.tensor()),
        samples=lambda draw: [Case(*pair) for pair in _pairs(draw)],
        invalid=_MISMATCHED,
        workloads=_WORKLOADS,
        exact=True,
    )(_reference)

for _op, _x_wins in ((maximum_grad, np.greater_equal), (minimum_grad, np.less_equal)):
    record(
        _op,
        lambda draw: Case(draw.tensor(), draw.tensor(), draw.tensor()),
        samples=_grad_samples,
        invalid=[*_MISMATCHED, Invalid("dz", lambda dz: dz[0]), Invalid("grad_x", "yes")],
        workloads=_WORKLOADS,
    )(partial(_route_reference, _x_wins))
