"""Loads TVM's parts, each only when it is needed and without its side effects."""

import contextlib
import ctypes
import functools
import gc
import importlib
import importlib.util
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from te_ops._errors import Error

#: The distributions that a kernel is built and run with.
TVM = ("apache-tvm", "apache-tvm-ffi")


class LazyModule:
    """A proxy that imports a module when an attribute is first read."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    @functools.cached_property
    def _module(self) -> Any:
        if self.__name__.startswith("tvm."):
            import_compiler()
        return importlib.import_module(self.__name__)

    def __getattr__(self, name: str) -> Any:
        # Tools probe every global for names such as __wrapped__, which is no reason to load it.
        if name.startswith("_"):
            raise AttributeError(f"module {self.__name__!r} has no public attribute {name!r}")
        return getattr(self._module, name)

    def __dir__(self) -> list[str]:
        return dir(self._module)

    def __repr__(self) -> str:
        return f"<module {self.__name__!r}, loaded on first use>"


ml_dtypes = LazyModule("ml_dtypes")


@functools.cache
def version(distribution: str) -> str:
    from importlib import metadata

    return metadata.version(distribution)


def import_compiler() -> ModuleType:
    """Import tvm, and take back its exception hook, which ends the user's child processes."""
    hook = sys.excepthook
    try:
        import_ffi()
        tvm = _import("tvm", without={"torch", "ml_dtypes"})
    finally:
        sys.excepthook = hook
    tensors: Any = sys.modules["tvm.runtime._tensor"]
    tensors.ml_dtypes = tensors.ml_dtypes or ml_dtypes  # for TVM's own `Tensor.numpy`
    return tvm


def import_ffi() -> ModuleType:
    return _import("tvm_ffi", without={"torch", "ml_dtypes"})


def _import(name: str, without: set[str]) -> ModuleType:
    """TVM imports those modules if it can find them, which takes seconds, but works without.

    It still gets any that the process has already imported.
    """
    if name in sys.modules:
        return importlib.import_module(name)
    hider = _Hider(without)
    try:
        # A new list each time, since another thread's import may be walking the old one.
        sys.meta_path = [hider, *sys.meta_path]
        with collector_paused():
            return importlib.import_module(name)
    finally:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not hider]


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For work that makes many lasting objects. The collector would walk the heap many times."""
    collects = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if collects:
            gc.enable()


class _Hider:
    """A finder that hides some modules, from the thread that made it and no other."""

    def __init__(self, names: set[str]) -> None:
        self._names, self._thread = names, threading.get_ident()

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name in self._names and threading.get_ident() == self._thread:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)


def read_symbols() -> None:
    """Do now what TVM does at its first C++ exception, which its import throws and catches.

    It reads the symbols of every loaded library, for a backtrace. With PyTorch's that takes most
    of a second, but here it frees the GIL.
    """
    load_library("tvm_runtime").TVMFFIBacktrace(None, 0, None, 0)


@functools.cache
def load_library(name: str, mode: int = ctypes.RTLD_GLOBAL) -> ctypes.CDLL:
    """Load one of TVM's shared libraries, such as "tvm_runtime", without importing tvm."""
    import_ffi()
    package = importlib.util.find_spec("tvm")
    for folder in (package and package.submodule_search_locations) or ():
        for path in Path(folder, "lib").iterdir():
            if path.stem.removeprefix("lib") == name:
                return ctypes.CDLL(str(path), mode)
    raise Error(f"the kernel needs TVM's library {name}, which the installed apache-tvm lacks")
