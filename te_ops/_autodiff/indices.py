"""Invert a load's indices: find the points of a loop nest that read a given element.

Indices become linear equations, and elimination solves them. For a window of 3 with stride 2,

    j = 2*i + k,  0 <= k < 3      gives      i = j//2 - t,  k = j%2 + 2*t,  0 <= t < 2,

under the predicates that i and k are in range. So each element sums two candidates, however long
the axis is. A reshape, a slice or a transpose needs no `t`.

An equation is an `Index` without quotients. Each of its axes is an unknown, or else known: there is
a TE expression for it. Every order of elimination is right, so run-time extents need no assumption.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tvm import tirx

from te_ops._autodiff import expressions as ex
from te_ops._autodiff.expressions import Domain, Expr, Var
from te_ops._dtypes import INTEGERS
from te_ops._ir.index import Axis, Index
from te_ops._ir.index_reader import IndexReader
from te_ops._symbolic import size as sizes
from te_ops._symbolic.size import floor_divide, is_nonnegative

#: Costs are compared at this many times the hints of the run-time extents.
_GROWTH = 1 << 20

#: A quotient and a remainder.
Division = tuple[Index, Index]


@dataclass
class Solution:
    """The solutions of the equations: one at each point of `candidates` where `predicates` hold."""

    #: The value of each variable that the equations mention.
    values: dict[Var, Expr] = field(default_factory=dict)
    candidates: Domain = field(default_factory=dict)
    predicates: list[Expr] = field(default_factory=list)


class Equations(IndexReader):
    """Indices that must be zero, over a domain's variables and any quotients among them."""

    dtypes = INTEGERS

    def __init__(self, domain: Domain) -> None:
        super().__init__()
        self.zeros: list[Index] = []
        self._positions = itertools.count()
        self._expressions: dict[Any, Expr] = {}
        self._divisions: dict[tuple[Index, int], Division] = {}
        # Breaks ties between unknowns: a quotient and its remainder, then the order of reading.
        # Another order would give other loops, and so orphan users' tuning records.
        self._ranks: dict[Axis, tuple[int, int]] = {}
        self.axes = {var: self.ranging(0, extent - 1) for var, extent in domain.items()}

    def combine(self, e: Any) -> Index | None:
        index = super().combine(e)
        for axis in index.axes if index else ():
            self._ranks.setdefault(axis, (0, len(self._ranks)))
        return index

    def ranging(self, low: int, high: int, expr: Expr | None = None) -> Index:
        """A new integer from `low` to `high`: unknown, unless `expr` says how to compute it."""
        axis = Axis(next(self._positions), high - low + 1)
        if expr is not None:
            self._expressions[axis] = expr - ex.index(low)
        return Index.of(axis) + low

    def expr(self, index: Index) -> Expr:
        """The TE expression of an index without unknowns."""
        products = (self._expressions[axis] * ex.index(c) for axis, c in index.terms)
        return sum(products, ex.index(0)) + ex.index(index.constant)

    def within(self, index: Index, low: int, high: int) -> list[Expr]:
        """The conditions for `low <= index <= high` that the ranges do not prove."""
        if low == high and index.bounds != (low, high):
            return [tirx.EQ(self.expr(index), ex.index(low))]
        tests = (tirx.GE, low, index.bounds[0] - low), (tirx.LE, high, high - index.bounds[1])
        return [
            relation(self.expr(index), ex.index(limit))
            for relation, limit, margin in tests
            if not is_nonnegative(margin)
        ]

    # A remainder is an axis of its own here, since the cost of a solution depends on its range.

    def quotient(self, dividend: Index, divisor: int) -> Index:
        return _divide(dividend, divisor, self._divide_unknown)[0]

    def remainder(self, dividend: Index, divisor: int) -> Index:
        return _divide(dividend, divisor, self._divide_unknown)[1]

    def _divide_unknown(self, dividend: Index, divisor: int) -> Division:
        """New unknowns with `dividend = divisor * quotient + remainder`, shared by // and %."""
        if (dividend, divisor) not in self._divisions:
            quotient = self.ranging(*_quotient_bounds(dividend, divisor))
            remainder = self.ranging(0, divisor - 1)
            level = -len(self._divisions) - 1
            self._ranks |= {axis: (level, axis.position) for axis in quotient.axes | remainder.axes}
            self.zeros.append(quotient * divisor + remainder - dividend)
            self._divisions[dividend, divisor] = quotient, remainder
        return self._divisions[dividend, divisor]

    def _divide_known(self, dividend: Index, divisor: int) -> Division:
        operands = self.expr(dividend), ex.index(divisor)
        return (
            self.ranging(*_quotient_bounds(dividend, divisor), tirx.FloorDiv(*operands)),
            self.ranging(0, divisor - 1, tirx.FloorMod(*operands)),
        )

    def solve(self) -> Solution:
        """Eliminate unknowns one by one, always the one with the fewest candidates."""
        solution, pending, values = Solution(), list(self.zeros), dict[Axis, Index]()
        while choices := [(zero, axis) for zero in pending for axis in self._unknowns(zero)]:
            zero, axis = min(choices, key=lambda choice: self._cost(*choice))
            values[axis], remaining = self._eliminate(zero, axis, solution)
            solution.predicates += self.within(values[axis], 0, axis.extent - 1)
            pending = [remaining if z is zero else z.substitute(values) for z in pending]
        for zero in pending:
            solution.predicates += self.within(zero, 0, 0)
        for var, index in self.axes.items():
            if not self._unknowns(value := index.substitute(values)):
                solution.values[var] = self.expr(value)
        return solution

    def _unknowns(self, index: Index) -> list[Axis]:
        return sorted(
            index.axes - self._expressions.keys(), key=lambda a: self._ranks.get(a, (0, 0))
        )

    def _others(self, zero: Index, axis: Axis) -> Index:
        """The terms of an equation's other unknowns."""
        return Index.sum((a, zero.coefficient(a)) for a in self._unknowns(zero) if a != axis)

    def _fitting(self, zero: Index, axis: Axis) -> int:
        """How many values of one unknown can satisfy its equation, given the others' ranges."""
        low, high = self._others(zero, axis).bounds
        step = abs(zero.coefficient(axis))
        is_nonzero = any(is_nonnegative(sign * zero.coefficient(axis) - 1) for sign in (1, -1))
        return floor_divide(high - low, step) + 1 if is_nonzero else axis.extent

    def _cost(self, zero: Index, axis: Axis) -> tuple[int, bool, int]:
        """Fewest candidates; then no division; then the simplest equation."""
        size, fitting = at_scale(axis.extent), at_scale(self._fitting(zero, axis))
        return min(size, fitting), 1 < fitting < size, len(self._unknowns(zero))

    def _eliminate(self, zero: Index, axis: Axis, solution: Solution) -> tuple[Index, Index]:
        """The value of an unknown, and what is left of its equation."""
        fitting = self._fitting(zero, axis)
        if at_scale(axis.extent) <= at_scale(fitting):
            value = self._new_candidate(axis.extent, solution)
            return value, zero.substitute({axis: value})

        # step * axis + slack = total, where the other unknowns make up a slack of 0 or more.
        zero = zero if is_nonnegative(zero.coefficient(axis)) else zero * -1
        step, others = zero.coefficient(axis), self._others(zero, axis)
        slack = others - others.bounds[0]
        total = Index.of(axis) * step + slack - zero
        quotient, remainder = _divide(total, step, self._divide_known)
        back = self._new_candidate(fitting, solution)
        return quotient - back, slack - remainder - back * step

    def _new_candidate(self, count: int, solution: Solution) -> Index:
        var = ex.new_variable("t")
        if count != 1:
            solution.candidates[var] = count
        return self.ranging(0, count - 1, var)


def at_scale(count: int) -> int:
    """A count's value for comparing costs, where what grows with an extent outweighs what does not.

    By the hints alone, a kernel first met at a length of 2 would try every point for each element.
    """
    large = {s.name: sizes.hint(sizes.symbol(*s)) * _GROWTH for s in sizes.symbols(count)}
    return sizes.evaluate(count, large)


def _divide(dividend: Index, divisor: int, otherwise: Callable[[Index, int], Division]) -> Division:
    """Divides whole multiples of a positive divisor, and a rest that the ranges settle.

    `otherwise` divides any other rest.
    """
    whole, rest = dividend.split(divisor)
    low, high = _quotient_bounds(rest, divisor)
    if low == high:
        return whole + low, rest - low * divisor
    quotient, remainder = otherwise(rest, divisor)
    return whole + quotient, remainder


def _quotient_bounds(dividend: Index, divisor: int) -> tuple[int, int]:
    low, high = dividend.bounds
    return floor_divide(low, divisor), floor_divide(high, divisor)
