"""Finds the extents that a variant leaves out, so that a family can be completed."""

import bisect
import contextlib
import math
from collections.abc import Iterator

from te_ops._runtime.domain import Domain, Extents
from te_ops._spec import symbols_of
from te_ops._symbolic.assumptions import Condition
from te_ops._symbolic.size import Size, Symbol, evaluate

#: Each way for some axes to be empty is a variant, so this allows seven names.
MOST_VARIANTS = 256
#: An op that fixes an extent at more values than this is taken to fix it at all of them.
MOST_FIXING = 8

_MOST_POINTS = 1 << 46  # more than any machine holds
_PERIOD = 64  # remainders up to this are all tried
_LADDER = tuple(4**power for power in range(9))
#: A condition that may turn more than once is tried at every extent up to this.
_SCANNED = 4096


def neighbours(domain: Domain, inside: Extents) -> Iterator[Extents]:
    """Extents that differ from `inside` in one name: some just beyond each edge of the domain."""
    least = {symbol.name: symbol.least for symbol in symbols_of(domain.inputs)}
    for name, value in inside.items():
        # The ladder steps over a range that the op refuses.
        values = {0, value - 1, value + 1, least.get(name, 1) - 1, *_LADDER}
        for size in (*(size for size, _ in domain.conditions), *domain.lengths()):
            crossing = _change_of_sign(size, inside, name)
            values |= {crossing - 1, crossing, crossing + 1} if crossing else set()
            if not all(isinstance(atom, Symbol) for atoms, _ in size.terms for atom in atoms):
                values.update(range(value, value + _PERIOD))
        for condition in domain.conditions:
            values.update(_first_failure(condition, inside, name))
        yield from ({**inside, name: other} for other in sorted(values - {-1, value}))


def _first_failure(condition: Condition, extents: Extents, name: str) -> list[int]:
    """Bisection finds where a linear condition fails. Any other, such as `n % 1000`, is scanned."""
    if all(
        len(atoms) < 2 and all(type(a) is Symbol for a in atoms)
        for atoms, _ in condition.size.terms
    ):
        return []
    for value in range(1, _SCANNED + 1):
        with contextlib.suppress(ZeroDivisionError):
            if not condition.holds({**extents, name: value}):
                return [value]
    return []


def _change_of_sign(size: Size, extents: Extents, name: str) -> int | None:
    """A value of one extent at which the size has another sign than at the value before."""

    def is_nonnegative(value: int) -> bool:
        with contextlib.suppress(ZeroDivisionError):
            return evaluate(size, {**extents, name: value}) >= 0
        return False

    others = math.prod(value or 1 for other, value in extents.items() if other != name)
    values = range(1, max(_MOST_POINTS // others, 2))
    position = bisect.bisect(values, False, key=lambda v: is_nonnegative(v) != is_nonnegative(1))
    return values[position] if position < len(values) else None
