"""TVM's `te`, `tirx` and `topi`, imported on first use so that cached kernels run without them."""

import functools
import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["te", "tirx", "topi"]


class _LazyModule:
    """A proxy that imports one of TVM's modules when an attribute is first read."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    @functools.cached_property
    def _module(self) -> Any:
        from te_ops._libraries import import_compiler

        import_compiler()
        return importlib.import_module(self.__name__)

    def __getattr__(self, name: str) -> Any:
        # Tools probe every global for names such as __wrapped__, which is no reason to load TVM.
        if name.startswith("_"):
            raise AttributeError(f"module {self.__name__!r} has no public attribute {name!r}")
        return getattr(self._module, name)

    def __dir__(self) -> list[str]:
        return dir(self._module)

    def __repr__(self) -> str:
        return f"<module {self.__name__!r}, loaded on first use>"


if TYPE_CHECKING:
    from tvm import te, tirx, topi
else:
    te = _LazyModule("tvm.te")
    tirx = _LazyModule("tvm.tirx")
    topi = _LazyModule("tvm.topi")
