"""Says whether an op's function is running. Only then does TE behave as te-ops documents it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any

#: While a function runs: the name of each of its 0-d inputs, by the operation behind it.
scalars: ContextVar[Mapping[Any, str] | None] = ContextVar("scalars", default=None)


@contextmanager
def tracing(inputs: Mapping[str, Any]) -> Iterator[None]:
    names = {t.op: name for name, t in inputs.items() if t is not None and not t.ndim}
    token = scalars.set(names)
    try:
        yield
    finally:
        scalars.reset(token)


def is_tracing() -> bool:
    return scalars.get() is not None


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]
