"""Factor a gradient's reductions, so that few depend on one another's results.

A sum that needs the result of another costs one more pass over memory. In the gradient of a batch
norm, the mean's cotangent is a sum over the batch,

    Σ (dy * gamma / std + centered * d_variance),

which as written waits for `d_variance`, itself a sum that waits for `std`. It is built as

    (Σ dy) * gamma / std + (Σ centered) * d_variance,

whose sums share a pass with the variance's. Only products are regrouped, and only the terms of a
cotangent are summed apart: a difference in the user's op, such as `x - mean`, stays whole.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce

from tvm import te, tirx

from te_ops._autodiff import expressions as ex
from te_ops._autodiff.cotangent import ACCUMULATION, Masked, predicated
from te_ops._autodiff.expressions import Domain, Expr
from te_ops._autodiff.support import anywhere, is_support
from te_ops._frontend.tape import BOUNDARY
from te_ops._frontend.values import const

#: The most sums that one sum becomes, and the most nodes that are expanded in the search for them.
_MAX_PRODUCTS = 8
_MAX_NODES = 64


def sum_over(term: Masked, summed: Domain, kept: Domain) -> Masked:
    """The sum of a term over some variables, as a function of those `kept`."""
    if not summed:
        return term
    products = _Factoring(summed).products(term.selected())
    value = reduce(
        tirx.Add, (product.sum(summed, kept, str(term.value.ty)) for product in products)
    )
    return Masked(value, outer_predicates(term, summed))


def outer_predicates(term: Masked, summed: Domain) -> tuple[Expr, ...]:
    """The predicates that hold for all the addends or none, and so can move outside the sum."""
    outer, dropped = [], False
    for predicate in term.predicates:
        used = ex.variables(predicate)
        # A dropped predicate may be what kept this one's loads within bounds.
        if not used.isdisjoint(summed) or (dropped and used and ex.loaded_tensors(predicate)):
            dropped = True
        else:
            outer.append(predicate)
    return tuple(outer)


@dataclass(frozen=True, eq=False)
class _Product:
    """What is summed (None for 1), and the functions that then apply the factors taken outside."""

    inner: Expr | None
    outer: tuple[Callable[[Expr], Expr], ...] = ()
    #: Where the terms count, if the factors were taken out of a mask. Nowhere, they do not apply.
    support: Expr | None = None

    def times(self, other: "_Product") -> "_Product":
        factors = [factor for factor in (self.inner, other.inner) if factor is not None]
        inner = reduce(tirx.Mul, factors) if factors else None
        support = other.support if self.support is None else self.support
        return _Product(inner, self.outer + other.outer, support)

    def sum(self, summed: Domain, kept: Domain, dtype: str) -> Expr:
        along = {} if self.inner is None else ex.restrict(summed, self.inner)
        total = self.inner
        if along:
            axes = ex.restrict(kept, self.inner)
            total = ex.compute(axes, self.inner, "sum", summed=along)(*axes)
        repeats = math.prod(extent for var, extent in summed.items() if var not in along)
        if total is None or repeats != 1:
            count = const(ex.index(repeats), dtype)
            total = count if total is None else tirx.Mul(total, count)
        total = reduce(lambda value, apply: apply(value), self.outer, total)
        if self.support is None:
            return total
        return predicated((anywhere(self.support, summed, kept),), total)


class _Factoring:
    """Writes an expression as a sum of products, with what is constant in `summed` apart."""

    def __init__(self, summed: Domain) -> None:
        self._summed = summed
        self._budget = _MAX_NODES
        self._supports: set[object] = set()

    def products(self, expr: Expr) -> list[_Product]:
        if self._is_constant(expr):
            return [_Product(None, (lambda total: tirx.Mul(total, expr),))]
        self._budget -= 1
        products = self._expand(expr) if self._budget > 0 else []
        if len(products) <= _MAX_PRODUCTS and any(product.outer for product in products):
            return products
        return [_Product(expr)]

    def _is_constant(self, expr: Expr) -> bool:
        return ex.variables(expr).isdisjoint(self._summed)

    def _expand(self, expr: Expr) -> list[_Product]:
        match ex.kind(expr), ex.operands(expr):
            case "Mul", [a, b]:
                left, right = self.products(a), self.products(b)
                return [first.times(second) for first in left for second in right]
            case "Div", [a, b]:
                return [self._divided(product, b) for product in self.products(a)]
            case "Select", [test, value, zero] if _is_zero(zero) and self._is_constant(test):
                return [_with_predicate(product, test, zero) for product in self.products(value)]
            case "Select", [test, value, zero] if _is_zero(zero) and is_support(test):
                return self._supported(value, test, zero)
            case ex.LOAD, indices:
                addends = _addends(expr.args[0], indices)
                return [product for addend in addends for product in self.products(addend)]
        return []

    def _supported(self, value: Expr, support: Expr, zero: Expr) -> list[_Product]:
        """Factor a value under a support. Applying each support only once shares more sums."""
        element = _element(support)
        if element in self._supports:
            return self.products(value)
        self._supports.add(element)
        product, *others = self.products(value)
        self._supports.remove(element)
        if others:
            return []  # They would all wait for the support, and so save no pass.
        inner = tirx.const(1, str(zero.ty)) if product.inner is None else product.inner
        if not self._is_lone_factor(inner):  # That would be the cotangent, which is masked already.
            inner = tirx.Select(support, inner, zero)
        return [_Product(inner, product.outer, support)]

    def _is_lone_factor(self, expr: Expr) -> bool:
        if ex.kind(expr) == "Select" and self._is_constant(expr.condition):
            return _is_zero(expr.false_value) and self._is_lone_factor(expr.true_value)
        return ex.kind(expr) in (ex.LOAD, "Select")

    def _divided(self, product: _Product, divisor: Expr) -> _Product:
        if self._is_constant(divisor):
            return product.times(_Product(None, (lambda total: tirx.Div(total, divisor),)))
        dividend = tirx.const(1, str(divisor.ty)) if product.inner is None else product.inner
        return replace(product, inner=tirx.Div(dividend, divisor))


def _with_predicate(product: _Product, predicate: Expr, zero: Expr) -> _Product:
    """Apply a predicate both inside the sum, to keep loads in bounds, and outside, to mask NaNs.

    A support keeps no load within bounds, and comes of a sum that this one need not wait for.
    """
    outer = *product.outer, lambda total: tirx.Select(predicate, total, zero)
    if is_support(predicate):
        return replace(product, outer=outer)
    inner, support = (
        e if e is None else predicated((predicate,), e) for e in (product.inner, product.support)
    )
    return _Product(inner, outer, support)


def _addends(tensor: te.Tensor, indices: list[Expr]) -> list[Expr]:
    """The addends that define an element of an elementwise stage; none for any other tensor."""
    op = tensor.op
    if not isinstance(op, te.ComputeOp) or op.reduce_axis or op.tag == BOUNDARY:
        return []
    addends = [op.body[tensor.value_index]]
    while op.tag == ACCUMULATION and isinstance(addends[0], tirx.Add):
        addends[:1] = ex.operands(addends[0])
    return ex.substitute(addends, {axis.var: i for axis, i in zip(op.axis, indices, strict=True)})


def _element(load: Expr) -> object:
    """A key that is equal for two loads from one tensor at the same variables."""
    indices = [[n for n in ex.nodes(i) if ex.kind(n) != "Cast"] for i in ex.operands(load)]
    return ex.key_of(load.args[0]), *(tuple(map(ex.key, index)) for index in indices)


def _is_zero(expr: Expr) -> bool:
    return isinstance(expr, tirx.FloatImm) and expr.value == 0
