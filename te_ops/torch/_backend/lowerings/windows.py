"""Sliding windows: the elements that each holds, and the windows that hold each element.

Both are written out, so a pool and its gradient are gathers, and fuse with their neighbours.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from te_ops._symbolic.size import ceil_div
from te_ops.torch._backend.lowerings.positions import Point, within
from te_ops.torch._backend.lowerings.scalar import Scalar

#: The most elements in a window, and windows on an element, that are written out.
_MOST_TAPS = 36


class Tap(NamedTuple):
    """An element of a window, or a window on an element, along one axis."""

    position: Scalar
    exists: Scalar
    #: From the window's start to the element.
    distance: Scalar | int


class Sliding(NamedTuple):
    size: int
    stride: int
    padding: int = 0
    dilation: int = 1

    @property
    def reach(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def overlap(self) -> int:
        """The most windows that span an element."""
        return ceil_div(self.reach, self.stride)

    @property
    def distances(self) -> range:
        return range(0, self.reach, self.dilation)

    def start(self, window: Scalar) -> Scalar:
        return window * self.stride - self.padding

    def tap(self, window: Scalar, distance: Scalar | int, length: int) -> Tap:
        position = self.start(window) + distance
        return Tap(position, within(position, length), distance)

    def elements(self, window: Scalar, length: int, count: int) -> Iterator[Tap]:
        """There are `count` windows, on `length` elements."""
        return (self.tap(window, distance, length) for distance in self.distances)

    def holders(self, element: Scalar, length: int, count: int) -> Iterator[Tap]:
        """The windows that span the element. A dilated one may step over it."""
        last, rest = (element + self.padding) // self.stride, (element + self.padding) % self.stride
        for back in reversed(range(self.overlap)):
            exists, distance = within(last - back, count), rest + back * self.stride
            may_fall_short = (back + 1) * self.stride > self.reach
            yield Tap(
                last - back,
                exists & (distance < self.reach) if may_fall_short else exists,
                distance,
            )


class Adaptive(NamedTuple):
    """Window i covers the elements from `i·length / count` to `(i + 1)·length / count`."""

    size: int
    overlap: int

    @staticmethod
    def of(length: int, count: int) -> Adaptive:
        def longest(n: int, parts: int) -> int:
            return max(ceil_div((i + 1) * n, parts) - i * n // parts for i in range(parts))

        return Adaptive(longest(length, count), longest(count, length))

    @staticmethod
    def span(window: Scalar, length: int, count: int) -> tuple[Scalar, Scalar]:
        return window * length // count, (window * length + (length + count - 1)) // count

    def elements(self, window: Scalar, length: int, count: int) -> Iterator[Tap]:
        start, end = self.span(window, length, count)
        for distance in range(self.size):
            position = start + distance
            yield Tap(position, (position < end) & (position < length), distance)

    def holders(self, element: Scalar, length: int, count: int) -> Iterator[Tap]:
        """The relation is symmetric. Their distances mean nothing."""
        return Adaptive(self.overlap, self.size).elements(element, count, length)


Window = Sliding | Adaptive


def sliding(
    rank: int, size: Sequence[int], stride: Sequence[int], *rest: Sequence[int]
) -> list[Sliding]:
    """From ATen's arguments, in which one number serves every axis, and no stride is the size."""
    columns = (size, stride or size, *rest)
    full = ([c] * rank if isinstance(c, int) else [*c] * (rank // len(c)) for c in columns)
    return [Sliding(*row) for row in zip(*full, strict=True)]


def why_not_written_out(windows: Sequence[Window]) -> str | None:
    if any(type(n) is not int for window in windows for n in window):
        return "its window varies from call to call"
    if max(math.prod(w.size for w in windows), math.prod(w.overlap for w in windows)) > _MOST_TAPS:
        return f"its windows are large: PyTorch is as fast from {_MOST_TAPS} elements on"
    return None


def joined(at: Point, taps: Sequence[Tap]) -> tuple[Point, Scalar, Any]:
    """A tap on each of the last axes: their point, whether it exists, and their distances."""
    positions, conditions, distances = zip(*taps, strict=True)
    return [*at[: -len(taps)], *positions], functools.reduce(operator.and_, conditions), distances


def combinations(at: Point, axes: Sequence[Iterator[Tap]]) -> Iterator[tuple[Point, Scalar, Any]]:
    return (joined(at, taps) for taps in itertools.product(*axes))
