"""Compiles an elementwise op to one CUDA kernel that takes many arrays, of any sizes."""

import string
from importlib import resources

from tvm import tirx

from te_ops._codegen.cuda import source
from te_ops._dtypes import storage_dtype
from te_ops._ir.expr import Buffer
from te_ops._ir.graph import Graph
from te_ops._runtime.cuda.foreach import CHUNK, KERNEL, THREADS, rows_per_launch
from te_ops.schedules.cuda import foreach
from te_ops.schedules.cuda.points import floor_power
from te_ops.schedules.cuda.scheduler import fused_stages
from te_ops.schedules.cuda.thread import Thread, register

_C_TYPES = {"float32": "float", "float64": "double"} | {
    f"{sign}int{bits}": name if bits < 64 else f"{sign}int64_t"
    for bits, plain in ((8, "char"), (16, "short"), (32, "int"), (64, ""))
    for sign, name in (("", f"signed {plain}"), ("u", f"unsigned {plain}"))
}


def compile_foreach(graph: Graph, by_row: bool = False) -> str:
    """Each of the graph's arguments has CHUNK elements, or is a 0-d input.

    The 0-d inputs are parameters, or if `by_row` the table has their addresses after the arrays'.
    """
    names = {buffer: f"array{i}" for i, buffer in enumerate(graph.arguments)}
    scalars = [buffer for buffer in graph.arguments if buffer.size == 1]
    arrays = [buffer for buffer in graph.arguments if buffer.size > 1]
    thread, extra = Thread(names, scalars), [tirx.Var("count", "int64"), tirx.Var("fits", "bool")]
    for buffer in graph.arguments:
        thread.arrays.pointer(buffer)
    foreach.emit(thread, foreach.only_nest(fused_stages(graph)), THREADS, *map(register, extra))
    function = source.function_of(thread, arrays + scalars, *extra)
    body = source.print_function(function, "chunk", "sm_80").partition(" chunk(")[2]

    columns = arrays + scalars if by_row else arrays
    pointers = [
        f"({_c_type(buffer)}*)table.rows[row].addresses[{column}]" + " + start" * (buffer.size > 1)
        for column, buffer in enumerate(columns)
    ]
    passed = [(f"{_c_type(b)}*", names[b]) for b in scalars if not by_row]
    passed += [(_c_type(b), f"{names[b]}_value") for b in scalars if not by_row]
    rest = ["0"] * len(scalars) if by_row else [name for _, name in passed]
    template = resources.files("te_ops.schedules.cuda").joinpath("foreach.cuh.in").read_text()
    kernel = string.Template(template).substitute(
        name=KERNEL,
        threads=THREADS,
        chunk=CHUNK,
        arrays=len(arrays),
        columns=len(columns),
        rows=rows_per_launch(len(columns)),
        first_step=floor_power(rows_per_launch(len(columns))),
        scalars="".join(f", {kind} {name}" for kind, name in passed),
        arguments=", ".join(pointers + rest),
    )
    return f"{source.prelude()}\n__device__ inline void chunk({body}{kernel}"


def _c_type(buffer: Buffer) -> str:
    return _C_TYPES[storage_dtype(buffer.dtype)]
