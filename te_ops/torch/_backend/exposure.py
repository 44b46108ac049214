"""Keeps saved tensors out of memory that may be overwritten before backward runs.

The graph overwrites some of its inputs, and the caller may overwrite any input or output. Autograd
raises if that was saved, which would be our fault unless eager PyTorch saves it too.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from te_ops._dtypes import DTYPES
from te_ops._torch_internals import inputs_mutated_after, inputs_with_gradients, is_traced_in_backward
from te_ops.torch._backend import aliases, nodes, strides
from te_ops.torch._backend.nodes import byte_count, storages, value_of
from te_ops.torch._core.tensor_checks import present_value

aten = torch.ops.aten

#: A larger tensor, such as a model's logits, is not copied only because the caller could change it.
_MOST_COPIED_BYTES = 1 << 18


class Exposure:
    """Sets of storages, found in the joint graph as it was traced."""

    def __init__(self, graph: fx.Graph, static: Sequence[int], outputs: int) -> None:
        """`static` are the positions of parameters and buffers, and `outputs` counts forward's."""
        self._outputs = outputs
        inputs = graph.find_nodes(op="placeholder")
        self._static = _memory([inputs[position] for position in static if position < len(inputs)])
        trained = self._static & _memory(inputs_with_gradients(graph))
        writes = list(filter(nodes.mutates, graph.nodes))
        # What backward writes to has to be the caller's own tensor.
        self._written_in_backward = _memory(list(filter(is_traced_in_backward, writes)))
        # After `set_`, an input has the memory of the other operand.
        given_away = [x for w in writes if w.target.overloadpacket is aten.set_ for x in w.args]
        self._overwritten = aliases.written(graph) | _memory(inputs_mutated_after(graph))
        self._overwritten |= _memory(given_away)
        late = filter(aliases.may_run_in_backward, graph.nodes)
        readers = [node for node in late if nodes.tensors_in(value_of(node))]
        saved_by_eager = _memory([x for node in readers for x in node.all_input_nodes])
        results = list(nodes.leaves(graph.output_node().args))[:outputs]
        self._seen = _memory([*inputs, *results]) - trained - saved_by_eager

    def is_static(self, node: fx.Node) -> bool:
        """Whether the model holds its memory anyway."""
        return bool(_memory([node]) & self._static)

    def is_seen(self, node: fx.Node) -> bool:
        """Whether the caller has its memory, and could overwrite it under eager PyTorch."""
        return bool(_memory([node]) & self._seen)

    def needs_copy(self, node: fx.Node) -> bool:
        memory = _memory([node]) - self._written_in_backward
        if memory & self._overwritten:
            return True
        base = _base(node)
        is_small = bool(memory & self._seen) and byte_count(base) <= _MOST_COPIED_BYTES
        return is_small and _is_plain(value_of(base))

    def protect(self, forward: fx.Graph) -> None:
        """Make the forward graph save copies where it must."""
        output = forward.output_node()
        results = list(nodes.leaves(output.args))
        for position, node in enumerate(results[self._outputs :], self._outputs):
            if self.needs_copy(node):
                results[position] = _copy(node)
        output.args = (tuple(results),)


def _memory(values: Sequence[Any]) -> set[int]:
    return {key for x in values if isinstance(x, fx.Node) for key in storages(_base(x))}


def _is_view(node: fx.Node) -> bool:
    if nodes.is_item(node):
        return _is_view(node.all_input_nodes[0])
    return getattr(node.target, "is_view", False) or node.target is aten._unsafe_view.default


def _base(node: fx.Node) -> fx.Node:
    while _is_view(node):
        node = node.all_input_nodes[0]
    return node


def _is_plain(x: Any) -> bool:
    """Whether a clone has the same strides and offset."""
    if not strides.is_plain(x) or nodes.dtype_name(x) not in DTYPES:
        return False
    return nodes.layout_of(x)[1] and present_value(x.storage_offset()) == 0


def _copy(node: fx.Node) -> fx.Node:
    """A node with the same values and strides, in memory of its own."""
    graph, x = node.graph, value_of(node)
    if _is_view(node):
        base = node.all_input_nodes[0]
        copied = _copy(base)
        with graph.inserting_before(graph.output_node()):
            return graph.node_copy(node, lambda operand: copied if operand is base else operand)
    op, count = (aten.clone.default, 1) if _is_plain(x) else (aten.copy.default, 2)
    is_input = node.op == "placeholder"
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1] if is_input else node):
        copy = graph.call_function(op, (node,) * count)
    with x.fake_mode:
        copy.meta["val"] = op(*(x,) * count)
    return copy
