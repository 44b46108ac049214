"""Sends a call of a TOPI function to its repair inside a trace, and to TVM's own code outside.

`from tvm.topi.nn import softmax` may have run long before, so replacing the module's attribute is
not enough. The function object stays, and its code is exchanged.
"""

import functools
import inspect
import operator
import traceback
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

import tvm
from tvm import topi

from te_ops._errors import Error
from te_ops._frontend.scope import is_tracing

Stock = Callable[..., Any]
Repair = TypeVar("Repair", bound=Callable[..., Any])


def repairs(*names: str) -> Callable[[Repair], Repair]:
    """Register a repair. It gets TVM's own function, then every argument by position."""

    def install(repair: Repair) -> Repair:
        for name in names:
            route = functools.partial(_route, f"topi.{name}", repair)
            exchange(operator.attrgetter(name)(topi), route)
        return repair

    return install


def culprit(error: BaseException) -> str | None:
    """The TOPI function that the op called, if the error arose in one."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_name == _route.__name__ and frame.f_globals is globals():
            return str(frame.f_locals["name"])
        module, name = str(frame.f_globals.get("__name__")), frame.f_code.co_name
        for package in ("topi.nn", "topi.image", "topi.vision", "topi"):
            is_public = hasattr(operator.attrgetter(package)(tvm), name)
            if module.startswith(f"tvm.{package}.") and is_public:
                return f"{package}.{name}"
    return None


def exchange(function: Any, route: Callable[[Stock, Any, Any], Any]) -> None:
    """From now on the function calls `route`, with its former self and both kinds of argument."""
    stock = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    functools.update_wrapper(stock, function)
    del stock.__wrapped__  # type: ignore[attr-defined]
    stock.__kwdefaults__ = function.__kwdefaults__
    stock.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    function.__kwdefaults__ = {"_route": functools.partial(route, stock)}
    function.__wrapped__ = getattr(function, "__wrapped__", stock)
    function.__code__ = (_in_tag_scope(None, None) if function.__closure__ else _plain).__code__


def _route(name: str, repair: Callable[..., Any], stock: Stock, args: Any, kwargs: Any) -> Any:
    if not is_tracing():
        return stock(*args, **kwargs)
    bound = inspect.signature(stock).bind(*args, **kwargs)
    bound.apply_defaults()
    try:
        return repair(stock, *bound.args)
    except Error as error:
        error.args = (f"{name}: {error.args[0]}",)
        raise


def _plain(*args: Any, _route: Any, **kwargs: Any) -> Any:
    return _route(args, kwargs)


def _in_tag_scope(function: Any, scope: Any) -> Any:
    """New code must have as many free variables as the old, and `te.tag_scope` leaves two."""

    def tagged(*args: Any, _route: Any, **kwargs: Any) -> Any:
        _ = function, scope
        return _route(args, kwargs)

    return tagged
