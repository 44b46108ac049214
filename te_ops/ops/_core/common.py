"""Helpers for the catalogue's ops: precision, the channel axis, masks and one-element inputs."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from te_ops._dtypes import INTEGERS
from te_ops._errors import BadType, BadValue
from te_ops._frontend.lazy_tvm import tirx
from te_ops._frontend.values import (
    broadcast_load,
    broadcast_shapes,
    dtype_of,
    same_shape,
    shape_of,
    working_dtype,
)
from te_ops._jit.op import Op, op
from te_ops._spec import dtype_name
from te_ops._symbolic.size import maximum
from te_ops.lang import const, te, topi
from te_ops.ops._core.checks import FLOATS, check_dtype, check_floats, check_rank, one_of

if TYPE_CHECKING:
    from collections.abc import Callable

    from tvm.te import Tensor


def catalogue_op(function: Callable[..., Any]) -> Op:
    """`te_ops.op`, with an identity that lets the cache find a kernel without tracing."""
    made = op(function)
    made._definition.identity = f"te_ops.ops.{function.__name__}"
    return made


def layer_op(function: Callable[..., Any]) -> Op:
    """An op of the accelerated layers. A model's layers share its kernel, whatever their shapes."""
    made = catalogue_op(function)
    made._definition.dynamic = made._definition.is_layer = True
    return made


def compute_dtype(tensor: Tensor) -> str:
    """The dtype of arithmetic on this tensor, and of its statistics."""
    return working_dtype(dtype_of(tensor))


def cast(tensor: Tensor, dtype: str) -> Tensor:
    return tensor if dtype_of(tensor) == dtype else topi.cast(tensor, dtype)


def widen(tensor: Tensor) -> Tensor:
    return cast(tensor, compute_dtype(tensor))


def round_like(value: Tensor, model: Tensor) -> Tensor:
    return cast(value, dtype_of(model))


def output_dtype(out_dtype: Any, default: str) -> str:
    """The name of the floating-point dtype that an `out_dtype` attribute asks for."""
    if out_dtype is None:
        return default
    with contextlib.suppress(BadType):
        if (name := dtype_name(out_dtype)) in FLOATS:
            return name
    raise BadValue(f"out_dtype must be {one_of([*FLOATS, None])}, got {out_dtype!r}")


def number(value: float, model: Tensor) -> Any:
    """A constant of the model's dtype. TVM would make a bare Python float a float32."""
    return const(value, dtype_of(model))


def filled(value: float, model: Tensor) -> Tensor:
    """A constant tensor of the model's shape and dtype."""
    return te.compute(model.shape, lambda *_: number(value, model), name="filled")


def select(condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    """`where`, with NumPy's broadcasting."""
    operands = (condition, if_true, if_false)
    shape = broadcast_shapes(*map(shape_of, operands))
    return topi.where(*(t if shape_of(t) == shape else broadcast(t, shape) for t in operands))


def broadcast(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    extents = [const(n, "int64") for n in shape]
    return te.compute(extents, lambda *at: broadcast_load(tensor, at, shape), name="broadcast")


def multiply_add(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """a·b + c with one rounding, where b and c broadcast to a."""
    b, c = (broadcast(tensor, shape_of(a)) for tensor in (b, c))
    return te.compute(a.shape, lambda *i: tirx.op.fma(a(*i), b(*i), c(*i)), name="multiply_add")


def masked(condition: Tensor, value: Tensor) -> Tensor:
    """The value where the condition holds, else 0. A product would turn a dropped inf into NaN."""
    return select(condition, value, filled(0, value))


def clamp(tensor: Tensor, low: Any, high: Any) -> Tensor:
    """`clip` between constants or tensors that broadcast. NaN passes through."""
    return topi.minimum(topi.maximum(tensor, low), high)


def statistics(dtype: str, shape: tuple[int, ...], /, **tensors: Tensor) -> list[Tensor]:
    """Check tensors that hold statistics or parameters, and return them in the compute dtype."""
    check_dtype(dict.fromkeys((dtype, "float32")), **tensors)
    for name, tensor in tensors.items():
        if not same_shape(shape_of(tensor), shape):
            raise BadValue(f"{name} must have shape {shape}, got {shape_of(tensor)}")
    return [cast(tensor, dtype) for tensor in tensors.values()]


def scalars(dtype: str, /, **tensors: Tensor) -> list[Tensor]:
    """Check one-element inputs, and return them as 0-d tensors of this dtype.

    They may have come as Python numbers, so any width will do. An integer dtype takes no floats.
    """
    check_dtype(FLOATS + INTEGERS, **tensors)
    for name, tensor in tensors.items():
        if dtype in INTEGERS and dtype_of(tensor) in FLOATS:
            raise BadType(f"{name} must be an integer, got {dtype_of(tensor)}")
        if tensor.ndim and not same_shape(shape_of(tensor), (1,)):
            raise BadValue(f"{name} must have shape () or (1,), got {shape_of(tensor)}")
    return [cast(drop_axis(t) if t.ndim else t, dtype) for t in tensors.values()]


def add_axis(tensor: Tensor) -> Tensor:
    """Put an axis of length 1 in front. A whole tensor thus becomes one channel."""
    return te.compute(
        (const(1, "int64"), *tensor.shape), lambda *index: tensor(*index[1:]), name="add_axis"
    )


def drop_axis(tensor: Tensor) -> Tensor:
    """Undo `add_axis`."""
    return te.compute(tuple(tensor.shape)[1:], lambda *index: tensor(0, *index), name="drop_axis")


@dataclass(frozen=True)
class Channels:
    """The channel axis of an op's full-size tensors. Ops handle layouts only through this."""

    name: str
    shape: tuple[int, ...]
    axis: int
    #: The dtype of arithmetic and of per-channel vectors.
    dtype: str

    @classmethod
    def of(cls, layout: str, ranks: tuple[int, int] = (4, 4), /, **tensors: Tensor) -> Channels:
        """Check the layout, and that the tensors are floats of one shape and dtype."""
        if not isinstance(layout, str) or layout.upper() not in ("NCHW", "NHWC"):
            raise BadValue(f"layout must be 'NCHW' or 'NHWC', got {layout!r}")
        check_floats(**tensors)
        check_rank(*ranks, **tensors)
        return cls.along(1 if layout.upper() == "NCHW" else -1, **tensors)

    @classmethod
    def along(cls, axis: int, /, **tensors: Tensor) -> Channels:
        """As `of`, for an op that is given its channel axis rather than a layout."""
        check_floats(**tensors)
        check_rank(axis + 1 if axis >= 0 else -axis, **tensors)
        name, first = next(iter(tensors.items()))
        return cls(name, shape_of(first), axis % first.ndim, compute_dtype(first))

    @property
    def size(self) -> int:
        return self.shape[self.axis]

    @property
    def other_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.shape)) if axis != self.axis)

    @property
    def count(self) -> int:
        """M, the number of elements in a channel."""
        return math.prod(self.shape[axis] for axis in self.other_axes)

    def check_not_empty(self) -> None:
        """Refuse empty channels, for an op that takes their mean, minimum or maximum."""
        if not self.count:
            raise BadValue(f"{self.name} must not be empty, got shape {self.shape}")

    def vectors(self, **tensors: Tensor) -> list[Tensor]:
        """Check inputs of shape (C,), and return them in the compute dtype."""
        return statistics(self.dtype, (self.size,), **tensors)

    def spread(self, vector: Tensor) -> Tensor:
        """Shape a (C,) vector so that it broadcasts along the channel axis."""
        trailing = len(self.shape) - 1 - self.axis
        return topi.expand_dims(vector, 1, trailing) if trailing else vector

    def sum(self, tensor: Tensor) -> Tensor:
        """Σ over every axis but the channel, in the compute dtype."""
        return self.reduce(topi.sum, widen(tensor))

    def reduce(self, reducer: Callable[..., Tensor], tensor: Tensor) -> Tensor:
        return reducer(tensor, axis=self.other_axes) if self.other_axes else tensor

    def per_element(self, total: Tensor) -> Tensor:
        """total / M. With no elements M counts as 1, so that empty sums stay zero."""
        return total / number(maximum(self.count, 1), total)

    def centre(self, x: Tensor, sum_x: Tensor) -> Tensor:
        """x − sum_x/M, in the compute dtype."""
        return widen(x) - self.spread(self.per_element(sum_x))
