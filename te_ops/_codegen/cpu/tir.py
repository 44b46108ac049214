"""A CPU kernel's TIR for TVM's users: with a `main` on tensors, and a pipeline to build it."""

from collections.abc import Sequence
from typing import Any, cast

import tvm
from tvm import ir, tirx
from tvm.tirx.compilation_pipeline import register_tir_pipeline

from te_ops._frontend.extents import to_tir
from te_ops._runtime.artifact import Signature
from te_ops._spec import ITEMSIZE, Spec, memory_shape, symbols_of
from te_ops._symbolic.assumptions import Condition, conditions
from te_ops._symbolic.size import Size, Symbol, symbol
from te_ops.schedules.builder import as_integer, integer, sequence
from te_ops.schedules.cpu.entry import LOWERED, SYMBOL

PIPELINE = "te_ops"
_GATHER = "te_ops_gather"


def with_main(module: Any, signature: Signature) -> Any:
    """The module that the code generator was given, with a `main` that takes tensors."""
    arrays, target = signature.arrays(), module[SYMBOL].attrs["target"]
    symbols, inputs = symbols_of(signature.inputs), sum(map(bool, signature.inputs))
    functions = {name.name_hint: f for name, f in module.functions_items()}
    functions[_GATHER] = _gather(len(arrays), inputs, len(symbols))
    functions = {
        name: f.with_attr(LOWERED, True).without_attr("tirx.is_entry_func")
        for name, f in functions.items()
    }
    functions["main"] = _main(arrays, symbols)
    return tvm.IRModule(
        {n: f.with_attr({"global_symbol": n, "target": target}) for n, f in functions.items()}
    )


def _main(arrays: Sequence[tuple[str, Spec]], symbols: Sequence[Symbol]) -> Any:
    """TVM reads the run-time extents off the tensors' shapes."""
    buffers = [
        tirx.decl_buffer(
            list(map(to_tir, memory_shape(spec))),
            spec.dtype,
            name,
            data_alignment=ITEMSIZE[spec.dtype],
            layout=None,
        )
        for name, spec in arrays
    ]
    extents = [symbol(*named) for named in symbols]
    needs = [Condition(cast(Size, symbol(*named) - named.least), ">=") for named in symbols]
    checks = map(_check, dict.fromkeys([*needs, *conditions()]) if symbols else ())
    call = _call(_GATHER, *(buffer.data for buffer in buffers), *map(to_tir, extents))
    return tirx.PrimFunc(buffers, sequence([*checks, call]))


def _check(condition: Condition) -> Any:
    compare = {">=": tirx.GE, "==": tirx.EQ, "!=": tirx.NE}[condition.relation]
    message = ir.StringImm(f"the kernel was compiled for extents with {condition}")
    holds = compare(to_tir(condition.size), integer(0))
    return tirx.AssertStmt(holds, ir.StringImm("ValueError"), [message])


def _gather(arrays: int, inputs: int, symbols: int) -> Any:
    """Calls the kernel on a table of its arguments. TVM's passes fail on a pointer's integer."""
    pointers = [tirx.Var(f"arg{i}", ir.PointerType(ir.PrimType("void"))) for i in range(arrays)]
    extents = [tirx.Var(f"extent{i}", "int64") for i in range(symbols)]
    body: list[Any] = []

    def table(name: str, values: Sequence[Any]) -> Any:
        buffer = tirx.decl_buffer([integer(len(values))], "int64", name, scope="local", layout=None)
        body.append(tirx.AllocBuffer(buffer))
        body.extend(tirx.BufferStore(buffer, v, [integer(i)]) for i, v in enumerate(values))
        return tirx.address_of(buffer[integer(0)])

    addresses = list(map(as_integer, pointers))
    if extents:
        addresses.insert(inputs, as_integer(table("extents", extents)))
    call = _call(SYMBOL, table("arrays", addresses))
    body += call, tirx.Return(integer(0, "int32"))
    return tirx.PrimFunc(pointers + extents, sequence(body), ret_type=ir.PrimType("int32"))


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
