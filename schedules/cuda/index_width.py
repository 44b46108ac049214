"""Decides which indices take 32 bits, which a GPU computes much faster than 64.

With run-time extents that needs a bound. The kernel takes one condition, on its largest buffer, and
all else is proved from that. What cannot be proved takes 64 bits.
"""

from collections.abc import Sequence
from functools import reduce

from te_ops._ir.graph import Graph
from te_ops._ir.index import Index
from te_ops._symbolic.size import (
    are_constant,
    assume_nonnegative,
    hint,
    is_nonnegative,
    maximum,
)
from te_ops.schedules.cuda.sizes import split_constant

#: The most elements in a buffer. It leaves room for the threads that count on past the end.
MAX_ELEMENTS = 2**30
# What fits is within 1.5 times a buffer's size, plus a margin, plus a constant term.
_MARGIN, _CONSTANT = 2**28, 2**27


class IndexWidth:
    """For a kernel in which none of the sizes `bounded` exceeds MAX_ELEMENTS."""

    def __init__(self, bounded: Sequence[int] = ()) -> None:
        self._limits = [3 * size + 2 * _MARGIN for size in (*bounded, 0)]
        self._fits: dict[int, bool] = {}

    @staticmethod
    def assume(graph: Graph) -> "IndexWidth":
        """Takes the condition, unless the example or the hints are too large for it."""
        buffers = [*graph.arguments, *(b for stage in graph.stages for b in stage.written)]
        sizes = list(dict.fromkeys(b.size for b in buffers if not are_constant(b.size)))
        sizes = [s for s in sizes if not any(o != s and is_nonnegative(o - s) for o in sizes)]
        room = MAX_ELEMENTS - reduce(maximum, sizes) if sizes else 0
        return IndexWidth(sizes if hint(room) >= 0 and assume_nonnegative(room) else ())

    def fits(self, size: int) -> bool:
        """Whether it is proved to be less than 2³¹."""
        varying, constant = split_constant(size)
        if varying == 0:
            return constant < 2**31
        if varying not in self._fits:
            self._fits[varying] = any(is_nonnegative(most - 2 * varying) for most in self._limits)
        return self._fits[varying] and constant < _CONSTANT

    def dtype(self, index: Index) -> str:
        if is_fixed(index):  # Every partial sum must fit.
            ends = ((c, Index(((atom, 1),)).bounds) for atom, c in index.terms)
            reach = sum(abs(c) * max(1, *map(abs, bounds)) for c, bounds in ends)
            return "int32" if reach + abs(index.constant) < 2**31 else "int64"
        low, high = index.bounds
        return "int32" if self.is_narrow(index, high, -low) else "int64"

    def is_narrow(self, index: Index, *reaches: int) -> bool:
        """For an index that is not fixed, and goes no further from 0 than the largest of these.

        Its terms are added modulo 2³², so only their sum must fit, with and without its constant.
        """
        constant = abs(split_constant(index.constant)[1])
        return all(self.fits(reach + constant) for reach in reaches)


def is_fixed(index: Index) -> bool:
    """Whether no run-time extent bears on its value or its bounds."""
    ends = (end for atom, _ in index.terms for end in Index(((atom, 1),)).bounds)
    return are_constant(index.constant, *(c for _, c in index.terms), *ends)
