"""Transpose a load: turn `cotangent[indices(point)] += term(point)` into a gather.

Where the indices are data, or cannot be solved at a fair cost, it stays a scatter.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence

from tvm import sym, te, tirx

from te_ops._autodiff import expressions as ex
from te_ops._autodiff.cotangent import Masked, Predicates
from te_ops._autodiff.expressions import Domain, Expr, Var
from te_ops._autodiff.indices import Equations, at_scale
from te_ops._autodiff.scatters import scatter_add
from te_ops._autodiff.sums import outer_predicates, sum_over
from te_ops._frontend.extents import size_of
from te_ops._ir.index import Axis, Index
from te_ops._symbolic.size import are_constant, is_nonnegative

#: A gather may try this many candidates for each point and element, and a few in any case.
_MAX_WASTE = 64
_NEGLIGIBLE_WORK = 1 << 20
#: With fixed extents, a scatter is the faster from this many.
_MAX_FIXED_WASTE = 8
#: How far back an index's formula is looked for.
_MAX_EXPANSIONS = 12


def transpose(
    term: Masked,
    domain: Domain,
    indices: Sequence[Expr],
    target: Domain,
    inherited: Predicates = (),
) -> Iterator[Masked]:
    """The terms that each element of `target` gets from the points of `domain` that load it.

    The term's `inherited` predicates come from later stages, and so excuse no index out of range.
    """
    if any(extent < 1 for extent in (*domain.values(), *target.values())):
        return
    indices = [_affine(i, domain, n) for i, n in zip(indices, target.values(), strict=True)]
    for predicates, case in _cases(indices, domain):
        whole = Masked(term.value, term.predicates + predicates)
        gathered = _gather(whole, domain, case, target, inherited)
        if gathered is not None:
            yield gathered


def _affine(index: Expr, domain: Domain, extent: int) -> Expr:
    """The formula of an index that only seems to be data, such as `arange(n)[i]`; or the index."""
    formula = index
    for _ in range(_MAX_EXPANSIONS):
        if not ex.loaded_tensors(formula):
            form = None if formula is index else Equations(domain).read(formula)
            return formula if form is not None and form.within(extent) else index
        expansions = ((node, _expanded(node)) for node in reversed(ex.nodes(formula)))
        if not (found := next((pair for pair in expansions if pair[1] is not None), None)):
            break
        (formula,) = ex.substitute([formula], dict([found]))
    return index


def _expanded(node: Expr) -> Expr | None:
    """The element behind a load of an elementwise stage, or the branch that a choice must take."""
    if ex.kind(node) == ex.LOAD:
        tensor, op = node.args[0], node.args[0].op
        if not isinstance(op, te.ComputeOp) or op.reduce_axis:
            return None
        point = dict(zip((axis.var for axis in op.axis), ex.operands(node), strict=True))
        return ex.substitute([op.body[tensor.value_index]], point)[0]
    if not (branches := _branches(node)) or ex.variables(branches[0]):
        return None
    if ex.loaded_tensors(branches[0]) or ex.extents_in(branches[0]):
        return None
    holds = sym.Analyzer().simplify(branches[0])
    return branches[1 if holds.value else 2] if isinstance(holds, tirx.IntImm) else None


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


def _gather(
    term: Masked,
    domain: Domain,
    indices: list[Expr],
    target: Domain,
    inherited: Predicates,
    unsolved: Collection[int] = (),
) -> Masked | None:
    """The indices on the `unsolved` axes are treated as data."""
    equations = Equations(domain)
    plain = frozenset[Axis]().union(*(index.axes for index in equations.axes.values()))
    # The work is done on the box of elements that the indices can reach, and padded afterwards.
    box: Domain = {}
    offsets: dict[Var, Expr] = {}
    in_box: list[Expr] = []
    lookups: list[tuple[Expr, Index, int]] = []
    scattered: dict[Var, Expr] = {}
    compound: list[int] = []
    for axis, ((element, extent), index) in enumerate(zip(target.items(), indices, strict=True)):
        # Even a failed reading would leave the equations of the index's divisions behind.
        is_data = axis in unsolved or Equations(domain).read(index) is None
        form = None if is_data else equations.read(index)
        if (reach := _reach(form, extent)) is None:
            return None
        low, high = reach
        offset = ex.new_variable("j")
        box[offset], offsets[offset] = high - low + 1, element - ex.index(low)
        in_box += equations.within(equations.ranging(0, extent - 1, element), low, high)
        position = equations.ranging(0, high - low, offset) + low
        if form is None:
            lookups.append((index, position, extent))
            scattered[offset] = ex.cast(index, "int64")
        else:
            compound += [axis] * (len(form.axes) > 1 or not form.axes <= plain)
            equations.zeros.append(form - position)

    def at_fixed(extents: list[int], why: str) -> Masked | None:
        fixed, (points, elements) = ex.fix_extents(extents, why, indices, domain, target)
        return _gather(term, points, fixed, elements, inherited, unsolved)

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
        if not unsolved and not are_constant(*extents):
            return at_fixed(extents, "the gradient of a load needs its index to be affine")
        is_own = [not any(map(p.same_as, inherited)) for p in term.predicates]
        solved = term.substitute(values).under(solution.predicates)
        is_own[:0] = [True] * len(solution.predicates)
        guards = [p for p, own in zip(solved.predicates, is_own, strict=True) if own]
        positions = dict(zip(scattered, ex.substitute([*scattered.values()], values), strict=True))
        term = _scatter(solved, guards, positions, summed, box)
        return term.substitute(offsets).under(in_box)

    if solution.candidates:
        work, points, elements = (math.prod(d.values()) for d in (box | summed, domain, target))
        waste = _MAX_FIXED_WASTE if are_constant(work, points, elements) else _MAX_WASTE
        if at_scale(work) > waste * at_scale(points + elements) + _NEGLIGIBLE_WORK:
            for extents in list(solution.candidates.values()), [work, points, elements]:
                if not are_constant(*extents):
                    return at_fixed(extents, "the gradient of a load would try too many candidates")
            axes = {*unsolved, *(compound or range(len(target)))}
            return _gather(term, domain, indices, target, inherited, axes)
        term = Masked(term.value, (*term.predicates, *matches))
        term = sum_over(term.substitute(values).under(solution.predicates), summed, box)
    else:
        # The sum comes first, so that the gaps of a strided slice do not repeat it.
        read = {var: extent for var, extent in domain.items() if var in values}
        term = sum_over(term, broadcast, read)
        term = Masked(term.value, (*term.predicates, *matches))
        term = term.substitute(values).under(solution.predicates)
    return term.substitute(offsets).under(in_box)


def _scatter(
    term: Masked, guards: Sequence[Expr], indices: Mapping[Var, Expr], summed: Domain, kept: Domain
) -> Masked:
    """Add each term at its indices. Those need be in range only where the `guards` hold."""
    used = ex.variables(*indices.values())
    # A position that depended on more variables would cost a scatter for each of their values.
    others = {var: extent for var, extent in (summed | kept).items() if var not in used}
    outer = outer_predicates(term, others)
    positions = {var: _checked(index, kept[var]) for var, index in indices.items()}
    if not all(any(map(guard.same_as, outer)) for guard in guards):
        checks = (tirx.GE(position, ex.index(0)) for position in positions.values())
        term, positions = Masked(term.value, (*term.predicates, *checks)), dict(indices)
    for predicate in reversed(outer):
        positions = {v: tirx.Select(predicate, at, ex.index(-1)) for v, at in positions.items()}
    terms = {var: extent for var, extent in summed.items() if var in used}
    term = sum_over(term, {var: n for var, n in summed.items() if var not in used}, terms | kept)
    total = scatter_add(term.selected(), positions, terms, kept)
    return Masked(total, outer_predicates(term, terms))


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
