"""The log of what a trace reads and writes, by object, from which its guards are made."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from te_ops._jit.guards.check import NAMES, UNSET, Guard, Guards, same
from te_ops._jit.guards.lifetimes import only_held_by

#: The key of a read of more than one attribute or entry.
WHOLE: Any = object()


class SourceLine(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int


class Unguarded(NamedTuple):
    """A read of Python state that no guard covers."""

    what: str
    where: SourceLine


@dataclass(slots=True)
class _Read:
    """The first value of an expression, and where that was read."""

    source: str
    key: Any
    slot: Hashable
    value: Any
    where: SourceLine


class _ObjectLog:
    """The reads and writes of one object."""

    __slots__ = ("is_changed", "owner", "reads", "unguarded", "updated", "written")

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.reads: dict[tuple[str, Hashable], _Read] = {}
        #: The slots whose values the trace itself has set, and those that it has only added to.
        self.written: set[Hashable] = set()
        self.updated: set[Hashable] = set()
        self.is_changed = False
        self.unguarded: Unguarded | None = None


class AccessLog:
    """The reads and writes of one trace. `here` returns the line that is running.

    A slot is the part of an object that is accessed: an attribute, an entry, or `WHOLE`.
    """

    def __init__(self, here: Callable[[], SourceLine]) -> None:
        self._here = here
        self._objects: dict[int, _ObjectLog] = {}
        self._unguarded: list[Unguarded] = []
        self._names: dict[int, str] = {}
        self._unconfirmed: list[tuple[_ObjectLog, _Read]] = []
        #: Whether the trace has filled a cache, so that the next one would run other code.
        self.has_filled_cache = False

    def read(self, source: str, owner: Any, key: Any = None, slot: Any = WHOLE) -> Any:
        """Log a guard's expression, and return its value. One that raises is left out."""
        log, slot = self._log_of(owner), _hashable(slot)
        value = _evaluate(source, owner, key)
        if isinstance(slot, str):
            self._names[id(value)] = slot
        if slot in log.written or WHOLE in log.written or value is _RAISED:
            return value
        if slot in log.updated or WHOLE in log.updated:
            self.unguarded(self._changing(owner, slot), owner)
            return value
        if (first := log.reads.get((source, slot))) is None:
            first = log.reads[source, slot] = _Read(source, key, slot, value, self._here())
        self._unconfirmed.append((log, first))
        return value

    def confirm(self) -> None:
        """Repeat the last instruction's reads, to detect a write by another thread in between."""
        for log, first in self._unconfirmed:
            if not (log.is_changed or _is_as_it_was(log, first)):
                first.value = _RAISED  # Which value the trace saw is unknown: this never holds.
        self._unconfirmed.clear()

    def write(self, owner: Any, slot: Any = WHOLE) -> None:
        """Log an overwrite. Later reads of the slot see the trace's own value and need no guard."""
        log, slot = self._log_of(owner), _hashable(slot)
        log.is_changed = True
        if slot not in log.updated or slot is WHOLE:
            log.written.add(slot)

    def update(self, owner: Any, slot: Any = WHOLE) -> None:
        """Log an update such as `count += 1` or `seen.append(x)`. It matters only if read later."""
        log = self._log_of(owner)
        log.is_changed = True
        slot = _hashable(slot)
        if not any(slot is WHOLE or slot == other for _, other in log.reads):
            log.updated.add(slot)

    def change(self, owner: Any) -> None:
        """Log any other change in place."""
        self._log_of(owner).is_changed = True

    def is_partly_written(self, owner: Any) -> bool:
        return bool(self._log_of(owner).written)

    def unguarded(self, what: str, owner: Any = UNSET) -> None:
        """Log a read that cannot be guarded. It counts only if its `owner` outlives the trace."""
        if owner is UNSET:
            self._unguarded.append(Unguarded(what, self._here()))
        elif not (log := self._log_of(owner)).unguarded:
            log.unguarded = Unguarded(what, self._here())

    def name(self, value: Any) -> str:
        """The name under which the code read the value, for a warning."""
        name = self._names.get(id(value))
        return f"`{name}`" if name else f"a `{type(value).__name__}`"

    def close(self) -> tuple[Guards, list[Unguarded]]:
        """The guards and the unguarded reads. The trace's own objects must be out of use."""
        self.confirm()
        temporary = only_held_by(self._objects)
        guards: dict[Hashable, Guard] = {}
        for identity, log in self._objects.items():
            if identity in temporary:
                continue
            self._unguarded += [log.unguarded] if log.unguarded else []
            for name, first in log.reads.items():
                value = first.value
                if log.is_changed and not _is_as_it_was(log, first):
                    if not _is_unfilled(value):
                        what = self._changing(log.owner, first.slot)
                        self._unguarded.append(Unguarded(what, first.where))
                        continue
                    value = _evaluate(first.source, log.owner, first.key)
                    self.has_filled_cache = True
                guards[identity, name] = Guard(first.source, log.owner, first.key, value)
        self._objects = {}
        return Guards(guards), self._unguarded

    def _log_of(self, owner: Any) -> _ObjectLog:
        if (log := self._objects.get(id(owner))) is None:
            log = self._objects[id(owner)] = _ObjectLog(owner)
        return log

    def _changing(self, owner: Any, slot: Any) -> str:
        name = f"`{slot}`" if isinstance(slot, str) else self.name(owner)
        return f"{name}, which the op itself changes"


_RAISED = Exception("no value")


def _is_as_it_was(log: _ObjectLog, first: _Read) -> bool:
    return same(_evaluate(first.source, log.owner, first.key), first.value)


def _evaluate(source: str, owner: Any, key: Any) -> Any:
    try:
        return _reader(source)(owner, key)
    except Exception:
        return _RAISED


@functools.cache
def _reader(source: str) -> Callable[[Any, Any], Any]:
    expression = source.format(owner="owner", key="key")
    return eval(f"lambda owner, key: {expression}", {**NAMES, "__name__": __name__})


def _hashable(slot: Any) -> Hashable:
    """A key for a slot. Most objects go by identity, since a tensor's `==` builds a stage."""
    if type(slot) is tuple:
        return tuple(map(_hashable, slot))
    return slot if slot is WHOLE or type(slot) in (str, int, float, bytes) else (None, id(slot))


def _is_unfilled(value: Any) -> bool:
    """Whether it looks like a cache before its first use. A bare `object()` is a sentinel."""
    is_empty = type(value) in (type(None), bool, tuple) and not value
    return is_empty or value is UNSET or type(value) is object
