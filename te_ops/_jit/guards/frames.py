"""Reads the operands of the instruction that a frame is about to run.

A trace hook is told which instruction comes next, but not what it works on, and Python has no way
to ask. So this reads CPython's frame, whose layout is fixed within a minor version. It never
writes.
"""

import ctypes
import dis
import gc
import sys
from collections.abc import Iterable
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

VERSION = sys.version_info[:2]

#: An empty slot of the stack, such as that of `self` in the call of a plain function.
NULL: Any = object()


class _Layout(NamedTuple):
    """Offsets in `_PyInterpreterFrame`, or in 3.10's `PyFrameObject`."""

    code: int
    function: int | None
    #: The height of the stack. From 3.12 on it is not up to date in a hook.
    height: int | None
    #: The locals, then the cells, then the stack.
    slots: int


_LAYOUTS = {
    (3, 10): _Layout(code=32, function=None, height=80, slots=352),
    (3, 11): _Layout(code=32, function=0, height=64, slots=72),
    (3, 12): _Layout(code=0, function=16, height=None, slots=72),
    (3, 13): _Layout(code=0, function=16, height=None, slots=72),
    (3, 14): _Layout(code=0, function=16, height=None, slots=80),
}
_WORD = 8
_F_FRAME = 24  # Where a frame object points to its `_PyInterpreterFrame`.
_TAGS = 3  # 3.14 keeps flags in the low bits of a reference, and sets both for a bare integer.

#: 32-bit and free-threaded builds have other headers.
ARE_READABLE = (
    sys.implementation.name == "cpython" and VERSION in _LAYOUTS and object.__basicsize__ == 16
)

_NO_NEXT = {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"}
_NO_NEXT |= {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}


class FrameReader:
    """Reads the frames of one code object, from a hook that they have called."""

    def __init__(self, code: CodeType, instructions: list[dis.Instruction]) -> None:
        self._layout = _LAYOUTS[VERSION]
        shared = set(code.co_cellvars) & set(code.co_varnames) if VERSION >= (3, 11) else ()
        self._locals = code.co_nlocals + len(code.co_cellvars + code.co_freevars) - len(shared)
        self._heights = heights(code, instructions) if self._layout.height is None else {}

    def operands(self, frame: FrameType, count: int) -> list[Any]:
        """The top of the stack, with the topmost last."""
        base = self._base(frame)
        if self._layout.height is None:
            height = self._heights[frame.f_lasti]
        else:
            height = ctypes.c_int.from_address(base + self._layout.height).value
            height -= self._locals if VERSION == (3, 11) else 0
        if not count <= height <= frame.f_code.co_stacksize:
            raise SystemError(f"expected {count} operands, found a stack of {height}")
        top = base + self._layout.slots + _WORD * (self._locals + height)
        return [_object_at(top - _WORD * i) for i in range(count, 0, -1)]

    def cell(self, frame: FrameType, number: int) -> Any:
        """The cell that an instruction names by this number."""
        number += frame.f_code.co_nlocals if VERSION == (3, 10) else 0
        return _object_at(self._base(frame) + self._layout.slots + _WORD * number)

    def function(self, frame: FrameType) -> Any:
        """The function that is running. In 3.10 a frame does not know, and this gives None."""
        offset = self._layout.function
        return None if offset is None else _object_at(self._base(frame) + offset)

    def first_argument(self, frame: FrameType) -> Any:
        code = frame.f_code
        if not code.co_argcount:
            return NULL
        if VERSION == (3, 10) and code.co_varnames[0] in code.co_cellvars:
            return self.cell(frame, code.co_cellvars.index(code.co_varnames[0])).cell_contents
        first = _object_at(self._base(frame) + self._layout.slots)
        return first.cell_contents if code.co_varnames[0] in code.co_cellvars else first

    def _base(self, frame: FrameType) -> int:
        base = id(frame) if VERSION == (3, 10) else _word_at(id(frame) + _F_FRAME)
        if _word_at(base + self._layout.code) & ~_TAGS != id(frame.f_code):
            raise SystemError("this build of Python lays its frames out in an unknown way")
        return base


def functions_of(codes: Iterable[CodeType]) -> list[FunctionType]:
    """For 3.10: every function that has one of these code objects."""
    return [f for f in gc.get_referrers(*codes) if type(f) is FunctionType]


def heights(code: CodeType, instructions: list[dis.Instruction]) -> dict[int, int]:
    """The height of the stack before each instruction, by its offset, as the compiler finds it."""
    places = {instruction.offset: i for i, instruction in enumerate(instructions)}
    handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    pending = [(0, 0), *((places[h.target], h.depth + h.lasti + 1) for h in handlers)]
    found: dict[int, int] = {}
    while pending:
        place, height = pending.pop()
        instruction = instructions[place]
        if instruction.offset in found:
            if found[instruction.offset] != height:
                raise SystemError(f"the stack of {code.co_name} has two heights at one place")
            continue
        found[instruction.offset] = height
        opcode, argument = instruction.opcode, instruction.arg
        if opcode in dis.hasjrel:
            effect = dis.stack_effect(opcode, argument, jump=True)
            if instruction.opname != "END_ASYNC_FOR":  # Its target is only for debuggers.
                pending.append((places[instruction.argval], height + effect))
        if instruction.opname == "RETURN_GENERATOR":  # It resumes with the value that was sent.
            pending.append((place + 1, height + 1))
        elif instruction.opname not in _NO_NEXT:
            pending.append((place + 1, height + dis.stack_effect(opcode, argument, jump=False)))
    return found


def _word_at(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


def _object_at(address: int) -> Any:
    word = _word_at(address)
    if word <= _TAGS or word & _TAGS == _TAGS:
        return NULL
    return ctypes.cast(word & ~_TAGS, ctypes.py_object).value
