"""Chooses the strides of a graph's tensors, and records them in its fake tensors.

A region writes any order of axes that it is asked for. So a convolution gets the order that it is
fastest in, and the ops after it keep the order of its result. PyTorch's other ops, and the caller,
get the strides that were traced. Where two of these meet there is a copy, which fuses like any op.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx

from te_ops.torch._backend.graphs import aliases, nodes, strides
from te_ops.torch._backend.graphs.editing import add_copy, add_node, arguments, run_again
from te_ops.torch._backend.graphs.nodes import tensors_in, value_of
from te_ops.torch._backend.graphs.sizes import Sizes
from te_ops.torch._backend.graphs.strides import Order
from te_ops.torch._backend.graphs.support import why_not
from te_ops.torch._backend.lowerings import LOWERINGS
from te_ops.torch._backend.lowerings.copies import restride
from te_ops.torch._backend.lowerings.creation import is_plain as has_plain_strides
from te_ops.torch._backend.lowerings.norms import statistics
from te_ops.torch._backend.rewrites import convolutions
from te_ops.torch._core.tensor_checks import present_value

aten = torch.ops.aten

#: PyTorch's ops whose results are the same in every way for operands in any layout.
_INDIFFERENT = (aten.sym_size.int, aten.sym_numel.default, aten.copy_.default)


def choose_layouts(graph: fx.Graph, parameters: Mapping[int, Tensor]) -> None:
    """`parameters` has the parameter of each output that is a gradient, by its position."""
    layouts = _Layouts(graph, parameters)
    for node in list(graph.nodes):
        layouts.visit(node)


def guard_hidden_orders(graph: fx.Graph) -> None:
    """An axis of length 1 has no place in the order that a region writes, so it must stay so short.

    PyTorch has nearly always made that guard, but never does with `backed_size_oblivious`.
    """
    for node in graph.nodes:
        if node.target in LOWERINGS and not aliases.is_view(node):
            for x in filter(strides.is_plain, tensors_in(value_of(node))):
                short = [n for n in x.shape if type(n) is not int and present_value(n) == 1]
                if short and not has_plain_strides(x, x.stride()):
                    for n in short:
                        bool(n == 1)


class _Layouts:
    def __init__(self, graph: fx.Graph, parameters: Mapping[int, Tensor]) -> None:
        self._sizes = Sizes(graph)
        self._parameters = parameters
        self._traced = {node: value_of(node) for node in graph.nodes}
        calls = (node for node in graph.nodes if node.target in convolutions.OPERANDS)
        #: The order that a convolution takes its operands in.
        self._orders = {node: order for node in calls if (order := convolutions.best_order(node))}
        #: The nodes whose layout was chosen for a convolution, or comes from one.
        self._chosen: set[fx.Node] = set()
        self._copies: dict[tuple[fx.Node, Order | None], fx.Node] = {}

    def visit(self, node: fx.Node) -> None:
        if node in self._orders:
            self._visit_convolution(node)
        elif node.op == "output":
            self._visit_output(node)
        elif nodes.is_item(node):
            if (parent := aliases.base_of(node)) in self._chosen:
                self._choose(node, value_of(parent)[node.args[1]])
        elif not self._chosen.isdisjoint(node.all_input_nodes) or self._order_wanted(node):
            if aliases.is_view(node):
                self._visit_view(node)
            elif self._is_ours(node):
                self._visit_ours(node)
            elif node.target not in _INDIFFERENT:
                for operand in node.all_input_nodes:
                    node.replace_input_with(operand, self._as_traced(operand, node))

    def _visit_convolution(self, node: fx.Node) -> None:
        order, operands = self._orders[node], arguments(node)[: convolutions.OPERANDS[node.target]]
        for position, operand in enumerate(operands):
            node.update_arg(position, self._in_order(operand, order, node))
        self._chosen.add(node)
        if node.args[: len(operands)] != operands or any(map(self._has_changed, operands)):
            self._choose(node, run_again(node))

    def _visit_view(self, node: fx.Node) -> None:
        base = aliases.base_of(node)
        if base not in self._chosen:
            return
        if not self._has_changed(base):
            self._chosen.add(node)
            return
        value = value_of(node)
        is_known = all(map(strides.is_plain, tensors_in(value)))
        is_reshape = node.target in aliases.RESHAPES
        if is_known and (not is_reshape or strides.can_view(value_of(base), value.shape)):
            self._choose(node, run_again(node))
        else:
            node.update_arg(0, self._as_traced(base, node))

    def _visit_ours(self, node: fx.Node) -> None:
        def choose(x: Any) -> Any:
            if not strides.is_plain(x) or not strides.is_dense(x):
                return x
            if not (order := wanted or self._order_offered(node, x)):
                return x
            self._chosen.add(node)
            return x if strides.has_order(x, order) else strides.in_order(x, order)

        if node.target is restride or any(user.op == "output" for user in node.users):
            return
        value, wanted = value_of(node), self._order_wanted(node)
        chosen = fx.node.map_aggregate(value, choose)
        if any(map(lambda old, new: old is not new, nodes.leaves(value), nodes.leaves(chosen))):
            node.meta["val"] = chosen

    def _visit_output(self, node: fx.Node) -> None:
        def returned(position: int, output: Any) -> Any:
            if not isinstance(output, fx.Node):
                return output
            parameter = self._parameters.get(position)
            if parameter is None or not strides.is_plain(value_of(output)):
                return self._as_traced(output, node)
            return self._as_parameter(output, parameter, node)

        outputs: Any = node.args[0]
        node.args = (type(outputs)(returned(*pair) for pair in enumerate(outputs)),)

    def _is_ours(self, node: fx.Node) -> bool:
        """Whether a region will compute it, into memory of its own."""
        if node.op != "call_function" or nodes.mutates(node) or aliases.reads_memory(node):
            return False
        return not why_not(node, self._sizes)

    def _order_wanted(self, node: fx.Node) -> Order | None:
        """The order of a convolution that reads the node, or else rows for a layer norm."""
        for user in node.users:
            if user in self._orders and node in user.args[: convolutions.OPERANDS[user.target]]:
                return self._orders[user]
        # A sum keeps its first operand's order, so one transpose would last through every layer.
        if any(user.target is statistics for user in node.users) and not aliases.is_view(node):
            return tuple(range(x.ndim)) if _has_spread_rows(x := value_of(node)) else None
        return None

    def _order_offered(self, node: fx.Node, result: Tensor) -> Order | None:
        """The order of the first operand with a chosen layout that spans all the result's axes."""
        for operand in filter(self._chosen.__contains__, node.all_input_nodes):
            is_alike = strides.is_plain(x := value_of(operand)) and x.ndim == result.ndim
            if is_alike and strides.long_axes(result) <= strides.long_axes(x):
                return strides.order_of(x)
        return None

    def _choose(self, node: fx.Node, value: Any) -> None:
        node.meta["val"] = value
        self._chosen.add(node)

    def _has_changed(self, node: fx.Node) -> bool:
        return value_of(node) is not self._traced.get(node, value_of(node))

    def _in_order(self, node: fx.Node, order: Order, reader: fx.Node) -> fx.Node:
        if strides.has_order(x := value_of(node), order):
            return node
        if (node, order) not in self._copies:
            self._copies[node, order] = add_copy(reader, node, strides.in_order(x, order))
        return self._copies[node, order]

    def _as_traced(self, node: fx.Node, reader: fx.Node) -> fx.Node:
        """The same view of the same memory as in the trace, so that aliases are still aliases."""
        if not self._has_changed(node):
            return node
        if (node, None) not in self._copies:
            traced = self._traced[node]
            if aliases.is_view(node):
                base = self._as_traced(aliases.base_of(node), reader)
                copy = add_node(reader, node.target, (base, *node.args[1:]), traced)
                copy.kwargs = node.kwargs
            elif strides.same_strides(value_of(node), traced):
                copy = node
            else:
                copy = add_copy(reader, node, traced)
            self._copies[node, None] = copy
        return self._copies[node, None]

    def _as_parameter(self, node: fx.Node, parameter: Tensor, reader: fx.Node) -> fx.Node:
        """A gradient in its parameter's strides, which autograd keeps without a copy."""
        x, order = value_of(node), strides.order_of(parameter)
        if not strides.has_order(x, order):
            return add_copy(reader, node, x.new_empty_strided(x.shape, parameter.stride()))
        # DDP warns even of axes of length 1, such as a 1x1 weight's. Flattening resets those.
        shape = strides.formulas(x.shape)
        is_fixed = all(isinstance(n, int) for n in shape)
        if is_fixed and not strides.same_strides(x, parameter) and order == tuple(range(x.ndim)):
            for sizes in ([-1], list(shape)):
                node = add_node(reader, aten.view.default, (node, sizes), x := x.view(sizes))
        return node


def _has_spread_rows(x: Any) -> bool:
    long = strides.long_axes(x) if strides.is_plain(x) else ()
    return bool(long) and [a for a in strides.order_of(x) if a in long][-1] != max(long)
