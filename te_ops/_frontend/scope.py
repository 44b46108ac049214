"""Tracks whether an op is being traced. Our patches to TE and TOPI apply only then."""

import opcode
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any

#: Code in these packages expects stock TE, without our patches.
_STOCK = ("tvm", "tvm_ffi", "te_ops")
_COMPARISON = opcode.opmap["COMPARE_OP"]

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


@contextmanager
def unfollowed() -> Iterator[None]:
    """For long work that runs none of the op's code. The guards' hook would double its time."""
    hook = sys.gettrace()
    if not getattr(getattr(hook, "__self__", None), "can_pause", False):
        yield
        return
    sys.settrace(None)
    try:
        yield
    finally:
        sys.settrace(hook)


def is_tracing() -> bool:
    return scalars.get() is not None


def is_called_by_op() -> bool:
    """Whether the caller of this function was itself called by the user's code, in a trace."""
    return is_tracing() and package_of(sys._getframe(2)) not in _STOCK


def is_op_code(frame: FrameType) -> bool:
    return package_of(frame) not in _STOCK


def current_instruction() -> tuple[int, int]:
    """Identifies the bytecode instruction that the user's code is running."""
    frame = _users_frame()
    return id(frame), frame.f_lasti


def may_be_an_if() -> bool:
    """Whether a truth test may be an `if a == b`, which from 3.13 looks like a list's search."""
    frame = _users_frame()
    return sys.version_info >= (3, 13) and frame.f_code.co_code[frame.f_lasti] == _COMPARISON


def _users_frame() -> FrameType:
    frame = sys._getframe()
    while frame.f_back and package_of(frame) in _STOCK:
        frame = frame.f_back
    return frame


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]
