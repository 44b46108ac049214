"""The CPU backend: compiles a graph to an object file, through TIR and LLVM."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import tvm

from te_ops import _libraries
from te_ops._codegen.backend import Backend, Code, Emitted
from te_ops._codegen.cpu import llvm_target, objects
from te_ops._codegen.cpu.glue import glue
from te_ops._codegen.cpu.tir import with_main
from te_ops._ir.graph import Graph
from te_ops._ir.nest import Stage
from te_ops._runtime import lock
from te_ops._runtime.artifact import Requirements, Signature
from te_ops._runtime.cpu import loader
from te_ops.schedules.aliasing import in_place_pairs
from te_ops.schedules.cpu import entry, fallback, scheduler, single_lane_stores
from te_ops.schedules.cpu.config import DEFAULT, OPTIONS
from te_ops.schedules.cpu.machine import Machine
from te_ops.schedules.cpu.slow_paths import slow_paths
from te_ops.schedules.explain import explain
from te_ops.schedules.groups import Tuned
from te_ops.schedules.step import Schedule, Step

_ALIAS_CLASS = re.compile(r'(?<= = !\{!")0x[0-9a-f]+')


class CpuBackend(Backend):
    default_config, options = DEFAULT, OPTIONS

    def fuse(self, graph: Graph) -> list[Stage]:
        return scheduler.fused_stages(graph)

    def schedule(self, graph: Graph, fused: Sequence[Stage], tuned: Tuned | None) -> list[Step]:
        return scheduler.schedule(fused, self._machine, self.config, tuned)

    def tunable_fields(self, rule: Schedule) -> Sequence[str]:
        return scheduler.tunable_fields(rule)

    def explain(self, graph: Graph, steps: Sequence[Step], names: Sequence[str]) -> str:
        return explain(graph, steps, names, slow_paths)

    def generate(self, graph: Graph, steps: Sequence[Step], names: Sequence[str]) -> Emitted:
        """The objects are the kernel's and the glue's.

        The kernel is `int32 te_ops_kernel(void** arrays)`, on the inputs and then the outputs. It
        returns 0, or -1 with a tvm-ffi error raised.
        """
        # The rules have vectorised and unrolled already. Higher levels unroll more, and are slow.
        target = tvm.target.Target({"opt-level": 2, **self._tvm_target.export()})
        target = target.with_host(target)
        tir = self._tir(graph, steps, target)
        in_place, needs = in_place_pairs(graph, steps), self._requirements()
        glue_object = glue(needs.triple)

        def finish() -> Code:
            source, kernel = _run_llvm(tir, target)
            libraries = ("tvm_runtime_extra",) if "tvm.contrib." in source else ()
            requirements = replace(needs, libraries=libraries)
            return Code(source, tir, (kernel, glue_object), requirements, in_place)

        if "cl-opt" not in target.attrs:
            return Emitted(tir, finish)
        with lock.alone():  # TVM sets those options in LLVM's globals, where other builds see them.
            code = finish()
        return Emitted(tir, lambda: code)

    def public_tir(self, code: Code, signature: Signature) -> Any:
        return with_main(code.tir, signature)

    @property
    def _tvm_target(self) -> Any:
        return llvm_target.tvm_target(self.target)

    @cached_property
    def _machine(self) -> Machine:
        return Machine.of(self._tvm_target)

    def _tir(self, graph: Graph, steps: Sequence[Step], target: Any) -> Any:
        kernel, callees = entry.functions(graph, steps, self._machine)
        # The kernel is already in the form that the code generator takes. TVM's lowering passes are
        # kept away from it, because their simplifier changes floating-point results.
        functions = {entry.SYMBOL: kernel} | {
            name: f if entry.LOWERED in f.attrs else fallback.lower(f, target)
            for name, f in callees.items()
        }
        return tvm.IRModule(
            {n: f.with_attr({"global_symbol": n, "target": target}) for n, f in functions.items()}
        )

    def _requirements(self) -> Requirements:
        return Requirements(
            device=self.target.device,
            triple=llvm_target.triple(self._tvm_target),
            features=llvm_target.required_features(self._tvm_target),
            abi=loader.ABI,
            versions={name: _libraries.version(name) for name in _libraries.TVM},
            libraries=(),
        )


def _run_llvm(tir: Any, target: Any) -> tuple[str, bytes]:
    """The optimised IR and its object code. Each call has its own context, and frees the GIL."""
    module = tvm.get_global_func("target.build.llvm")(tir, target)
    optimised = module.inspect_source("ll")
    source = single_lane_stores.as_scalar_stores(optimised)
    code = objects.object_code(module, source) if source == optimised else objects.assemble(source)
    return _without_addresses(source), code


def _without_addresses(source: str) -> str:
    """TVM names a buffer's alias class by an address. With numbers, every build has one text."""
    numbers: dict[str, int] = {}
    return _ALIAS_CLASS.sub(lambda m: f"buffer{numbers.setdefault(m[0], len(numbers))}", source)
