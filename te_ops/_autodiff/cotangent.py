"""Cotangents that remember where they are zero.

In `where(x > 0, sqrt(x), 0)` the cotangent of the root is `[x > 0] g`. Were that a plain number,
the next step would compute `0 / (2 * sqrt(x))`, a NaN where x is negative. So the guard travels
beside the value, and the step computes `[x > 0] (g / (2 * sqrt(x)))`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

from tvm import te, tirx

from te_ops._autodiff import expressions as ex
from te_ops._autodiff.expressions import Expr, Var
from te_ops._frontend.values import dtype_of, shape_of, working_dtype

#: The tag of a stage that adds up the terms of a cotangent.
ACCUMULATION = "te_ops.accumulation"

Guards = tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Masked:
    """`value` where every guard holds, and exactly zero elsewhere.

    Guards are tested in order: one may keep a load in a later one within bounds.
    """

    value: Expr
    guards: Guards = ()

    def under(self, guards: Sequence[Expr]) -> "Masked":
        return Masked(self.value, (*guards, *self.guards))

    def substitute(self, values: Mapping[Var, Expr]) -> "Masked":
        value, *guards = ex.substitute([self.value, *self.guards], values)
        return Masked(value, tuple(guards))

    def selected(self) -> Expr:
        return nest(self.guards, self.value)


def add(terms: Sequence[Masked]) -> Masked:
    """The sum of terms, which is zero where all of them are."""
    value = reduce(tirx.Add, (term.selected() for term in terms))
    return Masked(value, _surviving_guards(terms))


def uniform_guards(terms: Sequence[Masked]) -> Guards:
    """Guards that depend on no variable, such as a switch's, and without which all terms vanish."""
    return _any_of([tuple(g for g in term.guards if not ex.variables(g)) for term in terms])


class Cotangent:
    """The terms that a tensor's consumers have sent back so far, as functions of `domain`."""

    def __init__(self, tensor: te.Tensor) -> None:
        self.name = f"d_{tensor.op.name}"
        self.domain = ex.new_domain(shape_of(tensor))
        self.dtype = working_dtype(dtype_of(tensor))
        self.terms: list[Masked] = []

    def add_tensor(self, tensor: te.Tensor, guards: Guards = ()) -> None:
        """Add a tensor of the same shape, or of one element if this has one element."""
        same_shape = shape_of(tensor) == tuple(self.domain.values())
        element = tensor(*self.domain) if same_shape else tensor(*[0] * tensor.ndim)
        self.terms.append(Masked(ex.cast(element, self.dtype), guards))

    def total(self) -> Masked:
        """The sum of the terms, as loads from new stages. The value is already masked."""
        loads = [ex.tabulate(term.selected(), self.domain, self.name) for term in self.terms]
        # Small terms first: their sum can be made once, outside the loop over the large ones.
        loads.sort(key=lambda load: len(ex.operands(load)))
        value = ex.tabulate(reduce(tirx.Add, loads), self.domain, self.name, ACCUMULATION)
        guards = _surviving_guards(self.terms)
        return Masked(value, tuple(ex.tabulate(g, self.domain, "mask") for g in guards))

    def tensor(self, dtype: str) -> te.Tensor:
        element = ex.cast(self.total().value, dtype)
        if ex.kind(element) == ex.LOAD:
            tensor, indices = element.args[0], list(map(ex.key, ex.operands(element)))
            whole = shape_of(tensor) == tuple(self.domain.values())
            if whole and indices == list(map(ex.key, self.domain)):
                return tensor  # A copy of a large sum would cost a pass over memory.
        return ex.compute(self.domain, element, self.name)


def _surviving_guards(terms: Sequence[Masked]) -> Guards:
    """At most two guards for a sum of terms. The uniform one is apart, as it outlives any sum."""
    uniform = uniform_guards(terms)
    complete = _any_of([term.guards for term in terms])
    return uniform + tuple(guard for guard in complete if ex.variables(guard))


def _any_of(alternatives: Sequence[Guards]) -> Guards:
    """A guard that holds where some alternative does, or none if that is everywhere."""
    if not all(alternatives):
        return ()
    distinct = {tuple(map(ex.key, guards)): guards for guards in alternatives}
    return (reduce(tirx.Or, (nest(guards[:-1], guards[-1]) for guards in distinct.values())),)


def nest(guards: Guards, value: Expr) -> Expr:
    """The value where all the guards hold, and elsewhere 0 or false."""
    zero = tirx.const(0, str(value.ty))
    for guard in reversed(guards):
        value = tirx.Select(guard, value, zero)
    return value
