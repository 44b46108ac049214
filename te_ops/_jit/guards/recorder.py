"""Follows the Python that a trace runs, and ends with the guards of what it read."""

import gc
import inspect
import warnings
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any, TypeVar

from te_ops._frontend.definition import Definition
from te_ops._jit.guards import frames, hooks
from te_ops._jit.guards.calls import Calls
from te_ops._jit.guards.check import Guards
from te_ops._jit.guards.instructions import Action, Code, Step
from te_ops._jit.guards.ledger import Gap, Ledger, Place
from te_ops._jit.guards.objects import container_base, is_a, is_array, is_python, member
from te_ops._jit.guards.packages import Kind, kind_of_frame

_Result = TypeVar("_Result")


#: Calls a function, and notes what that reads.
Follow = Callable[[Callable[[], Any]], Any]


def record(
    definition: Definition, attributes: Mapping[str, Any], trace: Callable[[Follow], _Result]
) -> tuple[_Result, Guards]:
    """What `trace` returns, and its guards. Warns, once for each op, of what they do not cover.

    `trace` runs the op through the function that it is given, and returns none of the op's own
    objects. The caller holds `runtime.lock`, since the interpreter has few hooks to give out.
    """
    # A list that was given is a private copy, and part of the kernel's key.
    defaults = definition.present_defaults()
    own = [v for k, v in attributes.items() if type(v) is list and v is not defaults.get(k)]
    # A trace that fills a cache does not read it, as every later one will. So it is made again.
    for _ in range(2):
        recorder = _Recorder(definition.origin.function, own)
        result = trace(recorder.follow)
        guards, gaps = recorder.close()
        if not recorder.ledger.has_filled:
            break
    _warn(definition.origin, gaps)
    guards.hold()  # If another op's trace has called this op, it now reads the same.
    return result, guards


class _Recorder:
    def __init__(self, function: Any, own: list[Any]) -> None:
        self._function = function
        self.ledger = Ledger(self._here)
        self._calls = Calls(self.ledger)
        self._objects = self._calls.objects
        self._codes: dict[int, Code] = {}
        self._frames: dict[FrameType, Code] = {}
        #: The frames that are in a call of something that is not followed.
        self._in_unseen_call: set[FrameType] = set()
        self._frame: FrameType | None = None
        #: In Python 3.10: the code that has run, and the ids of its closure's cells.
        self._closures: set[tuple[int, ...]] = set()
        for value in own:
            self.ledger.write(value)

    def follow(self, function: Callable[[], _Result]) -> _Result:
        if not frames.ARE_READABLE:
            self.lose("te-ops cannot follow this build of Python")
            return function()
        self._calls.call(self._function, [])
        # The collector would run finalisers and callbacks, as if the op had called them.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            return hooks.run(function, self)
        finally:
            if was_collecting:
                gc.enable()
            self._frames, self._in_unseen_call, self._frame = {}, set(), None

    def close(self) -> tuple[Guards, list[Gap]]:
        if self._closures:
            self._find_functions()
        self._calls.ask_caches()
        return self.ledger.close()

    def _find_functions(self) -> None:
        for function in frames.functions_of(code.code for code in self._codes.values()):
            if (id(function.__code__), *map(id, function.__closure__ or ())) in self._closures:
                self._objects.function(function)

    def lose(self, reason: str) -> None:
        self.ledger.gap(f"any Python state, as {reason}")

    def start(self, frame: FrameType) -> bool:
        kind = kind_of_frame(frame)
        if kind is Kind.SEALED or kind is Kind.MUTE or not self._matters(frame, kind):
            return False
        self._frame = frame
        try:
            if (code := self._codes.get(id(frame.f_code))) is None:
                code = self._codes[id(frame.f_code)] = Code(frame.f_code)
            if frame not in self._frames and kind is Kind.USER:
                self._enter(frame, code.reader)
            self._frames[frame] = code
        except Exception as error:
            self.lose(f"following it failed with {error!r}")
        return frame in self._frames

    def step(self, frame: FrameType) -> None:
        if (code := self._frames.get(frame)) is None:
            return
        try:
            if frame.f_lasti in code.births:
                self.ledger.write(*code.reader.operands(frame, 1))
            if step := code.steps.get(frame.f_lasti):
                self._frame = frame
                self._in_unseen_call.discard(frame)
                self.ledger.confirm()
                self._note(frame, code.reader, step)
        except Exception as error:  # It must not surface in the user's function.
            self.lose(f"following it failed with {error!r}")

    def _matters(self, frame: FrameType, kind: Kind) -> bool:
        """Not if an import or a logger runs it, nor if TVM has called the standard library."""
        caller = frame.f_back
        # The op's function may itself be a torch.nn.Module.
        is_standard = kind is Kind.LIBRARY and not frame.f_globals["__name__"].startswith("torch")
        if is_standard and (caller not in self._frames or _is_weak_callback(frame)):
            return False
        while caller and caller not in self._frames and caller.f_code is not _FOLLOW:
            if kind_of_frame(caller) is Kind.MUTE:
                return False
            caller = caller.f_back
        return frame.f_code.co_name != "__del__"

    def _enter(self, frame: FrameType, reader: frames.Reader) -> None:
        code = frame.f_code
        if is_python(function := reader.function(frame)):
            self._objects.function(function)
        elif function is None:
            first = len(code.co_cellvars)
            cells = (reader.cell(frame, first + i) for i in range(len(code.co_freevars)))
            self._closures.add((id(code), *map(id, cells)))
        # No instruction looks up a method such as `__call__` or `__getitem__`.
        if code.co_name.startswith("__") and not code.co_flags & inspect.CO_GENERATOR:
            kind = type(reader.first_argument(frame))
            if is_python(member(kind, code.co_name)):
                self._objects.inherited(kind, code.co_name)

    def _note(self, frame: FrameType, reader: frames.Reader, step: Step) -> None:
        objects, ledger, name = self._objects, self.ledger, step.name
        operands = reader.operands(frame, step.operands)[: step.operands - step.skipped]
        operands = [operand for operand in operands if operand is not frames.NULL]
        match step.action:
            case Action.GLOBAL if step.is_used:
                objects.variable(frame.f_globals, name)
                if name not in frame.f_globals:
                    objects.variable(frame.f_builtins, name)
            case Action.GLOBAL:
                ledger.update(frame.f_globals, name)
            case Action.NAME:
                objects.item(frame.f_locals, name)
                objects.variable(frame.f_globals, name)
            case Action.CELL if step.is_used:
                objects.cell(reader.cell(frame, step.number), name)
            case Action.CELL:
                ledger.update(reader.cell(frame, step.number), name)
            case Action.ATTRIBUTE if step.is_used:
                objects.attribute(operands[0], name)
            case Action.ATTRIBUTE:
                objects.set_attribute(operands[0], name, updates=True)
            case Action.SUPER:
                objects.attribute(super(*operands), name)
            case Action.ITEM if step.is_used:
                objects.item(*operands)
            case Action.ITEM:
                ledger.update(*operands)
            case Action.SET_GLOBAL:
                ledger.write(frame.f_globals, name)
            case Action.SET_CELL:
                ledger.write(reader.cell(frame, step.number), name)
            case Action.SET_ATTRIBUTE:
                objects.set_attribute(operands[0], name)
            case Action.SET_ITEM:
                self._set_item(operands[-2], operands[-1], operands[:-2])
            case Action.MEMBERSHIP:
                objects.membership(operands[1], operands[0])
            case Action.TRUTH:
                objects.truth(operands[0])
            case Action.ITERATE | Action.COMPUTE | Action.IN_PLACE:
                for operand in operands:
                    objects.contents(operand, deep=step.action is not Action.ITERATE)
                if step.action is Action.IN_PLACE and _is_mutable(operands[0]):
                    ledger.change(operands[0])
            case Action.MATCH:
                subject, kind, keywords = operands
                for field in (*getattr(kind, "__match_args__", ())[: step.number], *keywords):
                    objects.attribute(subject, field)
            case Action.CALL | Action.CALL_UNPACKED:
                callee, *arguments = operands
                self._calls.keywords = step.keywords
                if step.action is Action.CALL_UNPACKED:
                    arguments, self._calls.keywords = self._unpacked(*arguments)
                if not self._calls.call(callee, arguments, step.is_used):
                    self._in_unseen_call.add(frame)
            case Action.RETURN:
                caller = frame.f_back
                is_seen = caller in self._frames and caller not in self._in_unseen_call
                if not is_seen or frame.f_code.co_name == "__array__":
                    objects.contents(operands[0])

    def _set_item(self, container: Any, key: Any, values: list[Any]) -> None:
        if is_array(container) or is_a(key, slice):
            self.ledger.change(container)
            self._objects.contents((key, *values))
        elif container_base(container):
            self.ledger.write(container, key)

    def _unpacked(self, positional: Any, keywords: Any = None) -> tuple[list[Any], tuple[str, ...]]:
        self._objects.contents(positional, deep=False)
        known = positional if type(positional) in (tuple, list) else [positional]
        keywords = keywords if type(keywords) is dict else {}
        return [*known, *keywords.values()], tuple(keywords)

    def _here(self) -> Place:
        frame = self._frame
        while frame and kind_of_frame(frame) is not Kind.USER:
            frame = frame.f_back
        if frame:
            return Place(frame.f_code.co_filename, frame.f_lineno or 0)
        code = getattr(self._function, "__code__", None)
        return Place(code.co_filename, code.co_firstlineno) if code else Place("<op>", 0)


_FOLLOW = _Recorder.follow.__code__


def _is_weak_callback(frame: FrameType) -> bool:
    """A weak container drops an entry wherever the entry's last reference goes."""
    is_weak = frame.f_globals["__name__"] in ("weakref", "_weakrefset")
    return is_weak and frame.f_code.co_name in ("remove", "_remove")


def _is_mutable(value: Any) -> bool:
    return bool(container_base(value)) or is_array(value)


def _warn(definition: Definition, gaps: list[Gap]) -> None:
    """One line may show as several gaps, such as a file's opening and its reading."""
    new = {gap.place: gap for gap in reversed(gaps) if gap.place not in definition.warned}
    if not new:
        return
    first, *others = sorted(new.values(), key=lambda gap: gap.place)
    listed = [first.what, *(f"{gap.what} ({gap.place.file}:{gap.place.line})" for gap in others)]
    warnings.warn_explicit(
        f"{definition.name} reads what te-ops cannot guard: {'; '.join(listed)}. Its kernel keeps "
        "the value that it was traced with. Pass the value as an attribute, or as a tensor",
        RuntimeWarning,
        *first.place,
    )
    definition.warned.update(new)
