"""Hooks that report each call and instruction, beside any debugger or coverage tool."""

import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, Protocol, TypeVar

from te_ops._jit.guards.packages import Kind, kind_of_frame, kind_of_module

_Result = TypeVar("_Result")


class Listener(Protocol):
    def start(self, frame: FrameType) -> bool:
        """A frame starts or resumes. Says whether its instructions are wanted."""

    def instruction(self, frame: FrameType) -> None:
        """The frame is about to run an instruction."""

    def give_up(self, reason: str) -> None:
        """Some instructions have gone unreported."""


class _Hook:
    """Reports what this thread runs to `listener`."""

    def __init__(self, listener: Listener) -> None:
        self.listener = listener
        self.is_called = False

    def run(self, function: Callable[[], _Result]) -> _Result:
        raise NotImplementedError

    def _call(self, function: Callable[[], _Result]) -> _Result:
        """Call the function under our hook, even at a debugger's prompt, where hooks are off."""
        self.is_called = False
        exec(_PROBE, {"__name__": "probe"})
        if self.is_called:
            return function()
        return self._call_at_prompt(function)

    def _call_at_prompt(self, function: Callable[[], _Result]) -> _Result:
        raise NotImplementedError

    def _start(self, frame: FrameType) -> bool:
        self.is_called = True
        return frame.f_code is not _PROBE and self.listener.start(frame)


_PROBE = compile("", "<probe>", "exec")


class _Monitor(_Hook):
    """The hook on `sys.monitoring`, from Python 3.12 on, where each tool has its own."""

    def run(self, function: Callable[[], _Result]) -> _Result:
        self._monitoring = monitoring = sys.monitoring  # type: ignore[attr-defined]
        # The other numbers are meant for debuggers, coverage, profilers and optimisers.
        free = [tool for tool in (4, 3) if monitoring.get_tool(tool) is None]
        if not free:
            self.listener.give_up("other tools have taken sys.monitoring")
            return function()
        self._tool, self._thread, events = free[0], threading.get_ident(), monitoring.events
        self._codes: dict[int, CodeType] = {}
        callbacks = {
            events.PY_START: self._on_start,
            events.PY_RESUME: self._on_start,
            events.INSTRUCTION: self._on_instruction,
        }
        monitoring.use_tool_id(self._tool, "te-ops")
        try:
            for event, callback in callbacks.items():
                monitoring.register_callback(self._tool, event, callback)
            monitoring.set_events(self._tool, events.PY_START | events.PY_RESUME)
            return self._call(function)
        finally:
            monitoring.set_events(self._tool, 0)
            for code in self._codes.values():
                monitoring.set_local_events(self._tool, code, 0)
            for event in callbacks:
                monitoring.register_callback(self._tool, event, None)
            monitoring.free_tool_id(self._tool)

    def _call_at_prompt(self, function: Callable[[], _Result]) -> _Result:
        debugger = sys.gettrace()
        sys.settrace(None)
        try:
            return sys.call_tracing(function, ())
        finally:
            sys.settrace(debugger)

    def _on_start(self, code: CodeType, _: int) -> Any:
        frame = sys._getframe(1)
        if kind_of_frame(frame) is Kind.SKIPPED:
            return self._monitoring.DISABLE
        if threading.get_ident() == self._thread and self._start(frame):
            self._codes[id(code)] = code
            self._monitoring.set_local_events(self._tool, code, self._monitoring.events.INSTRUCTION)
        return None

    def _on_instruction(self, *_: Any) -> None:
        if threading.get_ident() == self._thread:
            self.listener.instruction(sys._getframe(1))


class _Tracer(_Hook):
    """The hook on `sys.settrace`, before Python 3.12. It passes events on to the old hook."""

    def run(self, function: Callable[[], _Result]) -> _Result:
        self._other: Any = sys.gettrace()
        #: The other tool's hook for each running frame that has ours in its place.
        self._theirs: dict[FrameType, Any] = {}
        self._global, self._local = self._on_call, self._on_event
        sys.settrace(self._global)
        try:
            return self._call(function)
        finally:
            if sys.gettrace() is self._global:
                sys.settrace(self._other)
            else:
                self.listener.give_up("something has called sys.settrace inside it")

    @property
    def can_pause(self) -> bool:
        """For `scope.unfollowed`: no other tool depends on this hook."""
        return not self._other

    def _call_at_prompt(self, function: Callable[[], _Result]) -> _Result:
        def hooked() -> _Result:
            sys.settrace(self._global)  # 3.11 looks at the hook again only when it is set.
            return function()

        debugger, self._other = self._other, None
        try:
            return sys.call_tracing(hooked, ())
        finally:
            self._other = debugger

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if kind_of_module(frame.f_globals.get("__name__")) is Kind.SKIPPED and not self._other:
            return None  # Nearly all calls are TVM's and ours.
        if is_wanted := self._start(frame):
            frame.f_trace_opcodes = True
            _refresh(frame)
        if self._other:
            if theirs := self._other(frame, event, argument):
                self._theirs[frame], is_wanted = theirs, True
            self._take_back(frame)
        # `breakpoint()` puts a debugger in our place. We get it back as that call returns.
        return self._local if is_wanted or frame.f_code.co_name == "set_trace" else None

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "opcode":
            self.listener.instruction(frame)
            _refresh(frame)
            return self._local
        if self._other and (theirs := self._theirs.get(frame)):
            self._theirs[frame] = theirs(frame, event, argument) or theirs
        self._take_back(frame)
        if event == "return":
            self._theirs.pop(frame, None)
        return self._local

    def _take_back(self, frame: FrameType) -> None:
        """Reinstall our hook: coverage replaces it at each call, and pdb does in the callers."""
        now = sys.gettrace()
        is_replaced = now is not self._global and now is not self._other
        if now is not self._global:
            self._other = now
            sys.settrace(self._global)
        caller = frame.f_back
        while caller and caller.f_code is not _Tracer.run.__code__:
            if caller.f_trace is not self._local and (caller.f_trace or caller.f_trace_opcodes):
                self._theirs[caller], caller.f_trace = caller.f_trace, self._local
            caller = caller.f_back if is_replaced else None


def _refresh(frame: FrameType) -> None:
    """Refresh `f_locals`, which 3.10 writes back to the frame after a hook.

    A stale copy would undo what another thread has meanwhile stored in a closure's cell.
    """
    if sys.version_info < (3, 11):
        frame.f_locals  # noqa: B018


class _Running(threading.local):
    hook: _Hook | None = None


_running = _Running()


def run(function: Callable[[], _Result], listener: Listener) -> _Result:
    """Call the function, and tell only this listener what it runs. One thread at a time may."""
    if hook := _running.hook:
        outer, hook.listener = hook.listener, listener
        try:
            return hook._call(function)
        finally:
            hook.listener = outer
    _running.hook = hook = (_Monitor if sys.version_info >= (3, 12) else _Tracer)(listener)
    try:
        return hook.run(function)
    finally:
        _running.hook = None
