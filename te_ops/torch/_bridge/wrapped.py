"""`wrap`: an op as a PyTorch function."""

import contextlib
import functools
import uuid
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from marshal import dumps
from typing import Any

import torch
from torch import Tensor

from te_ops._errors import BadType, Unsupported, naming
from te_ops._frontend.attribute_values import MARSHAL_VERSION, is_plain
from te_ops._frontend.definition import Definition
from te_ops._frontend.results import flatten, unflatten
from te_ops._jit.op import Op
from te_ops._torch_internals import is_any_autocast_enabled, is_func_transform_active
from te_ops.torch._bridge import autograd
from te_ops.torch._bridge.library import LIBRARY, drop_disabled, restore_disabled
from te_ops.torch._bridge.names import name_of, op_named
from te_ops.torch._core import tensor_checks
from te_ops.torch._core.eager import HALVES

_MAX_BINDINGS = 64
#: A schema has no `*args`, so that of an op with them has this many optional tensors.
_MAX_VARIADIC = 32

_refused_mixes: "weakref.WeakKeyDictionary[Definition, set[Hashable]]" = weakref.WeakKeyDictionary()


def wrap(op: Op) -> Callable[..., Any]:
    """`op` as a torch.library op, with autograd to any order, autocast and torch.compile.

    It takes the op's tensors and attributes, and returns what the op returns.
    """
    if not isinstance(op, Op):
        raise BadType(f"wrap: `op` must be an op, made with @te_ops.op, got {op!r}")
    if torch.compiler.is_dynamo_compiling():
        return lambda *tensors, **attributes: _compiled_call(op, tensors, attributes)
    return Wrapped(op)


class Wrapped(torch.library.CustomOpDef):
    """What `wrap` returns. An eager call avoids the dispatcher, which is slow from Python."""

    def __init__(self, op: Op) -> None:
        # The base's constructor would register an op, which `_opoverload` does only if asked.
        self._op = op
        self._bindings: dict[bytes, Op] = {}
        self.__name__, self.__doc__ = op.__name__, op.__doc__

    def __call__(self, /, *tensors: Any, **attributes: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return _compiled_call(self._op, tensors, attributes)
        return call(self._bound(attributes) if attributes else self._op, tensors)

    def __repr__(self) -> str:
        return f"wrap({self._op!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return wrap, (self._op,)

    def _bound(self, attributes: dict[str, Any]) -> Op:
        try:
            return self._bindings[dumps(attributes, MARSHAL_VERSION)]
        except (KeyError, ValueError):
            op = self._op.bind(**attributes)
        if is_plain([*attributes.values()]):
            if len(self._bindings) >= _MAX_BINDINGS:
                self._bindings = {}
            self._bindings[dumps(attributes, MARSHAL_VERSION)] = op
        return op

    @functools.cached_property
    def _opoverload(self) -> Any:  # type: ignore[override]
        """The op under a schema of its own, for tools such as `torch.library.opcheck`."""
        op, definition = self._op, self._op._definition
        count = _MAX_VARIADIC if definition.variadic else len(definition.tensors)
        required = range(definition.required)
        tensors = [f"Tensor? _{i}{'' if i in required else '=None'}" for i in range(count)]
        attributes = [f"Any? {name}=None" for name in definition.attributes]
        name = f"op_{uuid.uuid4().hex}"

        def composite(*given: Any, **keywords: Any) -> list[Tensor]:
            return drop_disabled(flatten(call(op.bind(**keywords), given)))

        parameters = ", ".join([*tensors, *["*"] * bool(attributes), *attributes])
        LIBRARY.define(f"{name}({parameters}) -> Tensor[]")
        LIBRARY.impl(name, composite, "CompositeImplicitAutograd")
        return getattr(torch.ops.te_ops, name).default


def call(op: Op, tensors: tuple[Any, ...]) -> Any:
    """Calls the op with autograd and autocast. Dynamo traces `dynamo.call` instead."""
    if not (is_any_autocast_enabled() and any(map(_is_half, tensors))):
        return _dispatch(op, tensors)
    # Autocast mixes dtypes that the model's author did not, and the op may not take the mix.
    refused = _refused_mixes.setdefault(op._definition, set())
    mix = (op._key, *(x.dtype if isinstance(x, Tensor) else None for x in tensors))
    if mix not in refused:
        with contextlib.suppress(BadType):
            return _dispatch(op, tensors)
    result = _dispatch(op, tuple(x.float() if _is_half(x) else x for x in tensors))
    refused.add(mix)
    return result


def _is_half(x: object) -> bool:
    return isinstance(x, Tensor) and x.dtype in HALVES


def _dispatch(op: Op, tensors: tuple[Any, ...]) -> Any:
    if is_func_transform_active():
        with naming(op._definition.name):
            raise Unsupported("torch.func transforms are not supported; use torch.autograd")
    if tensor_checks.is_intercepted(tensors, tensor_checks.overrides_anything):
        if any(map(tensor_checks.overrides_functions, tensors)):
            return _overridden_call(op, tensors)
        tensors = tuple(tensor_checks.as_tensors(tensors))
        pair = autograd.pair_for(op, tensors)
        outputs = torch.ops.te_ops.call(name_of(op, pair.guards), tensors)
        return unflatten(pair.form, restore_disabled(outputs, flatten(pair.form)))
    if autograd.needs_grad(tensors):
        pair = autograd.pair_for(op, tensors)
        return unflatten(pair.form, autograd.apply(pair, *tensors))
    return op(*tensors)


def _overridden_call(op: Op, tensors: tuple[Any, ...]) -> Any:
    """Sends the call to a tensor subclass's `__torch_function__`, which makes the outputs."""
    results = []

    def function(*given: Any) -> Any:
        results.append(result := call(op, given))
        # PyTorch's own `__torch_function__` fails on a named tuple.
        return tuple(result) if hasattr(result, "_fields") else result

    function.__name__ = function.__qualname__ = op.__name__
    made = torch.overrides.handle_torch_function(function, tensors, *tensors)
    is_named = results and hasattr(results[0], "_fields") and type(made) is tuple
    return unflatten(results[0], made) if is_named else made


def _compiled_call(op: Op, tensors: Sequence[Any], attributes: Mapping[str, Any]) -> Any:
    from te_ops.torch._bridge import dynamo  # It imports Dynamo, which takes seconds.

    return dynamo.call(op, tensors, attributes)


def _call(name: str, tensors: Sequence[Tensor | None]) -> list[Tensor]:
    op = op_named(name)
    if autograd.needs_grad(tensors):
        # PyTorch may take the backward graph from its disk cache, and never trace it here.
        name_of(autograd.pair_for(op, tensors).pair.backward_op)
    return drop_disabled(autograd.call(op, tuple(tensors)))


# An exported graph holds this op, which has autograd. Compilers see the kernels inside it.
LIBRARY.define("call(str op, Tensor?[] tensors) -> Tensor[]", tags=(torch.Tag.pt2_compliant_tag,))
LIBRARY.impl("call", _call, "CompositeImplicitAutograd")
