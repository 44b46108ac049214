"""The check that a call makes before it uses a kernel that was traced earlier."""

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
    """The Python expression `read`, of an `{owner}` and a `{key}`, gave `value`."""

    read: str
    owner: Any
    key: Any
    value: Any


def same(now: Any, then: Any) -> bool:
    """A setting that is computed afresh at each step, to the same value, has not changed."""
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
    """Some guards. `hold()` says whether each still reads its value."""

    def __init__(self, guards: Mapping[Hashable, Guard]) -> None:
        self._guards = guards
        self.hold = _compile(list(guards.values())) if guards else lambda: True

    def __len__(self) -> int:
        return len(self._guards)

    def failed(self) -> list[Guard]:
        """Those that no longer hold. It is slow, and only for messages."""
        return [guard for guard in self._guards.values() if not _compile([guard])()]

    def __or__(self, other: "Guards") -> "Guards":
        if other._guards.keys() <= self._guards.keys():
            return self
        return Guards({**other._guards, **self._guards})


def _compile(guards: list[Guard]) -> Callable[[], bool]:
    """One expression, since a loop over functions would cost several times as much.

    Its module is not one of ours, so the trace of an op that calls another on arrays follows it,
    and takes over the guards.
    """
    names, tests = {**NAMES, "__name__": "guards"}, []
    for i, guard in enumerate(guards):
        names |= {f"owner{i}": guard.owner, f"key{i}": guard.key, f"value{i}": guard.value}
        key = repr(guard.key) if type(guard.key) is str else f"key{i}"
        read = guard.read.format(owner=f"owner{i}", key=key)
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
