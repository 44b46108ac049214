"""The calls that a kernel with run-time extents is right for."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from te_ops._spec import Specs, decode_spec, encode_spec, symbols_of, with_extents
from te_ops._symbolic import encoding
from te_ops._symbolic.assumptions import Condition
from te_ops._symbolic.size import Size, Symbol, as_symbol, evaluate, polynomial

#: A value for each run-time extent, by its name.
Extents = Mapping[str, int]


def describe(extents: Extents) -> str:
    return ", ".join(f"{name} = {value}" for name, value in extents.items())


@dataclass(frozen=True)
class Domain:
    """Inputs that `inputs` describes, whose extents meet the `conditions`.

    Each extent that `inputs` names is by itself the length of some axis.
    """

    inputs: Specs
    conditions: tuple[Condition, ...] = ()

    def extents(self, specs: Specs) -> Extents | None:
        """Those of a call with these inputs, or None if the call lies outside."""
        if len(specs) != len(self.inputs):
            return None
        found: dict[str, int] = {}
        for ours, spec in zip(self.inputs, specs, strict=True):
            if (ours and (ours.dtype, len(ours.shape))) != (spec and (spec.dtype, len(spec.shape))):
                return None
            if ours and spec:
                axes = zip(map(as_symbol, ours.shape), spec.shape, strict=True)
                found |= {symbol.name: length for symbol, length in axes if symbol}
        return found if self._admits(found) and self._has_specs(specs, found) else None

    def lengths(self) -> set[Size]:
        """Those of the axes that are not fixed. None of them may be empty."""
        return {n for spec in self.inputs if spec for n in spec.shape if isinstance(n, Size)}

    def limits(self) -> list[str]:
        """What it asks of the extents, as text."""
        raised = (f"{s.name} >= {s.least}" for s in symbols_of(self.inputs) if s.least > 1)
        return [*raised, *map(str, self.conditions)]

    @functools.cached_property
    def _symbols(self) -> list[Symbol]:
        return symbols_of(self.inputs)

    def all_conditions(self) -> list[Condition]:
        """Its conditions and those that its inputs imply, for generated code that checks a call."""
        margins = [polynomial([((s,), 1), ((), -s.least)]) for s in symbols_of(self.inputs)]
        margins += [length - 1 for length in sorted(self.lengths(), key=str)]
        implied = (Condition(size, ">=") for size in margins if isinstance(size, Size))
        return list(dict.fromkeys([*implied, *self.conditions]))

    def _admits(self, extents: Extents) -> bool:
        if any(extents[symbol.name] < symbol.least for symbol in self._symbols):
            return False
        # In order, since one condition may say that the divisor in a later one is positive.
        if not all(condition.holds(extents) for condition in self.conditions):
            return False
        return all(evaluate(length, extents) > 0 for length in self.lengths())

    def _has_specs(self, specs: Specs, extents: Extents) -> bool:
        return all(
            ours is None
            or spec is None
            # The shapes come first, since a Spec of the wrong one may be too large to make.
            or (
                tuple(evaluate(n, extents) for n in ours.shape) == spec.shape
                and (ours.order == spec.order or with_extents(ours, extents) == spec)
            )
            for ours, spec in zip(self.inputs, specs, strict=True)
        )

    def encode(self) -> dict[str, Any]:
        return {
            "inputs": [*map(encode_spec, self.inputs)],
            "conditions": [*map(encoding.encode_condition, self.conditions)],
        }

    @staticmethod
    def decode(fields: Mapping[str, Any]) -> "Domain":
        conditions = map(encoding.decode_condition, fields["conditions"])
        return Domain(tuple(map(decode_spec, fields["inputs"])), tuple(conditions))
