"""The callable op."""

import functools
import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from marshal import dumps
from typing import Any, overload

from te_ops._errors import BadType, naming
from te_ops._frontend import attribute_values
from te_ops._frontend.attribute_values import MARSHAL_VERSION
from te_ops._frontend.definition import Definition, star_hint
from te_ops._jit import dynamic, memory_cache
from te_ops._jit.dynamic_kernel import GrowingKernel
from te_ops._jit.kernel import Kernel
from te_ops._jit.request import Request
from te_ops._runtime import arguments, arrays, devices, dynamo
from te_ops._runtime.arrays import Array
from te_ops._spec import Spec, is_number, number_dtype, symbols_of
from te_ops._torch_internals import DYNAMO_MODULE

_OMITTED: Any = object()


class Op:
    """A TE/TOPI function that runs on arrays, and composes on TE tensors. Made by `te_ops.op`."""

    def __init__(self, definition: Definition, attributes: Mapping[str, Any] | None = None) -> None:
        functools.update_wrapper(self, definition.function, updated=())
        self.__name__ = definition.name
        self._definition = definition
        self._attributes = dict(attributes or {})
        self._key = attribute_values.key(self._attributes)
        self._memory = memory_cache.of(definition)

    def __call__(self, /, *tensors: Any, out: Any = None, **attributes: Any) -> Any:
        """Run on arrays, compiling first if need be. On TE tensors, return TE tensors."""
        if DYNAMO_MODULE in sys.modules and dynamo.is_tracing():  # The first test saves a call.
            return dynamo.untraced(self.__call__)(*tensors, out=out, **attributes)
        try:
            first = tensors[0] if tensors else None
            key = (
                self._key,
                dumps(attributes, MARSHAL_VERSION) if attributes else None,
                getattr(first, "shape", None),
                getattr(first, "dtype", None),
            )
            fast_paths = self._memory.fast_paths.get(key, ())
        except Exception:  # An odd attribute or tensor, which the general call will look at.
            key, fast_paths = None, ()
        for hold, fast_path in fast_paths:
            if (not hold or hold()) and (result := fast_path(tensors, out)) is not None:
                return result
        with naming(self._definition.name):
            if any(map(_is_symbolic, tensors)):
                return self._compose(tensors, out, attributes)
            if not attribute_values.is_plain([*attributes.values()]):
                return self.bind(**attributes)(*tensors, out=out)
            return self._run(tensors, out, attributes, key)

    def bind(self, /, **attributes: Any) -> "Op":
        """This op with some attributes fixed."""
        with naming(self._definition.name):
            return Op(self._definition, self._with(attributes))

    def compile(self, *inputs: Any, target: Any = None) -> Kernel:
        """A kernel for these Specs, or for arrays like these examples and on their device."""
        with naming(self._definition.name):
            examples = [x.detach() if arrays.is_torch(x) else x for x in inputs]
            read = self._read(self._definition.complete_tensors(examples), Spec)
            specs = tuple(x.spec if isinstance(x, Array) else x for x in read)
            device = arrays.device_of([x for x in read if isinstance(x, Array)])
            parsed = (
                devices.target_at(device)
                if target is None
                else devices.parse_target(target, device)
            )
            request = Request(self._definition, specs, self._attributes, parsed)
            if symbols_of(specs):
                return GrowingKernel(request)
            found = memory_cache.find(request)
            kernel = Kernel(found.executable(), found.guards, found.recompile)
            if memory_cache.is_recording():
                kernel._recorded = request
            return kernel

    def bprop(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        """Register `rule(*inputs, out, dout, **attributes)`, which returns a gradient per input."""
        if not callable(rule):
            with naming(self._definition.name):
                raise BadType(f"a bprop must be a function, got {type(rule).__name__}")
        memory_cache.set_rule(self._definition, rule)
        return rule

    def __repr__(self) -> str:
        bound = f" with {attribute_values.describe(self._attributes)}" if self._attributes else ""
        return f"<te_ops.Op {self._definition.name}{bound}>"

    def __deepcopy__(self, memo: Any) -> "Op":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Go to another process by name, as a function does."""
        function = self._definition.function
        if remake := getattr(function, "remake", None):  # vjp or grad made it
            return remake, (self._attributes,)
        module, name = function.__module__, getattr(function, "__qualname__", "")
        named = getattr(sys.modules.get(module), name, None)
        is_this_op = getattr(named, "_definition", None) is self._definition
        if not (is_this_op or named is function):
            raise BadType(f"{self!r} is not defined at the top of a module, so it has no name")
        if is_this_op or self._definition.dynamic is None:
            return _import_op, (module, name, self._attributes)
        return _import_op, (module, name, self._attributes, self._definition.dynamic)

    def _with(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        self._definition.check_attribute_names(attributes)
        return self._attributes | attribute_values.normalise_all(attributes)

    def _compose(self, tensors: Sequence[Any], out: Any, attributes: Mapping[str, Any]) -> Any:
        from te_ops._frontend.tape import apply

        if out is not None:
            raise BadType("`out` is for arrays; on TE tensors, use what the op returns")
        complete = self._definition.complete_attributes(self._with(attributes))
        return apply(self._definition, self._definition.complete_tensors(tensors), complete)

    def _run(
        self, tensors: Sequence[Any], out: Any, attributes: Mapping[str, Any], key: Any
    ) -> Any:
        attributes = self._with(attributes)
        inputs = self._read(self._definition.complete_tensors(tensors))
        specs = tuple(array and array.spec for array in inputs)
        place = arrays.device_of(inputs)
        request = Request(self._definition, specs, attributes, devices.target_at(place))
        executable, guards = dynamic.find(request)
        given = arguments.read_out(executable.signature, out, self._definition.unversioned)
        result = executable.run(inputs, given)
        make_fast_path = devices.at(place).fast_path
        if key and (fast_path := make_fast_path(executable, len(tensors), inputs, given)):
            self._memory.add_fast_path(key, fast_path, guards)
        return result

    def _read(self, values: Sequence[Any], *also: type) -> list[Any]:
        """An Array for each value, but for None and instances of `also`, which stay as they are."""
        names = self._definition.tensor_names(len(values))
        arrays.check_devices(names, values)
        inputs = list(values)
        for i, (name, value) in enumerate(zip(names, values, strict=True)):
            if arrays.is_array(value):
                inputs[i] = arguments.read(name, value)
            elif not (value is None or is_number(value) or isinstance(value, also)):
                raise BadType(
                    f"`{name}` must be an array or a number, got {type(value).__name__}; "
                    + ("pass a Spec to `compile`" if isinstance(value, Spec) else star_hint(name))
                )
        specs = [x.spec if isinstance(x, Array) else x for x in inputs]
        wide = any(isinstance(spec, Spec) and spec.dtype == "float64" for spec in specs)
        for i, value in enumerate(values):
            if is_number(value):
                dtype = number_dtype(value, beside_float64=wide)
                inputs[i] = arrays.read_number(names[i], value, dtype)
        return inputs


@overload
def op(function: Callable[..., Any], *, dynamic: bool | None = None) -> Op: ...
@overload
def op(*, dynamic: bool | None = None) -> Callable[[Callable[..., Any]], Op]: ...
def op(function: Any = _OMITTED, *, dynamic: bool | None = None) -> Any:
    """Make an op of a TE/TOPI function: tensors are positional, attributes keyword-only.

    An axis on which direct calls meet a third size gets one kernel for any size. With
    `dynamic=True` all axes do, from the first call. With False, each shape has its own kernel.
    """
    if not (dynamic is None or isinstance(dynamic, bool)):
        raise BadType(f"op: `dynamic` must be True, False or None, got {dynamic!r}")
    if function is _OMITTED:
        return functools.partial(op, dynamic=dynamic)
    return Op(Definition(function, dynamic=dynamic))


def _is_symbolic(value: Any) -> bool:
    """A TE tensor, an element of one, or a scalar expression."""
    symbolic = ("tvm.te.", "tvm.tirx.", "tvm.ir.")
    return any(kind.__module__.startswith(symbolic) for kind in type(value).__mro__[:2])


def _import_op(
    module: str, name: str, attributes: Mapping[str, Any], dynamic: bool | None = None
) -> Op:
    named = getattr(importlib.import_module(module), name)
    is_this_op = isinstance(named, Op) and dynamic is None
    return (named if is_this_op else op(named, dynamic=dynamic)).bind(**attributes)
