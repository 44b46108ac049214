"""Fixes the extents that an op gives to TVM's analyser, or compares by their structure."""

import inspect
import sys
from typing import Any

import tvm_ffi
from tvm import ir, sym

from te_ops._frontend.extents import are_open, disguised, fix_within
from te_ops._frontend.scope import is_op_code, is_tracing
from te_ops._frontend.topi_repairs.routing import Stock, exchange


def _inspect(stock: Stock, args: Any, kwargs: Any) -> Any:
    if is_tracing() and are_open() and is_op_code(sys._getframe(2)):
        fix_within([*args, *kwargs.values()], f"the op gives it to TVM's {stock.__qualname__}")
    return stock(*args, **kwargs)


def _as_op_code_sees_it(stock: Stock, args: Any, kwargs: Any) -> Any:
    if is_tracing() and is_op_code(sys._getframe(2)):
        args = map(disguised, args)
    return stock(*args, **kwargs)


exchange(ir.is_prim_var, _as_op_code_sees_it)
for _function in (
    *(f for name, f in vars(sym.Analyzer).items() if inspect.isfunction(f) and name[0] != "_"),
    ir.prim.expr_deep_equal,
    tvm_ffi.structural_equal,
    tvm_ffi.structural_hash,
):
    exchange(_function, _inspect)
