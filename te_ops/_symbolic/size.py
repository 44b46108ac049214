"""Symbolic integers: polynomials in run-time extents, and in quotients and maxima of those.

Arithmetic on a `Size` is exact, and gives a plain int where the result is constant. So code that
was written for ints works on sizes, and is right for all of them:

- `==` and `hash` compare formulas. Two sizes that are not `==` may still have one value.
- `<`, `>=` and `bool` are proved if they can be. Otherwise they answer for the call that is being
  compiled, and the answer becomes a condition of the kernel (see `assumptions.py`).
- `int`, `range` and `/` fix the extents at their values in that call.

Conditions and fixed extents cost further kernels. A choice that bears only on speed should go by
`hint`, and an optional rewrite by `is_nonnegative` or `divides`, which assume nothing.
"""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeAlias


class Symbol(NamedTuple):
    """A named extent, which is at least `least`. An empty axis has a kernel of its own."""

    name: str
    least: int = 1


# Not named tuples, which would equal one another.
@dataclass(frozen=True)
class FloorDiv:
    """The divisor is positive."""

    left: int
    right: int


@dataclass(frozen=True)
class Max:
    left: int
    right: int


@dataclass(frozen=True)
class Count:
    """`left`, but from 1 to `right` unless that is 0. Proofs know only that it is at least 1."""

    left: int
    right: int = 0
    name: str = ""


Atom: TypeAlias = Symbol | FloorDiv | Max | Count
#: A product of atoms, sorted by their text. The empty product is 1.
Monomial: TypeAlias = tuple[Atom, ...]


class Oracle(Protocol):
    """Answers what cannot be proved, for the call that is being compiled."""

    @property
    def values(self) -> Mapping[str, int]: ...

    @property
    def hints(self) -> Mapping[str, int]: ...

    def is_nonnegative(self, size: Size) -> bool: ...

    def is_zero(self, size: Size) -> bool: ...

    def fix(self, size: Size, reason: str | None) -> int: ...


ORACLE: ContextVar[Oracle] = ContextVar("oracle")

# To a type checker a size is an int, since it may stand wherever one does.
if TYPE_CHECKING:
    _Int = int
else:
    _Int = object


class Size(_Int):
    """`Σ coefficient · monomial`, highest degree first. It is never constant."""

    __slots__ = ("_hash", "_text", "terms")

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms = terms
        self._text = _spell(terms)
        self._hash = hash(self._text)

    def __repr__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[object, ...]:
        return Size, (self.terms,)  # A string's hash differs between processes.

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str):  # So that a Spec's shape equals the one that it was given.
            return self._text == other
        return isinstance(other, Size) and self.terms == other.terms

    def __add__(self, other: int) -> int:
        if not isinstance(other, int | Size):
            return NotImplemented
        return _sum(self, other) if other != 0 else self

    def __mul__(self, other: int) -> int:
        if not isinstance(other, int | Size):
            return NotImplemented
        return _product(self, other) if other != 1 else self

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> int:
        return self * -1

    def __sub__(self, other: int) -> int:
        return self + -other if isinstance(other, int | Size) else NotImplemented

    def __rsub__(self, other: int) -> int:
        return -self + other

    def __abs__(self) -> int:
        return maximum(self, -self)

    def __floordiv__(self, other: int) -> int:
        return _quotient(self, other) if isinstance(other, int | Size) else NotImplemented

    def __rfloordiv__(self, other: int) -> int:
        return _quotient(other, self) if isinstance(other, int) else NotImplemented

    def __mod__(self, other: int) -> int:
        return self - self // other * other

    def __rmod__(self, other: int) -> int:
        return other - other // self * self

    def __divmod__(self, other: int) -> tuple[int, int]:
        return self // other, self % other

    def __rdivmod__(self, other: int) -> tuple[int, int]:
        return other // self, other % self

    def __ge__(self, other: int) -> bool:
        return _decide(self - other) if _is_number(other) else NotImplemented

    def __gt__(self, other: int) -> bool:
        return _decide(self - other - 1) if _is_number(other) else NotImplemented

    def __le__(self, other: int) -> bool:
        return not self > other if _is_number(other) else NotImplemented

    def __lt__(self, other: int) -> bool:
        return not self >= other if _is_number(other) else NotImplemented

    def __bool__(self) -> bool:
        return not equal(self, 0)

    def __index__(self) -> int:
        return fix(self)

    def __float__(self) -> float:
        return float(fix(self))

    def __truediv__(self, other: float) -> float:
        return fix(self) / other if _is_number(other) else NotImplemented

    def __rtruediv__(self, other: float) -> float:
        return other / fix(self)


def _is_number(value: object) -> bool:
    """Anything else, such as an expression of TVM's, gets its own turn at the operator."""
    return isinstance(value, int | Size | numbers.Real)


def symbol(name: str, least: int = 1) -> Size:
    return _of(Symbol(name, least))


def as_symbol(size: int) -> Symbol | None:
    """The symbol that the size is, if it is nothing more."""
    match _terms(size):
        case [((Symbol() as only,), 1)]:
            return only
    return None


def symbols(size: int) -> set[Symbol]:
    found: set[Symbol] = set()
    for atom in _atoms(size):
        found |= {atom} if isinstance(atom, Symbol) else symbols(atom.left) | symbols(atom.right)
    return found


def are_constant(*sizes: int) -> bool:
    return Size not in map(type, sizes)


def ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def maximum(left: int, right: int) -> int:
    """Unlike `max`, it assumes nothing."""
    if is_nonnegative(left - right):
        return left
    if is_nonnegative(right - left):
        return right
    return _of(Max(*sorted((left, right), key=repr)))


def minimum(left: int, right: int) -> int:
    return left if is_nonnegative(right - left) else left + right - maximum(left, right)


def count(size: int, most: int = 0) -> int:
    """A schedule's count: the size, but at least 1, and at most `most` if that is given.

    Unlike `maximum` and `minimum`, it proves nothing, and keeps later proofs short.
    """
    if most == 1 or are_constant(size, most):
        return 1 if most == 1 else max(1, min(size, most or size))
    match _terms(size):
        case [((Count(),), 1)] if most == 0:
            return size
    return _of(Count(size, most))


def varying(name: str, most: int) -> Size:
    """A count of up to `most` that differs between tasks, such as the rows in a block.

    The code that sets it gives it a value. Nothing may be assumed of it, and its hint is `most`'s.
    """
    return _of(Count(most, name=name))


def varies(size: int) -> bool:
    return any(
        (isinstance(atom, Count) and bool(atom.name)) or varies(atom.left) or varies(atom.right)
        for atom in _atoms(size)
        if not isinstance(atom, Symbol)
    )


def largest(size: int) -> int:
    """A size that rises with the varying counts in it, where each is at its most."""
    return substitute(size, {})


def substitute(size: int, values: Mapping[str, int]) -> int:
    """The size with some extents replaced, by their names."""

    def value(atom: Atom) -> int:
        if isinstance(atom, Symbol):
            return values[atom.name] if atom.name in values else _of(atom)
        left, right = substitute(atom.left, values), substitute(atom.right, values)
        if isinstance(atom, Count):
            return count(left, right)
        return floor_divide(left, right) if isinstance(atom, FloorDiv) else maximum(left, right)

    if not isinstance(size, Size):
        return size
    return sum(factor * math.prod(map(value, monomial)) for monomial, factor in size.terms)


def evaluate(size: int, values: Mapping[str, int]) -> int:
    if not isinstance(size, Size):
        return size
    result = values.get(size._text) or substitute(size, values)  # Most are just a name.
    assert isinstance(result, int), f"{size} needs more than {values}"
    return result


def hint(size: int) -> int:
    """A typical value, for a choice that bears only on speed."""
    return evaluate(size, ORACLE.get().hints) if isinstance(size, Size) else size


def example(size: int) -> int:
    """The value in the call that is being compiled, for a message or a check of the compiler."""
    return evaluate(size, ORACLE.get().values) if isinstance(size, Size) else size


def assume_nonnegative(size: int) -> bool:
    """Like `size >= 0`, but False makes no condition: for a caller that is then right anyway."""
    return example(size) >= 0 and size >= 0


def fix(size: int, reason: str | None = None) -> int:
    """The value in that call, at which the size's extents are then fixed. `reason` is a clause."""
    return size if not isinstance(size, Size) else ORACLE.get().fix(size, reason)


def equal(left: int, right: int) -> bool:
    """Whether the values are equal: proved, or else assumed."""
    difference = left - right
    if not isinstance(difference, Size):
        return difference == 0
    if is_nonnegative(difference - 1) or is_nonnegative(-difference - 1):
        return False
    return ORACLE.get().is_zero(difference)


def divides(divisor: int, size: int) -> bool:
    """Whether that is proved, for a positive divisor."""
    return divide(size, divisor)[1] == 0


def gcd(left: int, right: int) -> int:
    """A common divisor: the greatest of two ints, and of two products of extents."""
    if are_constant(left, right):
        return math.gcd(left, right)
    for divisor, other in ((left, right), (right, left)):
        if is_nonnegative(divisor - 1) and divides(divisor, other):
            return divisor
    terms = [*_terms(left), *_terms(right)]
    common: int = math.gcd(*(factor for _, factor in terms))
    for atom in terms[0][0]:
        more = common * _of(atom)
        if is_nonnegative(more - 1) and divides(more, left) and divides(more, right):
            common = more
    return common


def is_nonnegative(size: int) -> bool:
    """Whether that is proved for all values of the extents."""
    return size >= 0 if not isinstance(size, Size) else not _is_refuted(size) and _prove(size)


@functools.lru_cache(maxsize=1 << 14)
def _is_refuted(size: Size) -> bool:
    """Whether it is negative at a few trial values. A proof that fails takes far longer."""
    found = symbols(size)
    try:
        trials = ({s.name: s.least + step for s in found} for step in (0, 100_003))
        return any(evaluate(size, values) < 0 for values in trials)
    except ZeroDivisionError:  # Only a condition makes that divisor positive.
        return False


@functools.lru_cache(maxsize=1 << 14)
def _prove(size: Size) -> bool:
    """Eliminates quotients and maxima, outermost first, by bounds on them."""
    compound = [atom for atom in _atoms(size) if not isinstance(atom, Symbol | Count)]
    if not compound:
        # With each atom counted from its least value, it is enough that no term is negative.
        shifted = sum(c * math.prod(map(_from_least, monomial)) for monomial, c in size.terms)
        return all(factor >= 0 for _, factor in _terms(shifted))
    common = math.gcd(*(factor for monomial, factor in size.terms if monomial))
    if common > 1:  # Rounding the constant down keeps the bounds below from losing a step.
        return is_nonnegative(divide(size, common)[0])
    atom = max(compound, key=lambda atom: (len(_spell_atom(atom)), _spell_atom(atom)))
    factor, rest = divide(size, _of(atom))
    if isinstance(atom, Max):
        cases = (is_nonnegative(rest + factor * side) for side in (atom.left, atom.right))
        return any(cases) if is_nonnegative(factor) else all(cases)
    dividend, divisor = atom.left, atom.right
    if is_nonnegative(factor):
        lows = [low for low in (1, 0, -1) if is_nonnegative(dividend - low * divisor)]
        if lows and is_nonnegative(rest + factor * lows[0]):
            return True
        dividend = dividend - divisor + 1
    elif not is_nonnegative(-factor):
        return False
    # An integer is at least 0 if it is more than −1.
    return is_nonnegative(rest * divisor + factor * dividend + divisor - 1)


def _from_least(atom: Atom) -> int:
    return _of(atom) + (atom.least if isinstance(atom, Symbol) else 1)


def _decide(size: int) -> bool:
    """Whether it is at least 0: proved, or else assumed."""
    if is_nonnegative(size):
        return True
    if not isinstance(size, Size) or is_nonnegative(-size - 1):
        return False
    return ORACLE.get().is_nonnegative(size)


def _quotient(dividend: int, divisor: int) -> int:
    if divisor > 0:
        return floor_divide(dividend, divisor)
    if not divisor:
        raise ZeroDivisionError("integer division or modulo by zero")
    return floor_divide(-dividend, -divisor)


@functools.lru_cache(maxsize=1 << 12)
def floor_divide(dividend: int, divisor: int) -> int:
    """For a divisor that the caller knows to be positive. Unlike `//`, it assumes nothing."""
    if are_constant(dividend, divisor):
        return dividend // divisor
    whole, rest = divide(dividend, divisor)
    if rest == 0:
        return whole
    for carry in (0, -1):
        remainder = rest - carry * divisor
        if is_nonnegative(remainder) and is_nonnegative(divisor - 1 - remainder):
            return whole + carry
    common = math.gcd(*(factor for _, factor in (*_terms(rest), *_terms(divisor))))
    return whole + _of(FloorDiv(divide(rest, common)[0], divide(divisor, common)[0]))


def divide(dividend: int, divisor: int) -> tuple[int, int]:
    """Polynomial division, which leaves in the rest all that is no multiple of the divisor."""
    if are_constant(dividend, divisor):
        return divmod(dividend, divisor)
    (leading, scale), *_ = _terms(divisor)
    quotient: int = 0
    rest: int = 0
    while dividend != 0:
        (monomial, factor), *_ = _terms(dividend)
        others = _without(monomial, leading)
        if others is None or (monomial and factor % scale):
            term = polynomial([(monomial, factor)])
            dividend, rest = dividend - term, rest + term
        else:
            term = polynomial([(others, factor // scale)])
            left = 0 if monomial else factor % scale
            dividend, quotient, rest = (
                dividend - term * divisor - left,
                quotient + term,
                rest + left,
            )
    return quotient, rest


def _without(monomial: Monomial, divisor: Monomial) -> Monomial | None:
    atoms = list(monomial)
    for atom in divisor:
        if atom not in atoms:
            return None
        atoms.remove(atom)
    return tuple(atoms)


def _of(atom: Atom) -> Size:
    return Size((((atom,), 1),))


def _terms(size: int) -> tuple[tuple[Monomial, int], ...]:
    return size.terms if isinstance(size, Size) else (((), size),) if size else ()


def _atoms(size: int) -> Iterator[Atom]:
    return (atom for monomial, _ in _terms(size) for atom in monomial)


def polynomial(terms: Iterable[tuple[Monomial, int]]) -> int:
    merged: dict[Monomial, int] = {}
    for monomial, factor in terms:
        merged[monomial] = merged.get(monomial, 0) + factor
    kept = [term for term in merged.items() if term[1]]
    if not any(monomial for monomial, _ in kept):
        return merged.get((), 0)
    return Size(tuple(sorted(kept, key=lambda term: (-len(term[0]), *map(_spell_atom, term[0])))))


@functools.lru_cache(maxsize=1 << 14)
def _sum(left: int, right: int) -> int:
    return polynomial([*_terms(left), *_terms(right)])


@functools.lru_cache(maxsize=1 << 14)
def _product(left: int, right: int) -> int:
    pairs = ((a, b) for a in _terms(left) for b in _terms(right))
    return polynomial((tuple(sorted(a + b, key=_spell_atom)), x * y) for (a, x), (b, y) in pairs)


def _spell(terms: Iterable[tuple[Monomial, int]]) -> str:
    text = ""
    for monomial, factor in terms:
        number = [str(abs(factor))] if abs(factor) != 1 or not monomial else []
        sign = (" - " if factor < 0 else " + ") if text else "-" * (factor < 0)
        text += sign + "*".join([*number, *map(_spell_atom, monomial)])
    return text


@functools.lru_cache(maxsize=1 << 12)
def _spell_atom(atom: Atom) -> str:
    if isinstance(atom, Symbol):
        return atom.name
    if isinstance(atom, Count):
        return f"{atom.name or 'count'}({atom.left}{f', {atom.right}' * (atom.right != 0)})"
    if isinstance(atom, Max):
        return f"max({atom.left}, {atom.right})"
    left, right = (
        side if not isinstance(side, Size) or as_symbol(side) else f"({side})"
        for side in (atom.left, atom.right)
    )
    return f"({left} // {right})"
