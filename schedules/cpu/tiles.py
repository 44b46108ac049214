"""Tiles: the vectors that one iteration of a nest's innermost loop works on.

A tile takes `step` values of one axis and the whole of every faster axis. So with C = 3 and 16
lanes, a tile of 16 pixels is three full vectors, whose lanes hold these channels:

    0120120120120120 | 1201201201201201 | 2012012012012012

Which point each lane holds is known at compile time, and decides how each array is accessed.

If the axis has a run-time extent, what is left after the whole tiles is done in a loop over pieces
of a tile, here of one such row of three vectors, with a run-time count of the live lanes. For
an axis that is likely short, every tile may have such a count instead, and there is no other code.
"""

import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from te_ops._ir.index import Axis, Index, Quotient
from te_ops._ir.nest import Nest
from te_ops._symbolic.size import Size, are_constant, ceil_div, divides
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
    #: In a tile that a run-time extent may cut short, the points from the tile's first to the end
    #: of `axes[0]`: at least one. Lanes past them are idle too.
    left: Index | None = None
    #: The points of the tile that come before this vector.
    place: int = 0

    @property
    def width(self) -> int:
        return len(self.points)

    def offsets(self, index: Index) -> list[int | None]:
        """What each lane adds to the index's value at the origin, but for what `divides` finds."""
        steps = [index.coefficient(axis) for axis in self.axes]
        offsets = [None if p is None else sum(map(operator.mul, p, steps)) for p in self.points]
        for atom, coefficient in index.terms:
            if isinstance(atom, Quotient) and (rest := self._remainder(atom)) is not None:
                offsets = [
                    None
                    if own is None
                    else own + (rest + (more or 0)) // atom.divisor * coefficient
                    for own, more in zip(offsets, self.offsets(atom.dividend), strict=True)
                ]
        return offsets

    def divides(self, index: Index) -> bool:
        """Whether a quotient in the index differs between lanes in a way that is not known."""
        return any(
            q.dividend.axes.intersection(self.axes) and self._remainder(q) is None
            for q in index.quotients()
        )

    def _remainder(self, quotient: Quotient) -> int | None:
        """At the origin, if that is known: (16·i + 1) // 2 goes up by 0, 1, 1, 2, 2, ..."""
        dividend, divisor = quotient
        numbers = (divisor, *(coefficient for _, coefficient in dividend.terms))
        if not dividend.axes.intersection(self.axes) or not are_constant(*numbers):
            return None
        _, rest = dividend.substitute(self.origin).split(divisor)
        return rest.constant if rest.is_constant and not self.divides(dividend) else None

    def only(self, live: Sequence[bool]) -> "Lanes":
        return replace(
            self, points=tuple(p if on else None for p, on in zip(self.points, live, strict=True))
        )


def count_points(tile: Sequence[Lanes]) -> int:
    """The lanes in these vectors that are live, unless a run-time tail ends before them."""
    return sum(point is not None for lanes in tile for point in lanes.points)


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
    #: The values of the axis that one iteration of a run-time tail takes.
    tail_step: int = 1
    #: Whether every tile has a run-time count of live lanes, so that the short one is no exception.
    masked: bool = False
    #: Whether it reads some arrays across their rows, as `transposes.py` has it.
    is_square: bool = False

    @staticmethod
    def of(nest: Nest, width: int, vectors: int, *, row_vectors: int) -> "Tile":
        """A tile of about `vectors` vectors that leaves few lanes idle.

        A row of at most `row_vectors` is not cut.
        """
        if not nest.axes:
            return Tile(Axis(0, 1), 1, (), 1)

        def fill(points: int) -> float:
            return points / (math.ceil(points / width) * width)

        enough = _SMALL_NEST_FILL if nest.size_hint < _SMALL_NEST else _GOOD_FILL

        def joins(outer: Axis, points: int) -> bool:
            is_short = points % width == 0 and 2 * points <= vectors * width
            has_tail = bool(nest.reduced) and not are_constant(outer.extent)
            return fill(points) < enough or (is_short and not has_tail)

        cut, row = len(nest.axes) - 1, 1
        while (
            cut and are_constant(n := nest.axes[cut].extent) and joins(nest.axes[cut - 1], row * n)
        ):
            row *= n
            cut -= 1
        axis, most = nest.axes[cut], max(1, _MAX_VECTORS * width // row)
        if are_constant(axis.extent) and axis.extent * row <= row_vectors * width:
            step = axis.extent
        else:
            steps = range(1, (min(axis.extent, most) if are_constant(axis.extent) else most) + 1)
            step = max(steps, key=lambda s: (fill(s * row), -abs(s * row - vectors * width)))
        # Each piece must start a vector, and add to the same accumulators as the tile's first.
        piece = width // math.gcd(width, row)
        if step % piece or (nest.reduced and axis not in nest.reduced):
            piece = step
        return Tile(axis, step, nest.axes[cut + 1 :], width, piece)

    @property
    def axes(self) -> tuple[Axis, ...]:
        return (self.axis, *self.inner)

    @property
    def size(self) -> int:
        return self.step * math.prod(axis.extent for axis in self.inner)

    @property
    def count(self) -> int:
        """The tiles along the axis; the last may be short."""
        return ceil_div(self.axis.extent, self.step)

    def outer(self, nest: Nest) -> list[Axis]:
        return [axis for axis in nest.axes if axis not in self.axes]

    def describe(self) -> str:
        kind = " masked" * self.masked + " transposing" * self.is_square
        return f"{math.ceil(self.size / self.width)} x {self.width}{kind} lanes"

    def vectors(
        self, origin: Mapping[Axis, Index], number: Index, tail: Index | None = None
    ) -> list[Lanes]:
        """The vectors of the tile with this number, or of a piece of the short one."""
        first, steps, left, masked = number * self.step, self.step, None, self.masked
        if tail is not None:
            steps = self.axis.extent % self.step
            if isinstance(steps, Size):
                first, steps = first + tail * self.tail_step, self.tail_step
                masked = not divides(steps, self.axis.extent)
        if masked:
            left = (first * -1 + self.axis.extent) * (self.size // self.step)
        points = itertools.product(range(steps), *(range(axis.extent) for axis in self.inner))
        origin = {**origin, self.axis: first, **dict.fromkeys(self.inner, Index())}
        rows = itertools.zip_longest(*[points] * self.width)
        return [Lanes(origin, self.axes, row, left, i * self.width) for i, row in enumerate(rows)]

    def loop(
        self, builder: Builder, first: Index, count: int
    ) -> Iterator[tuple[Index, Index | None]]:
        """Emit a loop over `count` tiles, of which the first must exist.

        Yields once for each copy of the body: the tile's number, and if that is the short one, the
        number of a piece of it.
        """
        whole, rest = (self.count, 0) if self.masked else divmod(self.axis.extent, self.step)
        most = min(count, whole) if are_constant(count, whole) else count
        with builder.loop(most, limit=Index((), whole) - first) as i:
            yield first + i, None
        if rest != 0:
            pieces = 1 if are_constant(rest) else ceil_div(rest, self.tail_step)
            with builder.when(first + (count - 1 - whole)), builder.loop(pieces) as piece:
                yield Index((), whole), piece
