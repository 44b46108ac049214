"""The strings that stand for ops in PyTorch's graphs."""

import json
import uuid
from collections.abc import Hashable
from typing import NamedTuple

from te_ops import ops
from te_ops._errors import BadValue, naming
from te_ops._jit.guards.check import NO_GUARDS, Guard, Guards
from te_ops._jit.op import Op
from te_ops.torch._bridge.partition import stable_name


class _Named(NamedTuple):
    op: Op
    #: On its rule, and on the values that its traces have read since it got this name.
    guards: Guards


_names: dict[Hashable, str] = {}
_named: dict[str, _Named] = {}


def name_of(op: Op, guards: Guards = NO_GUARDS) -> str:
    """The string that stands for the op in a graph: "op:digest".

    A catalogue op adds ":attributes", by which another process can find it. Inductor caches by the
    name, so no other op may ever have it, nor this one once it changes.
    `guards` are those of the trace that the caller's graph relies on.
    """
    definition, stable = op._definition, stable_name(op)
    key = definition, op._key, stable
    if key not in _names or not _named[_names[key]].guards.hold():
        name = f"{definition.name}:{(stable or uuid.uuid4().hex)[:32]}"
        if stable and (listed := _from_catalogue(definition.name)):
            name += f":{json.dumps(op._attributes)}" if listed._definition is definition else ""
        rule = Guard("{owner}.rule", definition, None, definition.rule)
        _named[name], _names[key] = _Named(op, Guards({"rule": rule})), name
    name = _names[key]
    _named[name] = _Named(op, _named[name].guards | guards)
    return name


def op_named(name: str) -> Op:
    if name not in _named:
        op_name, _, *attributes = name.split(":", 2)
        if not (attributes and (listed := _from_catalogue(op_name))):
            raise BadValue(
                f"the graph calls the op {op_name}, which another process traced. Only catalogue "
                "ops go from one process to another; trace the graph in this one"
            )
        _named[name] = _Named(listed.bind(**json.loads(attributes[0])), NO_GUARDS)
    return _named[name].op


def op_as_traced(name: str) -> Op:
    """`op_named`, but it raises if the op has changed: a compiled graph cannot adapt to that."""
    op = op_named(name)
    if not _named[name].guards.hold():
        with naming(op._definition.name):
            raise BadValue(
                "its rule or a value that it reads has changed since the graph was compiled; "
                "call torch.compiler.reset(), or pass the value as a tensor"
            )
    return op


def _from_catalogue(name: str) -> Op | None:
    return getattr(ops, name) if name in ops.__all__ else None
