"""Rewrites of a whole graph, before it is split into forward and backward."""

from torch import fx

from te_ops._torch_internals import eliminate_common_subexpressions
from te_ops.torch._backend.lowerings.max_pools import read_offsets_in_backward


def simplify(module: fx.GraphModule) -> None:
    read_offsets_in_backward(module.graph)
    module.graph.eliminate_dead_code()
    module.graph = eliminate_common_subexpressions(module.graph)
