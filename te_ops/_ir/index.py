"""Exact integer arithmetic on loop axes.

An index is a linear sum of axes and of quotients by constants. A remainder is written
`x - d * (x // d)`, so the two halves of a reshape cancel by plain addition:

    6 * (i // 6) + i % 6  ->  6 * (i // 6) + i - 6 * (i // 6)  ->  i

Any extent, coefficient, divisor or constant may be a `Size`, which is known only at run time. An
axis then still has at least one point. Nothing here assumes more of a size than can be proved.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

from te_ops._ir.printable import Printable
from te_ops._symbolic.size import (
    Size,
    are_constant,
    divide,
    divides,
    floor_divide,
    hint,
    is_nonnegative,
    maximum,
    minimum,
)

_MAX_POINTS_TRIED = 4096


class Axis(NamedTuple):
    """A loop over `range(extent)`. Axes are equal by value, so like loops share expressions.

    `position` is its place in its nest. It is negative for a loop that a rule puts outside a nest.
    """

    position: int
    extent: int

    @property
    def name(self) -> str:
        return f"i{self.position}" if self.position >= 0 else f"j{-self.position}"

    def __repr__(self) -> str:
        return f"{self.name}:{self.extent}"


class Quotient(NamedTuple):
    """`dividend // divisor`, rounded down."""

    dividend: Index
    divisor: int


Atom = Axis | Quotient


def _sort_key(atom: Atom) -> str:
    """Orders the terms of an index, and so the emitted code. It is compared as text: i10 < i2."""
    if isinstance(atom, Axis):
        return f"i{atom.position}:{atom.extent}"
    return f"Quotient(dividend={atom.dividend.sort_key}, divisor={atom.divisor})"


@dataclass(frozen=True, repr=False)
class Index(Printable):
    """`constant + Σ coefficient · atom`, in a normal form."""

    terms: tuple[tuple[Atom, int], ...] = ()
    constant: int = 0

    def __hash__(self) -> int:
        return self._hash

    # Both are cached, or each sum would go through every nested quotient.
    @cached_property
    def sort_key(self) -> str:
        """Text that identifies the index, the same in every process."""
        terms = ", ".join(f"({_sort_key(atom)}, {c})" for atom, c in self.terms)
        return f"Index(terms=({terms}{',' * (len(self.terms) == 1)}), constant={self.constant})"

    @cached_property
    def _hash(self) -> int:
        return hash((self.terms, self.constant))

    @staticmethod
    def of(axis: Axis) -> Index:
        return Index(((axis, 1),)) if axis.extent not in (0, 1) else Index()

    @staticmethod
    def sum(terms: Iterable[tuple[Atom, int]], constant: int = 0) -> Index:
        merged: dict[Atom, int] = {}
        for atom, coefficient in terms:
            merged[atom] = merged.get(atom, 0) + coefficient
        kept = (term for term in merged.items() if term[1] != 0)
        return Index(tuple(sorted(kept, key=lambda term: _sort_key(term[0]))), constant)

    def __add__(self, other: Index | int) -> Index:
        if not isinstance(other, Index):
            return Index(self.terms, self.constant + other)
        return Index.sum(self.terms + other.terms, self.constant + other.constant)

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __mul__(self, factor: int) -> Index:
        if factor == 0:
            return Index()
        return Index(tuple((atom, c * factor) for atom, c in self.terms), self.constant * factor)

    def __floordiv__(self, divisor: int) -> Index:
        if divisor < 0:
            return self * -1 // -divisor
        whole, rest = self.split(divisor)
        return whole + rest._quotient(divisor)

    def __mod__(self, divisor: int) -> Index:
        return self - self // divisor * divisor

    def split(self, divisor: int) -> tuple[Index, Index]:
        """The quotient of the terms that are multiples of the divisor, and the other terms."""
        carry, constant = divide(self.constant, divisor)
        whole = tuple((a, floor_divide(c, divisor)) for a, c in self.terms if divides(divisor, c))
        rest = tuple((a, c) for a, c in self.terms if not divides(divisor, c))
        return Index(whole, carry), Index(rest, constant)

    def _quotient(self, divisor: int) -> Index:
        low, high = (floor_divide(end, divisor) for end in self.bounds)
        if low == high:
            return Index((), low)
        for atom, coefficient in self.terms:
            # (x // a + y) // b is (x + a y) // (a b).
            if isinstance(atom, Quotient) and coefficient == 1:
                others = self - Index(((atom, 1),))
                return (atom.dividend + others * atom.divisor) // (atom.divisor * divisor)
        for factor in sorted(dict.fromkeys(abs(c) for _, c in self.terms), key=hint, reverse=True):
            # (f x + y) // (f b) is x // b while 0 <= y < f.
            if factor != 1 and is_nonnegative(factor - 1) and divides(factor, divisor):
                coarse, fine = self.split(factor)
                if fine.within(factor):
                    return coarse // (divisor // factor)
        return Index(((Quotient(self, divisor), 1),))

    @cached_property
    def bounds(self) -> tuple[int, int]:
        """Inclusive bounds: tight without quotients, safe with them."""
        low = high = self.constant
        for atom, coefficient in self.terms:
            if isinstance(atom, Axis):
                ends = [0, atom.extent - 1]
            else:
                ends = [floor_divide(end, atom.divisor) for end in atom.dividend.bounds]
            first, last = (end * coefficient for end in ends)
            if is_nonnegative(coefficient):
                low, high = low + first, high + last
            elif is_nonnegative(-coefficient):
                low, high = low + last, high + first
            else:
                low, high = low + minimum(first, last), high + maximum(first, last)
        return low, high

    def highest(self, max_points: float = _MAX_POINTS_TRIED) -> int:
        """The upper bound, made tight by trying every point if there are few."""
        axes = list(self.axes)
        count = math.prod(axis.extent for axis in axes)
        if isinstance(count, Size) or count > max_points:
            return self.bounds[1]
        points = itertools.product(*(range(axis.extent) for axis in axes))
        return reduce(maximum, (self.at(dict(zip(axes, point, strict=True))) for point in points))

    def within(self, extent: int) -> bool:
        """Whether it is proved to lie in `range(extent)`."""
        return is_nonnegative(self.bounds[0]) and is_nonnegative(extent - 1 - self.bounds[1])

    @property
    def is_constant(self) -> bool:
        """Whether it is a number, which depends on no axis and no run-time extent."""
        return not self.terms and are_constant(self.constant)

    @cached_property
    def axes(self) -> frozenset[Axis]:
        sums = [self, *(quotient.dividend for quotient in self.quotients())]
        return frozenset(a for index in sums for a, _ in index.terms if isinstance(a, Axis))

    def quotients(self) -> Iterator[Quotient]:
        """Every quotient, nested ones first."""
        for atom, _ in self.terms:
            if isinstance(atom, Quotient):
                yield from atom.dividend.quotients()
                yield atom

    def coefficient(self, atom: Atom) -> int:
        return next((c for a, c in self.terms if a == atom), 0)

    def at(self, point: Mapping[Axis, int]) -> int:
        """The value at a point; axes that it lacks are 0."""
        return self.constant + sum(
            c * (point.get(a, 0) if isinstance(a, Axis) else a.dividend.at(point) // a.divisor)
            for a, c in self.terms
        )

    def stride(self, axis: Axis) -> int:
        """How far the first step along an axis moves the index."""
        return self.at({axis: 1}) - self.at({})

    def substitute(self, mapping: Mapping[Axis, Index]) -> Index:
        terms: list[tuple[Atom, int]] = []
        constant = self.constant
        for atom, coefficient in self.terms:
            if isinstance(atom, Quotient):
                value = atom.dividend.substitute(mapping) // atom.divisor
            else:
                value = mapping[atom] if atom in mapping else Index.of(atom)
            terms += ((part, factor * coefficient) for part, factor in value.terms)
            constant += value.constant * coefficient
        return Index.sum(terms, constant)

    def lower_bound(self, facts: Sequence[Index]) -> int:
        """The best lower bound found, given that every fact is at least 0."""
        best = self.constant
        for atom, coefficient in self.terms:
            if isinstance(atom, Axis):
                best += minimum(0, coefficient * (atom.extent - 1))
            elif coefficient > 0:
                best += coefficient * (atom.dividend.lower_bound(facts) // atom.divisor)
            else:
                best += coefficient * (-(atom.dividend * -1).lower_bound(facts) // atom.divisor)
        for fact in facts:
            for times in {divide(self.coefficient(atom), c)[0] for atom, c in fact.terms}:
                if times != 0 and is_nonnegative(times):
                    best = maximum(best, (self - fact * times).bounds[0])
        return best


def make_axes(extents: Iterable[int]) -> tuple[Axis, ...]:
    return tuple(Axis(position, extent) for position, extent in enumerate(extents))


def dot(indices: Iterable[Index], strides: Iterable[int]) -> Index:
    return sum((index * stride for index, stride in zip(indices, strides, strict=True)), Index())


def flatten(axes: Iterable[Axis]) -> Index:
    """The row-major offset of a point: the last axis is the fastest."""
    offset = Index()
    for axis in axes:
        offset = offset * axis.extent + Index.of(axis)
    return offset


def unflatten(offset: Index, axes: Sequence[Axis]) -> dict[Axis, Index]:
    """The point at a row-major offset."""
    point = {}
    for axis in reversed(axes[1:]):
        point[axis], offset = offset % axis.extent, offset // axis.extent
    return point | dict.fromkeys(axes[:1], offset)
