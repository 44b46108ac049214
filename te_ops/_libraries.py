"""Loads TVM's parts, each only when it is needed and without its side effects."""

import ctypes
import functools
import importlib
import importlib.util
import sys
import threading
from pathlib import Path
from types import ModuleType

from te_ops._errors import Error

#: The distributions that a kernel is built and run with.
TVM = ("apache-tvm", "apache-tvm-ffi")


@functools.cache
def version(distribution: str) -> str:
    from importlib import metadata

    return metadata.version(distribution)


def import_compiler() -> ModuleType:
    """Import tvm, and take back its exception hook, which ends the user's child processes."""
    hook = sys.excepthook
    try:
        return _import_without_torch("tvm")
    finally:
        sys.excepthook = hook


def import_ffi() -> ModuleType:
    return _import_without_torch("tvm_ffi")


def _import_without_torch(name: str) -> ModuleType:
    """TVM imports PyTorch if it can find it, which takes seconds, but works without."""
    unused = name not in sys.modules and "torch" not in sys.modules
    # Hiding it would fail another thread's import of it.
    if not unused or threading.active_count() > 1:
        return importlib.import_module(name)
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        return importlib.import_module(name)
    finally:
        del sys.modules["torch"]


@functools.cache
def load_library(name: str) -> ctypes.CDLL:
    """Load one of TVM's shared libraries, such as "tvm_runtime", without importing tvm."""
    import_ffi()
    package = importlib.util.find_spec("tvm")
    for folder in (package and package.submodule_search_locations) or ():
        for path in Path(folder, "lib").iterdir():
            if path.stem.removeprefix("lib") == name:
                return ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    raise Error(f"the kernel needs TVM's library {name}, which the installed apache-tvm lacks")
