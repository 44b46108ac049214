"""Which modules a trace follows and which it skips, like Dynamo's trace rules."""

import enum
import functools
import os
import sys
from types import FrameType
from typing import Any


class Kind(enum.Enum):
    """How the code of a module is treated."""

    #: Followed instruction by instruction. This includes most installed packages.
    USER = enum.auto()
    #: Followed where followed code calls it. Its own functions and classes count as constants.
    LIBRARY = enum.auto()
    #: Not followed: a result depends on the arguments alone. What it calls back is followed.
    SKIPPED = enum.auto()
    #: Not followed, nor is anything that it calls: logging and imports cannot affect the graph.
    IGNORED = enum.auto()


_SKIPPED = {"te_ops", "tvm", "tvm_ffi", "numpy", "ml_dtypes"}
_SKIPPED_STANDARD = {"abc", "enum", "inspect", "math", "re", "typing"}
_IGNORED = {"importlib", "_frozen_importlib", "_frozen_importlib_external", "linecache", "pdb"}
_IGNORED |= {"traceback", "logging", "warnings", "_warnings", "_py_warnings", "pprint", "bdb"}
#: OmegaConf's parser keeps state between calls, none of which changes what it returns.
_PARSERS = ("antlr4", "omegaconf.vendor.antlr4", "omegaconf.grammar.", "omegaconf.grammar_parser")
_IMMUTABLE_TYPE = 1 << 8
_STANDARD_FOLDER = os.path.dirname(os.__file__)


@functools.lru_cache(maxsize=4096)
def kind_of_module(name: Any) -> Kind:
    package = str(name).partition(".")[0]
    if package in _SKIPPED or str(name).startswith(_PARSERS):
        return Kind.SKIPPED
    if package == "torch":
        return Kind.LIBRARY
    # A user's module may have the name of one in the standard library.
    file = getattr(sys.modules.get(package), "__file__", None) or _STANDARD_FOLDER
    if package not in sys.stdlib_module_names or not file.startswith(_STANDARD_FOLDER):
        return Kind.USER
    if package in _IGNORED:
        return Kind.IGNORED
    return Kind.SKIPPED if package in _SKIPPED_STANDARD else Kind.LIBRARY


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
