"""Hooks into AOTAutograd's cache. Where a release lacks a part, graphs are not cached."""

from __future__ import annotations

import contextlib
import copy
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import fx

from te_ops._torch_internals import EXTENSION_MODULE, find, hint_of

_GRAPH_CACHE = "torch._functorch._aot_autograd.autograd_cache"
#: A function's module and name.
qualified_name: Callable[[Any], str] = find("torch.fx.node:_get_qualified_name")


def namespace_of(op: Any) -> str | None:
    """Such as "aten", for an overload or a packet of them. None for anything else."""
    ops = sys.modules["torch._ops"]
    if isinstance(op, ops.OpOverload | ops.OpOverloadPacket):
        return str(op).partition(".")[0]
    return None


def _values_are_guarded(fakes: Iterable[Any]) -> bool:
    """Whether tracing has relied on the number that one of these tensors holds."""
    for fake in fakes:
        if getattr(fake, "constant", None) is not None:
            return True
        if (node := getattr(getattr(fake, "item_memo", None), "node", None)) and (
            node.expr != node._expr
            or any(node._expr in guard.expr.free_symbols for guard in node.shape_env.guards)
        ):
            return True
    return False


def tracing_settings() -> tuple[Any, ...]:
    """Grad mode, autocast, the default dtype and the like, and AOTAutograd's configuration."""
    native, config = sys.modules[EXTENSION_MODULE], sys.modules["torch._functorch.config"]
    state = native._dynamo.guards.GlobalStateGuard().__getstate__()
    return state, native._get_sdp_priority_order(), config.save_config_portable()


def why_uncacheable(module: fx.GraphModule) -> str | None:
    if "_checkpoint_context_fn" in module.meta or hasattr(module, "saved_tensors_hooks_pack_0"):
        return "a function of the user's decides what it saves"
    check, config = find(f"{_GRAPH_CACHE}:check_cacheable"), sys.modules["torch._functorch.config"]
    # Dynamo has traced both directions of an autograd.Function, into graphs that are checked too.
    with config.patch(autograd_cache_allow_custom_autograd_functions=True):
        try:
            check(module)
        except Exception as refusal:
            return str(refusal)
    return None


@contextlib.contextmanager
def caching_graphs_in(store: Any) -> Iterator[None]:
    """Have AOTAutograd call `store.key`, `load` and `store` in place of Inductor's cache.

    The caller holds Dynamo's lock. So another thread can only be saving a graph, which it compiled
    for a backward pass. Ours are compiled at once, to be saved before this ends.
    """
    from unittest.mock import patch

    module, config = sys.modules[_GRAPH_CACHE], sys.modules["torch._functorch.config"]
    theirs, keys = module.AOTAutogradCache, dict[str, Any]()
    their_save = theirs.save

    def key(graph: Any, fakes: Any, aot_config: Any, *_: Any, **__: Any) -> tuple[str, list[str]]:
        made = store.key([*fakes, aot_config.static_input_indices])
        keys[made] = list(fakes)
        return made, []

    def look_up(key: str, local: bool, remote: bool, fakes: Any, *_: Any, **__: Any) -> Any:
        hints = [*map(hint_of, theirs._filter_backed_symints(fakes))]
        return store.load(key, lambda guards: theirs.evaluate_guards(guards, hints))

    def save(key: str, entry: Any, *args: Any, **kwargs: Any) -> None:
        if key not in keys:
            their_save(key, entry, *args, **kwargs)
        elif not _values_are_guarded(keys[key]):  # An entry keeps only the guards on sizes.
            entry = copy.copy(entry)
            entry.aot_joint_graph_str = None
            entry.aot_forward_graph_str = entry.aot_backward_graph_str = None
            store.store(key, entry, entry.guards_expr)

    with (
        patch.object(module, "autograd_cache_key", key),
        patch.object(theirs, "_lookup", look_up),
        patch.object(theirs, "save", save),
        config.patch(
            force_autograd_cache=True,
            bundled_autograd_cache=True,
            force_non_lazy_backward_lowering=True,
        ),
    ):
        yield
