"""Keeps each op's kernels in memory, for as long as their guards hold."""

import contextlib
import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from te_ops._frontend import attribute_values
from te_ops._frontend.definition import Definition
from te_ops._jit import disk_cache
from te_ops._jit.guards.check import Guards
from te_ops._runtime.cpu import fast_path
from te_ops._runtime.cpu.fast_path import Shortcut
from te_ops._runtime.executable import Executable
from te_ops._runtime.lock import LOCK
from te_ops._runtime.target import Target
from te_ops._spec import Spec

_KERNELS_PER_OP = 256

_memories: "weakref.WeakSet[Memory]" = weakref.WeakSet()
_identities_hold = True
_recordings: list[dict[Hashable, "Wanted"]] = []


class Wanted(NamedTuple):
    """The arguments of a `find`."""

    definition: Definition
    memory: "Memory"
    specs: tuple[Spec | None, ...]
    attributes: Mapping[str, Any]
    target: Target


class Memory:
    """What this process keeps for one definition."""

    def __init__(self) -> None:
        self.executables: OrderedDict[Hashable, Executable] = OrderedDict()
        #: Each with the check of its kernel's guards, if that has any.
        self.shortcuts: dict[Hashable, tuple[tuple[Callable[[], bool] | None, Shortcut], ...]] = {}

    def forget(self) -> None:
        with LOCK:
            self.shortcuts, self.executables = {}, OrderedDict()

    def add_shortcut(self, key: Hashable, new: Shortcut, guards: Guards) -> None:
        if len(self.shortcuts) >= _KERNELS_PER_OP:
            self.shortcuts = {}  # They hold their kernels, and those in use are soon made again.
        guarded = guards.hold if guards else None, new
        self.shortcuts[key] = fast_path.add(self.shortcuts.get(key, ()), guarded)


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
        for memory in _memories:
            memory.forget()


@contextlib.contextmanager
def recording() -> Iterator[dict[Hashable, Wanted]]:
    """Collects the kernels that any thread uses meanwhile, those that are in memory too."""
    found: dict[Hashable, Wanted] = {}
    with LOCK:
        _recordings.append(found)
        for memory in _memories:
            memory.shortcuts = {}  # They would go round `find`.
    try:
        yield found
    finally:
        with LOCK:
            _recordings[:] = [other for other in _recordings if other is not found]


def _is_ours(rule: Callable[..., Any]) -> bool:
    function = rule.func if isinstance(rule, functools.partial) else rule
    return str(getattr(function, "__module__", "")).startswith("te_ops.")


def find(
    definition: Definition,
    memory: Memory,
    specs: Sequence[Spec | None],
    attributes: Mapping[str, Any],
    target: Target,
) -> Executable:
    """`attributes` are those that were given, normalised."""
    wanted = Wanted(definition, memory, tuple(specs), attributes, target)
    key = (wanted.specs, attribute_values.key(attributes), target)
    executable = _find(key, wanted)
    for found in _recordings:
        found[definition, key] = wanted
    return executable


def _find(key: Hashable, wanted: Wanted) -> Executable:
    definition, memory, specs, attributes, target = wanted
    if known := _in_memory(memory, key):
        return known
    with LOCK:
        if known := _in_memory(memory, key):  # Another thread has just built it.
            return known
        complete = definition.complete_attributes(attributes)
        by_name = goes_by_name(definition, complete)
        executable = disk_cache.load_or_build(definition, specs, complete, target, by_name=by_name)
        _memories.add(memory)
        if memory.executables.pop(key, None):
            memory.shortcuts = {}
        memory.executables[key] = executable
        if len(memory.executables) > _KERNELS_PER_OP:
            memory.executables.popitem(last=False)
            memory.shortcuts = {}
        return executable


def _in_memory(memory: Memory, key: Hashable) -> Executable | None:
    with contextlib.suppress(KeyError):
        memory.executables.move_to_end(key)
        if (executable := memory.executables[key]).guards.hold():
            return executable
    return None
