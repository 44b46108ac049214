"""Stands in for PyTorch's CUDA graph trees. It records nothing, and runs the function each time.

It does what the trees do around that: inputs that are not static are copied, the first two calls
are under a dispatch mode, and results lie in memory that `begin_step` overwrites.
"""

import inspect
import itertools
from types import SimpleNamespace

from torch._inductor import compile_fx
from torch.utils._python_dispatch import TorchDispatchMode


class Trees:
    def __init__(self, patch):
        #: The arguments that each graph came with, and how many calls a GPU would have replayed.
        self.graphs, self.replays = [], 0
        self._pool, self._signature = [], inspect.signature(compile_fx.cudagraphify)
        patch.setattr(compile_fx, "cudagraphify", self._add)

    def begin_step(self):
        while self._pool:
            self._pool.pop().fill_(0xFF)

    def _add(self, *args, **kwargs):
        graph = SimpleNamespace(**self._signature.bind(*args, **kwargs).arguments)
        assert {*graph.mutated_input_idxs} <= {*graph.static_input_idxs}
        self.graphs.append(graph)
        calls = itertools.count()

        def run(inputs):
            assert len(inputs) == len(graph.placeholders)
            lasting = {_memory(x) for x in graph.constants}
            for position, x in enumerate(inputs):
                if position in graph.static_input_idxs:
                    lasting.add(_memory(x))
                elif not isinstance(x, int):
                    inputs[position] = _copy(x)
            call = next(calls)
            self.replays += call > 0
            if call < 2:
                with _Mode():
                    results = graph.model(inputs)
            else:
                results = graph.model(inputs)
            assert not inputs and len(results) == len(graph.stack_traces)
            tensors = (y for y in results if not isinstance(y, int | None))
            self._pool = self._pool[-1000:]
            self._pool += [y.untyped_storage() for y in tensors if _memory(y) not in lasting]
            return results

        return run


class _Mode(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **(kwargs or {}))


def _memory(x):
    return x.untyped_storage().data_ptr()


def _copy(x):
    """With the same strides, but nothing of the storage around it."""
    copy = x.new_empty_strided(x.shape, x.stride())
    span = (copy.untyped_storage().nbytes() // x.itemsize,), (1,)
    copy.as_strided(*span).copy_(x.as_strided(*span))
    return copy
