"""The fallback rule: an opaque stage runs with the loops that it was written with.

Its outer loops are spread over threads if they are known to be independent: those over a
`te.compute`'s result, or the one parallel loop of a `te.extern`. Anything else gets one thread.
"""

import math
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, s_tir, tirx

from te_ops._dtypes import ARITHMETIC, HALVES
from te_ops._errors import Unsupported
from te_ops._ir.nest import Opaque
from te_ops.schedules.builder import digits, pointer
from te_ops.schedules.cuda import scalars
from te_ops.schedules.cuda.config import Config
from te_ops.schedules.cuda.sizes import ceil_div
from te_ops.schedules.cuda.thread import Thread, below

# TVM prints the others with types from CUDA's headers, which NVRTC does not come with.
_DTYPES = {*ARITHMETIC} - {*HALVES}


@dataclass(frozen=True)
class Fallback:
    stage: Opaque
    #: The stage with flat arrays and CUDA's own functions.
    lowered: Any
    #: Its outermost loops, as far as their iterations are independent.
    loops: tuple[Any, ...]
    threads: int

    @staticmethod
    def default(stage: Opaque, config: Config) -> "Fallback":
        _refuse_what_cannot_run(stage)
        lowered = _lower(stage.function)
        loops = _independent_loops(stage, _statements(lowered)[-1]) if _is_one_nest(lowered) else ()
        return Fallback(stage, lowered, loops, config.threads if loops else 1)

    @property
    def _extents(self) -> list[int]:
        return [loop.extent.value for loop in self.loops]

    @property
    def tasks(self) -> int:
        return ceil_div(math.prod(self._extents), self.threads)

    def describe(self) -> str:
        return f"fallback in {math.prod(self._extents)} thread(s), because {self.stage.reason}"

    def emit(self, thread: Thread) -> None:
        buffers = self.stage.inputs + self.stage.outputs
        *declarations, last = _statements(self.lowered)
        with thread.blocks(self.tasks, self.threads) as task:
            for array, buffer in zip(self.lowered.params, buffers, strict=True):
                address = pointer(thread.address(buffer), str(array.ty.dtype))
                thread.emit(tirx.DeclBuffer(array, data=address))
            number = task * self.threads + thread.number
            with thread.when(below(number, math.prod(self._extents))):
                for loop, turn in zip(self.loops, digits(number, self._extents), strict=True):
                    value = scalars.convert(thread.index(turn), str(loop.loop_var.ty.dtype))
                    thread.emit(tirx.Bind(loop.loop_var, tirx.Add(loop.min, value)))
                for statement in (*declarations, self.loops[-1].body if self.loops else last):
                    thread.emit(statement)


def _refuse_what_cannot_run(stage: Opaque) -> None:
    nodes = list(stage.function.params)

    def note(node: Any) -> Any:
        nodes.append(node)
        return node

    kinds = (ir.Call, tirx.Cast, tirx.AllocBuffer, tirx.AssertStmt, tirx.AttrStmt)
    tvm_ffi.structural_map(stage.function.body, (kinds, note))
    for node in nodes:
        if obstacle := _obstacle(node):
            raise Unsupported(f"{stage.reason}, and it cannot be built for CUDA: {obstacle}")


def _obstacle(node: Any) -> str | None:
    if isinstance(node, ir.Call) and "packed" in node.op.name:
        return f"it calls the host function {node.args[0].value}; use it on the CPU"
    if isinstance(node, ir.Var | tirx.Cast) and str(node.ty.dtype) not in _DTYPES:
        return f"such a stage cannot compute in {node.ty.dtype}; cast its inputs to float32"
    if isinstance(node, tirx.AllocBuffer) and node.buffer.scope() != "local":
        return "it allocates memory; make that a further output of the stage"
    if isinstance(node, tirx.AssertStmt) or getattr(node, "attr_key", "") == "thread_extent":
        return "it has assertions or threads of its own; write it with plain loops"
    return None


def _lower(function: Any) -> Any:
    """Run only the compiler passes that the code generator needs. None simplifies a float."""
    # TE gives an array an unknown offset, and assumes that it is aligned to 64 bytes.
    plain = {
        old: tirx.decl_buffer(old.ty.shape, old.ty.dtype, "array", data_alignment=1, layout=None)
        for old in function.params
    }
    body = tvm_ffi.structural_map(function.body, (ir.Var, lambda v: plain.get(v, v)))
    target = tvm.target.Target({"kind": "cuda", "arch": "sm_80"})
    module = tvm.IRModule(
        {"stage": tirx.PrimFunc(list(plain.values()), body).with_attr("target", target)}
    )
    for lowering in (
        s_tir.transform.LowerInitBlock,
        s_tir.transform.ConvertBlocksToOpaque,
        s_tir.transform.LowerOpaqueBlock,
        tirx.transform.FlattenBuffer,
        tirx.transform.LowerIntrin,
    ):
        module = lowering()(module)
    repairs = [
        (tirx.FloatImm, lambda number: scalars.constant(number.value, str(number.ty.dtype))),
        (ir.Call, _missing_intrinsic),
    ]
    body = tvm_ffi.structural_map(module["stage"].body, repairs)
    return module["stage"].with_body(_with_plain_names(body, module["stage"].params))


def _with_plain_names(body: Any, parameters: Any) -> Any:
    """Rename the variables: TVM prints names as they are, and the op's author chose them."""
    renamed = {parameter: parameter for parameter in parameters}

    def rename(variable: Any) -> Any:
        return renamed.setdefault(variable, tirx.Var(f"local{len(renamed)}", variable.ty))

    return tvm_ffi.structural_map(body, (ir.Var, rename))


def _missing_intrinsic(call: Any) -> Any:
    """Supply the intrinsics that TVM has for the CPU, and not or only in part for CUDA."""
    if call.op.name == "tirx.fma":
        dtype = str(call.ty.dtype)
        return tirx.call_pure_extern(dtype, "fmaf" if dtype == "float32" else "fma", *call.args)
    if call.op.name == "tirx.popcount":
        bits = tirx.Cast("uint64", tirx.Cast(f"uint{call.ty.dtype.bits}", call.args[0]))
        return tirx.Cast(str(call.ty.dtype), tirx.call_pure_extern("int32", "__popcll", bits))
    return call


def _statements(function: Any) -> list[Any]:
    return list(function.body.seq) if isinstance(function.body, tirx.SeqStmt) else [function.body]


def _is_one_nest(function: Any) -> bool:
    return all(isinstance(statement, tirx.DeclBuffer) for statement in _statements(function)[:-1])


def _independent_loops(stage: Opaque, statement: Any) -> tuple[Any, ...]:
    # A te.compute's loops begin with those over its result.
    results = stage.outputs[0].size if "s_tir" in stage.function.attrs else 1
    loops = []
    while isinstance(statement, tirx.For) and isinstance(statement.extent, tirx.IntImm):
        if results == 1 and statement.kind != tirx.ForKind.PARALLEL:
            break
        loops.append(statement)
        results, statement = max(1, results // max(1, statement.extent.value)), statement.body
    return tuple(loops)
