"""Transpose a load: turn `cotangent[indices(point)] += term(point)` into a gather."""

import math
from collections.abc import Iterator, Sequence

from tvm import tirx

from te_ops._autodiff import expressions as ex
from te_ops._autodiff.cotangent import Masked
from te_ops._autodiff.expressions import Domain, Expr, Var
from te_ops._autodiff.indices import Equations, at_scale
from te_ops._autodiff.sums import sum_over
from te_ops._frontend.extents import size_of
from te_ops._ir.index import Index
from te_ops._symbolic.size import are_constant, is_nonnegative

#: A gather may try this many candidates for each point and element, and a few in any case.
_MAX_WASTE = 64
_NEGLIGIBLE_WORK = 1 << 20


def transpose(
    term: Masked, domain: Domain, indices: Sequence[Expr], target: Domain
) -> Iterator[Masked]:
    """The terms that each element of `target` gets from the points of `domain` that load it."""
    if any(extent < 1 for extent in (*domain.values(), *target.values())):
        return
    for predicates, case in _cases(list(indices), domain):
        gathered = _gather(Masked(term.value, term.predicates + predicates), domain, case, target)
        if gathered is not None:
            yield gathered


def _cases(indices: list[Expr], domain: Domain) -> Iterator[tuple[tuple[Expr, ...], list[Expr]]]:
    """Split indices, such as a mirror pad's, at selects and extrema: (predicates, indices)."""
    unread = [i for i in indices if Equations(domain).read(i) is None and not ex.loaded_tensors(i)]
    for node in reversed(ex.nodes(*unread)):
        if size_of(node) is None and (branches := _branches(node)):
            condition, if_true, if_false = branches
            for predicate, branch in (condition, if_true), (tirx.Not(condition), if_false):
                for predicates, case in _cases(ex.substitute(indices, {node: branch}), domain):
                    yield (predicate, *predicates), case
            return
    yield (), indices


def _branches(node: Expr) -> tuple[Expr, Expr, Expr] | None:
    match ex.kind(node), ex.operands(node):
        case "Select" | "if_then_else", [condition, if_true, if_false]:
            return condition, if_true, if_false
        case "Min", [a, b]:
            return tirx.LE(a, b), a, b
        case "Max", [a, b]:
            return tirx.GE(a, b), a, b
    return None


def _gather(term: Masked, domain: Domain, indices: list[Expr], target: Domain) -> Masked | None:
    equations = Equations(domain)
    # The work is done on the box of elements that the indices can reach, and padded afterwards.
    box: Domain = {}
    offsets: dict[Var, Expr] = {}
    in_box: list[Expr] = []
    lookups: list[tuple[Expr, Index, int]] = []
    for (element, extent), index in zip(target.items(), indices, strict=True):
        form = equations.read(index)
        if (reach := _reach(form, extent)) is None:
            return None
        low, high = reach
        offset = ex.new_variable("j")
        box[offset], offsets[offset] = high - low + 1, element - ex.index(low)
        in_box += equations.within(equations.ranging(0, extent - 1, element), low, high)
        position = equations.ranging(0, high - low, offset) + low
        if form is None:
            lookups.append((index, position, extent))
        else:
            equations.zeros.append(form - position)

    def at_fixed(extents: list[int], why: str) -> Masked | None:
        fixed, (points, elements) = ex.fix_extents(extents, why, indices, domain, target)
        return _gather(term, points, fixed, elements)

    solution = equations.solve()
    values = solution.values
    broadcast = {var: extent for var, extent in domain.items() if var not in values}
    summed = solution.candidates | broadcast
    # An index that is looked up, as in x[i, label[i]], is compared with each position on its axis.
    # A predicate that the sum forgets may be all that excuses an index out of range.
    is_checked = all(ex.variables(predicate).isdisjoint(broadcast) for predicate in term.predicates)
    matches = [
        tirx.EQ(
            _checked(index, extent) if is_checked else ex.cast(index, "int64"),
            equations.expr(position),
        )
        for index, position, extent in lookups
    ]
    if not ex.variables(*ex.substitute(matches, values)).isdisjoint(summed):
        # With its extents fixed, an index that is not data may turn out to be affine.
        computed = [index for index, _, _ in lookups if not ex.loaded_tensors(index)]
        extents = [*ex.extents_in(*computed), *(domain[var] for var in ex.variables(*computed))]
        if not are_constant(*extents):
            return at_fixed(extents, "the gradient of a load needs its index to be affine")
        raise ex.cannot_differentiate("a gather by indices that are data, or are not affine")

    if solution.candidates:
        work, points, elements = (math.prod(d.values()) for d in (box | summed, domain, target))
        if at_scale(work) > _MAX_WASTE * at_scale(points + elements) + _NEGLIGIBLE_WORK:
            for extents in list(solution.candidates.values()), [work, points, elements]:
                if not are_constant(*extents):
                    return at_fixed(extents, "the gradient of a load would try too many candidates")
            raise ex.cannot_differentiate(
                f"a load whose transpose would try {work} candidates to find {points} terms"
            )
        term = Masked(term.value, (*term.predicates, *matches))
        term = sum_over(term.substitute(values).under(solution.predicates), summed, box)
    else:
        # The sum comes first, so that the gaps of a strided slice do not repeat it.
        read = {var: extent for var, extent in domain.items() if var in values}
        term = sum_over(term, broadcast, read)
        term = Masked(term.value, (*term.predicates, *matches))
        term = term.substitute(values).under(solution.predicates)
    return term.substitute(offsets).under(in_box)


def _reach(index: Index | None, extent: int) -> tuple[int, int] | None:
    """A range of an axis that holds all the positions of an index on it. None if there are none."""
    low, high = (0, extent - 1) if index is None else index.bounds
    if is_nonnegative(low - extent) or is_nonnegative(-high - 1):
        return None
    low = low if is_nonnegative(low) else 0
    high = high if is_nonnegative(extent - 1 - high) else extent - 1
    # A range that is empty for some run-time extents could not be the axis of a stage.
    return (low, high) if is_nonnegative(high - low) else (0, extent - 1)


def _checked(index: Expr, extent: int) -> Expr:
    """The index, read from a table so that one out of range is refused, as the forward op does."""
    position = ex.new_variable("j")
    return ex.compute({position: extent}, position, "positions")(ex.cast(index, "int64"))
