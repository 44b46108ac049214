"""Index arithmetic, for the lowerings that move elements."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from te_ops._frontend.values import shape_of
from te_ops.torch._backend.lowerings.scalar import Scalar, number
from te_ops.torch._backend.lowerings.stages import compute, reshape

if TYPE_CHECKING:
    from tvm.te import Tensor

#: An int64 for each axis.
Point = Sequence[Scalar]


def tabulate(shape: Sequence[int], element: Callable[[Point], Scalar], name: str) -> Tensor:
    return compute(shape, lambda *at: element([*map(Scalar, at)]), name)


def load(x: Tensor, at: Sequence[Scalar | int]) -> Scalar:
    """An index that is not proved in range is checked at run time, over the whole stage."""
    return Scalar(x(*(integer(i).expr for i in at)))


def integer(value: Scalar | int) -> Scalar:
    return value.to("int64") if isinstance(value, Scalar) else number(value, "int64")


def replaced(items: Sequence[Any], axis: int, *others: Any) -> list[Any]:
    """With any number of others in the place of one item."""
    return [*items[:axis], *others, *items[axis + 1 :]]


def within(position: Scalar, extent: int) -> Scalar:
    return (position >= 0) & (position < extent)


def from_start(index: int, extent: int) -> int:
    """A slice's bound. A negative one counts from the end."""
    return max(index + extent, 0) if index < 0 else index


def at_least_1d(x: Tensor) -> Tensor:
    return reshape(x, shape_of(x) or [1])
