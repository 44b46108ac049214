"""Adds nodes to a graph, each with its fake tensor."""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from te_ops._torch_internals.backend import make_no_guards
from te_ops.torch._backend.graphs import strides
from te_ops.torch._backend.graphs.nodes import value_of
from te_ops.torch._backend.lowerings.copies import restride

#: What a new node shares with its reader: whether it is checkpointed.
_INHERITED = ("recompute", "ac_graph_id")


def arguments(node: fx.Node) -> tuple[Any, ...]:
    """Its positional arguments, whose types the caller knows from the op's schema."""
    return node.args


def add_node(reader: fx.Node, op: Any, args: Any, value: Any) -> fx.Node:
    """Put a new call just before its first reader."""
    with reader.graph.inserting_before(reader):
        node = reader.graph.call_function(op, args)
    node.meta = {key: reader.meta[key] for key in _INHERITED if key in reader.meta} | {"val": value}
    return node


def add_call(reader: fx.Node, op: Any, *args: Any) -> fx.Node:
    """The same, for an op whose first argument is a tensor, or for `getitem`."""
    node = add_node(reader, op, args, None)
    node.meta["val"] = value_of(args[0])[args[1]] if op is operator.getitem else run_again(node)
    return node


def operand_of(node: Any, op: Any) -> Any:
    """Its first argument if it is a call of the op, or else None."""
    return node.args[0] if isinstance(node, fx.Node) and node.target is op else None


def add_copy(reader: fx.Node, source: fx.Node, value: Tensor) -> fx.Node:
    """A copy of `source` with the strides of `value`, which is dense."""
    return add_node(reader, restride, (source, list(strides.order_of(value))), value)


def run_again(node: fx.Node) -> Any:
    """Its value for its operands' new strides. The trace has made the guards on their sizes."""
    args, kwargs = fx.map_arg((node.args, node.kwargs), value_of)
    op: Any = node.target
    x = value_of(node.all_input_nodes[0])
    with make_no_guards(x), torch.autocast(x.device.type, enabled=False):
        return op(*args, **kwargs)
