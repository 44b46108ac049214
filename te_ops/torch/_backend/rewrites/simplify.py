"""Rewrites of a whole graph, before it is split into forward and backward."""

from torch import fx

from te_ops.torch._backend.graphs import aliases
from te_ops.torch._backend.lowerings.as_strided import drop_known_offsets
from te_ops.torch._backend.lowerings.max_pools import read_offsets_in_backward
from te_ops.torch._backend.rewrites import convolutions, outputs, products
from te_ops.torch._backend.rewrites.layouts import choose_layouts, guard_hidden_orders
from te_ops.torch._backend.rewrites.outputs import Eager
from te_ops.torch._backend.rewrites.quantization import speed_up_quantizers
from te_ops.torch._backend.rewrites.redundancy import remove_redundancy
from te_ops.torch._backend.rewrites.seeds import draw_seeds_together


def simplify(module: fx.GraphModule, eager: Eager) -> None:
    graph = module.graph
    read_offsets_in_backward(graph)
    drop_known_offsets(graph)
    draw_seeds_together(graph)
    graph.eliminate_dead_code()
    outputs.copy_unlike_outputs(graph, eager)
    remove_redundancy(graph)
    # A write to a copy would not reach the original. AOTAutograd leaves writes only to inputs.
    if aliases.written(graph) <= aliases.given(graph):
        speed_up_quantizers(graph)
        convolutions.fold_pads(graph)
        products.drop_needless_copies(graph)
        graph.eliminate_dead_code()
        choose_layouts(graph, outputs.parameters_by_output(graph, eager))
        convolutions.take_sums_from_gradients(graph)
        products.leave_transposing_to_products(graph)
        products.copy_scattered_operands(graph)
    graph.eliminate_dead_code()
    guard_hidden_orders(graph)
