"""A size as nested calls of a few functions, for code that computes it outside a kernel."""

import functools
from collections.abc import Callable, Mapping
from typing import TypeVar

from te_ops._errors import Unsupported
from te_ops._symbolic.size import Atom, Count, FloorDiv, Max, Size, Symbol

_Value = TypeVar("_Value")
_FUNCTIONS = {FloorDiv: "floor_divide", Max: "maximum", Count: "count"}


def as_calls(
    size: int,
    extents: Mapping[str, _Value],
    call: Callable[[str, _Value | int, _Value | int], _Value],
) -> _Value | int:
    """`call` gets "add", "multiply" or a name in `_FUNCTIONS`, and two operands."""

    def atom(one: Atom) -> _Value | int:
        if isinstance(one, Symbol):
            return extents[one.name]
        left, right = as_calls(one.left, extents, call), as_calls(one.right, extents, call)
        return call(_FUNCTIONS[type(one)], left, right)

    def fold(function: str, operands: list[_Value | int]) -> _Value | int:
        return functools.reduce(functools.partial(call, function), operands)

    if not isinstance(size, Size):
        if abs(size) >= 2**63:
            raise Unsupported(f"a formula of the extents has {size} in it, which is beyond int64")
        return size
    terms = []
    for monomial, factor in size.terms:
        number = [as_calls(factor, extents, call)] if factor != 1 or not monomial else []
        terms.append(fold("multiply", [*number, *map(atom, monomial)]))
    return fold("add", terms)
