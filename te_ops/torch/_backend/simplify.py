"""Rewrites of a whole graph, before it is split into forward and backward."""

from torch import fx

from te_ops._torch_internals import eliminate_common_subexpressions


def simplify(module: fx.GraphModule) -> None:
    module.graph.eliminate_dead_code()
    module.graph = eliminate_common_subexpressions(module.graph)
