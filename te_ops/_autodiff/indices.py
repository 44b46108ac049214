"""Invert a load's indices: find the points of a loop nest that read a given element.

Indices become linear equations, and elimination solves them. For a window of 3 with stride 2,

    j = 2*i + k,  0 <= k < 3      gives      i = j//2 - t,  k = j%2 + 2*t,  0 <= t < 2,

under the predicates that i and k are in range. So each element sums two candidates, however long
the axis is. A reshape, a slice or a transpose needs no `t`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tvm import ir, tirx

from te_ops._autodiff import expressions as ex
from te_ops._autodiff.affine import Affine, Symbol
from te_ops._autodiff.expressions import Domain, Expr, Var


class Equations:
    """Linear forms that must be zero, over a domain's variables and any quotients among them."""

    def __init__(self, domain: Domain) -> None:
        self.unknowns = {var: Affine.ranging(0, extent - 1) for var, extent in domain.items()}
        self.zeros: list[Affine] = []
        self._divisions: dict[object, tuple[Affine, Affine]] = {}

    def read(self, expr: Expr) -> Affine | None:
        """An index as a linear form, if it is made of +, -, and *, // and % by constants."""
        forms: dict[int, Affine] = {}
        for node in ex.nodes(expr):
            form = self._combine(node, [forms[ex.key(operand)] for operand in ex.operands(node)])
            if form is None or "int" not in str(node.ty):
                return None
            forms[ex.key(node)] = form
        return forms[ex.key(expr)]

    def _combine(self, node: Expr, operands: list[Affine]) -> Affine | None:
        match ex.kind(node), operands:
            case "IntImm", []:
                return Affine(int(node.value))
            case _, [] if isinstance(node, ir.Var):
                return self.unknowns[node]
            case "Cast", [value] if _holds(str(node.ty), value):
                return value
            case "Add", [a, b]:
                return a + b
            case "Sub", [a, b]:
                return a - b
            case "Mul", [a, b] if not a.terms or not b.terms:
                return b * a.constant if b.terms else a * b.constant
            case "Min" | "Max" as name, [a, b] if (a - b).high <= 0 or (a - b).low >= 0:
                return a if ((a - b).high <= 0) == (name == "Min") else b
            case "FloorDiv" | "FloorMod" | "Div" | "Mod" as name, [a, b] if (
                not b.terms and b.constant > 0 and (name.startswith("Floor") or a.low >= 0)
            ):
                quotient, remainder = a.divide(b.constant, self._divide_unknown)
                return quotient if name.endswith("Div") else remainder
        return None

    def _divide_unknown(self, form: Affine, divisor: int) -> tuple[Affine, Affine]:
        """New unknowns with `form = divisor * quotient + remainder`, shared by // and %."""
        division = (form.constant, frozenset(form.terms.items()), divisor)
        if division not in self._divisions:
            quotient = Affine.ranging(form.low // divisor, form.high // divisor)
            remainder = Affine.ranging(0, divisor - 1)
            self.zeros.append(quotient * divisor + remainder - form)
            self._divisions[division] = quotient, remainder
        return self._divisions[division]


@dataclass
class Solution:
    """The solutions of the equations: one at each point of `candidates` where `predicates` hold."""

    values: dict[Symbol, Affine] = field(default_factory=dict)
    candidates: Domain = field(default_factory=dict)
    predicates: list[Expr] = field(default_factory=list)

    def of(self, unknowns: dict[Var, Affine]) -> dict[Var, Expr]:
        """The value of each variable that the equations mention."""
        forms = {var: form.substitute(self.values) for var, form in unknowns.items()}
        return {var: form.expr() for var, form in forms.items() if not _unknown(form).terms}

    def new_candidate(self, count: int) -> Affine:
        var = ex.new_variable("t")
        if count > 1:
            self.candidates[var] = count
        return Affine.ranging(0, count - 1, var)


def solve(zeros: Sequence[Affine]) -> Solution:
    """Eliminate unknowns one by one, always the one with the fewest candidates."""
    solution, pending = Solution(), list(zeros)
    while choices := [(zero, symbol) for zero in pending for symbol in _unknown(zero).terms]:
        zero, symbol = min(choices, key=lambda choice: _cost(*choice))
        value, remaining = _eliminate(zero, symbol, solution)
        solution.values[symbol] = value
        solution.predicates += value.within(symbol.low, symbol.high)
        pending = [remaining if z is zero else z.substitute({symbol: value}) for z in pending]
    for zero in pending:
        solution.predicates += zero.within(0, 0)
    return solution


def _cost(zero: Affine, symbol: Symbol) -> tuple[int, bool, int]:
    """Fewest candidates; then no division; then the simplest equation."""
    size, fitting = symbol.high - symbol.low + 1, _fitting(zero, symbol)
    return min(size, fitting), fitting < size and fitting > 1, len(_unknown(zero).terms)


def _fitting(zero: Affine, symbol: Symbol) -> int:
    """How many values of one unknown can satisfy its equation, given the others' ranges."""
    others = _unknown(zero).part(lambda other: other is not symbol)
    return (others.high - others.low) // abs(zero.terms[symbol]) + 1


def _eliminate(zero: Affine, symbol: Symbol, solution: Solution) -> tuple[Affine, Affine]:
    """The value of an unknown, and what is left of its equation."""
    size, fitting = symbol.high - symbol.low + 1, _fitting(zero, symbol)
    if size <= fitting:
        value = Affine(symbol.low) + solution.new_candidate(size)
        return value, zero.substitute({symbol: value})

    # step * symbol + slack = total, where the other unknowns make up a slack of 0 or more.
    zero = zero * -1 if zero.terms[symbol] < 0 else zero
    step = zero.terms[symbol]
    others = _unknown(zero).part(lambda other: other is not symbol)
    slack = others - Affine(others.low)
    total = _unknown(zero) - zero - Affine(others.low)
    quotient, remainder = total.divide(step, _divide_known)
    back = solution.new_candidate(fitting)
    return quotient - back, slack - remainder - back * step


def _divide_known(form: Affine, divisor: int) -> tuple[Affine, Affine]:
    dividend, by = form.expr(), ex.index(divisor)
    return (
        Affine.ranging(form.low // divisor, form.high // divisor, tirx.FloorDiv(dividend, by)),
        Affine.ranging(0, divisor - 1, tirx.FloorMod(dividend, by)),
    )


def _unknown(form: Affine) -> Affine:
    return form.part(lambda symbol: symbol.expr is None)


def _holds(dtype: str, form: Affine) -> bool:
    """Whether a cast to this dtype keeps every value of the form."""
    return "int" in dtype and (
        int(tirx.min_value(dtype)) <= form.low and form.high <= int(tirx.max_value(dtype))
    )
