"""The CUDA backend: compiles a graph to CUDA C++ and a list of launches.

It needs no GPU and no CUDA compiler: the source becomes a cubin when it is first run, or saved.
"""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import tvm

from te_ops._codegen.backend import Backend, Code, Emitted
from te_ops._codegen.cuda.source import function_of, prelude, print_function
from te_ops._errors import Unsupported
from te_ops._ir.graph import Graph
from te_ops._ir.nest import Stage
from te_ops._runtime.cuda import binary
from te_ops._runtime.cuda.program import Launch, Program
from te_ops.schedules.cuda import checks, scheduler
from te_ops.schedules.cuda.config import DEFAULT, OPTIONS, SHARED_BYTES
from te_ops.schedules.cuda.index_width import IndexWidth
from te_ops.schedules.cuda.slow_paths import slow_paths
from te_ops.schedules.cuda.thread import Thread
from te_ops.schedules.cuda.versions import Version
from te_ops.schedules.explain import explain
from te_ops.schedules.groups import Tuned
from te_ops.schedules.step import Schedule, Step
from te_ops.schedules.workspace import workspace


@dataclass(frozen=True)
class CudaCode(Code):
    """The source has an `extern "C" __global__` function for each launch of the program."""

    program: Program


class CudaBackend(Backend):
    default_config, options = DEFAULT, OPTIONS

    def fuse(self, graph: Graph) -> list[Stage]:
        return scheduler.fused_stages(graph)

    def schedule(self, graph: Graph, fused: Sequence[Stage], tuned: Tuned | None) -> list[Step]:
        return scheduler.schedule(graph, fused, self.config, tuned)

    def tunable_fields(self, rule: Schedule) -> Sequence[str]:
        return scheduler.tunable_fields(rule)

    def explain(self, graph: Graph, steps: Sequence[Step], names: Sequence[str]) -> str:
        text = explain(
            graph, steps, names, slow_paths, task="block", configuration=self.config.name
        )
        return "\n".join([text, *checks.describe(graph)])

    def generate(self, graph: Graph, steps: Sequence[Step], names: Sequence[str]) -> Emitted:
        arch = str(self.target.options)
        temporaries = [buffer for buffer in workspace(graph, steps)[0] if buffer.size != 0]
        buffers = [*graph.arguments, *temporaries]
        # The suffix keeps a name clear of C++'s own, and of those that the rules use.
        identifiers = {
            buffer: re.sub(r"\W", "_", name, flags=re.ASCII) + "_p"
            for buffer, name in zip(graph.arguments, names, strict=True)
        }
        identifiers |= {buffer: f"t{i}" for i, buffer in enumerate(temporaries)}
        scalars = [b for b, spec in zip(buffers, graph.inputs, strict=False) if not spec.shape]

        width, abi = IndexWidth.assume(graph), binary.ABI if graph.symbols else binary.FIXED_ABI

        sources, tir = [prelude()], tvm.IRModule()
        launches, alignments = [], {buffer: buffer.itemsize for buffer in buffers}
        new_thread = functools.partial(Thread, identifiers, scalars, width)
        for name, step, thread, applies in _kernels(steps, new_thread):
            used = sorted(thread.arrays.pointers, key=buffers.index)
            # A stage's name may be in it, and a backslash or `??/` would join the next line on.
            comment = re.sub(r"[^ -~]|[\\?]", "_", step.schedule.describe().splitlines()[0])
            sources.append(f"// {comment}\n")
            tir[name] = function = function_of(thread, used)
            sources.append(print_function(function, name, arch))
            grid, block = (thread.grid[0] * applies, *thread.grid[1:]), (thread.threads, 1, 1)
            numbers = tuple(buffers.index(buffer) for buffer in used if buffer in scalars)
            pointers = tuple(map(buffers.index, used))
            sizes = tuple(thread.sizes)
            launches.append(Launch(name, grid, block, pointers, numbers, waits=True, sizes=sizes))
            alignments |= {b: max(alignments[b], n) for b, n in thread.arrays.alignments.items()}

        program = Program(
            tuple(launches),
            tuple(alignments[buffer] for buffer in graph.arguments),
            tuple(buffer.nbytes for buffer in temporaries),
        )
        code = CudaCode(
            source="".join(sources),
            tir=tir,
            objects=(binary.encode_program(program, abi),),
            requirements=binary.requirements(arch, abi),
            in_place=scheduler.in_place_pairs(graph, steps),
            program=program,
        )
        # Printing is quick, and sets an environment variable, so none of it is left for later.
        return Emitted(tir, lambda: code)


def _kernels(
    steps: Sequence[Step], new_thread: Callable[[Version], Thread]
) -> Iterator[tuple[str, Step, Thread, int]]:
    """Each version of each step, with its name, and a size that is 1 where it runs and else 0."""
    for number, step in enumerate(steps):
        name, aligned = f"te_ops_step{number}", Version(aligned=True)
        thread = _emit(step, new_thread(aligned))
        yield name, step, thread, aligned.applies
        if aligned.applies != 1:
            yield f"{name}_unaligned", step, _emit(step, new_thread(Version())), 1 - aligned.applies


def _emit(step: Step, thread: Thread) -> Thread:
    step.schedule.emit(thread)
    needed = sum(thread.arrays.shared_bytes.values())
    if needed > SHARED_BYTES:
        raise Unsupported(
            f"its reductions need {needed} bytes of shared memory, and CUDA"
            f" allows {SHARED_BYTES}: reduce fewer values in one tuple"
        )
    return thread
