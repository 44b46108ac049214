"""A CPU kernel's TIR for TVM's users: with a `main` on tensors, and a pipeline to build it."""

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import ir, tirx
from tvm.tirx.compilation_pipeline import register_tir_pipeline

from te_ops._runtime.artifact import Signature
from te_ops._spec import ITEMSIZE, Spec, memory_shape
from te_ops.schedules.builder import integer
from te_ops.schedules.cpu.entry import LOWERED, SYMBOL

PIPELINE = "te_ops"
_GATHER = "te_ops_gather"


def with_main(module: Any, signature: Signature) -> Any:
    """The module that the code generator was given, with a `main` that takes tensors."""
    arrays, target = signature.arrays(), module[SYMBOL].attrs["target"]
    functions = {name.name_hint: f for name, f in module.functions_items()}
    functions[_GATHER] = _gather(len(arrays))
    functions = {
        name: f.with_attr(LOWERED, True).without_attr("tirx.is_entry_func")
        for name, f in functions.items()
    }
    functions["main"] = _main(arrays)
    return tvm.IRModule(
        {n: f.with_attr({"global_symbol": n, "target": target}) for n, f in functions.items()}
    )


def _main(arrays: Sequence[tuple[str, Spec]]) -> Any:
    buffers = [
        tirx.decl_buffer(
            [integer(extent) for extent in memory_shape(spec)],
            spec.dtype,
            name,
            data_alignment=ITEMSIZE[spec.dtype],
            layout=None,
        )
        for name, spec in arrays
    ]
    return tirx.PrimFunc(buffers, _call(_GATHER, *(buffer.data for buffer in buffers)))


def _gather(count: int) -> Any:
    """Calls the kernel on a table of its arguments. TVM's passes fail on a pointer's integer."""
    pointers = [tirx.Var(f"arg{i}", ir.PointerType(ir.PrimType("void"))) for i in range(count)]
    table = tirx.decl_buffer([integer(count)], "int64", "arrays", scope="local", layout=None)
    addresses = (ir.Call("tirx.reinterpret", [p], ret_ty="int64") for p in pointers)
    stores = [tirx.BufferStore(table, a, [integer(i)]) for i, a in enumerate(addresses)]
    call = _call(SYMBOL, tirx.address_of(table[integer(0)]))
    body = tirx.SeqStmt([tirx.AllocBuffer(table), *stores, call, tirx.Return(integer(0, "int32"))])
    return tirx.PrimFunc(pointers, body, ret_type=ir.PrimType("int32"))


def _call(name: str, *arguments: Any) -> Any:
    """A call that propagates the callee's error."""
    failed = tirx.call_extern("int32", name, *arguments) != 0
    return tirx.IfThenElse(failed, tirx.Evaluate(tirx.tvm_throw_last_error()), None)


def _pipeline() -> tuple[Any, Any, Any]:
    """TVM's default pipeline, for every function but those that are lowered already."""
    lower, finalize_host, finalize_device = tirx.get_tir_pipeline("default")
    return _skipping_lowered(lower), lambda: _skipping_lowered(finalize_host()), finalize_device


def _skipping_lowered(passes: Any) -> Any:
    def transform(module: Any, _: Any) -> Any:
        ours = {name: f for name, f in module.functions_items() if LOWERED in f.attrs}
        others = {name: f for name, f in module.functions_items() if name not in ours}
        result = passes(tvm.IRModule(others, attrs=module.attrs))
        result.update(tvm.IRModule(ours))
        return result

    return tvm.transform.module_pass(transform, opt_level=0, name=PIPELINE)


register_tir_pipeline(PIPELINE, _pipeline)
