"""Runs the compiler passes of fusion, in order."""

from te_ops._fusion.epilogues import fuse_epilogues
from te_ops._fusion.nested import join_nested
from te_ops._fusion.scans import fuse_into_scans
from te_ops._fusion.siblings import merge_siblings
from te_ops._ir.axes import normalise
from te_ops._ir.graph import Graph
from te_ops._ir.nest import Nest, Stage


def fuse(graph: Graph) -> list[Stage]:
    """The fused stages, in order. The schedulers hoist afterwards, each in its own way."""
    visible = {*graph.arguments, *graph.faults}
    stages = fuse_into_scans(graph.stages, visible)
    stages = [normalise(s) if isinstance(s, Nest) else s for s in stages]
    return merge_siblings(fuse_epilogues(join_nested(stages, visible), visible))
