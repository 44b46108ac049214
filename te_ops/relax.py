"""Calls te-ops' kernels from a Relax program. TVM links their code, and does not lower it."""

from collections.abc import Mapping, Sequence
from typing import Any

import tvm
from tvm import relax

from te_ops._codegen.cpu.objects import llvm_module
from te_ops._codegen.cpu.packed import packed_function
from te_ops._errors import BadType, BadValue, Unsupported, naming
from te_ops._jit.kernel import Kernel, refuse_attributes
from te_ops._jit.op import Op
from te_ops._runtime import arrays
from te_ops._spec import Spec, is_c_order, is_number, memory_shape

__all__ = ["call", "link"]

#: The attribute in which a callee carries its code until `link`, so that a module can be saved.
_CODE = "te_ops.llvm"
#: The attribute in which a module lists the kernels that are among its `external_mods`.
_LINKED = "te_ops.linked"


def call(function: Op | Kernel, /, *tensors: Any, **attributes: Any) -> Any:
    """The Relax expression that runs a kernel, or an op compiled for this CPU, on Relax tensors.

    Several outputs come as a tuple. The finished module needs `link` before it is compiled.
    """
    kernel = _kernel_of(function, tensors, attributes)
    signature, artifact = kernel._signature, kernel._executable.artifact
    with naming(signature.op):
        if artifact.requirements.device != "cpu":
            raise Unsupported("Relax can call only kernels for the CPU, and this one is for CUDA")
        name, code = packed_function(artifact)
        values = kernel._complete(tensors)
        inputs = zip(signature.input_names, values, signature.inputs, strict=True)
        arguments = [_argument(name, value, spec) for name, value, spec in inputs if spec]
    types = [relax.TensorType(memory_shape(s), s.dtype) for s in signature.outputs if s]
    result = relax.call_dps_packed(relax.ExternFunc(name).with_attr(_CODE, code), arguments, types)
    if signature.result == "array" or len(types) == len(signature.outputs) > 1:
        return result
    outputs = iter([result] if len(types) == 1 else [result[i] for i in range(len(types))])
    return relax.Tuple([next(outputs) if s else relax.op.null_value() for s in signature.outputs])


def link(module: Any) -> Any:
    """A copy of the IRModule that has the code of its te-ops kernels among its `external_mods`."""
    if not isinstance(module, tvm.IRModule):
        raise BadType(f"link: `module` must be an IRModule, got {type(module).__name__}")
    callees = {}

    def collect(node: Any) -> None:
        if isinstance(node, relax.ExternFunc) and _CODE in node.attrs:
            callees[node.global_symbol] = node.attrs[_CODE]

    for function in module.functions.values():
        if isinstance(function, relax.Function):
            relax.analysis.post_order_visit(function, collect)
    linked = [*module.attrs.get(_LINKED, ())]
    new = [name for name in callees if name not in linked]
    libraries = [*module.attrs.get("external_mods", ()), *(llvm_module(callees[n]) for n in new)]
    return module.with_attr("external_mods", libraries).with_attr(_LINKED, linked + new)


def _kernel_of(function: Any, tensors: Sequence[Any], attributes: Mapping[str, Any]) -> Kernel:
    if isinstance(function, Kernel):
        with naming(function._signature.op):
            refuse_attributes(attributes)
        return function
    if not isinstance(function, Op):
        raise BadType(f"call: expected an op or a kernel, got {type(function).__name__}")
    with naming(function.__name__):
        values = function._definition.complete_tensors(tensors)
        inputs = [
            value if value is None or is_number(value) else _spec_of(name, value)
            for name, value in zip(
                function._definition.tensor_names(len(values)), values, strict=True
            )
        ]
    return function.bind(**attributes).compile(*inputs, target="cpu")


def _argument(name: str, value: Any, spec: Spec) -> Any:
    if is_number(value):
        value = relax.const(arrays.read_number(name, value, spec.dtype).view, spec.dtype)
    found, shape = _spec_of(name, value), memory_shape(spec)
    if found.dtype != spec.dtype:
        raise BadType(f"`{name}` must have dtype {spec.dtype}, got {found.dtype}")
    if found.shape != shape:
        reason = "" if is_c_order(spec) else f", which is how {spec} lies in memory"
        raise BadValue(f"`{name}` must have shape {shape}{reason}, got {found.shape}")
    return value


def _spec_of(name: str, value: Any) -> Spec:
    if not isinstance(value, relax.Expr):
        raise BadType(f"`{name}` must be a Relax tensor or a number, got {type(value).__name__}")
    kind = value.ty
    if not isinstance(kind, relax.TensorType):
        raise BadType(
            f"`{name}` must have a tensor type, got {type(kind).__name__}; "
            "an expression has no type until it is bound to a variable"
        )
    extents = getattr(kind.shape, "values", None)
    if (
        extents is None
        or not kind.dtype
        or not all(isinstance(n, tvm.tirx.IntImm) for n in extents)
    ):
        raise BadValue(
            f"`{name}` must have a fixed shape and dtype, got {kind}; state them with match_cast"
        )
    if kind.vdevice is not None and kind.vdevice.target.kind.name != "llvm":
        raise Unsupported(f"Relax can call only kernels for the CPU, and `{name}` is {kind}")
    return Spec([n.value for n in extents], arrays.checked_dtype(name, str(kind.dtype)))
