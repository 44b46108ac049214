"""Cotangents with predicates: conditions outside which they are exactly zero.

In `where(x > 0, sqrt(x), 0)` the cotangent of the root is `[x > 0] g`. Were that a plain number,
the chain rule would compute `0 / (2 * sqrt(x))`, a NaN where x is negative. So the predicate is
kept beside the value, and the result is `[x > 0] (g / (2 * sqrt(x)))`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

from tvm import te, tirx

from te_ops._autodiff import expressions as ex
from te_ops._autodiff.expressions import Expr, Var
from te_ops._frontend.values import dtype_of, same_shape, shape_of, working_dtype

#: The tag of a stage that adds up the terms of a cotangent.
ACCUMULATION = "te_ops.accumulation"

Predicates = tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Masked:
    """`value` where every predicate holds, and exactly zero elsewhere.

    Predicates are tested in order: one may keep a load in a later one within bounds.
    """

    value: Expr
    predicates: Predicates = ()

    def under(self, predicates: Sequence[Expr]) -> "Masked":
        return Masked(self.value, (*predicates, *self.predicates))

    def substitute(self, values: Mapping[Var, Expr]) -> "Masked":
        value, *predicates = ex.substitute([self.value, *self.predicates], values)
        return Masked(value, tuple(predicates))

    def selected(self) -> Expr:
        return predicated(self.predicates, self.value)


def add(terms: Sequence[Masked]) -> Masked:
    """The sum of terms, which is zero where all of them are."""
    value = reduce(tirx.Add, (term.selected() for term in terms))
    return Masked(value, _surviving_predicates(terms))


def uniform_predicates(terms: Sequence[Masked]) -> Predicates:
    """The predicates of a sum of terms that depend on no loop variable, such as a switch's."""
    return _any_of([tuple(p for p in term.predicates if not ex.variables(p)) for term in terms])


class Cotangent:
    """The terms that a tensor's consumers have sent back so far, as functions of `domain`."""

    def __init__(self, tensor: te.Tensor) -> None:
        self.name = f"d_{tensor.op.name}"
        self.domain = ex.new_domain(shape_of(tensor))
        self.dtype = working_dtype(dtype_of(tensor))
        self.terms: list[Masked] = []

    def add_tensor(self, tensor: te.Tensor, predicates: Predicates = ()) -> None:
        """Add a tensor of the same shape, or of one element if this has one element."""
        is_alike = same_shape(shape_of(tensor), tuple(self.domain.values()))
        element = tensor(*self.domain) if is_alike else tensor(*[0] * tensor.ndim)
        self.terms.append(Masked(ex.cast(element, self.dtype), predicates))

    def total(self) -> Masked:
        """The sum of the terms, as loads from new stages. The value is already masked."""
        loads = [ex.materialize(term.selected(), self.domain, self.name) for term in self.terms]
        # Small terms first: their sum can be made once, outside the loop over the large ones.
        loads.sort(key=lambda load: len(ex.operands(load)))
        value = ex.materialize(reduce(tirx.Add, loads), self.domain, self.name, ACCUMULATION)
        predicates = _surviving_predicates(self.terms)
        return Masked(value, tuple(ex.materialize(p, self.domain, "mask") for p in predicates))

    def tensor(self, dtype: str) -> te.Tensor:
        element = ex.cast(self.total().value, dtype)
        if ex.kind(element) == ex.LOAD:
            tensor, indices = element.args[0], list(map(ex.key, ex.operands(element)))
            whole = shape_of(tensor) == tuple(self.domain.values())
            if whole and indices == list(map(ex.key, self.domain)):
                return tensor  # A copy of a large sum would cost a pass over memory.
        return ex.compute(self.domain, element, self.name)


def _surviving_predicates(terms: Sequence[Masked]) -> Predicates:
    """At most two predicates for a sum of terms. The uniform one is apart: any sum keeps it."""
    uniform = uniform_predicates(terms)
    complete = _any_of([term.predicates for term in terms])
    return uniform + tuple(predicate for predicate in complete if ex.variables(predicate))


def _any_of(alternatives: Sequence[Predicates]) -> Predicates:
    """A predicate that holds where some alternative does, or none if that is everywhere."""
    if not all(alternatives):
        return ()
    distinct = {tuple(map(ex.key, each)): each for each in alternatives}
    return (reduce(tirx.Or, (predicated(each[:-1], each[-1]) for each in distinct.values())),)


def predicated(predicates: Predicates, value: Expr) -> Expr:
    """The value where all the predicates hold, and elsewhere 0 or false."""
    zero = tirx.const(0, str(value.ty))
    for predicate in reversed(predicates):
        value = tirx.Select(predicate, value, zero)
    return value
