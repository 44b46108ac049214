"""Draws all of a graph's seeds in one call.

Each reaches its region as a tensor of its own, so that layers still share their kernels.
"""

import operator
from collections import defaultdict

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import CheckpointPolicy

from te_ops.torch._backend.graphs.nodes import value_of
from te_ops.torch._backend.lowerings.random import random_seeds, uniform
from te_ops.torch._backend.lowerings.table import lowers, primitive

#: It overrides the mark of a checkpoint.
_NEVER_RECOMPUTED = {"recompute": CheckpointPolicy.MUST_SAVE}


@primitive("draw_seeds(int count, Device device) -> Tensor[]")
def _draw_seeds(count: int, device: torch.device) -> list[Tensor]:
    return list(torch.ops.aten.unbind_copy(random_seeds([count], device)))


lowers(_draw_seeds, unless=lambda *_: "seeds come from PyTorch's generator")(_draw_seeds)


def draw_seeds_together(graph: fx.Graph) -> None:
    by_device = defaultdict(list)
    for seed in graph.find_nodes(op="call_function", target=torch.ops.aten.randint.low):
        is_late = seed.meta.get("partitioner_tag") == "is_backward"  # Each backward draws anew.
        if not is_late and [user.target for user in seed.users] == [uniform]:
            by_device[value_of(seed).device].append(seed)
    for device, seeds in by_device.items():
        with graph.inserting_before(seeds[0]):
            together = graph.call_function(_draw_seeds, (len(seeds), device))
        together.meta = seeds[0].meta | _NEVER_RECOMPUTED | {"val": [*map(value_of, seeds)]}
        for position, seed in enumerate(seeds):
            with graph.inserting_before(seed):
                item = graph.call_function(operator.getitem, (together, position))
            item.meta = seed.meta | _NEVER_RECOMPUTED
            seed.replace_all_uses_with(item)
            graph.erase_node(seed)
