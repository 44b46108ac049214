"""The guard check, which each call runs before it reuses a traced kernel."""

import operator
import types
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

#: The value of a name, attribute or key that is not there.
UNSET: Any = type("Unset", (), {})()

_BY_REPR = (float, complex, np.generic)  # `==` takes -0.0 for 0.0, and no NaN for another.
_BY_EQUALITY = (int, str, bytes, range, types.MethodType, types.BuiltinMethodType, np.dtype)


class Guard(NamedTuple):
    """The Python expression `source`, a template of `{owner}` and `{key}`, must give `value`."""

    source: str
    owner: Any
    key: Any
    value: Any


def same(now: Any, then: Any) -> bool:
    """Whether a guarded value is unchanged: immutable ones by value, all others by identity."""
    if now is then or type(now) is not type(then):
        return now is then
    if issubclass(type(now), tuple):
        return len(now) == len(then) and (
            all(map(operator.is_, now, then)) or all(map(same, now, then))
        )
    if issubclass(type(now), _BY_REPR):
        return bool(now == then != 0) or repr(now) == repr(then)
    return issubclass(type(now), _BY_EQUALITY) and now == then


#: What the expression of a guard may name.
NAMES = {"UNSET": UNSET, "entry": dict.get, "same": same}


class Guards:
    """A set of guards. `hold()` says whether all of them pass."""

    def __init__(self, guards: Mapping[Hashable, Guard]) -> None:
        self._guards = guards
        self.hold = _compile(list(guards.values())) if guards else lambda: True

    def __len__(self) -> int:
        return len(self._guards)

    def values(self) -> list[Any]:
        """What they expect to find."""
        return [guard.value for guard in self._guards.values()]

    def failed(self) -> list[Guard]:
        """Those that no longer hold. It is slow, and only for messages."""
        return [guard for guard in self._guards.values() if not _compile([guard])()]

    def __or__(self, other: "Guards") -> "Guards":
        if other._guards.keys() <= self._guards.keys():
            return self
        return Guards({**other._guards, **self._guards})


def _compile(guards: list[Guard]) -> Callable[[], bool]:
    """Compile the guards into one expression: a loop would cost several times as much.

    Its module is not one of ours, so when an op's trace calls another op on arrays, it follows this
    check and inherits the guards.
    """
    names, tests = {**NAMES, "__name__": "guards"}, []
    for i, guard in enumerate(guards):
        names |= {f"owner{i}": guard.owner, f"key{i}": guard.key, f"value{i}": guard.value}
        key = repr(guard.key) if type(guard.key) is str else f"key{i}"
        read = guard.source.format(owner=f"owner{i}", key=key)
        if type(guard.value) is bool:
            tests.append(f"({read}) is {guard.value}")
        elif issubclass(type(guard.value), (tuple, *_BY_REPR, *_BY_EQUALITY)):
            tests.append(f"((now := {read}) is value{i} or same(now, value{i}))")
        else:
            tests.append(f"({read}) is value{i}")
    source = f"def hold():\n try: return {' and '.join(tests)}\n except Exception: return False"
    exec(compile(source, "<guards>", "exec"), names)
    return names.pop("hold")


NO_GUARDS = Guards({})
