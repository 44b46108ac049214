"""Keeps saved tensors out of memory that may be overwritten before backward runs.

The graph overwrites some of its inputs, and the caller may overwrite any input or output. Autograd
raises if that was saved, which would be our fault unless eager PyTorch saves it too.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import fx

from te_ops._torch_internals.backend import inputs_mutated_after, is_traced_in_backward
from te_ops.torch._backend.graphs import aliases, nodes, strides
from te_ops.torch._backend.graphs.nodes import byte_count, storages, value_of
from te_ops.torch._backend.rewrites import outputs
from te_ops.torch._backend.rewrites.outputs import Eager
from te_ops.torch._core.tensor_checks import present_value

aten = torch.ops.aten

#: A larger tensor is not copied only because the caller could change it. Autograd then raises.
_MOST_COPIED_BYTES = 1 << 18


class Exposure:
    """Sets of storages, found in the joint graph before anything is recomputed."""

    def __init__(self, graph: fx.Graph, eager: Eager, static: Sequence[int], count: int) -> None:
        """`static` are the positions of parameters and buffers. Forward has `count` outputs."""
        self._count = count
        inputs = graph.find_nodes(op="placeholder")
        results = list(nodes.leaves(graph.output_node().args))[:count]
        parameters = _memory(outputs.parameters_in(graph, eager))
        self._static = parameters | _memory(inputs[i] for i in static if i < len(inputs))

        writes = list(filter(nodes.mutates, graph.nodes))
        # After `set_`, an input has the memory of the other operand.
        given_away = [x for w in writes if w.target.overloadpacket is aten.set_ for x in w.args]
        # AOTAutograd hides from autograd that an output is a view, so a write to it goes unnoticed.
        views = [x for x in results if isinstance(x, fx.Node) and _is_view(x)]
        unwatched = _memory(views + outputs.eager_views_in(graph, eager)) - _memory(inputs)
        overwritten = aliases.written(graph) | _memory(inputs_mutated_after(graph) + given_away)
        # What backward writes to has to be the caller's own tensor.
        self._unsafe = (overwritten | unwatched) - _memory(filter(is_traced_in_backward, writes))

        late = filter(aliases.may_run_in_backward, graph.nodes)
        readers = (node for node in late if nodes.tensors_in(value_of(node)))
        saved_by_eager = _memory(x for node in readers for x in node.all_input_nodes)
        self._seen = _memory([*inputs, *results]) - parameters - saved_by_eager

    def is_static(self, node: fx.Node) -> bool:
        """Whether the model holds its memory anyway."""
        return bool(_memory([node]) & self._static)

    def is_seen(self, node: fx.Node) -> bool:
        """Whether the caller has its memory, and could overwrite it under eager PyTorch."""
        return bool(_memory([node]) & self._seen)

    def needs_copy(self, node: fx.Node) -> bool:
        if _memory([node]) & self._unsafe:
            return True
        if not self.is_seen(node) or not _is_dense(value_of(base := _base(node))):
            return False
        return byte_count(base) <= _MOST_COPIED_BYTES

    def protect(self, forward: fx.Graph) -> None:
        """Make the forward graph save copies where it must."""
        output = forward.output_node()
        results = list(nodes.leaves(output.args))
        saved = (_copy(x) if self.needs_copy(x) else x for x in results[self._count :])
        output.args = ((*results[: self._count], *saved),)


def _memory(values: Iterable[Any]) -> set[int]:
    return {key for x in values if isinstance(x, fx.Node) for key in storages(_base(x))}


def _is_view(node: fx.Node) -> bool:
    """Of any kind, also one that regions cannot hold."""
    if nodes.is_item(node):
        return _is_view(aliases.base_of(node))
    return getattr(node.target, "is_view", False) or node.target in aliases.RESHAPES


def _base(node: fx.Node) -> fx.Node:
    while _is_view(node):
        node = aliases.base_of(node)
    return node


def _is_dense(x: Any) -> bool:
    """Whether a clone has the same strides and offset."""
    return strides.is_plain(x) and strides.is_dense(x) and present_value(x.storage_offset()) == 0


def _copy(node: fx.Node) -> fx.Node:
    """A node with the same values and strides, in memory of its own."""
    graph, source = node.graph, value_of(_base(node))
    if _is_view(node):
        copied = _copy(base := aliases.base_of(node))
        with graph.inserting_before(graph.output_node()):
            copy = graph.node_copy(node, lambda operand: copied if operand is base else operand)
    else:
        op, count = (aten.clone.default, 1) if _is_dense(source) else (aten.copy.default, 2)
        is_input = node.op == "placeholder"
        with graph.inserting_after(graph.find_nodes(op="placeholder")[-1] if is_input else node):
            copy = graph.call_function(op, (node,) * count)
    call: Any = copy.target
    args, kwargs = fx.map_arg((copy.args, copy.kwargs), value_of)
    with source.fake_mode:
        copy.meta["val"] = call(*args, **kwargs)
    return copy
