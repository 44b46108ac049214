"""Which nodes of a graph share memory, and whose memory matters besides its values."""

from typing import Any

import torch
from torch import fx

from te_ops._torch_internals.backend import is_traced_in_backward, schema_of
from te_ops.torch._backend.graphs import nodes
from te_ops.torch._backend.lowerings import LOWERINGS, Kind

aten = torch.ops.aten

RESHAPES = (aten.view.default, aten._unsafe_view.default)
_OWN_NAMESPACES = ("aten", "prims", "te_ops")
#: An op with such a word in its name may give other values for other strides.
_MEMORY_WORDS = ("strided", "sym_stride", "storage", "is_contiguous", "resize", "set.", "set_.")


def reads_memory(node: fx.Node) -> bool:
    """Whether its result may depend on where its operands lie, as a custom op's may."""
    op: Any = node.target
    if node.op != "call_function" or nodes.is_item(node):
        return False
    if schema_of(op) is None or op.namespace not in _OWN_NAMESPACES or op is aten.view.dtype:
        return True
    return any(word in op.__name__ for word in _MEMORY_WORDS)


def is_view(node: fx.Node) -> bool:
    """Whether it picks elements of its first operand by their indices, whatever the strides."""
    if nodes.is_item(node):
        return is_view(base_of(node))
    lowering = LOWERINGS.get(node.target)
    return bool(lowering and lowering.kind is Kind.VIEW) and not reads_memory(node)


def base_of(view: fx.Node) -> fx.Node:
    return view.all_input_nodes[0]


def root_of(node: fx.Node) -> fx.Node:
    """The node at the start of a chain of views."""
    while is_view(node):
        node = base_of(node)
    return node


def may_run_in_backward(node: fx.Node) -> bool:
    """If so, the caller may have written to the graph's inputs and outputs by then."""
    return is_traced_in_backward(node) or nodes.is_checkpointed(node)


def written(graph: fx.Graph) -> set[int]:
    """The storages that the graph writes to."""
    found: set[int] = set()
    for node in filter(nodes.mutates, graph.nodes):
        for position, argument in enumerate(schema_of(node.target).arguments):
            if argument.alias_info and argument.alias_info.is_write:
                given = node.args[position : position + 1] or node.kwargs.get(argument.name)
                fx.map_arg(given, lambda operand: found.update(nodes.storages(operand)))
    return found


def given(graph: fx.Graph) -> set[int]:
    """The storages of the graph's inputs and constants."""
    sources = (node for node in graph.nodes if node.op in ("placeholder", "get_attr"))
    return set().union(*map(nodes.storages, sources))


def exposed(graph: fx.Graph) -> set[int]:
    """The storages that the caller gets, or that an op reads as memory."""
    readers = (node for node in graph.nodes if node.op == "output" or reads_memory(node))
    return set().union(*(nodes.storages(x) for node in readers for x in node.all_input_nodes))
