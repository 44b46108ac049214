"""Prints a TE graph in the notation of the IR's printer, as it was traced: nothing is folded."""

from collections.abc import Sequence
from typing import Any

from tvm import ir, te, tirx

from te_ops._frontend.limits import producers_first
from te_ops._ir import expr
from te_ops._ir.expr import Node
from te_ops._ir.index_reader import BINARY
from te_ops._ir.printer import Printer, indent, update
from te_ops._lower.tensors import key_of

_BINARY = BINARY | {
    **dict.fromkeys((tirx.And, tirx.BitwiseAnd), "and"),
    **dict.fromkeys((tirx.Or, tirx.BitwiseOr), "or"),
    **{
        kind: kind.__name__.lower()
        for kind in (tirx.LT, tirx.LE, tirx.GT, tirx.GE, tirx.EQ, tirx.NE)
    },
}


def te_graph_lines(inputs: Sequence[Any], outputs: Sequence[Any]) -> list[str]:
    """Each stage's shapes and body, producers first."""
    ops = producers_first([tensor.op for tensor in (*inputs, *outputs)])
    names = _unique_names(ops)
    lines = []
    for op in ops:
        tensors = [op.output(i) for i in range(op.num_outputs)]
        results = [names[key_of(tensor)] for tensor in tensors]
        types = (f"{t.dtype}[{', '.join(map(_extent, t.shape))}]" for t in tensors)
        declared = ", ".join(map("{}: {}".format, results, types))
        if isinstance(op, te.PlaceholderOp):
            lines.append(f"input {declared}")
        elif isinstance(op, te.ComputeOp):
            lines += [declared, *indent(_compute(op, results, _Converter(names)))]
        else:
            sources = ", ".join(names[key_of(tensor)] for tensor in ops[op])
            lines += [declared, *indent([f"{', '.join(results)} = {type(op).__name__}({sources})"])]
    return [*lines, f"return {', '.join(names[key_of(tensor)] for tensor in outputs)}"]


def _extent(extent: Any) -> str:
    return str(extent.value if isinstance(extent, tirx.IntImm) else extent)


def _unique_names(ops: Any) -> dict[tuple[Any, int], str]:
    """TOPI calls every product T_multiply, so the second becomes T_multiply.2."""
    counts: dict[str, int] = {}
    names = {}
    for op in ops:
        for i in range(op.num_outputs):
            count = counts[op.name] = counts.get(op.name, 0) + 1
            names[op, i] = op.name if count == 1 else f"{op.name}.{count}"
    return names


def _compute(op: Any, results: Sequence[str], convert: "_Converter") -> list[str]:
    point = ", ".join(convert(axis.var).attr for axis in op.axis) or "()"
    targets = ", ".join(f"{name}[{point}]" for name in results)
    if not isinstance(body := op.body[0], tirx.Reduce):
        lines, values = Printer().expressions([convert(value) for value in op.body])
        return [*lines, f"{targets} = {', '.join(values)}"]

    lines, loops = [], []
    for axis in body.axis:
        bindings, (start, extent) = Printer().expressions(
            [convert(axis.dom.min), convert(axis.dom.extent)]
        )
        lines += bindings
        span = extent if start == "0" else f"{start}, {start} + {extent}"
        loops.append(f"{convert(axis.var).attr} in range({span}) reduce")
    if len(body.init):
        bindings, values = Printer().expressions([convert(value) for value in body.init])
        lines += [*bindings, f"{targets} = {', '.join(values)}"]
    kind, definition = _combiner(body.combiner, convert)
    inner, (condition, *values) = Printer().expressions(
        [*map(convert, [body.condition, *body.source])]
    )
    guard = "" if condition == "True" else f"if {condition}: "
    inner.append(f"{guard}{targets} {update(kind)} {', '.join(values)}")
    return [
        *lines,
        *definition,
        *([f"for {', '.join(loops)}:", *indent(inner)] if loops else inner),
    ]


def _combiner(combiner: Any, convert: "_Converter") -> tuple[str, list[str]]:
    """Its name, and its definition unless it is a plain sum, product, maximum or minimum."""
    parameters = [convert(variable) for variable in (*combiner.lhs, *combiner.rhs)]
    results = [convert(result) for result in combiner.result]
    if results[0].op in ("add", "mul", "max", "min") and set(results[0].args) == set(parameters):
        return results[0].op, []
    lines, texts = Printer().expressions([*map(convert, combiner.identity_element), *results])
    identity, returned = ", ".join(texts[: len(results)]), ", ".join(texts[len(results) :])
    head = f"def combine({', '.join(p.attr for p in parameters)}):  # identity {identity}"
    return "combine", [head, *indent([*lines, f"return {returned}"])]


class _Converter:
    """Turns one stage's expressions into nodes that are only for printing."""

    def __init__(self, tensor_names: dict[tuple[Any, int], str]) -> None:
        self._tensor_names = tensor_names
        self._variable_names: set[str] = set()
        self._nodes: dict[Any, Node] = {}

    def __call__(self, root: Any) -> Node:
        """Operands go first, on a stack of its own, since Python's is too short."""
        stack = [root]
        while stack:
            e = stack[-1]
            if self._known(e):
                stack.pop()
                continue
            op, attr, operands = self._parts(e)
            if waiting := [operand for operand in operands if not self._known(operand)]:
                stack += reversed(waiting)
            else:
                args = [self(operand) for operand in operands]
                self._nodes[e] = expr.node(op, str(getattr(e.ty, "dtype", "")), args, attr)
        return self._known(root) or self._nodes[root]

    def _known(self, e: Any) -> Node | None:
        # Constants are not memoised: to TVM, the zeros of all dtypes are one key.
        if type(e) in (tirx.IntImm, tirx.FloatImm):
            return expr.node("const", str(e.ty.dtype), attr=e.value)
        return self._nodes.get(e)

    def _parts(self, e: Any) -> tuple[str, Any, Sequence[Any]]:
        """The node's `op` and `attr`, and the TE expressions of its operands."""
        kind = type(e)
        if kind in _BINARY:
            return _BINARY[kind], None, (e.a, e.b)
        if kind in (tirx.Not, tirx.BitwiseNot):
            return "not", None, (e.a,)
        if kind is tirx.Cast:
            return "cast", None, (e.value,)
        if kind is tirx.Select:
            return "select", None, (e.condition, e.true_value, e.false_value)
        if kind is tirx.Let:
            return "let", None, (e.var, e.value, e.body)
        if kind is ir.Var:
            return "variable", self._new_name(e.name), ()
        if kind is not ir.Call:
            return "variable", " ".join(str(e).split()), ()
        name, args = e.op.name.partition(".")[2], list(e.args)
        if name == "tensor_load":
            return "element", self._tensor_names[key_of(args[0])], args[1:]
        if name == "call_pure_extern":
            name = args.pop(0).value
        return name, None, args

    def _new_name(self, name: str) -> str:
        """Distinct variables may share a name."""
        while name in self._variable_names:
            name += "'"
        self._variable_names.add(name)
        return name
