"""Traces an op with run-time extents, to see what that assumes."""

from typing import NamedTuple

from te_ops._pipeline.trace import Traced, trace
from te_ops._spec import with_extents
from te_ops._symbolic.assumptions import assuming
from te_ops._symbolic.size import evaluate, symbols


class Outcome(NamedTuple):
    """The trace once nothing is left to refine, all the refinements, and the conditions left."""

    traced: Traced
    refined: dict
    conditions: dict

    def serves(self, values):
        return all(condition.holds(values) for condition in self.conditions) and all(
            values[name] == evaluate(formula, values)
            and all(values[symbol.name] >= symbol.least for symbol in symbols(formula))
            for name, formula in self.refined.items()
        )


def outcome(op, specs, values):
    refined, attributes = {}, op._definition.complete_attributes(op._attributes)
    while True:
        with assuming(values) as assumed:
            traced = trace(op._definition, specs, attributes)
        if not assumed.refinements:
            return Outcome(traced, refined, assumed.conditions)
        assert assumed.refinements.items() - refined.items(), "refining makes no progress"
        refined |= assumed.refinements
        specs = at(specs, assumed.refinements)


def at(specs, values):
    return [spec and with_extents(spec, values) for spec in specs]
