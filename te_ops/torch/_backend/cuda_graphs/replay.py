"""Replays a fused graph, and copies what the caller gets out of the memory that replays reuse."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from te_ops._jit import memory_cache
from te_ops._jit.guards.check import NO_GUARDS
from te_ops._torch_internals import cuda_graphs
from te_ops._torch_internals.backend import OutputCode, take_inputs_in_a_list
from te_ops.torch._backend.cuda_graphs.plan import Plan, Verdict
from te_ops.torch._backend.regions.fusion import FusedGraph


class ReplayedGraph(OutputCode):
    """It is called and pickled as a `FusedGraph` is."""

    def __init__(self, fused: FusedGraph, plan: Plan) -> None:
        self._fused, self._plan = fused, plan
        self._launch = _Launch(fused, plan.verdict)
        take_inputs_in_a_list(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return ReplayedGraph, (self._fused, self._plan)

    def __call__(self, inputs: list[Any]) -> Any:
        if memory_cache.is_recording():  # The tuner has to see each region's call.
            return self._fused(inputs)
        verdict = self._plan.verdict
        verdict.refusal = verdict.refusal or self._why_not_now(inputs)
        if not verdict.refusal:
            return self._copied_out([*self._replay(inputs)])
        if not verdict.is_told:
            verdict.is_told = True
            message = f"a graph runs without CUDA graphs: {verdict.refusal}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return self._fused(inputs)

    def post_compile(self, *_: Any) -> None:
        """AOTAutograd calls this on a graph from the cache, which needs nothing more."""

    def _why_not_now(self, inputs: list[Any]) -> str | None:
        if cuda_graphs.would_overwrite_live_tensors(self._plan.gpu):
            return "a replay would overwrite what an earlier step has saved for its backward pass"
        if any(inputs[i].data_ptr() % cuda_graphs.ALIGNMENT for i in self._plan.written):
            return f"it writes to a tensor that is not aligned to {cuda_graphs.ALIGNMENT} bytes"
        if not self._launch.guards.hold():
            return "the state that one of its ops reads has changed"
        return None

    @functools.cached_property
    def _replay(self) -> Callable[[list[Any]], Any]:
        plan = self._plan
        return cuda_graphs.replayed(
            self._launch,
            gpu=plan.gpu,
            role=plan.role,
            inputs=plan.inputs,
            static=plan.static,
            written=plan.written,
            outputs=plan.outputs,
            constants=[x for x in self._fused.script.constants if isinstance(x, Tensor)],
        )

    def _copied_out(self, results: list[Any]) -> list[Any]:
        """Otherwise the next step would overwrite a loss that was kept, or a growing gradient."""
        for batch in self._plan.batches:
            # Where a fake tensor has no elements, the op may have returned None.
            positions = [i for i in batch if results[i] is not None]
            copies = _copies([results[i] for i in positions])
            for position, copy in zip(positions, copies, strict=True):
                results[position] = copy
        for sharers in self._plan.sharers:
            storage = results[sharers[0]].untyped_storage().clone()
            for position in sharers:
                y = results[position]
                results[position] = y.new_empty(0).set_(
                    storage, y.storage_offset(), y.shape, y.stride()
                )
        return results


class _Launch:
    """A call that is no replay. The first is not recorded, and builds the kernels.

    It must not refer to its `ReplayedGraph`: the trees hold it until that has gone.
    """

    def __init__(self, fused: FusedGraph, verdict: Verdict) -> None:
        self._fused, self._verdict = fused, verdict
        #: Of the kernels that have been launched. A recording outlasts the cache that they are in.
        self.guards = NO_GUARDS

    def __call__(self, inputs: list[Any]) -> Any:
        results = self._fused(inputs)
        for region, _ in self._fused.regions:
            self.guards |= region.guards()
            if region.has_failed():
                reason = "one of its regions runs in PyTorch, which may wait for the GPU"
                self._verdict.refusal = reason
        return results


def _copies(sources: list[Tensor]) -> list[Tensor]:
    if len(sources) < 2:
        return [x.clone() for x in sources]
    cuda_graphs.copy_each(copies := [*map(torch.empty_like, sources)], sources)
    return copies
