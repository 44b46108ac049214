"""Sizes as JSON. Saved kernels hold this form, so it only ever gains kinds of atom.

An int stands for itself. A size is a list of terms, each `[coefficient, atom, ...]`, and an atom is
`["symbol", name, least]`, or `[kind, left, right]` for the kinds in `_ATOMS`. A condition is
`[size, relation]`.
"""

import math
from typing import Any

from te_ops._symbolic import size as sizes
from te_ops._symbolic.assumptions import Condition
from te_ops._symbolic.size import Atom, Count, FloorDiv, Max, Size, Symbol

_ATOMS: dict[str, type[FloorDiv | Max | Count]] = {"floordiv": FloorDiv, "max": Max, "count": Count}
_KINDS = {atom: kind for kind, atom in _ATOMS.items()}


def encode(size: int) -> Any:
    if not isinstance(size, Size):
        return size
    return [[factor, *map(_encode_atom, monomial)] for monomial, factor in size.terms]


def _encode_atom(atom: Atom) -> list[Any]:
    if isinstance(atom, Symbol):
        return ["symbol", *atom]
    assert not (isinstance(atom, Count) and atom.name), f"{atom} has no one value in a call"
    return [_KINDS[type(atom)], encode(atom.left), encode(atom.right)]


def decode(data: Any) -> int:
    match data:
        case int():
            return data
        case [_, *_]:
            return sum(map(_decode_term, data))
    raise ValueError(f"not a size: {data!r}")


def _decode_term(data: Any) -> int:
    match data:
        case [int(factor), *atoms]:
            return factor * math.prod(map(_decode_atom, atoms))
    raise ValueError(f"not a term: {data!r}")


def _decode_atom(data: Any) -> int:
    """It simplifies nothing, so a file reads the same however much a later release can prove."""
    atom: Atom
    match data:
        case ["symbol", str(name), int(least)] if least >= 1:
            atom = Symbol(name, least)
        case ["floordiv", _, int(divisor)] if divisor < 1:
            raise ValueError(f"not a divisor: {divisor}")
        case [str(kind), left, right] if kind in _ATOMS:
            atom = _ATOMS[kind](decode(left), decode(right))
        case _:
            raise ValueError(f"not a size: {data!r}")
    return sizes.polynomial([((atom,), 1)])


def encode_condition(condition: Condition) -> list[Any]:
    return [encode(condition.size), condition.relation]


def decode_condition(data: Any) -> Condition:
    match data:
        case [terms, ">=" | "==" | "!=" as relation] if isinstance(size := decode(terms), Size):
            return Condition(size, relation)
    raise ValueError(f"not a condition: {data!r}")
