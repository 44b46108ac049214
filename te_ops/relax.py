"""Calls te-ops' kernels from a Relax program. TVM links their code, and does not lower it."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from te_ops._codegen.cpu.objects import llvm_module
from te_ops._codegen.cpu.packed import packed_functions
from te_ops._errors import BadType, BadValue, Unsupported, naming
from te_ops._jit.dynamic_kernel import DynamicKernel
from te_ops._jit.kernel import Kernel, refuse_attributes
from te_ops._jit.op import Op
from te_ops._runtime import arrays
from te_ops._runtime.artifact import Family
from te_ops._spec import Spec, Specs, is_c_order, is_number, memory_shape
from te_ops._symbolic.calls import as_calls
from te_ops._symbolic.size import are_constant, as_symbol, substitute

__all__ = ["call", "link"]

#: The attribute in which a callee carries its code until `link`, so that a module can be saved.
_CODE = "te_ops.llvm"
#: The attribute in which a module lists the kernels that are among its `external_mods`.
_LINKED = "te_ops.linked"
_ARITHMETIC = {
    "add": operator.add,
    "multiply": operator.mul,
    "floor_divide": operator.floordiv,
    "maximum": tvm.tirx.max,
}


def call(function: Op | Kernel, /, *tensors: Any, **attributes: Any) -> Any:
    """The Relax expression that runs a kernel, or an op compiled for this CPU, on Relax tensors.

    Several outputs come as a tuple. The finished module needs `link` before it is compiled.
    """
    kernel = _kernel_of(function, tensors, attributes)
    signature, artifact = kernel._signature, kernel._executable.artifact
    with naming(signature.op):
        if artifact.requirements.device != "cpu":
            raise Unsupported("Relax can call only kernels for the CPU, and this one is for CUDA")
        values, extents = kernel._complete(tensors), dict[str, Any]()
        inputs = zip(signature.input_names, values, signature.inputs, strict=True)
        arguments = [_argument(name, value, spec, extents) for name, value, spec in inputs if spec]
        family, output_specs = _variants(kernel, extents)
        first, *others = (
            relax.ExternFunc(name).with_attr(_CODE, code) for name, code in packed_functions(family)
        )
        pairs = zip(output_specs, signature.outputs, strict=True)
        types = [_tensor_type(own, spec.order, extents) for own, spec in pairs if own and spec]
    result = relax.call_dps_packed(first, [*others, *arguments], types)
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
        values, named = function._definition.complete_tensors(tensors), dict[str, Any]()
        inputs = [
            value if value is None or is_number(value) else _spec_of(name, value, named)
            for name, value in zip(
                function._definition.tensor_names(len(values)), values, strict=True
            )
        ]
    return function.bind(**attributes).compile(*inputs, target="cpu")


def _variants(kernel: Kernel, extents: Mapping[str, Any]) -> tuple[Family, Specs]:
    """Those that a call may need, and its outputs. An extent is an int or an expression."""
    if not isinstance(kernel, DynamicKernel):
        return Family.of(kernel._executable.artifact), kernel._signature.outputs
    if all(isinstance(n, int) for n in extents.values()):
        variant = kernel._variant(extents).artifact
        family = Family(kernel._signature, (variant,))
        family.check_outputs_alike()
        return family, variant.signature.outputs
    family = kernel._to_save()
    family.check_outputs_alike()
    for position, name in enumerate(family.signature.output_names):
        if not family.has_one_shape(position):
            raise Unsupported(
                f"Relax needs one formula for the shape of `{name}`, and the op has different ones "
                "for different extents; give the tensors fixed shapes"
            )
    return family, family.signature.outputs


def _tensor_type(spec: Spec, order: Sequence[int], extents: Mapping[str, Any]) -> Any:
    def apply(function: str, left: Any, right: Any) -> Any:
        operands = (tvm.tirx.const(n, "int64") if isinstance(n, int) else n for n in (left, right))
        return _ARITHMETIC[function](*operands)

    fixed = {name: n for name, n in extents.items() if isinstance(n, int)}
    shape = [as_calls(substitute(spec.shape[axis], fixed), extents, apply) for axis in order]
    return relax.TensorType(shape, spec.dtype)


def _argument(name: str, value: Any, spec: Spec, extents: dict[str, Any]) -> Any:
    """It adds the tensor's named extents to `extents`. Two expressions are compared at run time."""
    if is_number(value):
        value = relax.const(arrays.read_number(name, value, spec.dtype).view, spec.dtype)
    (found, dtype), shape = _shape_and_dtype(name, value), memory_shape(spec)
    if dtype != spec.dtype:
        raise BadType(f"`{name}` must have dtype {spec.dtype}, got {dtype}")
    is_right = len(found) == len(shape)
    for wanted, length in zip(shape, found, strict=False):
        if symbol := as_symbol(wanted):
            first = extents.setdefault(symbol.name, length)
            if isinstance(first, int) and isinstance(length, int) and first != length:
                raise BadValue(
                    f"`{name}` must have shape {shape}, where {symbol.name} is {first}, got {found}"
                )
        elif are_constant(wanted):
            if not isinstance(length, int):
                raise BadValue(
                    f"`{name}` must have shape {shape}, got {value.ty}; state the number with "
                    "match_cast, or compile the kernel with a name for that extent"
                )
            is_right &= length == wanted
    if not is_right:
        reason = "" if is_c_order(spec) else f", which is how {spec} lies in memory"
        raise BadValue(f"`{name}` must have shape {shape}{reason}, got {found}")
    return value


def _spec_of(name: str, value: Any, named: dict[str, Any]) -> Spec:
    """It adds to `named` each symbolic dimension that is not there, under a name of its own."""

    def name_of(length: Any) -> str:
        for known, other in named.items():
            if tvm_ffi.structural_equal(length, other):
                return known
        new = str(length) if str(length).isidentifier() else "n"
        while new in named:
            new += "_"
        named[new] = length
        return new

    shape, dtype = _shape_and_dtype(name, value)
    return Spec([n if isinstance(n, int) else name_of(n) for n in shape], dtype)


def _shape_and_dtype(name: str, value: Any) -> tuple[tuple[Any, ...], str]:
    if not isinstance(value, relax.Expr):
        raise BadType(f"`{name}` must be a Relax tensor or a number, got {type(value).__name__}")
    kind = value.ty
    if not isinstance(kind, relax.TensorType):
        raise BadType(
            f"`{name}` must have a tensor type, got {type(kind).__name__}; "
            "an expression has no type until it is bound to a variable"
        )
    extents = getattr(kind.shape, "values", None)
    if extents is None or not kind.dtype:
        raise BadValue(
            f"`{name}` must have a known shape and dtype, got {kind}; state them with match_cast"
        )
    if kind.vdevice is not None and kind.vdevice.target.kind.name != "llvm":
        raise Unsupported(f"Relax can call only kernels for the CPU, and `{name}` is {kind}")
    shape = tuple(n.value if isinstance(n, tvm.tirx.IntImm) else n for n in extents)
    return shape, arrays.checked_dtype(name, str(kind.dtype))
