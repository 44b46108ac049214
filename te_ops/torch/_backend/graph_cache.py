"""Keeps compiled graphs in the disk cache, so that a warm start skips AOTAutograd's tracing.

AOTAutograd makes an entry of its own wrappers and our fused graphs, and can run it again. The key
and the storage are ours. A key's entry lists the graphs that were compiled under different guards.
"""

import contextlib
import io
import logging
import operator
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from te_ops._jit import builders
from te_ops._runtime import cache
from te_ops._torch_internals import is_fake
from te_ops._torch_internals.graph_cache import caching_graphs_in, namespace_of
from te_ops.torch._backend import graph_key
from te_ops.torch._backend.graph_key import Uncacheable
from te_ops.torch._backend.regions.fusion import is_watched

_LOG = logging.getLogger("te_ops.cache")
_MOST_VERSIONS = 8


@contextlib.contextmanager
def serving(module: fx.GraphModule, inputs: Sequence[Any], replays: bool) -> Iterator[None]:
    """Meanwhile AOTAutograd looks for this graph in the cache, and stores it there, if it can."""
    with contextlib.ExitStack() as stack:
        try:
            if not is_watched():
                entry = _Entry(graph_key.of_graph(module, inputs, replays))
                stack.enter_context(caching_graphs_in(entry))
        except Exception as reason:  # It is `Uncacheable`, or this PyTorch lacks a part.
            _LOG.debug("a graph is not cached: %s", reason)
        yield


class _Entry:
    def __init__(self, graph: str) -> None:
        self._graph = graph

    def key(self, fakes: Sequence[Any]) -> str:
        try:
            return cache.entry_name(cache.GRAPH, self._graph, graph_key.of_fakes(fakes))
        except Uncacheable as reason:
            _LOG.debug("a graph is not cached: %s", reason)
            raise

    def load(self, key: str, holds: Callable[[str], bool]) -> tuple[Any, bytes] | None:
        """`holds` evaluates guards for the sizes of the call that is being compiled."""
        for guards, content in _versions(key).items():
            if not guards or holds(guards):
                try:
                    found = pickle.loads(content)
                except Exception:  # It is then compiled, and stored anew.
                    return None
                _LOG.debug("loaded a graph from the disk cache")
                return found, content
        builders.warm_up()  # A new graph is likely to need new kernels, after seconds of tracing.
        return None

    def store(self, key: str, compiled: Any, guards: str | None) -> None:
        try:
            _Pickler(content := io.BytesIO()).dump(compiled)
        except Exception as reason:
            _LOG.debug("a graph is not cached: %s", reason)
            return
        latest = [*(_versions(key) | {guards: content.getvalue()}).items()][-_MOST_VERSIONS:]
        cache.write(key, pickle.dumps(dict(latest)))


def _versions(key: str) -> dict[str | None, bytes]:
    """The cache is trusted with machine code, and so with pickles."""
    return pickle.loads(content) if (content := cache.read(key)) else {}


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if namespace_of(value):
            return _op_named, (str(value),)
        if isinstance(value, torch.nn.Module) or is_fake(value):
            raise Uncacheable(f"it holds a {type(value).__name__}")
        return NotImplemented


def _op_named(name: str) -> Any:
    return operator.attrgetter(name)(torch.ops)
