"""Compiles a graph to an object file for a CPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tvm

from te_ops._codegen.cpu import objects
from te_ops._ir.graph import Graph
from te_ops.schedules.aliasing import in_place_pairs
from te_ops.schedules.cpu import entry, fallback, lone_lanes
from te_ops.schedules.cpu.config import DEFAULT, Config
from te_ops.schedules.cpu.machine import Machine
from te_ops.schedules.cpu.scheduler import fused_stages, plan
from te_ops.schedules.cpu.slow_paths import slow_parts
from te_ops.schedules.explain import explain
from te_ops.schedules.groups import Tuned


@dataclass(frozen=True)
class CpuCode:
    #: Defines `int32 te_ops_kernel(void** arrays)`, on the inputs and then the outputs. It returns
    #: 0, or -1 with a tvm-ffi error raised.
    object_code: bytes
    source: str
    #: The IRModule that the code generator was given.
    tir: Any
    explanation: str
    #: The (output, input) pairs that may be the very same memory.
    in_place: frozenset[tuple[int, int]]
    #: TVM's libraries that the code needs, beyond its runtime.
    libraries: tuple[str, ...]


def explain_graph(
    graph: Graph, target: Any, input_names: Sequence[str], output_names: Sequence[str]
) -> str:
    """What `compile_graph` would report, without generating code."""
    steps = plan(fused_stages(graph), Machine.of(target))
    return explain(graph, steps, [*input_names, *output_names], slow_parts)


def compile_graph(
    graph: Graph,
    target: Any,
    input_names: Sequence[str],
    output_names: Sequence[str],
    config: Config = DEFAULT,
    tuned: Tuned | None = None,
) -> CpuCode:
    machine = Machine.of(target)
    steps = plan(fused_stages(graph), machine, config, tuned)
    kernel, callees = entry.functions(graph, steps, machine)
    # The rules have vectorised and unrolled already. Higher levels unroll more, and take longer.
    target = tvm.target.Target({"opt-level": 2, **target.export()})
    target = target.with_host(target)

    # The kernel is already in the form that the code generator takes. TVM's lowering passes are
    # kept away from it, because their simplifier changes floating-point results.
    functions = {entry.SYMBOL: kernel} | {name: _lower(f, target) for name, f in callees.items()}
    named = {
        name: f.with_attr({"global_symbol": name, "target": target})
        for name, f in functions.items()
    }
    tir = tvm.IRModule(named)
    module = tvm.get_global_func("target.build.llvm")(tir, target)

    optimised = module.inspect_source("ll")
    source = lone_lanes.as_scalar_stores(optimised)
    return CpuCode(
        objects.object_code(module, source) if source == optimised else objects.assemble(source),
        source,
        tir,
        explain(graph, steps, [*input_names, *output_names], slow_parts),
        in_place_pairs(graph, steps),
        ("tvm_runtime_extra",) if "tvm.contrib." in source else (),
    )


def _lower(function: Any, target: Any) -> Any:
    return function if entry.LOWERED in function.attrs else fallback.lower(function, target)
