"""Pads, and their gradients. A negative amount crops."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from te_ops._frontend.values import shape_of
from te_ops.torch._backend.lowerings.measured import measures_its_input
from te_ops.torch._backend.lowerings.positions import Point, load, replaced, tabulate, within
from te_ops.torch._backend.lowerings.promotion import why_not_numbers
from te_ops.torch._backend.lowerings.scalar import Scalar, where
from te_ops.torch._backend.lowerings.stages import widen
from te_ops.torch._backend.lowerings.table import Result, aten, lowers

if TYPE_CHECKING:
    from tvm.te import Tensor

#: The gradient of a replicated edge is a sum that is written out.
_MOST_REPLICAS = 16


def _before(x: Tensor, pad: Sequence[int]) -> dict[int, int]:
    """The amount before each padded axis. ATen gives pairs, the last axis's first."""
    return {x.ndim - 1 - place: amount for place, amount in enumerate(pad[::2])}


def _why_not_constant(out: Result, x: Any, pad: Any, value: Any) -> str | None:
    return why_not_numbers(out.dtype, value)


@lowers(aten.constant_pad_nd.default, unless=_why_not_constant)
def _constant_pad(out: Result, x: Tensor, pad: Sequence[int], value: Any) -> Tensor:
    before, shape = _before(x, pad), shape_of(x)

    def element(at: Point) -> Scalar:
        source = [i - before.get(axis, 0) for axis, i in enumerate(at)]
        inside = (within(source[axis], shape[axis]) for axis in sorted(before))
        return where(functools.reduce(operator.and_, inside), load(x, source), value)

    return tabulate(out.shape, element, "pad") if pad else x


class _Border(NamedTuple):
    """A pad that copies the tensor's own elements. It is done an axis at a time."""

    #: From a position before 0 or past the last, and the last, to the position that it copies.
    low: Callable[[Scalar], Scalar | int]
    high: Callable[[Scalar, int], Scalar | int]
    #: From a position, the last and the two amounts, to each of its copies and whether it exists.
    copies: Callable[[Scalar, int, int, int], list[tuple[Scalar | int, Scalar]]]

    def pad(self, out: Result, x: Tensor, pad: Sequence[int]) -> Tensor:
        for axis, before in _before(x, pad).items():
            x = self._padded(x, axis, before, out.shape[axis])
        return x

    def gradient(self, out: Result, dy: Tensor, x: Tensor, pad: Sequence[int]) -> Tensor:
        dy = widen(dy)
        for (axis, before), after in zip(_before(x, pad).items(), pad[1::2], strict=True):
            dy = self._folded(dy, axis, before, after)
        return dy

    def _padded(self, x: Tensor, axis: int, before: int, length: int) -> Tensor:
        last = shape_of(x)[axis] - 1

        def element(at: Point) -> Scalar:
            i = at[axis] - before
            places = self.low(i), self.high(i, last), i
            low, high, inner = (load(x, replaced(at, axis, place)) for place in places)
            return where(i < 0, low, where(i > last, high, inner))

        return tabulate(replaced(shape_of(x), axis, length), element, "pad")

    def _folded(self, dy: Tensor, axis: int, before: int, after: int) -> Tensor:
        length = shape_of(dy)[axis] - before - after

        def element(at: Point) -> Scalar:
            total = load(dy, replaced(at, axis, at[axis] + before))
            for place, exists in self.copies(at[axis], length - 1, before, after):
                total += where(exists, load(dy, replaced(at, axis, place + before)), 0)
            return total

        return tabulate(replaced(shape_of(dy), axis, length), element, "pad_gradient")


def _reflections(i: Scalar, last: int, before: int, after: int) -> list[Any]:
    return [(-i, within(i - 1, before)), (2 * last - i, within(last - 1 - i, after))]


def _replicas(i: Scalar, last: int, before: int, after: int) -> list[Any]:
    lows = [(-1 - step, i < 1) for step in range(before)]
    return lows + [(last + 1 + step, i >= last) for step in range(after)]


def _crops(out: Result, *arguments: Any) -> str | None:
    if all(type(amount) is int and amount >= 0 for amount in arguments[-1]):
        return None
    return "it may crop as well as pad"


def _has_many_replicas(out: Result, dy: Any, x: Any, pad: Sequence[int]) -> str | None:
    return _crops(out, pad) or ("its border is wide" if sum(pad) > _MOST_REPLICAS else None)


_REFLECTION = _Border(operator.neg, lambda i, last: 2 * last - i, _reflections)
_REPLICATION = _Border(lambda i: 0, lambda i, last: last, _replicas)
for _kind, _border, _unless in (
    ("reflection", _REFLECTION, _crops),
    ("replication", _REPLICATION, _has_many_replicas),
):
    for _rank in (1, 2, 3):
        lowers(getattr(aten, f"{_kind}_pad{_rank}d").default, unless=_crops)(_border.pad)
        _gradient = getattr(aten, f"{_kind}_pad{_rank}d_backward").default
        lowers(_gradient, unless=_unless)(_border.gradient)
        measures_its_input(_gradient)
