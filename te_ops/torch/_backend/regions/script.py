"""Writes a fused graph as a Python function, which frees each tensor at its last use.

For `relu(x @ w.T)` it is, in short:

    def run(inputs):
        x, w = inputs; inputs.clear()
        t = c0(w, (4, 1), (4, 8), (1, 4), 0); del w
        mm = c1(x, t); del x, t
        (relu,) = c2(mm); del mm
        return (relu,)
"""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from te_ops._torch_internals import profiled_as
from te_ops._torch_internals.backend import native_function, schema_of
from te_ops.torch._backend.regions.foreach import Foreach
from te_ops.torch._backend.regions.region import Region

aten = torch.ops.aten

#: These take the overload's arguments, and parse them in half the time.
_BINDINGS: dict[Any, Callable[..., Any]] = {
    aten.mm.default: torch.mm,
    aten.addmm.default: torch.addmm,
    aten.bmm.default: torch.bmm,
    aten.convolution.default: torch.convolution,
    aten.t.default: torch.t,
    aten.transpose.int: torch.transpose,
    aten.permute.default: torch.permute,
    aten.view.default: torch.Tensor.view,
    aten.sym_size.int: torch.Tensor.size,
    aten.sym_stride.int: torch.Tensor.stride,
}


class Script(NamedTuple):
    text: str
    #: What the text calls `c0`, `c1` and so on.
    constants: list[Any]

    def function(self, *, profiled: bool = False) -> Callable[[list[Any]], Any]:
        names = {f"c{i}": _cheapest(x, profiled) for i, x in enumerate(self.constants)}
        exec(compile(self.text, "<te_ops graph>", "exec"), names)
        return names["run"]


def write(graph: fx.Graph, attributes: torch.nn.Module) -> Script:
    writer = _Writer(attributes)
    text = "\n    ".join(["def run(inputs):", *writer.lines(graph)])
    return Script(text, writer.constants)


class _Writer:
    def __init__(self, attributes: torch.nn.Module) -> None:
        self.constants: list[Any] = []
        self._attributes = attributes
        self._positions: dict[int, int] = {}

    def lines(self, graph: fx.Graph) -> Iterator[str]:
        inputs = graph.find_nodes(op="placeholder")
        yield f"({_names(inputs)}) = inputs; inputs.clear()"
        yield from (f"del {_name(node)}" for node in inputs if not node.users)
        steps = [
            node for node in graph.nodes if node.op != "placeholder" and not _is_unpacked(node)
        ]
        last_readers = {operand: node for node in steps for operand in node.all_input_nodes}
        for node in steps:
            if node.op == "output":
                yield f"return {self._value(node.args[0])}"
                continue
            dead = [operand for operand in node.all_input_nodes if last_readers[operand] is node]
            if (items := _items(node)) is None:
                made, left = [node], _name(node)
            else:
                made, left = items, f"({_names(items)})"
            freed = _names([*dead, *(x for x in made if x and x not in last_readers)])
            freed += "_" * (None in made)
            yield f"{left} = {self._expression(node)}" + (freed and f"; del {freed}")

    def _expression(self, node: fx.Node) -> str:
        target: Any = node.target
        if node.op == "get_attr":
            return self._constant(operator.attrgetter(target)(self._attributes))
        arguments = [*map(self._value, node.args)]
        arguments += [f"{name}={self._value(x)}" for name, x in node.kwargs.items()]
        if node.op == "call_method":
            return f"{arguments[0]}.{target}({', '.join(arguments[1:])})"
        if node.op == "call_module":
            target = self._attributes.get_submodule(target)
        return f"{self._constant(target)}({', '.join(arguments)})"

    def _value(self, x: Any) -> str:
        if isinstance(x, fx.Node):
            return _name(x)
        if x is None or type(x) in (bool, int):
            return repr(x)
        if isinstance(x, list | tuple):
            items = "".join(f"{self._value(item)}, " for item in x)
            return f"[{items}]" if isinstance(x, list) else f"({items})"
        if isinstance(x, dict):
            return f"dict({self._value([*x.items()])})"
        if isinstance(x, slice):
            return f"slice{self._value((x.start, x.stop, x.step))}"
        # An op that is an argument, as of `with_effects`, must not become its cheapest binding.
        return f"{self._constant([x])}[0]" if schema_of(x) else self._constant(x)

    def _constant(self, x: Any) -> str:
        if id(x) not in self._positions:
            self._positions[id(x)] = len(self.constants)
            self.constants.append(x)
        return f"c{self._positions[id(x)]}"


def _items(node: fx.Node) -> list[fx.Node | None] | None:
    """The node that picks each result, if the call has a known number and all are so picked."""
    if isinstance(node.target, Region):
        count = len(node.target.program.outputs)
    elif isinstance(node.target, Foreach):
        count = sum(len(region.program.outputs) for region in node.target.regions)
    elif (count := len(schema.returns) if (schema := schema_of(node.target)) else 0) < 2:
        return None
    picks = {user.args[1]: user for user in node.users if user.target is operator.getitem}
    items = [picks.get(position) for position in range(count)]
    return items if sum(map(bool, items)) == len(node.users) else None


def _is_unpacked(node: fx.Node) -> bool:
    whole = node.args[0] if node.target is operator.getitem else None
    return isinstance(whole, fx.Node) and _items(whole) is not None


def _name(node: fx.Node | None) -> str:
    return f"v_{node.name}" if node else "_"


def _names(nodes: Any) -> str:
    return "".join(f"{_name(node)}, " for node in nodes)


def _cheapest(x: Any, profiled: bool) -> Any:
    if isinstance(x, Region | Foreach):
        return functools.partial(_call_by_name, x) if profiled else x.__call__
    return _BINDINGS.get(x) or native_function(x) if schema_of(x) else x


def _call_by_name(region: Region | Foreach, *values: Any) -> Any:
    with profiled_as(f"te_ops::{region.__name__}"):
        return region(*values)
