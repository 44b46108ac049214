"""Tiles: the vectors that one iteration of a nest's innermost loop works on.

A tile takes `step` values of one axis and the whole of every faster axis. So with C = 3 and 16
lanes, a tile of 16 pixels is three full vectors, whose lanes hold these channels:

    0120120120120120 | 1201201201201201 | 2012012012012012

Which point each lane holds is known at compile time, and decides how each array is accessed.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from te_ops._ir.index import Axis, Index
from te_ops._ir.nest import Nest
from te_ops.schedules.cpu.builder import Builder

Point = tuple[int, ...]

# A row that fills its vectors at least this well (7x7 does) is not joined with its neighbours.
_GOOD_FILL = 0.76
# Joined rows take twice as long to compile, and a small nest runs as fast without them.
_SMALL_NEST, _SMALL_NEST_FILL = 1 << 14, 0.55
_MAX_VECTORS = 8


@dataclass(frozen=True)
class Lanes:
    """One vector: for each lane, its offset from `origin` along `axes`, or None if it is idle."""

    origin: Mapping[Axis, Index]
    axes: tuple[Axis, ...]
    points: tuple[Point | None, ...]

    @property
    def width(self) -> int:
        return len(self.points)

    def offsets(self, index: Index) -> list[int | None]:
        """What each lane adds to the index's value at the origin, ignoring quotients."""
        steps = [index.coefficient(axis) for axis in self.axes]
        return [None if p is None else sum(map(int.__mul__, p, steps)) for p in self.points]

    def divides(self, index: Index) -> bool:
        """Whether a quotient in the index differs from lane to lane."""
        return any(q.dividend.axes.intersection(self.axes) for q in index.quotients())

    def only(self, live: Sequence[bool]) -> "Lanes":
        return replace(
            self, points=tuple(p if on else None for p, on in zip(self.points, live, strict=True))
        )


def consecutive(width: int) -> tuple[Lanes, Index]:
    """Lanes that hold neighbouring elements, and the index that counts them."""
    axis = Axis(-1, width)
    return Lanes({axis: Index()}, (axis,), tuple((i,) for i in range(width))), Index.of(axis)


@dataclass(frozen=True)
class Tile:
    axis: Axis
    step: int
    inner: tuple[Axis, ...]
    width: int

    @staticmethod
    def of(nest: Nest, width: int, vectors: int, *, row_vectors: int) -> "Tile":
        """A tile of about `vectors` vectors that leaves few lanes idle.

        A row of at most `row_vectors` is not cut.
        """
        if not nest.axes:
            return Tile(Axis(0, 1), 1, (), 1)

        def fill(points: int) -> float:
            return points / (math.ceil(points / width) * width)

        enough = _SMALL_NEST_FILL if nest.size < _SMALL_NEST else _GOOD_FILL
        cut, row = len(nest.axes) - 1, 1
        while cut > 0 and fill(row * nest.axes[cut].extent) < enough:
            row *= nest.axes[cut].extent
            cut -= 1
        axis = nest.axes[cut]
        if axis.extent * row <= row_vectors * width:
            step = axis.extent
        else:
            steps = range(1, min(axis.extent, max(1, _MAX_VECTORS * width // row)) + 1)
            step = max(steps, key=lambda s: (fill(s * row), -abs(s * row - vectors * width)))
        return Tile(axis, step, nest.axes[cut + 1 :], width)

    @property
    def axes(self) -> tuple[Axis, ...]:
        return (self.axis, *self.inner)

    @property
    def size(self) -> int:
        return self.step * math.prod(axis.extent for axis in self.inner)

    @property
    def count(self) -> int:
        """The tiles along the axis; the last may be short."""
        return math.ceil(self.axis.extent / self.step)

    def outer(self, nest: Nest) -> list[Axis]:
        return [axis for axis in nest.axes if axis not in self.axes]

    def describe(self) -> str:
        return f"{math.ceil(self.size / self.width)} x {self.width} lanes"

    def vectors(
        self, origin: Mapping[Axis, Index], number: Index, *, short: bool = False
    ) -> list[Lanes]:
        """The vectors of the tile with this number."""
        steps = self.axis.extent % self.step if short else self.step
        points = itertools.product(range(steps), *(range(axis.extent) for axis in self.inner))
        origin = {**origin, self.axis: number * self.step, **dict.fromkeys(self.inner, Index())}
        rows = itertools.zip_longest(*[points] * self.width)
        return [Lanes(origin, self.axes, row) for row in rows]

    def loop(self, builder: Builder, first: Index, count: int) -> Iterator[tuple[Index, bool]]:
        """Emit a loop over `count` tiles.

        Yields the tile's number, and whether it is the short one, once for each copy of the body.
        """
        whole, rest = divmod(self.axis.extent, self.step)
        with builder.loop(min(count, whole), limit=Index((), whole) - first) as i:
            yield first + i, False
        if rest:
            with builder.when(first + (count - 1 - whole)):
                yield Index((), whole), True
