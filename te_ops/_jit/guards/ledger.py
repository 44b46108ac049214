"""Keeps what a trace has read and written, by object, and makes guards of it at the end."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from te_ops._jit.guards.check import NAMES, UNSET, Guard, Guards, same
from te_ops._jit.guards.lifetimes import only_held_by

#: The key of a read of more than one attribute or entry.
WHOLE: Any = object()


class Place(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int


class Gap(NamedTuple):
    """Something that the trace read and no guard covers."""

    what: str
    place: Place


@dataclass(slots=True)
class _Read:
    """The first value of an expression, and where that was read."""

    read: str
    key: Any
    slot: Hashable
    value: Any
    place: Place


class _Account:
    __slots__ = ("gap", "is_changed", "owner", "reads", "updated", "written")

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.reads: dict[tuple[str, Hashable], _Read] = {}
        #: The slots whose values the trace itself has set, and those that it has only added to.
        self.written: set[Hashable] = set()
        self.updated: set[Hashable] = set()
        self.is_changed = False
        self.gap: Gap | None = None


class Ledger:
    """`here` says where the trace is. A slot is an attribute, an entry, or `WHOLE`."""

    def __init__(self, here: Callable[[], Place]) -> None:
        self._here = here
        self._accounts: dict[int, _Account] = {}
        self._gaps: list[Gap] = []
        self._names: dict[int, str] = {}
        self._unconfirmed: list[tuple[_Account, _Read]] = []
        #: Whether the trace has filled a cache, so that the next one would run other code.
        self.has_filled = False

    def read(self, read: str, owner: Any, key: Any = None, slot: Any = WHOLE) -> Any:
        """Guard an expression, and return its value. One that raises has none to guard."""
        account, slot = self._account(owner), _hashable(slot)
        value = _evaluate(read, owner, key)
        if isinstance(slot, str):
            self._names[id(value)] = slot
        if slot in account.written or WHOLE in account.written or value is _RAISED:
            return value
        if slot in account.updated or WHOLE in account.updated:
            self.gap(self._changing(owner, slot), owner)
            return value
        if (first := account.reads.get((read, slot))) is None:
            first = account.reads[read, slot] = _Read(read, key, slot, value, self._here())
        self._unconfirmed.append((account, first))
        return value

    def confirm(self) -> None:
        """Read again, now that the instruction has run. Another thread may have come between."""
        for account, first in self._unconfirmed:
            if not (account.is_changed or _is_as_it_was(account, first)):
                first.value = _RAISED  # Which value the trace saw is unknown: this never holds.
        self._unconfirmed.clear()

    def write(self, owner: Any, slot: Any = WHOLE) -> None:
        """From here on, the slot holds nothing from before the trace."""
        account, slot = self._account(owner), _hashable(slot)
        account.is_changed = True
        if slot not in account.updated or slot is WHOLE:
            account.written.add(slot)

    def update(self, owner: Any, slot: Any = WHOLE) -> None:
        """As `count += 1` or `log.append(x)`, which matter only if the trace goes on to read."""
        account = self._account(owner)
        account.is_changed = True
        slot = _hashable(slot)
        if not any(slot is WHOLE or slot == other for _, other in account.reads):
            account.updated.add(slot)

    def change(self, owner: Any) -> None:
        """Any other change in place."""
        self._account(owner).is_changed = True

    def is_partly_written(self, owner: Any) -> bool:
        return bool(self._account(owner).written)

    def gap(self, what: str, owner: Any = UNSET) -> None:
        """Note what cannot be guarded. It counts only if its `owner` outlives the trace."""
        if owner is UNSET:
            self._gaps.append(Gap(what, self._here()))
        elif not (account := self._account(owner)).gap:
            account.gap = Gap(what, self._here())

    def name(self, value: Any) -> str:
        """What the code called the value."""
        name = self._names.get(id(value))
        return f"`{name}`" if name else f"a `{type(value).__name__}`"

    def close(self) -> tuple[Guards, list[Gap]]:
        """Call this when the trace's own objects are no longer in use."""
        self.confirm()
        temporary = only_held_by(self._accounts)
        guards: dict[Hashable, Guard] = {}
        for identity, account in self._accounts.items():
            if identity in temporary:
                continue
            self._gaps += [account.gap] if account.gap else []
            for name, first in account.reads.items():
                value = first.value
                if account.is_changed and not _is_as_it_was(account, first):
                    if not _is_blank(value):
                        what = self._changing(account.owner, first.slot)
                        self._gaps.append(Gap(what, first.place))
                        continue
                    value, self.has_filled = _evaluate(first.read, account.owner, first.key), True
                guards[identity, name] = Guard(first.read, account.owner, first.key, value)
        self._accounts = {}
        return Guards(guards), self._gaps

    def _account(self, owner: Any) -> _Account:
        if (account := self._accounts.get(id(owner))) is None:
            account = self._accounts[id(owner)] = _Account(owner)
        return account

    def _changing(self, owner: Any, slot: Any) -> str:
        name = f"`{slot}`" if isinstance(slot, str) else self.name(owner)
        return f"{name}, which the op itself changes"


_RAISED = Exception("no value")


def _is_as_it_was(account: _Account, first: _Read) -> bool:
    return same(_evaluate(first.read, account.owner, first.key), first.value)


def _evaluate(read: str, owner: Any, key: Any) -> Any:
    try:
        return _reader(read)(owner, key)
    except Exception:
        return _RAISED


@functools.cache
def _reader(read: str) -> Callable[[Any, Any], Any]:
    expression = read.format(owner="owner", key="key")
    return eval(f"lambda owner, key: {expression}", {**NAMES, "__name__": __name__})


def _hashable(slot: Any) -> Hashable:
    """Other keys go by identity: a tensor's `==` builds a stage."""
    if type(slot) is tuple:
        return tuple(map(_hashable, slot))
    return slot if slot is WHOLE or type(slot) in (str, int, float, bytes) else (None, id(slot))


def _is_blank(value: Any) -> bool:
    """What a cache holds before it is filled. A bare `object()` is somebody's sentinel."""
    is_empty = type(value) in (type(None), bool, tuple) and not value
    return is_empty or value is UNSET or type(value) is object
