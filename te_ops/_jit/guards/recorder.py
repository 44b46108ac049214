"""Records an op's guards, by following the Python instructions that its trace runs."""

import gc
import inspect
import warnings
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any, TypeVar

from te_ops._errors import Unsupported
from te_ops._frontend.definition import Definition
from te_ops._jit.guards import frames, hooks
from te_ops._jit.guards.access_log import AccessLog, SourceLine, Unguarded
from te_ops._jit.guards.calls import Calls
from te_ops._jit.guards.check import Guards
from te_ops._jit.guards.instructions import Action, DecodedCode, Effect
from te_ops._jit.guards.objects import container_base, is_a, is_array, is_python, member
from te_ops._jit.guards.packages import Kind, kind_of_frame

_Result = TypeVar("_Result")


#: Calls a function with the hooks installed, and logs the Python state that it reads.
Follow = Callable[[Callable[[], Any]], Any]


def record(
    definition: Definition, attributes: Mapping[str, Any], trace: Callable[[Follow], _Result]
) -> tuple[_Result, Guards]:
    """Run `trace`, and return its result and its guards. Warns once of each unguarded read.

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
        guards, unguarded = recorder.close()
        if not recorder.log.has_filled_cache:
            break
    _refuse_stored_extents(guards)
    _warn(definition.origin, unguarded)
    guards.hold()  # If another op's trace has called this op, it now reads the same.
    return result, guards


class _Recorder:
    """The `hooks.Listener` that logs the reads and writes of each followed instruction."""

    def __init__(self, function: Any, own: list[Any]) -> None:
        self._function = function
        self.log = AccessLog(self._here)
        self._calls = Calls(self.log)
        self._objects = self._calls.objects
        self._codes: dict[int, DecodedCode] = {}
        self._frames: dict[FrameType, DecodedCode] = {}
        #: The frames that are in a call of something that is not followed.
        self._in_opaque_call: set[FrameType] = set()
        self._frame: FrameType | None = None
        #: In Python 3.10: the code that has run, and the ids of its closure's cells.
        self._closures: set[tuple[int, ...]] = set()
        self._before_call: Callable[[Any, list[Any]], None] = _ignore
        for value in own:
            self.log.write(value)

    def follow(self, function: Callable[[], _Result]) -> _Result:
        if not frames.ARE_READABLE:
            self.give_up("te-ops cannot follow this build of Python")
            return function()
        self._calls.call(self._function, [])
        self._before_call = _extent_guard()
        # The collector would run finalisers and callbacks, as if the op had called them.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            return hooks.run(function, self)
        finally:
            if was_collecting:
                gc.enable()
            self._frames, self._in_opaque_call, self._frame = {}, set(), None

    def close(self) -> tuple[Guards, list[Unguarded]]:
        if self._closures:
            self._find_functions()
        self._calls.guard_cache_hits()
        return self.log.close()

    def _find_functions(self) -> None:
        for function in frames.functions_of(code.code for code in self._codes.values()):
            if (id(function.__code__), *map(id, function.__closure__ or ())) in self._closures:
                self._objects.function(function)

    def give_up(self, reason: str) -> None:
        self.log.unguarded(f"any Python state, as {reason}")

    def start(self, frame: FrameType) -> bool:
        kind = kind_of_frame(frame)
        if kind is Kind.SKIPPED or kind is Kind.IGNORED or not self._matters(frame, kind):
            return False
        self._frame = frame
        try:
            if (code := self._codes.get(id(frame.f_code))) is None:
                code = self._codes[id(frame.f_code)] = DecodedCode(frame.f_code)
            if frame not in self._frames and kind is Kind.USER:
                self._enter(frame, code.reader)
            self._frames[frame] = code
        except Exception as error:
            self.give_up(f"following it failed with {error!r}")
        return frame in self._frames

    def instruction(self, frame: FrameType) -> None:
        if (code := self._frames.get(frame)) is None:
            return
        try:
            if frame.f_lasti in code.allocations:
                self.log.write(*code.reader.operands(frame, 1))
            if effect := code.effects.get(frame.f_lasti):
                self._frame = frame
                self._in_opaque_call.discard(frame)
                self.log.confirm()
                self._note(frame, code.reader, effect)
        except Exception as error:  # It must not surface in the user's function.
            self.give_up(f"following it failed with {error!r}")

    def _matters(self, frame: FrameType, kind: Kind) -> bool:
        """Whether to follow a frame: not under an import or a logger, nor TVM's stdlib calls."""
        caller = frame.f_back
        # The op's function may itself be a torch.nn.Module.
        is_standard = kind is Kind.LIBRARY and not frame.f_globals["__name__"].startswith("torch")
        if is_standard and (caller not in self._frames or _is_weak_callback(frame)):
            return False
        while caller and caller not in self._frames and caller.f_code is not _FOLLOW:
            if kind_of_frame(caller) is Kind.IGNORED:
                return False
            caller = caller.f_back
        return frame.f_code.co_name != "__del__"

    def _enter(self, frame: FrameType, reader: frames.FrameReader) -> None:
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

    def _note(self, frame: FrameType, reader: frames.FrameReader, effect: Effect) -> None:
        objects, log, name = self._objects, self.log, effect.name
        operands = reader.operands(frame, effect.operands)[: effect.operands - effect.skipped]
        operands = [operand for operand in operands if operand is not frames.NULL]
        match effect.action:
            case Action.GLOBAL if effect.is_used:
                objects.variable(frame.f_globals, name)
                if name not in frame.f_globals:
                    objects.variable(frame.f_builtins, name)
            case Action.GLOBAL:
                log.update(frame.f_globals, name)
            case Action.NAME:
                objects.item(frame.f_locals, name)
                objects.variable(frame.f_globals, name)
            case Action.CELL if effect.is_used:
                objects.cell(reader.cell(frame, effect.number), name)
            case Action.CELL:
                log.update(reader.cell(frame, effect.number), name)
            case Action.ATTRIBUTE if effect.is_used:
                objects.attribute(operands[0], name)
                if name == "__class__":
                    self._before_call(type, operands[:1])
            case Action.ATTRIBUTE:
                objects.set_attribute(operands[0], name, updates=True)
            case Action.SUPER:
                objects.attribute(super(*operands), name)
            case Action.ITEM if effect.is_used:
                objects.item(*operands)
            case Action.ITEM:
                log.update(*operands)
            case Action.SET_GLOBAL:
                log.write(frame.f_globals, name)
            case Action.SET_CELL:
                log.write(reader.cell(frame, effect.number), name)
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
                    objects.contents(operand, deep=effect.action is not Action.ITERATE)
                if effect.action is Action.IN_PLACE and _is_mutable(operands[0]):
                    log.change(operands[0])
            case Action.MATCH:
                subject, kind, keywords = operands
                self._before_call(isinstance, [subject, kind])
                for field in (*getattr(kind, "__match_args__", ())[: effect.number], *keywords):
                    objects.attribute(subject, field)
            case Action.CALL | Action.CALL_UNPACKED:
                callee, *arguments = operands
                self._calls.keywords = effect.keywords
                if effect.action is Action.CALL_UNPACKED:
                    arguments, self._calls.keywords = self._unpacked(*arguments)
                self._before_call(callee, arguments)
                if not self._calls.call(callee, arguments, effect.is_used):
                    self._in_opaque_call.add(frame)
            case Action.RETURN:
                caller = frame.f_back
                is_followed = caller in self._frames and caller not in self._in_opaque_call
                if not is_followed or frame.f_code.co_name == "__array__":
                    objects.contents(operands[0])

    def _set_item(self, container: Any, key: Any, values: list[Any]) -> None:
        if is_array(container) or is_a(key, slice):
            self.log.change(container)
            self._objects.contents((key, *values))
        elif container_base(container):
            self.log.write(container, key)

    def _unpacked(self, positional: Any, keywords: Any = None) -> tuple[list[Any], tuple[str, ...]]:
        self._objects.contents(positional, deep=False)
        known = positional if type(positional) in (tuple, list) else [positional]
        keywords = keywords if type(keywords) is dict else {}
        return [*known, *keywords.values()], tuple(keywords)

    def _here(self) -> SourceLine:
        frame = self._frame
        while frame and kind_of_frame(frame) is not Kind.USER:
            frame = frame.f_back
        if frame:
            return SourceLine(frame.f_code.co_filename, frame.f_lineno or 0)
        code = getattr(self._function, "__code__", None)
        return SourceLine(code.co_filename, code.co_firstlineno) if code else SourceLine("<op>", 0)


_FOLLOW = _Recorder.follow.__code__


def _extent_guard() -> Callable[[Any, list[Any]], None]:
    """What keeps native code from telling a run-time extent from a fixed one."""
    from te_ops._frontend.extents import are_open

    if not are_open():
        return _ignore
    from te_ops._frontend.extent_guards.native_calls import before_call

    return before_call


def _refuse_stored_extents(guards: Guards) -> None:
    """An open extent that a trace stored would take each later call's value, not its own."""
    from te_ops._frontend.extents import holds_an_extent

    if any(map(holds_an_extent, guards.values())):
        raise Unsupported(
            "the op keeps an extent between calls; keep `int` of it, or use `dynamic=False`"
        )


def _ignore(*_: Any) -> None:
    pass


def _is_weak_callback(frame: FrameType) -> bool:
    """A weak container drops an entry wherever the entry's last reference goes."""
    is_weak = frame.f_globals["__name__"] in ("weakref", "_weakrefset")
    return is_weak and frame.f_code.co_name in ("remove", "_remove")


def _is_mutable(value: Any) -> bool:
    return bool(container_base(value)) or is_array(value)


def _warn(definition: Definition, unguarded: list[Unguarded]) -> None:
    """Warn once for each line, though it may have several reads, as `open(path).read()` has."""
    new = {read.where: read for read in reversed(unguarded) if read.where not in definition.warned}
    if not new:
        return
    first, *others = sorted(new.values(), key=lambda read: read.where)
    listed = [first.what, *(f"{what} ({where.file}:{where.line})" for what, where in others)]
    warnings.warn_explicit(
        f"{definition.name} reads what te-ops cannot guard: {'; '.join(listed)}. Its kernel keeps "
        "the value that it was traced with. Pass the value as an attribute, or as a tensor",
        RuntimeWarning,
        *first.where,
    )
    definition.warned.update(new)
