"""Assembles the steps into the kernel's function, with its arguments and workspace."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tvm import ir, tirx

from te_ops._ir.expr import Buffer
from te_ops._ir.graph import Graph
from te_ops._symbolic.size import Size, symbol
from te_ops.schedules.aliasing import in_place_pairs
from te_ops.schedules.builder import integer, pointer
from te_ops.schedules.cpu.builder import Builder
from te_ops.schedules.cpu.fallback import Fallback
from te_ops.schedules.cpu.machine import Machine
from te_ops.schedules.cpu.stack import aligned_address
from te_ops.schedules.step import Step
from te_ops.schedules.workspace import ALIGNMENT, workspace

SYMBOL = "te_ops_kernel"
#: The attribute of a function that is ready for the code generator.
LOWERED = "te_ops.lowered"
_STACK_BYTES = 32 << 10
# LLVM's time grows faster than the size of a function.
_STEPS_IN_A_FUNCTION = 32

Offsets = Mapping[Buffer, int]


def functions(graph: Graph, steps: Sequence[Step], machine: Machine) -> tuple[Any, dict[str, Any]]:
    """The kernel's function, and those that it calls: fallback stages and outlined steps."""
    builder = Builder(machine)
    outputs = graph.arguments[len(graph.inputs) :]
    pairs = sorted(in_place_pairs(graph, steps))
    builder.in_place = [(outputs[o], graph.arguments[i]) for o, i in pairs]
    arrays = tirx.Var("arrays", ir.PointerType(ir.PrimType("void")))
    _declare_arguments(builder, graph, arrays)

    offsets, size = workspace(graph, steps)
    on_heap = isinstance(size, Size) or size > _STACK_BYTES
    if on_heap:
        start = tirx.call_extern("handle", "aligned_alloc", integer(ALIGNMENT), builder.size(size))
    else:
        start = aligned_address(builder, size)
    base = tirx.Var("workspace", start.ty)
    builder.emit(tirx.Bind(base, start))
    if on_heap:
        amount = "the" if isinstance(size, Size) else f"{size} bytes of"
        message = f"there is no memory for {amount} workspace"
        _require(builder, tirx.Not(tirx.isnullptr(base)), "MemoryError", message)

    statuses = []
    for first in range(0, len(steps), _STEPS_IN_A_FUNCTION):
        batch = steps[first : first + _STEPS_IN_A_FUNCTION]
        if first and not any(isinstance(step.schedule, Fallback) for step in batch):
            statuses.append(
                builder.call(_outlined_function(builder, graph, batch, offsets), (arrays, base))
            )
        else:
            _emit(builder, batch, base, offsets)

    _declare_temporaries(builder, graph.faults, base, offsets)
    flags = [builder.bind(tirx.BufferLoad(builder.buffers[f], [integer(0)])) for f in graph.faults]
    if on_heap:
        builder.emit(tirx.Evaluate(tirx.call_extern("void", "free", base)))
    for flag, stage in zip(flags, graph.faults.values(), strict=True):
        message = f"an index computed at run time is out of bounds in stage {stage!r}"
        _require(builder, tirx.EQ(flag, integer(0, "uint8")), "IndexError", message)
    for status in statuses:
        _require(builder, tirx.EQ(status, integer(0, "int32")), "RuntimeError", "a step failed")
    for status, reason in builder.statuses:
        message = f"TVM's own code refused its input ({reason}); check its dtype and indices"
        _require(builder, tirx.EQ(status, integer(0, "int32")), "RuntimeError", message)
    builder.emit(tirx.Return(integer(0, "int32")))
    return tirx.PrimFunc([arrays], builder.body(), ret_type=ir.PrimType("int32")), builder.callees


def _outlined_function(
    kernel: Builder, graph: Graph, steps: Sequence[Step], offsets: Offsets
) -> Any:
    """A function for some of the steps. It takes addresses as integers, as a fallback does."""
    builder = Builder(kernel.machine)
    builder.in_place = kernel.in_place
    arrays, base = tirx.Var("arrays", "int64"), tirx.Var("workspace", "int64")
    _declare_arguments(builder, graph, arrays)
    _emit(builder, steps, pointer(base, "void"), offsets)
    builder.emit(tirx.Return(integer(0, "int32")))
    # A module may be linked in only once.
    kernel.imports |= builder.imports
    builder.imports.clear()
    function = tirx.PrimFunc([arrays, base], builder.body(), ret_type=ir.PrimType("int32"))
    return function.with_attr(LOWERED, True)


def _emit(builder: Builder, steps: Sequence[Step], base: Any, offsets: Offsets) -> None:
    used = [b for step in steps for stage in step.stages for b in stage.reads | stage.written]
    _declare_temporaries(builder, used + [b for s in steps for b in s.scratch], base, offsets)
    for step in steps:
        step.schedule.emit(builder)


def _declare_arguments(builder: Builder, graph: Graph, arrays: Any) -> None:
    """The table holds the inputs, an array of the run-time extents if any, and the outputs."""

    def element(buffer: Buffer, i: int) -> Any:
        return tirx.BufferLoad(builder.buffers[buffer], [integer(i)])

    inputs, symbols = len(graph.inputs), graph.symbols
    table = Buffer("int64", len(graph.arguments) + bool(symbols))
    builder.declare(table, arrays, "arrays")
    if symbols:
        extents = Buffer("int64", len(symbols))
        builder.declare(extents, element(table, inputs), "extents")
        for i, named in enumerate(symbols):
            builder.set_extent(symbol(*named), element(extents, i))
    for i, buffer in enumerate(graph.arguments):
        builder.declare(buffer, element(table, i + bool(symbols and i >= inputs)), f"arg{i}")


def _declare_temporaries(
    builder: Builder, buffers: Iterable[Buffer], base: Any, offsets: Offsets
) -> None:
    for buffer in buffers:
        if buffer not in builder.buffers:
            address = tirx.handle_add_byte_offset(base, builder.size(offsets[buffer]))
            builder.declare(buffer, address, "temporary")


def _require(builder: Builder, condition: Any, kind: str, message: str) -> None:
    builder.emit(tirx.AssertStmt(condition, ir.StringImm(kind), [ir.StringImm(message)]))
