"""Runs the compiler passes of fusion, in order."""

from collections.abc import Callable

from te_ops._fusion.hoist import hoist
from te_ops._fusion.nested import join_nested
from te_ops._fusion.siblings import merge_siblings
from te_ops._ir.axes import normalise
from te_ops._ir.graph import Graph
from te_ops._ir.nest import Nest, Stage


def fuse(graph: Graph, hoist: Callable[[Nest], list[Nest]] = hoist) -> list[Stage]:
    stages = [normalise(s) if isinstance(s, Nest) else s for s in graph.stages]
    merged = merge_siblings(join_nested(stages, {*graph.arguments, *graph.faults}))
    return [part for s in merged for part in (hoist(s) if isinstance(s, Nest) else [s])]
