"""PyTorch's CUDA graph trees, which Inductor records with too.

All graphs on a GPU share one pool of memory. A graph's first call is ordinary, its second is
recorded, and later ones are replays. It is recorded again for other values of its integer inputs,
other addresses of its static inputs, or after other graphs than before.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx

from te_ops._torch_internals import find

_TREES = "torch._inductor.cudagraph_trees"
#: The trees put a copy in the place of an input that is not so aligned, and do not copy it back.
ALIGNMENT: int = find("torch._inductor.utils:ALIGNMENT")()
#: Whether PyTorch lists the node's op among those that its own kernels cannot be recorded for.
is_uncapturable: Callable[[fx.Node], bool] = find(
    "torch._inductor.utils:is_cudagraph_unsafe_fx_node"
)
#: The symbols in a fake value that stand for numbers read from tensors.
symbols_from_data: Callable[[Any], Any] = find(
    "torch.fx.experimental.symbolic_shapes:free_unbacked_symbols"
)
#: The names of a graph's inputs, for the trees' logs.
describe_inputs: Callable[[fx.Graph], list[Any]] = find(
    "torch._inductor.cudagraph_utils:get_placeholder_info"
)
#: `(targets, sources)`, in a few launches if all are dense and of one common dtype.
copy_each: Callable[[Sequence[Tensor], Sequence[Tensor]], Any] = find("torch:_foreach_copy_")


def static_inputs() -> list[int]:
    """The positions of parameters and buffers, in the forward graph that is being compiled."""
    context = sys.modules["torch._guards"].TracingContext.try_get()
    return [*context.fw_metadata.static_input_indices] if context and context.fw_metadata else []


def replayed(
    function: Callable[[list[Any]], Any],
    *,
    gpu: int,
    role: str,
    inputs: Sequence[Any],
    static: Sequence[int],
    written: Sequence[int],
    outputs: int,
    constants: Sequence[Tensor],
) -> Callable[[list[Any]], Any]:
    """Inputs are copied into the pool, unless they are there or are `static`. Results lie in it."""
    # Without that setting, integer inputs would keep their first values.
    with find("torch._inductor.config:patch")({"triton.cudagraph_trees": True}):
        return find("torch._inductor.compile_fx:cudagraphify")(
            function,
            static,
            device_index=gpu,
            stack_traces=[None] * outputs,
            is_backward=role == "backward",
            is_inference=role == "inference",
            constants=tuple(constants),
            placeholders=inputs,
            mutated_input_idxs=tuple(written),
        )


def would_overwrite_live_tensors(gpu: int) -> bool:
    """The trees guess where a step begins, and then reuse the pool whatever still lies in it."""
    trees = sys.modules.get(_TREES)
    manager = trees and trees.get_manager(gpu, create_if_none_exists=False)
    if not manager or manager.current_node is None:
        return False
    return manager.can_start_new_generation() and not manager.current_node.all_outputs_are_dead()
