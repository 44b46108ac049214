"""The in-memory cache: each op's kernels and fast paths, for as long as their guards hold."""

import contextlib
import functools
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from te_ops._frontend import attribute_values
from te_ops._frontend.definition import Definition
from te_ops._jit import recompiles
from te_ops._jit.guards.check import Guards
from te_ops._jit.lookup import Compiled, Lookup
from te_ops._jit.patterns import History
from te_ops._jit.request import Request
from te_ops._runtime import records
from te_ops._runtime.artifact import Signature
from te_ops._runtime.executable import FastPath
from te_ops._runtime.lock import LOCK
from te_ops._runtime.target import Target

_KERNELS_PER_OP = 256
#: Each shape has its own fast paths, also where one kernel serves them all.
SHAPES_PER_OP = 4096
# Calls that share a key differ in a later input or in `out=`; each one tried costs an allocation.
_FAST_PATHS_PER_KEY = 8

_Entry = TypeVar("_Entry")

_op_caches: "weakref.WeakSet[OpCache]" = weakref.WeakSet()
#: Caches of things that were made from kernels, which `forget_all` empties too.
dependants: "weakref.WeakSet[_Cache]" = weakref.WeakSet()
_identities_hold = True
_recordings: "list[Recording]" = []


class _Cache(Protocol):
    def forget(self) -> None: ...


class Recording(dict[Hashable, Request]):
    """The kernels that were used, and under the same keys, how often each was called."""

    def __init__(self) -> None:
        self.calls: Counter[Hashable] = Counter()


class OpCache:
    """What this process keeps for one definition."""

    def __init__(self) -> None:
        self.kernels: OrderedDict[Hashable, Compiled] = OrderedDict()
        #: Each with the check of its kernel's guards, if that has any.
        self.fast_paths: dict[Hashable, tuple[tuple[Callable[[], bool] | None, FastPath], ...]] = {}
        #: For each family of direct calls, which differ only in their shapes and memory orders:
        #: the kernels with run-time extents, oldest first, and the sizes that have been seen.
        self.variants: dict[Hashable, tuple[Compiled, ...]] = {}
        self.histories: dict[Hashable, History] = {}
        #: During a recording, the latest call that took no fast path. The next one made is for it.
        self.latest: Request | None = None

    def forget(self) -> None:
        with LOCK:
            self.fast_paths, self.kernels, self.variants = {}, OrderedDict(), {}

    def add_variant(self, family: Hashable, new: Compiled) -> None:
        if sum(map(len, self.variants.values())) >= _KERNELS_PER_OP:
            self.variants, self.fast_paths = {}, {}
        valid = (variant for variant in self.variants.get(family, ()) if variant.is_valid())
        self.variants[family] = (*valid, new)

    def set_history(self, family: Hashable, history: History) -> None:
        if len(self.histories) >= SHAPES_PER_OP:
            self.histories = {}
        self.histories[family] = history

    def add_fast_path(self, key: Hashable, new: FastPath, guards: Guards) -> None:
        if len(self.fast_paths) >= SHAPES_PER_OP:
            self.fast_paths = {}  # They hold their kernels, and those in use are soon made again.
        if _recordings and self.latest:
            new = counted(new, self.latest)
        guarded = guards.hold if guards else None, new
        self.fast_paths[key] = newest_first(guarded, self.fast_paths.get(key, ()))


def of(definition: Definition) -> OpCache:
    if definition.memory is None:
        definition.memory = OpCache()
    return definition.memory


def newest_first(new: _Entry, known: Sequence[_Entry]) -> tuple[_Entry, ...]:
    """The fast paths that a call tries in turn."""
    return (new, *known[: _FAST_PATHS_PER_KEY - 1])


def set_rule(definition: Definition, rule: Callable[..., Any]) -> None:
    """Register a bprop, which shapes the gradient of every op that calls its op."""
    global _identities_hold
    is_first, definition.rule = definition.rule is None, rule
    if definition.identity and is_first and _is_ours(rule):
        return  # The catalogue registers its rules before anything can use them.
    with LOCK:
        _identities_hold &= definition.identity is None
        forget_all()


def goes_by_name(definition: Definition, attributes: Mapping[str, Any]) -> bool:
    """Whether the op's identity and attributes say all about its maths, in any process."""
    has_identity = bool(definition.identity) and _identities_hold
    return has_identity and attribute_values.is_plain([*attributes.values()])


def forget_all() -> None:
    """Have every op look its kernels up again."""
    with LOCK:
        records.forget_tuned_sizes()
        for cache in (*_op_caches, *dependants):
            cache.forget()


@contextlib.contextmanager
def recording() -> Iterator[Recording]:
    """Collects the kernels that any thread uses meanwhile, those that are in memory too."""
    found = Recording()
    with LOCK:
        _recordings.append(found)
        _drop_fast_paths()  # They would go round `find`, and count nothing.
    try:
        yield found
    finally:
        with LOCK:
            _recordings[:] = [other for other in _recordings if other is not found]
            _drop_fast_paths()


def _drop_fast_paths() -> None:
    for memory in _op_caches:
        memory.fast_paths, memory.latest = {}, None


def count_call(request: Request) -> None:
    """Tell any recording of a call that takes no fast path."""
    for found in _recordings:
        found.calls[request.definition, request.key] += 1
        of(request.definition).latest = request


def counted(fast_path: FastPath, request: Request) -> FastPath:
    """A fast path that tells any recording of its calls."""
    key = request.definition, request.key

    def counting(*arguments: Any) -> Any:
        if (result := fast_path(*arguments)) is not None:
            for found in _recordings:
                found.calls[key] += 1
        return result

    return counting


def is_recording() -> bool:
    return bool(_recordings)


def _is_ours(rule: Callable[..., Any]) -> bool:
    function = rule.func if isinstance(rule, functools.partial) else rule
    return str(getattr(function, "__module__", "")).startswith("te_ops.")


def has(request: Request) -> bool:
    return _in_memory(of(request.definition), request.key) is not None


def find(request: Request) -> Compiled:
    compiled = _find(request, key := request.key)
    for found in _recordings:
        found[request.definition, key] = request
    return compiled


def has_been_tuned(request: Request) -> bool:
    with LOCK:
        return _lookup(request).has_been_tuned()


def _find(request: Request, key: Hashable) -> Compiled:
    memory = of(request.definition)
    if known := _in_memory(memory, key):
        return known
    with LOCK:
        if known := _in_memory(memory, key):  # Another thread has just built it.
            return known
        lookup = _lookup(request)
        compiled = lookup.load() or lookup.build(functools.partial(_why_missed, memory, key))
        _op_caches.add(memory)
        # A fast path to a variant would go round a kernel that `compile` has made for its shapes.
        if memory.kernels.pop(key, None) or (memory.variants and not request.extents):
            memory.fast_paths = {}
        memory.kernels[key] = compiled
        if len(memory.kernels) > _KERNELS_PER_OP:
            memory.kernels.popitem(last=False)
            memory.fast_paths = {}
        return compiled


def _lookup(request: Request) -> Lookup:
    definition = request.definition
    by_name = goes_by_name(definition, definition.complete_attributes(request.attributes))
    return Lookup(request, by_name=by_name)


def _in_memory(memory: OpCache, key: Hashable) -> Compiled | None:
    with contextlib.suppress(KeyError):
        memory.kernels.move_to_end(key)
        if (compiled := memory.kernels[key]).is_valid():
            return compiled
    return None


def _why_missed(memory: OpCache, key: Hashable, signature: Signature, target: Target) -> str:
    if stale := memory.kernels.get(key):
        return recompiles.failed_guard(stale.guards)
    latest_first = reversed([*memory.kernels.values()])
    earlier = [(kernel.signature, kernel.request.target) for kernel in latest_first]
    return recompiles.difference(signature, target, earlier)
