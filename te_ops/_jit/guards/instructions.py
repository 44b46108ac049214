"""What each instruction of Python 3.10 to 3.14 reads and writes."""

import dis
import enum
import itertools
from types import CodeType
from typing import NamedTuple

from te_ops._jit.guards.frames import VERSION, FrameReader


class Action(enum.Enum):
    GLOBAL = enum.auto()
    NAME = enum.auto()
    CELL = enum.auto()
    ATTRIBUTE = enum.auto()
    SUPER = enum.auto()
    ITEM = enum.auto()
    SET_GLOBAL = enum.auto()
    SET_CELL = enum.auto()
    SET_ATTRIBUTE = enum.auto()
    SET_ITEM = enum.auto()
    MEMBERSHIP = enum.auto()
    TRUTH = enum.auto()
    #: Hands on the items of its operands.
    ITERATE = enum.auto()
    #: May look at all that its operands hold.
    COMPUTE = enum.auto()
    IN_PLACE = enum.auto()
    MATCH = enum.auto()
    CALL = enum.auto()
    CALL_UNPACKED = enum.auto()
    RETURN = enum.auto()


class Effect(NamedTuple):
    """What one instruction reads or writes, and where its operands are."""

    action: Action
    #: How many operands there are, and how many of the topmost are of no interest.
    operands: int
    skipped: int
    #: The instruction's argument, raw and resolved.
    number: int
    name: str
    #: False for a call whose result is dropped, and for the load in `count += 1`.
    is_used: bool
    #: The names of the last arguments of a call.
    keywords: tuple[str, ...]


_TABLE = {
    (Action.GLOBAL, 0): "LOAD_GLOBAL LOAD_FROM_DICT_OR_GLOBALS",
    (Action.NAME, 0): "LOAD_NAME",
    (Action.CELL, 0): "LOAD_DEREF LOAD_CLASSDEREF LOAD_FROM_DICT_OR_DEREF",
    (Action.ATTRIBUTE, 1): "LOAD_ATTR LOAD_METHOD IMPORT_FROM",
    (Action.SUPER, 2): "LOAD_SUPER_ATTR",
    (Action.ITEM, 2): "BINARY_SUBSCR",
    (Action.SET_GLOBAL, 0): "STORE_GLOBAL DELETE_GLOBAL",
    (Action.SET_CELL, 0): "STORE_DEREF DELETE_DEREF",
    (Action.SET_ATTRIBUTE, 1): "STORE_ATTR DELETE_ATTR",
    (Action.SET_ITEM, 3): "STORE_SUBSCR",
    (Action.SET_ITEM, 2): "DELETE_SUBSCR",
    (Action.MEMBERSHIP, 2): "CONTAINS_OP",
    (Action.TRUTH, 1): "TO_BOOL UNARY_NOT",
    (Action.ITERATE, 1): "GET_ITER GET_YIELD_FROM_ITER UNPACK_SEQUENCE UNPACK_EX GET_LEN "
    "LIST_EXTEND SET_UPDATE DICT_UPDATE DICT_MERGE",
    (Action.ITERATE, 2): "MATCH_KEYS",
    (Action.ITERATE, 3): "BINARY_SLICE",
    (Action.COMPUTE, 1): "UNARY_NEGATIVE UNARY_POSITIVE UNARY_INVERT FORMAT_SIMPLE CONVERT_VALUE",
    (Action.COMPUTE, 2): "COMPARE_OP FORMAT_WITH_SPEC BUILD_SLICE",
    (Action.COMPUTE, 4): "STORE_SLICE",
    (Action.MATCH, 3): "MATCH_CLASS",
    (Action.RETURN, 1): "RETURN_VALUE YIELD_VALUE",
}
_ACTIONS = {name: row for row, names in _TABLE.items() for name in names.split()}

#: The operands of a call beside its arguments: the callee, a place for `self`, the keywords' names.
#: 3.11 has a call's operands in place at PRECALL.
_CALLS = {"CALL_FUNCTION": (1, 0), "CALL_FUNCTION_KW": (1, 1), "CALL_METHOD": (2, 0)}
_CALLS |= {"PRECALL" if VERSION == (3, 11) else "CALL": (2, 0), "CALL_KW": (2, 1)}

_BUILDS = {"BUILD_LIST", "BUILD_SET", "BUILD_MAP", "BUILD_CONST_KEY_MAP"}


class DecodedCode:
    """The effects of a code object's instructions, by offset, and the reader of its frames."""

    def __init__(self, code: CodeType) -> None:
        self.code = code
        every = list(dis.get_instructions(code))
        self.reader = FrameReader(code, every)
        self.effects: dict[int, Effect] = {}
        #: The offsets at which a list, dict or set has just been made.
        self.allocations = {
            after.offset
            for before, after in itertools.pairwise(every)
            if before.opname in _BUILDS and not after.is_jump_target
        }
        real = [i for i in every if i.opname != "EXTENDED_ARG"]
        for place, instruction in enumerate(real):
            previous = real[place - 1]
            has_keywords = instruction.opname.endswith("_KW") or previous.opname == "KW_NAMES"
            keywords = code.co_consts[previous.arg or 0] if has_keywords else ()
            if effect := _effect(instruction, keywords, real[place + 1 : place + 3]):
                self.effects[instruction.offset] = effect
        # Before 3.12, an instruction with a long argument is reported at its prefix.
        for instruction in reversed(every if VERSION < (3, 12) else []):
            if instruction.opname == "EXTENDED_ARG" and instruction.offset + 2 in self.effects:
                self.effects[instruction.offset] = self.effects[instruction.offset + 2]


def _effect(
    instruction: dis.Instruction, keywords: tuple[str, ...], following: list[dis.Instruction]
) -> Effect | None:
    name, number, skipped = instruction.opname, instruction.arg or 0, 0
    if name in _CALLS:
        before, skipped = _CALLS[name]
        action, operands = Action.CALL, before + number + skipped
    elif name == "CALL_FUNCTION_EX":
        has_keywords = VERSION >= (3, 14) or bool(number & 1)
        action, operands = Action.CALL_UNPACKED, 2 + (VERSION >= (3, 11)) + has_keywords
    elif name in _ACTIONS:
        action, operands = _ACTIONS[name]
    elif name.startswith(("BINARY_", "INPLACE_")):
        action, operands = Action.IN_PLACE if _is_in_place(instruction) else Action.COMPUTE, 2
        action = Action.ITEM if instruction.argrepr == "[]" else action
    elif name == "FORMAT_VALUE":
        action, operands = Action.COMPUTE, 1 + bool(number & 4)
    elif "IF_TRUE" in name or "IF_FALSE" in name:
        action, operands = Action.TRUTH, 1
    elif instruction.argrepr == "INTRINSIC_UNARY_POSITIVE":
        action, operands = Action.COMPUTE, 1
    else:
        return None
    if action in (Action.CALL, Action.CALL_UNPACKED):
        is_used = following[name == "PRECALL"].opname != "POP_TOP"
    else:
        is_used = not _adds_a_constant(following)
    return Effect(action, operands, skipped, number, instruction.argval, is_used, keywords)


def _is_in_place(instruction: dis.Instruction) -> bool:
    is_binary = instruction.opname == "BINARY_OP"
    return instruction.opname.startswith("INPLACE_") or (is_binary and "=" in instruction.argrepr)


def _adds_a_constant(following: list[dis.Instruction]) -> bool:
    is_constant = len(following) > 1 and following[0].opname in ("LOAD_CONST", "LOAD_SMALL_INT")
    return is_constant and _is_in_place(following[1])
