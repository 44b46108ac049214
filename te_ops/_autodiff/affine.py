"""Integer linear forms over symbols with known ranges."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tvm import tirx

from te_ops._autodiff.expressions import Expr, index


@dataclass(frozen=True, eq=False)
class Symbol:
    """An integer from `low` to `high`. It is an unknown unless `expr` says how to compute it."""

    low: int
    high: int
    expr: Expr | None = None


@dataclass(frozen=True, eq=False)
class Affine:
    """constant + Σ coefficient * symbol."""

    constant: int = 0
    terms: Mapping[Symbol, int] = field(default_factory=dict)

    @staticmethod
    def ranging(low: int, high: int, expr: Expr | None = None) -> "Affine":
        """A new symbol, or the only value that it could have."""
        return Affine(low) if low == high else Affine(0, {Symbol(low, high, expr): 1})

    def __add__(self, other: "Affine") -> "Affine":
        symbols = {**self.terms, **other.terms}
        terms = {s: self.terms.get(s, 0) + other.terms.get(s, 0) for s in symbols}
        return Affine(self.constant + other.constant, {s: c for s, c in terms.items() if c})

    def __sub__(self, other: "Affine") -> "Affine":
        return self + other * -1

    def __mul__(self, factor: int) -> "Affine":
        terms = {s: c * factor for s, c in self.terms.items() if factor}
        return Affine(self.constant * factor, terms)

    @property
    def low(self) -> int:
        return self.constant + sum(min(c * s.low, c * s.high) for s, c in self.terms.items())

    @property
    def high(self) -> int:
        return self.constant + sum(max(c * s.low, c * s.high) for s, c in self.terms.items())

    def part(self, keep: Callable[[Symbol], bool]) -> "Affine":
        """Some of the terms, without the constant."""
        return Affine(0, {s: c for s, c in self.terms.items() if keep(s)})

    def substitute(self, values: Mapping[Symbol, "Affine"]) -> "Affine":
        kept = self - self.part(values.__contains__)
        return sum((values[s] * c for s, c in self.terms.items() if s in values), kept)

    def divide(
        self, divisor: int, otherwise: Callable[["Affine", int], tuple["Affine", "Affine"]]
    ) -> tuple["Affine", "Affine"]:
        """The floor quotient and the remainder, for a positive divisor.

        Whole multiples of the divisor are divided here, and so is a rest that the ranges settle.
        `otherwise` divides any other rest.
        """
        multiples = {s: c // divisor for s, c in self.terms.items() if c % divisor == 0}
        whole = Affine(self.constant // divisor, multiples)
        rest = self - whole * divisor
        if rest.low // divisor == rest.high // divisor:
            quotient = Affine(rest.low // divisor)
            return whole + quotient, rest - quotient * divisor
        quotient, remainder = otherwise(rest, divisor)
        return whole + quotient, remainder

    def expr(self) -> Expr:
        """The TVM expression of a form without unknowns."""
        products = (s.expr * index(c) for s, c in self.terms.items())
        return sum(products, index(0)) + index(self.constant)

    def within(self, low: int, high: int) -> list[Expr]:
        """The conditions for `low <= self <= high` that the ranges do not prove."""
        if low == high and (self.low, self.high) != (low, high):
            return [tirx.EQ(self.expr(), index(low))]
        above = [tirx.GE(self.expr(), index(low))] if self.low < low else []
        below = [tirx.LE(self.expr(), index(high))] if self.high > high else []
        return above + below
