"""Rewrites of a whole graph, before it is split into forward and backward."""

from torch import fx

from te_ops.torch._backend import aliases, outputs
from te_ops.torch._backend.layouts import choose_layouts
from te_ops.torch._backend.lowerings.max_pools import read_offsets_in_backward
from te_ops.torch._backend.outputs import Eager
from te_ops.torch._backend.redundancy import remove_redundancy


def simplify(module: fx.GraphModule, eager: Eager) -> None:
    graph = module.graph
    read_offsets_in_backward(graph)
    graph.eliminate_dead_code()
    outputs.copy_unlike_outputs(graph, eager)
    remove_redundancy(graph)
    # A write to a copy would not reach the original. AOTAutograd leaves writes only to inputs.
    if aliases.written(graph) <= aliases.given(graph):
        choose_layouts(graph, outputs.parameters_by_output(graph, eager))
    graph.eliminate_dead_code()
