"""Traverse and rewrite TVM's scalar expressions, and make stages of them.

TVM's own visitors recurse and revisit shared nodes. These do neither.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from tvm import ir, te, tirx

from te_ops._dtypes import INTEGERS
from te_ops._errors import Unsupported
from te_ops._frontend.extents import size_of, to_tir
from te_ops._spec import is_float
from te_ops._symbolic import size as sizes

Expr = Any
Var = Any
#: Variables, each running from 0 up to its extent.
Domain = dict[Var, int]

LOAD = "tensor_load"

_LEAVES = (ir.Var, tirx.IntImm, tirx.FloatImm, ir.StringImm)
_Node = TypeVar("_Node")


def postorder(
    roots: Iterable[_Node],
    children: Callable[[_Node], Iterable[_Node]],
    identity: Callable[[_Node], Hashable] = lambda node: node,
) -> list[_Node]:
    """Every node of a DAG once, each after its children."""
    order, seen = [], set()
    stack = [(root, False) for root in roots]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            order.append(node)
        elif identity(node) not in seen:
            seen.add(identity(node))
            stack.append((node, True))
            stack.extend((child, False) for child in children(node))
    return order


def key(expr: Expr) -> int:
    """Identifies a node while it lives. An expression's own `==` builds a comparison."""
    return expr.__chandle__()


def key_of(tensor: te.Tensor) -> object:
    # A tensor's own == refuses 0-d tensors.
    return tensor.op, tensor.value_index


def kind(expr: Expr) -> str:
    """The name of a node's class, or of the function that it calls."""
    if not isinstance(expr, ir.Call):
        return type(expr).__name__
    name = expr.op.name.partition(".")[2]
    return str(expr.args[0].value) if name.endswith("_extern") else name


def _leading_arguments(call: Expr) -> int:
    """How many of a call's arguments say what is called: a tensor, or a function's name."""
    return int(call.op.name.endswith((LOAD, "_extern")))


def operands(expr: Expr) -> list[Expr]:
    if isinstance(expr, _LEAVES):
        return []
    if isinstance(expr, ir.Call):
        return list(expr.args)[_leading_arguments(expr) :]
    if isinstance(expr, tirx.Select):
        return [expr.condition, expr.true_value, expr.false_value]
    if isinstance(expr, tirx.Cast):
        return [expr.value]
    if isinstance(expr, tirx.Let):
        return [expr.var, expr.value, expr.body]
    if hasattr(expr, "a"):
        return [expr.a, expr.b] if hasattr(expr, "b") else [expr.a]
    raise cannot_differentiate(f"a {kind(expr)} node")


def rebuild(expr: Expr, new_operands: Sequence[Expr], dtype: str | None = None) -> Expr:
    """The same operation on other operands, with nothing folded."""
    if isinstance(expr, ir.Call):
        arguments = [*list(expr.args)[: _leading_arguments(expr)], *new_operands]
        return ir.Call(expr.op, arguments, ret_ty=dtype or expr.ty)
    if isinstance(expr, tirx.Cast):
        return cast(new_operands[0], dtype or str(expr.ty))
    return type(expr)(*new_operands)


def nodes(*roots: Expr) -> list[Expr]:
    return postorder(roots, operands, key)


def is_variable(expr: Expr) -> bool:
    """Whether it is a loop's variable. A run-time extent is a constant."""
    return isinstance(expr, ir.Var) and size_of(expr) is None


def variables(*roots: Expr) -> set[Var]:
    return set(filter(is_variable, nodes(*roots)))


def extents_in(*roots: Expr) -> list[int]:
    """The run-time extents that the expressions mention."""
    found = (size_of(node) for node in nodes(*roots) if isinstance(node, ir.Var))
    return [size for size in found if size is not None]


def fix_extents(
    extents: Iterable[int], reason: str, roots: Sequence[Expr], *domains: Domain
) -> tuple[list[Expr], list[Domain]]:
    """Fix the symbols of some extents, and put their values into expressions and domains."""
    symbols = {s.name: sizes.symbol(*s) for extent in extents for s in sizes.symbols(extent)}
    values = {name: sizes.fix(symbols[name], reason) for name in sorted(symbols)}
    return (
        substitute(roots, {index(symbols[name]): index(value) for name, value in values.items()}),
        [{var: sizes.substitute(n, values) for var, n in domain.items()} for domain in domains],
    )


def loaded_tensors(*roots: Expr) -> list[te.Tensor]:
    return [node.args[0] for node in nodes(*roots) if kind(node) == LOAD]


def substitute(roots: Sequence[Expr], values: Mapping[Var, Expr]) -> list[Expr]:
    """Replace variables. What the roots share stays shared."""
    new = {key(var): cast(value, str(var.ty)) for var, value in values.items()}
    for node in nodes(*roots):
        old = operands(node)
        if any(key(operand) in new for operand in old):
            new[key(node)] = rebuild(node, [new.get(key(operand), operand) for operand in old])
    return [new.get(key(root), root) for root in roots]


def cast(expr: Expr, dtype: str) -> Expr:
    """A scalar expression in another dtype. Unlike `astype`, this folds no float constant."""
    if str(expr.ty) == dtype:
        return expr
    if isinstance(expr, tirx.IntImm) and dtype in INTEGERS:
        return tirx.IntImm(dtype, expr.value)
    return tirx.Cast(dtype, expr)


def is_real(expr: Expr) -> bool:
    return is_float(str(expr.ty))


def index(value: int) -> Expr:
    return to_tir(value)


def new_variable(name: str) -> Var:
    return ir.Var(name, ty="int64")


def new_domain(shape: Iterable[int]) -> Domain:
    return {new_variable(f"i{axis}"): extent for axis, extent in enumerate(shape)}


def restrict(domain: Domain, expr: Expr) -> Domain:
    """The part of a domain on which an expression depends."""
    used = variables(expr)
    return {var: extent for var, extent in domain.items() if var in used}


def compute(
    domain: Domain, expr: Expr, name: str, tag: str = "", summed: Domain | None = None
) -> te.Tensor:
    """A stage that holds `expr`, or its sum over `summed`, at each point of the domain."""
    summed = summed or {}
    axes = [te.reduce_axis((index(0), index(extent)), "k") for extent in summed.values()]

    def element(*point: Var) -> Expr:
        places = [*point, *(axis.var for axis in axes)]
        (body,) = substitute([expr], dict(zip([*domain, *summed], places, strict=True)))
        return te.sum(body, axis=axes) if axes else body

    return te.compute([index(extent) for extent in domain.values()], element, name, tag)


def materialize(expr: Expr, domain: Domain, name: str, tag: str = "") -> Expr:
    """Store `expr` in a new stage and return a load of it, which keeps expressions small."""
    if kind(expr) == LOAD and all(map(is_variable, operands(expr))):
        return expr
    used = restrict(domain, expr)
    return compute(used, expr, name, tag)(*used)


def cannot_differentiate(construct: str) -> Unsupported:
    return Unsupported(
        f"cannot differentiate {construct}; put it in an op and register that op's gradient with "
        "@op.bprop, or wrap it in stop_gradient"
    )
