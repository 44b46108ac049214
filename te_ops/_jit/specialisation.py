"""Runs the compiler on run-time extents until it has learnt all that it needs about them."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from te_ops._jit.hints import NEAR_THE_CALL, Aim, typical
from te_ops._runtime.domain import Domain, Extents
from te_ops._spec import Specs, specs_at
from te_ops._symbolic.assumptions import Assumptions
from te_ops._symbolic.size import as_symbol

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Specialised(Generic[_Result]):
    """The result of a trace on `specs`, and what it has assumed. Later passes may assume more."""

    result: _Result
    specs: Specs
    assumed: Assumptions
    aim: Aim

    @property
    def domain(self) -> Domain:
        return Domain(self.specs, tuple(self.assumed.conditions))

    @property
    def has_lost_an_extent(self) -> bool:
        """Whether a later pass has found one to be a number, or a formula of the others."""
        found = self.assumed.refinements.items()
        return any(getattr(as_symbol(formula), "name", None) != name for name, formula in found)

    def resumed(self) -> contextlib.AbstractContextManager[object]:
        """The context for a later pass."""
        return self.assumed.in_force()

    def refined(self, trace: Callable[[Specs], _Result]) -> "Specialised[_Result]":
        """Trace again, with what has been learnt written into the specs."""
        specs = self.specs
        for name, formula in self.assumed.refinements.items():
            specs = specs_at(specs, {name: formula})
        again = specialise(trace, specs, self.assumed.values, self.aim)
        again.assumed.reasons |= self.assumed.reasons
        return again


def specialise(
    trace: Callable[[Specs], _Result], specs: Specs, extents: Extents, aim: Aim = NEAR_THE_CALL
) -> Specialised[_Result]:
    """Trace for one call, until no condition is left that the specs could state."""
    hints, lengths = typical(specs, extents, aim), Domain(specs).lengths()
    assumed = Assumptions(extents, hints, lengths, may_specialise=aim.may_specialise)
    with assumed.in_force():
        made = Specialised(trace(specs), specs, assumed, aim)
    return made.refined(trace) if assumed.refinements else made
