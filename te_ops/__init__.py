"""A tensor-expression kernel compiler on Apache TVM."""

import importlib
from typing import TYPE_CHECKING, Any

from te_ops import _old_modules
from te_ops._errors import Error
from te_ops._jit.kernel import Kernel, load
from te_ops._jit.op import Op, op
from te_ops._spec import Spec
from te_ops._version import VERSION as __version__

if TYPE_CHECKING:
    from te_ops import lang, ops, testing
    from te_ops._jit.gradient import grad, vjp
    from te_ops._tuning.tune import tune

__all__ = [
    "Error",
    "Kernel",
    "Op",
    "Spec",
    "__version__",
    "grad",
    "lang",
    "load",
    "op",
    "ops",
    "testing",
    "tune",
    "vjp",
]

_MODULE_OF = {"grad": "_jit.gradient", "vjp": "_jit.gradient", "tune": "_tuning.tune"}

_old_modules.install()


def __getattr__(name: str) -> Any:
    """Load the larger parts on first use."""
    if name in ("lang", "ops", "testing"):
        return importlib.import_module(f"{__name__}.{name}")
    if name in _MODULE_OF:
        globals()[name] = getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
        return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
