"""`explain`: what the back end of torch.compile makes of a model."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from te_ops import _torch_internals
from te_ops._errors import BadType

if TYPE_CHECKING:
    from te_ops.torch._backend.explanation import Explanation


def explain(model: Callable[..., Any], /, *inputs: Any, **keywords: Any) -> Explanation:
    """The regions that `torch.compile(model, backend="te_ops")` fuses, and the ops that it leaves.

    It calls the model once, and runs backward if a result requires a gradient. A module's buffers
    and gradients and the random state stay as they were. Print the result for a table.
    """
    if not callable(model):
        raise BadType(
            f"explain: `model` must be a module or a function, got {type(model).__name__}"
        )
    # These import Dynamo, which takes seconds.
    from te_ops.torch._backend.entry import compile_graph
    from te_ops.torch._backend.explanation import Explanation
    from te_ops.torch._backend.regions.fusion import listening

    model = _torch_internals.uncompiled(model)
    with _keeping_buffers(model), torch.random.fork_rng(_gpus()), listening() as graphs:
        results = torch.compile(model, backend=compile_graph, **_isolation())(*inputs, **keywords)
        tensors = (y for y in _torch_internals.tree_leaves(results) if isinstance(y, Tensor))
        roots = [y for y in tensors if y.grad_fn]
        # Beside a loss, the other results are there to be looked at.
        if roots := [y for y in roots if y.ndim == 0] or roots:
            cotangents = [*map(torch.ones_like, roots)]
            torch.autograd.grad(roots, _leaves_of(roots), cotangents, allow_unused=True)
    return Explanation.of(graphs)


def _isolation() -> dict[str, Any]:
    """Without it, each call would use up one of the few compilations that Dynamo allows a model."""
    option = "isolate_recompiles"
    return {option: True} if option in inspect.signature(torch.compile).parameters else {}


def _gpus() -> range:
    return range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)


@contextlib.contextmanager
def _keeping_buffers(model: Any) -> Iterator[None]:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    kept = [
        (buffers, name, buffer, buffer.detach().clone())
        for buffers in map(_torch_internals.buffers_of, modules)
        for name, buffer in buffers.items()
        if buffer is not None and not nn.parameter.is_lazy(buffer)
    ]
    try:
        yield
    finally:
        for buffers, name, buffer, values in kept:
            buffers[name] = buffer
            if buffer.shape == values.shape:
                buffer.data.copy_(values)
            else:  # An observer sizes its buffers in its first call.
                buffer.data = values


def _leaves_of(roots: Sequence[Tensor]) -> list[Tensor]:
    pending: list[Any] = [y.grad_fn for y in roots]
    seen = set()
    while pending:
        if (node := pending.pop()) and node not in seen:
            seen.add(node)
            pending += (following for following, _ in node.next_functions)
    return [node.variable for node in seen if hasattr(node, "variable")]
