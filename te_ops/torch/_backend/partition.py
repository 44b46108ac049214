"""Splits a training graph into forward and backward, and so chooses what is saved."""

from typing import Any

from torch import fx

from te_ops._torch_internals import min_cut_partition


def partition(
    joint: fx.GraphModule, inputs: Any, **options: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    return min_cut_partition(joint, inputs, **options)
