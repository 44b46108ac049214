"""Differentiate one `te.compute` stage."""

import itertools
import math
from collections.abc import Callable, Iterator

from tvm import ir, sym, te, tirx, topi

from te_ops._autodiff import cotangent
from te_ops._autodiff import expressions as ex
from te_ops._autodiff.cotangent import Masked
from te_ops._autodiff.derivatives import DERIVATIVES
from te_ops._autodiff.expressions import Domain, Expr
from te_ops._frontend.extents import size_of
from te_ops._frontend.values import dtype_of, shape_of, working_dtype
from te_ops._ir.index import Index, make_axes
from te_ops._ir.index_reader import IndexReader
from te_ops._symbolic.size import hint

#: Says whether a tensor varies with the inputs whose gradients are wanted.
IsActive = Callable[[te.Tensor], bool]

#: A shared subexpression keeps this many terms apart, so that a sum can factor each on its own.
_MAX_TERMS = 4
#: Past this many reads of each element, a maximum scatters to its winners and tries no others.
_MAX_REREADS = 9


def inputs_of(op: te.ComputeOp) -> list[te.Tensor]:
    """The tensors through which a gradient might leave a stage."""
    return ex.loaded_tensors(*(e for i in range(len(op.body)) for e in _sources(op.body[i])))


def is_active(tensor: te.Tensor, is_input_active: IsActive) -> bool:
    body = tensor.op.body[tensor.value_index]
    if isinstance(body, tirx.Reduce) and not ex.is_real(body):
        return False
    sources = _sources(body)
    active = _active_nodes(sources, is_input_active)
    return any(ex.key(source) in active for source in sources)


def backpropagate(
    tensor: te.Tensor, domain: Domain, seed: Masked, is_input_active: IsActive
) -> Iterator[tuple[Expr, Domain, Masked]]:
    """Yield each active load of a tensor's stage, its loop nest, and a term of its cotangent."""
    op = tensor.op
    body = op.body[tensor.value_index]
    point = {axis.var: var for axis, var in zip(op.axis, domain, strict=True)}
    if isinstance(body, tirx.Reduce):
        body, domain, seed = _enter_reduction(body, point, domain, seed)
    else:
        (body,) = ex.substitute([body], point)
    for load, terms in _reverse(body, seed, is_input_active):
        for term in terms:
            yield load, domain, term


def _sources(body: Expr) -> list[Expr]:
    if not isinstance(body, tirx.Reduce):
        return [body]
    separate = reducer_of(body) is not None
    return [body.source[body.value_index]] if separate else [*body.source, *body.init]


def reducer_of(reduction: Expr) -> str | None:
    """Add, Max or Min if this output of a reduction is just that, and otherwise None."""
    combiner, which = reduction.combiner, reduction.value_index
    result, arguments = combiner.result[which], (combiner.lhs[which], combiner.rhs[which])
    if set(map(ex.key, ex.operands(result))) != set(map(ex.key, arguments)):
        return None
    if reduction.init:
        is_constant = isinstance(reduction.init[which], tirx.FloatImm)
        return "Add" if is_constant and ex.kind(result) == "Add" else None
    # A maximum that starts higher up may be none of its terms.
    start, dtype = getattr(combiner.identity_element[which], "value", None), str(result.ty)
    match ex.kind(result):
        case "Add":
            return "Add"
        case "Max" if start in (-math.inf, tirx.min_value(dtype).value):
            return "Max"
        case "Min" if start in (math.inf, tirx.max_value(dtype).value):
            return "Min"
    return None


def _enter_reduction(
    reduction: Expr, point: dict[ex.Var, Expr], outer: Domain, seed: Masked
) -> tuple[Expr, Domain, Masked]:
    """What is reduced, the loop nest with the reduction's axes, and the cotangent of each term."""
    reducer = reducer_of(reduction)
    if reducer is None:
        product = ex.kind(reduction.combiner.result[reduction.value_index]) == "Mul"
        raise ex.cannot_differentiate(
            "a product reduction" if product else "a reduction other than a plain sum, max or min"
        )
    inner: Domain = {}
    predicates = []
    for axis in reduction.axis:
        start, extent = ex.substitute([axis.dom.min, axis.dom.extent], point)
        k = ex.new_variable("k")
        inner[k] = _largest(extent, outer | inner)
        point = point | {axis.var: ex.cast(start, "int64") + k}
        if size_of(extent) is None:
            predicates.append(tirx.LT(k, ex.cast(extent, "int64")))
    source, condition = ex.substitute([*_sources(reduction), reduction.condition], point)
    if not (isinstance(condition, tirx.IntImm) and condition.value):
        predicates.append(condition)
    if reducer != "Add":
        winner = _first_extreme(reducer, source, predicates, outer, inner)
        is_uneven = any(size_of(axis.dom.extent) is None for axis in reduction.axis)
        if is_uneven or _rereads(source, outer | inner):
            source, *predicates = ex.substitute([source, *predicates], _unravel(winner, inner))
            return source, outer, Masked(seed.value, (*seed.predicates, *predicates))
        position = ex.index(0)
        for k, extent in inner.items():
            position = position * ex.index(extent) + k
        predicates.append(tirx.EQ(position, winner))
    return source, outer | inner, Masked(seed.value, (*seed.predicates, *predicates))


def _rereads(source: Expr, domain: Domain) -> bool:
    """Whether the terms far outnumber the elements that they read, as in wide, close windows."""
    sizes = [hint(math.prod(shape_of(tensor))) for tensor in ex.loaded_tensors(source)]
    return hint(math.prod(domain.values())) > _MAX_REREADS * max(sizes, default=0) > 0


def _unravel(position: Expr, domain: Domain) -> dict[ex.Var, Expr]:
    point = {}
    for var, extent in reversed(domain.items()):
        point[var] = tirx.FloorMod(position, ex.index(extent))
        position = tirx.FloorDiv(position, ex.index(extent))
    return point


def _largest(extent: Expr, domain: Domain) -> int:
    """The largest extent of an axis. An adaptive pool's depends on the output's position."""
    if ex.loaded_tensors(extent):
        raise ex.cannot_differentiate("a reduction whose extent is data")
    used, reader = ex.restrict(domain, extent), IndexReader()
    if 0 in used.values():
        return 0
    reader.axes = dict(zip(used, map(Index.of, make_axes(used.values())), strict=True))
    if index := reader.read(extent):
        return max(index.highest(math.inf) if any(index.quotients()) else index.bounds[1], 0)
    reason = "the gradient needs the longest range of a reduction"
    (extent,), (used,) = ex.fix_extents(
        [*used.values(), *ex.extents_in(extent)], reason, [extent], used
    )
    analyzer = sym.Analyzer()
    points = itertools.product(*map(range, used.values()))
    bindings = (dict(zip(used, map(ex.index, point), strict=True)) for point in points)
    return max([0, *(int(analyzer.simplify(*ex.substitute([extent], b))) for b in bindings)])


def _first_extreme(
    reducer: str, source: Expr, predicates: list[Expr], outer: Domain, inner: Domain
) -> Expr:
    """The flat position of the first term that equals the maximum or minimum.

    Positions are compared, not values: a term that is computed again may differ in its last bit,
    where a multiply and an add fuse in one loop and not in the other.
    """
    loser = tirx.const(-math.inf if reducer == "Max" else math.inf, str(source.ty))
    for predicate in reversed(predicates):
        source = tirx.Select(predicate, source, loser)
    terms = ex.compute(outer | inner, source, "terms")
    search = topi.argmax if reducer == "Max" else topi.argmin
    winner = search(terms, axis=list(range(len(outer), terms.ndim)))
    return ex.cast(winner(*outer), "int64")


def _active_nodes(roots: list[Expr], is_input_active: IsActive) -> set[int]:
    """The nodes that a gradient would pass on its way to an active tensor.

    An integer is active only if it holds the bits of an active float. That is followed so that it
    ends in an error, and not in a gradient of zero.
    """
    active: set[int] = set()
    for node in ex.nodes(*roots):
        if ex.kind(node) == ex.LOAD:
            varies = is_input_active(node.args[0])
        else:
            varies = any(ex.key(operand) in active for operand in _differentiable_operands(node))
        if varies:
            active.add(ex.key(node))
    return active


def _differentiable_operands(node: Expr) -> list[Expr]:
    operands = ex.operands(node)
    rounds = isinstance(node, tirx.Cast) and ex.is_real(node.value) and not ex.is_real(node)
    if rounds or str(node.ty) == "bool":
        return []
    row = DERIVATIVES.get(ex.kind(node))
    return [o for o, partial in zip(operands, row, strict=True) if partial] if row else operands


def _reverse(
    root: Expr, seed: Masked, is_input_active: IsActive
) -> Iterator[tuple[Expr, list[Masked]]]:
    """Reverse mode within one expression: the terms that reach each active load."""
    active = _active_nodes([root], is_input_active)
    reaching = {ex.key(root): [seed]}
    loads: dict[object, tuple[Expr, list[Masked]]] = {}
    for node in reversed(ex.nodes(root)):
        terms = _few(reaching.pop(ex.key(node), []))
        if terms and ex.kind(node) == ex.LOAD:
            tensor = node.args[0]
            element = (tensor.op, tensor.value_index, *map(ex.key, ex.operands(node)))
            loads.setdefault(element, (node, []))[1].extend(terms)
        elif terms:
            for operand, term in _chain_rule(node, terms, active):
                reaching.setdefault(ex.key(operand), []).append(term)
    return ((load, _few(terms)) for load, terms in loads.values())


def _few(terms: list[Masked]) -> list[Masked]:
    return terms if len(terms) <= _MAX_TERMS else [cotangent.add(terms)]


def _chain_rule(node: Expr, terms: list[Masked], active: set[int]) -> Iterator[tuple[Expr, Masked]]:
    name, operands = ex.kind(node), ex.operands(node)
    if name == "reinterpret" or (name == "Cast" and not ex.is_real(node.value)):
        raise ex.cannot_differentiate("arithmetic on the bits of a float (reinterpret)")
    if name not in DERIVATIVES:
        what = f"the function `{name}`" if isinstance(node, ir.Call) else f"a {name} node"
        raise ex.cannot_differentiate(
            f"{what}, which has no row in DERIVATIVES (te_ops/_autodiff/derivatives.py)"
        )
    dtype = working_dtype(dtype_of(node))
    wide = [_widened(operand) for operand in operands]
    out = node if str(node.ty) == dtype else ex.rebuild(node, wide, dtype)
    for operand, partial in zip(operands, DERIVATIVES[name], strict=True):
        if partial is None or ex.key(operand) not in active:
            continue
        for term in terms:
            passed = partial(term.value, out, *wide)
            if passed is not None:
                passed = passed if isinstance(passed, Masked) else Masked(passed)
                value = ex.cast(passed.value, working_dtype(dtype_of(operand)))
                yield operand, Masked(value, term.predicates + passed.predicates)


def _widened(operand: Expr) -> Expr:
    if not ex.is_real(operand):
        return operand
    dtype = working_dtype(dtype_of(operand))
    # The table has special cases for these exponents, which every dtype holds exactly.
    if isinstance(operand, tirx.FloatImm) and operand.value in (0, 1, 2):
        return tirx.const(operand.value, dtype)
    return ex.cast(operand, dtype)
