"""Sizes as JSON. Saved kernels hold this form, so it only ever gains kinds of atom.

An int stands for itself. A size is a list of terms, each `[coefficient, atom, ...]`, and an atom is
`["symbol", name, least]`, `["floordiv", left, right]` or `["max", left, right]`. A condition is
`[size, relation]`.
"""

import math
from typing import Any

from te_ops._symbolic import size as sizes
from te_ops._symbolic.assumptions import Condition
from te_ops._symbolic.size import Atom, FloorDiv, Size, Symbol


def encode(size: int) -> Any:
    if not isinstance(size, Size):
        return size
    return [[factor, *map(_encode_atom, monomial)] for monomial, factor in size.terms]


def _encode_atom(atom: Atom) -> list[Any]:
    if isinstance(atom, Symbol):
        return ["symbol", *atom]
    kind = "floordiv" if isinstance(atom, FloorDiv) else "max"
    return [kind, encode(atom.left), encode(atom.right)]


def decode(data: Any) -> int:
    if isinstance(data, int):
        return data
    return sum(factor * math.prod(map(_decode_atom, atoms)) for factor, *atoms in data)


def _decode_atom(data: Any) -> int:
    match data:
        case ["symbol", str(name), int(least)]:
            return sizes.symbol(name, least)
        case ["floordiv", left, right]:
            return sizes.floor_divide(decode(left), decode(right))
        case ["max", left, right]:
            return sizes.maximum(decode(left), decode(right))
    raise ValueError(f"not a size: {data!r}")


def encode_condition(condition: Condition) -> list[Any]:
    return [encode(condition.size), condition.relation]


def decode_condition(data: Any) -> Condition:
    match data:
        case [terms, ">=" | "==" | "!=" as relation] if isinstance(size := decode(terms), Size):
            return Condition(size, relation)
    raise ValueError(f"not a condition: {data!r}")
