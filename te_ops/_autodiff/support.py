"""Find where a cotangent is masked, after a sum or a bprop has dropped its predicates.

In `where(keep, x / length, 0)` the cotangent of a row's length is `Σ [keep] ...`. No predicate of
its terms holds for the sum, but the sum is masked all the same unless `any(keep)`. That condition
is its support. Without it, the chain rule would divide the 0 by the length of a row of zeros.

The support is read off the stages that compute the cotangent, and costs a kernel nothing unless the
cotangent is later multiplied by a factor from the forward graph.
"""

from collections.abc import Callable, Iterable
from typing import Any

from tvm import te, tirx

from te_ops._autodiff import expressions as ex
from te_ops._autodiff.cotangent import Masked, predicated
from te_ops._autodiff.expressions import Domain, Expr, key_of
from te_ops._autodiff.scatters import scatter_add
from te_ops._autodiff.stage import reducer_of
from te_ops._frontend import markers
from te_ops._frontend.extents import size_of
from te_ops._frontend.scatter import is_scatter, positions_of, term_of
from te_ops._frontend.values import shape_of

#: The tag of a stage that holds a support which a cotangent's predicates may not imply.
SUPPORT = "te_ops.support"

#: Where a value may be other than 0: a condition, True for everywhere or False for nowhere. It is
#: None for a factor, which owes nothing to a cotangent, and whose zeros are no masks.
Support = Expr | bool | None


class Supports:
    """The support of each tensor of a backward graph, as a function of its stage's axes."""

    def __init__(self, seeds: Iterable[te.Tensor], factors: Iterable[te.Tensor]) -> None:
        self._known: dict[object, Support] = dict.fromkeys(map(key_of, factors))
        self._known.update(dict.fromkeys(map(key_of, seeds), True))

    def confine(self, term: Masked, cotangent: Expr) -> Masked:
        """Mask a term that was computed from a load of a cotangent by that cotangent's support."""
        if _has_factors(term.value, cotangent) and is_support(support := self._of_load(cotangent)):
            return Masked(predicated((support,), term.value), term.predicates)
        return term

    def after_rule(self, gradient: te.Tensor, cotangents: Iterable[te.Tensor]) -> te.Tensor:
        """A rule's gradient, and 0 where all that it took from the cotangents was masked."""
        if not _is_condition(support := self._of_tensor(gradient)):
            return gradient
        axes = _axes(gradient)
        support = self._known[key_of(gradient)] = _tagged(support, axes)
        if not any(_is_condition(self._of_tensor(cotangent)) for cotangent in cotangents):
            return gradient  # The masks are the rule's own, and it has applied them.
        return ex.compute(axes, predicated((support,), gradient(*axes)), gradient.op.name)

    def spread(
        self, terms: te.Tensor, add_up: Callable[[te.Tensor], te.Tensor]
    ) -> te.Tensor | None:
        """The support of sums of the terms that have their shape. None if no term is masked."""
        if not _is_condition(support := self._of_tensor(terms)):
            return None
        axes, (one, zero) = _axes(terms), (tirx.const(n, "float32") for n in (1, 0))
        count = add_up(ex.compute(axes, tirx.Select(support, one, zero), "count"))
        return ex.compute(axes, tirx.GT(count(*axes), zero), "support", SUPPORT)

    def known_to_have(self, tensor: te.Tensor, support: te.Tensor | None) -> te.Tensor:
        """A copy of a tensor that is 0 outside the support, which is computed only if needed."""
        if support is None:
            return tensor
        copy = te.compute(tensor.shape, lambda *at: tensor(*at), tensor.op.name)
        self._known[key_of(copy)] = support(*_axes(copy))
        return copy

    def _of_tensor(self, tensor: te.Tensor) -> Support:
        def unknown_sources(of: te.Tensor) -> list[te.Tensor]:
            return [] if key_of(of) in self._known else list(of.op.input_tensors)

        for stage in ex.postorder([tensor], unknown_sources, key_of):
            if key_of(stage) not in self._known:
                self._known[key_of(stage)] = self._of_stage(stage)
        return self._known[key_of(tensor)]

    def _of_load(self, load: Expr) -> Support:
        tensor = load.args[0]
        support = self._of_tensor(tensor)
        if not _is_condition(support):
            return support
        point = dict(zip(_axes(tensor), ex.operands(load), strict=True))
        return ex.substitute([support], point)[0]

    def _of_stage(self, tensor: te.Tensor) -> Support:
        op = tensor.op
        body = op.body[tensor.value_index] if isinstance(op, te.ComputeOp) else None
        if body is not None and not isinstance(body, tirx.Reduce):
            support = self._of_expression(body)
        elif body is not None and _is_plain_sum(body):
            kept = _axes(tensor)
            support = self._of_scatter(op, kept) if is_scatter(op) else self._of_sum(body, kept)
        else:
            return _unknown([self._known[key_of(source)] for source in op.input_tensors])
        if not _is_condition(support) or is_support(support):
            return support
        if any(map(is_support, ex.nodes(support))):
            return _tagged(support, _axes(tensor))
        return ex.materialize(support, _axes(tensor), "mask")

    def _of_sum(self, total: Expr, kept: Domain) -> Support:
        support = self._of_expression(total.source[total.value_index])
        if support is None or support is False:
            return support
        if not (isinstance(total.condition, tirx.IntImm) and total.condition.value):
            support = _under(total.condition, support)
        if support is True:
            return True
        summed = ex.restrict(_summed(total), support)
        return anywhere(support, summed, kept) if summed else support

    def _of_scatter(self, op: te.ComputeOp, kept: Domain) -> Support:
        """The elements that some term reaches, by a scatter that counts them."""
        support = self._of_expression(term_of(op))
        if not _carries(support):
            return support
        one, zero = (tirx.const(n, "float32") for n in (1, 0))
        counted = one if support is True else tirx.Select(support, one, zero)
        positions = {op.axis[axis].var: at for axis, at in positions_of(op).items()}
        count = scatter_add(counted, positions, _summed(op.body[0]), kept)
        return _tagged(tirx.GT(count, zero), kept)

    def _of_expression(self, root: Expr) -> Support:
        found: dict[int, Support] = {}
        for node in ex.nodes(root):
            operands = ex.operands(node)
            found[ex.key(node)] = self._of_node(node, [found[ex.key(o)] for o in operands])
        return found[ex.key(root)]

    def _of_node(self, node: Expr, operands: list[Support]) -> Support:
        if not ex.is_real(node):
            return None
        match ex.kind(node), operands:
            case "FloatImm", []:
                return False if node.value == 0 else None
            case ex.LOAD, _:
                return self._of_load(node)
            case "Cast" | markers.EXACT | markers.STOP_GRADIENT, [value]:
                return value
            case "Add" | "Sub", [a, b]:
                return _either(a, b)
            case "Mul", [a, b] if _carries(a) or _carries(b):
                return b if _is_condition(b) or not _carries(a) else a
            case "Div", [a, _] if _carries(a):
                return a
            case "Select" | "if_then_else", [_, a, b] if _carries(a) or _carries(b):
                condition = ex.operands(node)[0]
                return _either(_under(condition, a), _under(tirx.Not(condition), b))
        return _unknown(operands)


def _has_factors(term: Expr, cotangent: Expr) -> bool:
    """Whether more than constants went into a term beside the cotangent: 0 may be NaN by now."""

    def operands(node: Expr) -> list[Expr]:
        return [] if node.same_as(cotangent) else ex.operands(node)

    others = (n for n in ex.postorder([term], operands, ex.key) if not n.same_as(cotangent))
    return any(ex.kind(node) == ex.LOAD or ex.is_variable(node) for node in others)


def anywhere(support: Expr, summed: Domain, kept: Domain) -> Expr:
    """Whether the support holds for any term of a sum, as a count that can share the sum's loop."""
    axes, along = ex.restrict(kept, support), ex.restrict(summed, support)
    one, zero = (tirx.const(n, "float32") for n in (1, 0))
    count = ex.compute(axes, tirx.Select(support, one, zero), "count", summed=along)
    return _tagged(tirx.GT(count(*axes), zero), axes)


def is_support(expr: Expr) -> bool:
    return _is_condition(expr) and ex.kind(expr) == ex.LOAD and expr.args[0].op.tag == SUPPORT


def _is_condition(support: Support) -> bool:
    return support is not None and not isinstance(support, bool)


def _carries(support: Support) -> bool:
    """Whether a cotangent went into the value."""
    return support is not None and support is not False


def _unknown(operands: list[Support]) -> Support:
    return True if any(map(_carries, operands)) else None


def _either(a: Support, b: Support) -> Support:
    if a is False or b is False:
        return b if a is False else a
    return tirx.Or(a, b) if _is_condition(a) and _is_condition(b) else _unknown([a, b])


def _under(predicate: Expr, support: Support) -> Support:
    if support is False:
        return False
    # A value under its support has no smaller one, but for predicates that it still has.
    if _is_condition(support) and not is_support(predicate):
        return predicated((predicate,), support)
    return predicate


def _is_plain_sum(total: Expr) -> bool:
    """From 0, over axes that run from 0 to an extent that is the same for every element."""
    starts = [total.combiner.identity_element[total.value_index], *(a.dom.min for a in total.axis)]
    return (
        reducer_of(total) == "Add"
        and not total.init
        and all(isinstance(n, tirx.IntImm | tirx.FloatImm) and not n.value for n in starts)
        and None not in _summed(total).values()
    )


def _summed(total: Expr) -> dict[ex.Var, Any]:
    return {axis.var: size_of(axis.dom.extent) for axis in total.axis}


def _axes(tensor: te.Tensor) -> Domain:
    return dict(zip((axis.var for axis in tensor.op.axis), shape_of(tensor), strict=True))


def _tagged(support: Expr, domain: Domain) -> Expr:
    used = ex.restrict(domain, support)
    return ex.compute(used, support, "support", SUPPORT)(*used)
