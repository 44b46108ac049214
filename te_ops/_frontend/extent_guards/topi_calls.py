"""Keeps run-time extents from any TOPI function that is not known to be right for all of them.

TOPI branches silently on whether an extent is constant. So a call fixes the extents of all its
arguments, unless `topi_rules.py` has a rule for the function.
"""

import functools
import inspect
import operator
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import tvm_ffi
from tvm import topi

from te_ops._frontend.extent_guards.topi_rules import RULES, Rule, with_fixed_extents
from te_ops._frontend.extents import are_open
from te_ops._frontend.scope import is_tracing
from te_ops._frontend.topi_repairs.routing import Stock, exchange

#: These modules take no tensors and no extents.
_ON_NUMBERS = ("tvm.topi.testing", "tvm.topi.tag", "tvm.topi.nn.winograd_util")
#: Whether a listed function is running. Its rule has vouched for the native ones that it calls.
_is_vouched_for: ContextVar[bool] = ContextVar("is_vouched_for", default=False)


def _guard_all() -> None:
    """Each function object stays, so that names imported earlier get the guard too."""
    rules = {operator.attrgetter(name)(topi): rule for name, rule in RULES.items()}
    for module in _modules():
        for name, function in list(vars(module).items()):
            if isinstance(function, tvm_ffi.Function) and ".cpp" in module.__name__:
                _guard_native(function, f"{module.__name__.removeprefix('tvm.')}.{name}")
            elif _is_public_in(module, name, function):
                guard = functools.partial(_call, _name(module, name), rules.get(function))
                exchange(function, guard)


def _modules() -> Iterator[ModuleType]:
    for name, module in list(sys.modules.items()):
        if name.startswith("tvm.topi.") and not name.startswith(_ON_NUMBERS):
            yield module


def _is_public_in(module: ModuleType, name: str, value: Any) -> bool:
    return inspect.isfunction(value) and value.__module__ == module.__name__ and name[0] != "_"


def _name(module: ModuleType, name: str) -> str:
    package = module.__package__ if module is not topi.utils else module.__name__
    return f"{str(package).removeprefix('tvm.')}.{name}"


def _call(name: str, rule: Rule | None, stock: Stock, args: Any, kwargs: Any) -> Any:
    if not (is_tracing() and are_open()):
        return stock(*args, **kwargs)
    fix = functools.partial(with_fixed_extents, reason=f"{name} needs its value")
    if rule is None:
        return stock(*fix(args), **{key: fix(value) for key, value in kwargs.items()})
    bound = inspect.signature(stock).bind(*args, **kwargs)
    bound.apply_defaults()
    token = _is_vouched_for.set(True)
    try:
        return rule(stock, fix, *bound.args)
    finally:
        _is_vouched_for.reset(token)


def _guard_native(function: Any, name: str) -> None:
    """A native function has no code to exchange, but its object can be given another handle."""
    stock: Callable[..., Any] = tvm_ffi.convert(lambda: None)
    stock.__move_handle_from__(function)  # type: ignore[attr-defined]

    def guarded(*args: Any) -> Any:
        return stock(*args) if _is_vouched_for.get() else _call(name, None, stock, args, {})

    function.__move_handle_from__(tvm_ffi.convert(guarded))


_guard_all()
