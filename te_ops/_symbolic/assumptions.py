"""What a compile assumes about its run-time extents.

A kernel is compiled for the extents of one call. Where the compiler asks about them what it cannot
prove, it gets the answer for that call, and the kernel then serves only calls with the same answer.
"""

import contextlib
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from types import FrameType
from typing import Literal, NamedTuple

from te_ops._symbolic import size as sizes
from te_ops._symbolic.size import Size

_PERIOD = 64  # of a condition on a remainder, at most


class Condition(NamedTuple):
    """`size` compared with 0."""

    size: Size
    relation: Literal[">=", "==", "!="]

    def holds(self, values: Mapping[str, int]) -> bool:
        value = sizes.evaluate(self.size, values)
        return value >= 0 if self.relation == ">=" else (value == 0) == (self.relation == "==")

    def __str__(self) -> str:
        right = -sizes.polynomial(term for term in self.size.terms if term[1] < 0)
        return f"{self.size + right} {self.relation} {right}"


class Assumptions:
    """Those of one compile, for the extents `values`. Its inputs' `lengths` are positive."""

    def __init__(
        self,
        values: Mapping[str, int],
        hints: Mapping[str, int] | None = None,
        lengths: Collection[Size] = (),
        *,
        may_specialise: bool = False,
    ) -> None:
        self.values, self._lengths = values, lengths
        #: Whether a rule may fix an extent, or make a condition, only for speed.
        self.may_specialise = may_specialise
        #: The extents to be fast at. At 1, an axis would look like none at all.
        self.hints = hints or {name: max(value, 2) for name, value in values.items()}
        #: Each with the place that asked. The kernel is right where all hold.
        self.conditions: dict[Condition, str] = {}
        #: For a name, a formula that the conditions imply: a number, a formula of other extents,
        #: or the same symbol with a higher least value. Compiling again with these in the
        #: arguments' shapes needs fewer conditions, and gives better code.
        self.refinements: dict[str, int] = {}
        #: Why each extent that is refined to a number had to be, as a clause.
        self.reasons: dict[str, str] = {}

    @contextlib.contextmanager
    def in_force(self) -> Iterator["Assumptions"]:
        """Inside the block, questions about sizes come here."""
        token = sizes.ORACLE.set(self)
        try:
            yield self
        finally:
            sizes.ORACLE.reset(token)

    def is_nonnegative(self, size: Size) -> bool:
        holds = self._value(size) >= 0
        size = _not_constant(size if holds else -size - 1)
        self._add(Condition(size, ">="))
        self._raise_least(size)
        return holds

    def is_zero(self, size: Size) -> bool:
        if self._value(size) == 0:
            self._add(Condition(size, "=="))
            self._solve(size)
            return True
        for signed in (size, -size):
            if sizes.is_nonnegative(signed):
                return not self.is_nonnegative(_not_constant(signed - 1))
        self._add(Condition(size, "!="))
        return False

    def fix(self, size: Size, reason: str | None) -> int:
        for symbol in sorted(sizes.symbols(size)):
            value = self.values[symbol.name]
            difference = _not_constant(sizes.symbol(*symbol) - value)
            self._add(Condition(difference, "=="))
            self.refinements[symbol.name] = value
            self.reasons.setdefault(symbol.name, reason or f"{_asker()} needs its value")
        return self._value(size)

    def _value(self, size: Size) -> int:
        assert not sizes.varies(size), f"{_asker()} asks about {size}, which varies within a call"
        return sizes.evaluate(size, self.values)

    def _add(self, condition: Condition) -> None:
        self.conditions.setdefault(condition, _asker())
        if not condition.holds(self.hints):  # An extent might then be negative there.
            self.hints = next(filter(self._admits, self._other_hints(condition)), self.values)

    def _other_hints(self, condition: Condition) -> Iterator[Mapping[str, int]]:
        """Hints that differ in the condition's extents alone, the nearest first."""
        names = sorted(symbol.name for symbol in sizes.symbols(condition.size))
        for name in names:
            hint, value = self.hints[name], self.values[name]
            halves = (hint >> shift for shift in range(1, hint.bit_length()))
            others = (n for n in (*range(hint, hint + _PERIOD), *halves, value) if n >= value)
            yield from ({**self.hints, name: other} for other in others)
        yield {**self.hints, **{name: self.values[name] for name in names}}

    def _admits(self, hints: Mapping[str, int]) -> bool:
        # In order, since one condition may say that the divisor in a later one is positive.
        holds = all(condition.holds(hints) for condition in self.conditions)
        return holds and all(sizes.evaluate(length, hints) > 0 for length in self._lengths)

    def _raise_least(self, size: Size) -> None:
        """From `size >= 0`, where the size rises with its only extent."""
        symbol, *others = sizes.symbols(size)
        if others or not sizes.is_nonnegative(_at(size, symbol, 1) - size):
            return
        low, high = symbol.least, self.values[symbol.name]
        while low < high:
            middle = (low + high) // 2
            try:
                holds = sizes.evaluate(size, {symbol.name: middle}) >= 0
            except ZeroDivisionError:  # An earlier condition rules that value out.
                holds = False
            low, high = (low, middle) if holds else (middle + 1, high)
        known = sizes.as_symbol(self.refinements.get(symbol.name, sizes.symbol(*symbol)))
        if known and known.name == symbol.name and low > known.least:
            self.refinements[symbol.name] = sizes.symbol(symbol.name, low)

    def _solve(self, size: Size) -> None:
        """From `size == 0`: one extent in terms of the others, the last by name if several do."""
        found = sorted(sizes.symbols(size), reverse=True)
        if len(found) == 1:
            is_plain = all(isinstance(a, sizes.Symbol) for m, _ in size.terms for a in m)
            if is_plain:  # `n % 2 == 0` has many solutions.
                self.fix(size, f"{_asker()} compares it with a number")
            return
        if any(symbol.name in self.refinements for symbol in found):
            return  # The next compile will ask again, in what is then left.
        for symbol in found:
            for sign in (1, -1):
                formula = sizes.symbol(*symbol) - size * sign
                if symbol not in sizes.symbols(formula):
                    self.refinements[symbol.name] = formula
                    return


def assuming(
    values: Mapping[str, int], hints: Mapping[str, int] | None = None
) -> contextlib.AbstractContextManager[Assumptions]:
    """Compile for these values of the extents inside the block."""
    return Assumptions(values, hints).in_force()


def may_specialise() -> bool:
    """Whether the compile under way may cost further ones, for the sake of speed."""
    oracle = sizes.ORACLE.get(None)
    return isinstance(oracle, Assumptions) and oracle.may_specialise


def conditions() -> list[Condition]:
    """Those that the compile under way has made so far."""
    oracle = sizes.ORACLE.get(None)
    return list(oracle.conditions) if isinstance(oracle, Assumptions) else []


def _at(size: Size, symbol: sizes.Symbol, step: int) -> int:
    return sizes.substitute(size, {symbol.name: sizes.symbol(*symbol) + step})


def _not_constant(size: int) -> Size:
    assert isinstance(size, Size)
    return size


def _asker() -> str:
    """The file and line that asked: the user's, if that called te-ops' front end."""
    frame: FrameType | None = sys._getframe()
    helpers = ("te_ops._symbolic", "te_ops._frontend", "te_ops.lang", "tvm")
    while frame and str(frame.f_globals.get("__name__")).startswith(helpers):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else "the op"
