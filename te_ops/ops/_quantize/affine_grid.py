"""Shared by PyTorch's quantisers: the affine grid, and the groups of elements that use one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from te_ops._errors import BadValue
from te_ops._frontend.values import same_shape, shape_of
from te_ops.lang import exact, topi
from te_ops.ops._core.checks import FLOATS, check_axis, check_dtype, check_floats, check_integer
from te_ops.ops._core.common import (
    Channels,
    add_axis,
    cast,
    clamp,
    compute_dtype,
    number,
    round_like,
    scalars,
    widen,
)
from te_ops.ops._quantize.grid import round_even

if TYPE_CHECKING:
    from collections.abc import Callable, Collection

    from tvm.te import Tensor

#: Codes are held in float32, where the difference of two must be exact too.
LARGEST_CODE = 2**23


def check_codes(quant_min: int, quant_max: int) -> None:
    check_integer(-LARGEST_CODE, LARGEST_CODE, quant_min=quant_min)
    check_integer(quant_min + 1, LARGEST_CODE, quant_max=quant_max)


def nearest_code(value: Tensor, quant_min: int, quant_max: int) -> Tensor:
    return clamp(round_even(value), number(quant_min, value), number(quant_max, value))


class AffineGrid(NamedTuple):
    """The values (q − zero_point)·scale. Both tensors are floats that broadcast against x."""

    scale: Tensor
    zero_point: Tensor
    quant_min: int
    quant_max: int

    @property
    def inverse(self) -> Tensor:
        return topi.divide(number(1, self.scale), self.scale)

    def nearest(self, x: Tensor) -> Tensor:
        code = clamp(self.code(x), number(self.quant_min, x), number(self.quant_max, x))
        return exact((code - self.zero_point) * self.scale)

    def holds(self, x: Tensor) -> Tensor:
        """Where x rounds to a code without being clamped."""
        code = self.code(x)
        return topi.logical_and(
            topi.greater_equal(code, number(self.quant_min, x)),
            topi.less_equal(code, number(self.quant_max, x)),
        )

    def code(self, x: Tensor) -> Tensor:
        """Before it is clamped."""
        return round_even(x * self.inverse) + self.zero_point


class Range(NamedTuple):
    low: Tensor
    high: Tensor

    @classmethod
    def between(cls, a: Tensor, b: Tensor) -> Range:
        return cls(topi.minimum(a, b), topi.maximum(a, b))

    def overall(self) -> Range:
        """The range of all the groups together."""
        return Range(topi.min(self.low), topi.max(self.high))

    def is_finite(self) -> Tensor:
        return topi.logical_and(topi.isfinite(self.low), topi.isfinite(self.high))


@dataclass(frozen=True)
class Groups:
    """The elements that share a scale: each channel, or with no channels the whole tensor.

    A value for each group has shape (C,), or is 0-d.
    """

    channels: Channels | None
    #: The dtype of arithmetic.
    dtype: str

    @classmethod
    def of(cls, axis: int | None, /, **tensors: Tensor) -> Groups:
        check_floats(**tensors)
        first = next(iter(tensors.values()))
        channels = None if axis is None else Channels.along(check_axis(first, axis=axis), **tensors)
        return cls(channels, compute_dtype(first))

    def take(self, dtypes: Collection[str] = FLOATS, /, **tensors: Tensor) -> list[Tensor]:
        """Check inputs with a value for each group, and return them in the compute dtype."""
        check_dtype(dtypes, **tensors)
        if self.channels is None:
            return scalars(self.dtype, **tensors)
        for name, tensor in tensors.items():
            if not same_shape(shape_of(tensor), (self.channels.size,)):
                raise BadValue(
                    f"{name} must have shape {(self.channels.size,)}, got {shape_of(tensor)}"
                )
        return [cast(tensor, self.dtype) for tensor in tensors.values()]

    def shaped_like(self, value: Tensor, model: Tensor) -> Tensor:
        """Undo `take`."""
        return round_like(add_axis(value) if value.ndim < model.ndim else value, model)

    def spread(self, value: Tensor) -> Tensor:
        return self.channels.spread(value) if self.channels else value

    def reduce(self, reducer: Callable[..., Any], x: Tensor) -> Tensor:
        if self.channels:
            return self.channels.reduce(reducer, x)
        return reducer(x) if x.ndim else x

    def everywhere(self, condition: Tensor) -> Tensor:
        """Whether it holds in every group."""
        return topi.all(condition) if self.channels else condition

    def range(self, x: Tensor) -> Range:
        return Range(self.reduce(topi.min, widen(x)), self.reduce(topi.max, widen(x)))
