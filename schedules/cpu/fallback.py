"""The fallback rule: an opaque stage runs as TVM lowers it, without a schedule."""

from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, tirx

from te_ops._ir.index import Index
from te_ops._ir.nest import Opaque
from te_ops.schedules.builder import integer, pointer
from te_ops.schedules.cpu.bounds import with_checked_loads, with_checked_stores
from te_ops.schedules.cpu.builder import Builder


@dataclass(frozen=True)
class Fallback:
    stage: Opaque
    tasks = 1

    def describe(self) -> str:
        return f"fallback, because {self.stage.reason}"

    def emit(self, builder: Builder) -> None:
        arrays = [builder.address(b, Index()) for b in self.stage.inputs + self.stage.outputs]
        status = builder.call(_on_pointers(self.stage.function), arrays)
        builder.statuses.append((status, self.stage.reason))


def _on_pointers(function: Any) -> Any:
    """The function on bare addresses, without TVM's assumption that they are 64-byte aligned.

    They come as integers, as the kernel's own do. TVM would tell LLVM that an array behind a
    pointer parameter overlaps none of the kernel's, and stores to it would be dropped.
    """
    addresses, declarations, changes = [], [], {}
    for old in function.params:
        dtype = str(old.ty.dtype)
        alignment = max(1, tvm_ffi.dtype(dtype).bits // 8)
        changes[old] = tirx.decl_buffer(
            old.ty.shape, dtype, old.name, data_alignment=alignment, layout=None
        )
        if isinstance(offset := old.ty.elem_offset, ir.Var):
            changes[offset] = integer(0, str(offset.ty))
        addresses.append(tirx.Var(f"{old.name}_address", "int64"))
        declarations.append(tirx.DeclBuffer(changes[old], data=pointer(addresses[-1], dtype)))
    body = tvm_ffi.structural_map(function.body, (ir.Var, lambda v: changes.get(v, v)))
    body = with_checked_stores(body)
    body = tirx.SeqStmt([*declarations, body, tirx.Return(integer(0, "int32"))])
    return tirx.PrimFunc(addresses, body, ret_type=ir.PrimType("int32"))


def lower(function: Any, target: Any) -> Any:
    """Run TVM's own pipeline on a fallback stage."""
    pipeline, finalize, _ = tirx.get_tir_pipeline("default")
    function = pipeline(tvm.IRModule({"stage": function.with_attr("target", target)}))["stage"]
    body = with_checked_loads(function.body)
    # Only now: the pipeline lifts allocations, which need the device, above these.
    for key, value in (("device_type", tvm_ffi.DLDeviceType.kDLCPU), ("device_id", 0)):
        body = tirx.AttrStmt("default", key, integer(int(value), "int32"), body)
    return finalize()(tvm.IRModule({"stage": function.with_body(body)}))["stage"]
