"""Whose code a module is, which decides how closely a trace follows it."""

import enum
import functools
import os
import sys
from types import FrameType
from typing import Any


class Kind(enum.Enum):
    #: Followed instruction by instruction. This includes most installed packages.
    USER = enum.auto()
    #: Followed where followed code calls it. Its own functions and classes count as constants.
    LIBRARY = enum.auto()
    #: Not followed: a result depends on the arguments alone. What it calls back is followed.
    SEALED = enum.auto()
    #: Neither it nor what it calls has a say in the graph.
    MUTE = enum.auto()


_SEALED = {"te_ops", "tvm", "tvm_ffi", "numpy", "ml_dtypes"}
_SEALED_STANDARD = {"abc", "enum", "inspect", "math", "re", "typing"}
_MUTE = {"importlib", "_frozen_importlib", "_frozen_importlib_external", "linecache", "traceback"}
_MUTE |= {"logging", "warnings", "_warnings", "_py_warnings", "pprint", "pdb", "bdb"}
#: OmegaConf's parser keeps state between calls, none of which changes what it returns.
_PARSERS = ("antlr4", "omegaconf.vendor.antlr4", "omegaconf.grammar.", "omegaconf.grammar_parser")
_IMMUTABLE_TYPE = 1 << 8
_STANDARD_FOLDER = os.path.dirname(os.__file__)


@functools.lru_cache(maxsize=4096)
def kind_of_module(name: Any) -> Kind:
    package = str(name).partition(".")[0]
    if package in _SEALED or str(name).startswith(_PARSERS):
        return Kind.SEALED
    if package == "torch":
        return Kind.LIBRARY
    # A user's module may have the name of one in the standard library.
    file = getattr(sys.modules.get(package), "__file__", None) or _STANDARD_FOLDER
    if package not in sys.stdlib_module_names or not file.startswith(_STANDARD_FOLDER):
        return Kind.USER
    if package in _MUTE:
        return Kind.MUTE
    return Kind.SEALED if package in _SEALED_STANDARD else Kind.LIBRARY


def kind_of_frame(frame: FrameType) -> Kind:
    return kind_of_module(frame.f_globals.get("__name__"))


def kind_of_class(kind: type) -> Kind:
    module = kind.__module__
    if not isinstance(module, str):
        return Kind.USER
    if module in sys.stdlib_module_names and not is_immutable(kind):
        # A class from `make_dataclass`, `type` or `exec` may name the module that made it.
        name = kind.__qualname__.partition(".")[0]
        if name not in getattr(sys.modules.get(module), "__dict__", ()):
            return Kind.USER
    return kind_of_module(module)


def is_immutable(kind: type) -> bool:
    return bool(kind.__flags__ & _IMMUTABLE_TYPE)
