"""Registers the scalar markers as TVM intrinsics, so that TVM too can build a graph with them."""

from collections.abc import Callable
from typing import Any

from tvm import ir, tirx
from tvm.tirx.op import register_intrin_lowering

from te_ops._frontend import markers, philox
from te_ops._spec import is_float


def mark(marker: str, value: Any, *others: Any, dtype: str | None = None) -> Any:
    return ir.Call(_name(marker), [value, *others], ret_ty=dtype or value.ty)


def unmark(call: Any) -> Any:
    """The value behind a marker. Any other call stays as it is."""
    return call.args[0] if call.op.name in _NAMES else call


def _name(marker: str) -> str:
    return f"tirx.{marker}"


def _register(name: str, lowering: Callable[[Any], Any]) -> None:
    """Add the pure scalar function `tirx.<name>`. `lowering` rewrites its calls for stock TVM."""
    ir.register_op_attr(_name(name), "TCallEffectKind", tirx.CallEffectKind.Pure.value)
    ir.register_op_attr(_name(name), "TVectorizable", True)
    ir.register_op_attr(_name(name), "TScriptPrinterName", name)
    register_intrin_lowering(_name(name), "default", f=lowering)


def _fence(call: Any) -> Any:
    value = call.args[0]
    if not is_float(str(value.ty)):
        return value
    return tirx.call_llvm_pure_intrin(value.ty, "llvm.arithmetic.fence", value)


_MARKERS = (markers.EXACT, markers.STOP_GRADIENT, markers.WITH_SLOPE_OF, markers.ROOT_OF_EXTENT)
_NAMES = tuple(map(_name, _MARKERS))

for _marker in _MARKERS:
    _register(_marker, unmark)
register_intrin_lowering(_name(markers.EXACT), "llvm", f=_fence)
_register(markers.RANDOM, philox.lower)
