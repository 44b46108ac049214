"""Scatter-add: the transpose of a gather, which has a gather as its own transpose."""

from collections.abc import Mapping, Sequence

from tvm import te, tirx

from te_ops._autodiff import expressions as ex
from te_ops._autodiff.cotangent import Masked
from te_ops._autodiff.expressions import Domain, Expr, Var
from te_ops._frontend.extents import size_of
from te_ops._frontend.scatter import positions_of, scatter, term_of


def scatter_add(value: Expr, positions: Mapping[Var, Expr], summed: Domain, kept: Domain) -> Expr:
    """The sum of the values whose positions are those variables of `kept`, as a load."""
    used = ex.variables(value, *positions.values()) | positions.keys()
    kept = {var: extent for var, extent in kept.items() if var in used}
    load = ex.materialize(value, summed | kept, "terms")
    places = [ex.materialize(place, summed | kept, "positions") for place in positions.values()]
    axes = [{var: axis for axis, var in enumerate(kept)}[var] for var in positions]

    def term(at: Sequence[Var], k: Sequence[Var]) -> tuple[Expr, dict[int, Expr]]:
        point = dict(zip([*kept, *summed], [*at, *k], strict=True))
        moved, *found = ex.substitute([load, *places], point)
        return moved, dict(zip(axes, found, strict=True))

    return scatter("add", [*kept.values()], [*summed.values()], term, "scatter")(*kept)


def gathered(op: te.ComputeOp, domain: Domain, seed: Masked) -> tuple[Expr, Domain, Masked]:
    """The load of a scatter's terms, its loop nest, and the seed at their positions."""
    body, positions, axes = op.body[0], positions_of(op), list(domain)
    terms = {axis.var: ex.new_variable("k") for axis in body.axis}
    point = dict(zip((axis.var for axis in op.axis), axes, strict=True)) | terms
    load, *places = ex.substitute([term_of(op), *positions.values()], point)
    found = dict(zip((axes[axis] for axis in positions), places, strict=True))
    inside = [
        tirx.And(tirx.GE(place, ex.index(0)), tirx.LT(place, ex.index(domain[var])))
        for var, place in found.items()
    ]
    nest = {var: extent for var, extent in domain.items() if var not in found}
    nest |= {terms[var]: extent for var, extent in summed_by(op).items()}
    return load, nest, seed.substitute(found).under(inside)


def summed_by(op: te.ComputeOp) -> Domain:
    extents = {axis.var: size_of(axis.dom.extent) for axis in op.body[0].axis}
    return {var: extent for var, extent in extents.items() if extent is not None}
