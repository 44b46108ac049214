"""A wrapped op under torch.compile: one node in Dynamo's graph, which names the op by a string."""

import threading
from collections.abc import Mapping, Sequence
from types import FunctionType
from typing import Any

import torch

from te_ops._errors import Error
from te_ops._jit.op import Op
from te_ops._torch_internals import (
    ID_MATCH,
    CellVariable,
    cell_contents,
    comptime,
    install_guard,
    local_variable,
    visit_variables,
)
from te_ops.torch._bridge import wrapped
from te_ops.torch._bridge.names import name_of, op_named

#: `comptime` returns nothing, so `_find_name` leaves its result here for `_take_name`.
_found = threading.local()


def call(op: Op, tensors: Sequence[Any], attributes: Mapping[str, Any]) -> Any:
    # A graph cannot hold a function, and a constant cannot depend on a symbolic number.
    fixed = tuple((k, v) for k, v in attributes.items() if not _fits_in_graph(v))
    plain = {k: v for k, v in attributes.items() if _fits_in_graph(v)}
    # Before PyTorch 2.12, an op cannot be an argument under `assume_constant_result`.
    comptime(_find_name)
    if name := _take_name():
        return _node(name, *tensors, **plain)
    # Reading `fixed` here also keeps Dynamo from dropping it before `_find_name` looks.
    return _untraced_call(op, tensors, {**dict(fixed), **plain})


def _fits_in_graph(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(_fits_in_graph(item) for item in value)
    return value is None or type(value) in (bool, int, float, str)


def _find_name(context: Any) -> None:
    """Names the op with its fixed attributes, from `call`'s locals, while Dynamo compiles."""
    variables = [local_variable(context, name) for name in ("op", "fixed")]
    op, fixed = map(_value_of, variables)
    _guard_functions(context, variables)
    try:
        _found.name = name_of(op.bind(**dict(fixed)))
    except Error as error:
        context.graph_break(str(error))


@torch.compiler.assume_constant_result
def _take_name() -> str:
    """What `_find_name` found, or "" after a graph break or if Dynamo has skipped the caller."""
    return vars(_found).pop("name", "")


def _value_of(variable: Any) -> Any:
    """The object that Dynamo's variable stands for. If it is no constant, the graph breaks."""
    if (kind := variable.python_type()) in (list, tuple):
        return kind(map(_value_of, variable.items))
    return variable.guard_as_python_constant()


def _guard_functions(context: Any, variables: list[Any]) -> None:
    """Guards on the identity of each function among the variables.

    Dynamo guards only on a function's code, which closures over different values share.
    """
    seen: dict[int, Any] = {}

    def guard(variable: Any) -> None:
        if isinstance(variable, CellVariable):
            visit_variables(guard, cell_contents(context, variable), seen)
        elif variable.is_realized() and variable.source and variable.python_type() is FunctionType:
            install_guard(variable.source.make_guard(ID_MATCH))

    visit_variables(guard, variables, seen)


@torch.compiler.disable
def _untraced_call(op: Op, tensors: Sequence[Any], attributes: Mapping[str, Any]) -> Any:
    return wrapped.call(op.bind(**attributes), tuple(tensors))


@torch.compiler.allow_in_graph
def _node(name: str, /, *tensors: Any, **attributes: Any) -> Any:
    fixed = {key: _concrete(value) for key, value in attributes.items()}
    return wrapped.call(op_named(name).bind(**fixed), tensors)


def _concrete(value: Any) -> Any:
    """The attribute with each symbolic number fixed at its present value, to be compiled in."""
    if isinstance(value, list | tuple):
        kind = getattr(value, "_make", list if isinstance(value, list) else tuple)
        return kind(map(_concrete, value))
    kinds = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
    return kinds[type(value)](value) if type(value) in kinds else value
