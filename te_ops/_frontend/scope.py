"""Says whether an op's function is running. Only then does TE behave as te-ops documents it."""

import opcode
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any

#: Their code is written for TE as it comes.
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


def is_tracing() -> bool:
    return scalars.get() is not None


def is_called_by_op() -> bool:
    """Whether the user's code, in a trace, called the function that asks."""
    return is_tracing() and package_of(sys._getframe(2)) not in _STOCK


def step() -> tuple[int, int]:
    """Identifies the step that the user's code is in the middle of."""
    frame = _users_frame()
    return id(frame), frame.f_lasti


def may_be_an_if() -> bool:
    """From 3.13, `if a == b` compares and asks for the truth in one step, as a container does."""
    frame = _users_frame()
    return sys.version_info >= (3, 13) and frame.f_code.co_code[frame.f_lasti] == _COMPARISON


def _users_frame() -> FrameType:
    frame = sys._getframe()
    while frame.f_back and package_of(frame) in _STOCK:
        frame = frame.f_back
    return frame


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]
