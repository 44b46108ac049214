"""Splits a training graph into forward and backward. PyTorch does that, and we say what to save."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import fx

from te_ops._torch_internals.backend import partition_with
from te_ops.torch._backend.graphs import nodes
from te_ops.torch._backend.graphs.nodes import value_of
from te_ops.torch._backend.partition import saving
from te_ops.torch._backend.partition.exposure import Exposure
from te_ops.torch._backend.partition.ordering import order_products
from te_ops.torch._backend.rewrites.outputs import Eager

#: A key of `Node.meta`, which is copied to both graphs.
_RAN = "te_ops_runs_in_forward"


def partition(
    joint: fx.GraphModule, inputs: Any, eager: Eager, *, num_fwd_outputs: int, **options: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    static = options.get("static_lifetime_input_indices") or ()
    exposure = Exposure(joint.graph, eager, static, num_fwd_outputs)

    def choose(graph: fx.Graph, forward: Sequence[fx.Node], budget: float) -> list[fx.Node] | None:
        for node in forward:
            node.meta[_RAN] = True
        in_forward = dict.fromkeys(forward)
        gradients = set(list(nodes.leaves(graph.output_node().args))[num_fwd_outputs:])
        if budget != 1 or not _is_ordinary(graph, in_forward, gradients):
            return None
        return saving.choose(graph, in_forward, gradients, exposure)

    split = partition_with(choose)
    forward, backward = split(joint, inputs, num_fwd_outputs=num_fwd_outputs, **options)
    exposure.protect(forward.graph)
    _drop_repeated_effects(backward.graph)
    order_products(backward.graph, exposure.is_static)
    forward.recompile()
    backward.recompile()
    return forward, backward


def _is_ordinary(graph: fx.Graph, forward: Collection[fx.Node], gradients: set[Any]) -> bool:
    """Whether backward only computes gradients, from tensors and sizes that we are free to choose.

    PyTorch knows how to pass it anything else.
    """
    for node in graph.nodes:
        if node in forward and node in gradients:
            return False
        if node.target is torch.ops.higher_order.with_effects:
            return False
        if node not in forward and nodes.mutates(node):
            return False
        if node.op in ("placeholder", "call_function") and not _is_measurable(node):
            return False
    return True


def _is_measurable(node: fx.Node) -> bool:
    """Whether it has no users, or holds only strided tensors and sizes."""
    values = [value for value in nodes.leaves(value_of(node)) if value is not None]
    return not node.users or all(
        value.layout is torch.strided and not value.is_nested
        if isinstance(value, torch.Tensor)
        else isinstance(value, int | torch.SymInt | torch.SymBool)
        for value in values
    )


def _drop_repeated_effects(backward: fx.Graph) -> None:
    """PyTorch leaves in backward each check, draw and collective whose operands are at hand."""
    for node in reversed(backward.nodes):
        if node.op == "call_function" and not node.users and _RAN in node.meta:
            backward.erase_node(node)
