"""Compiles a graph to CUDA C++ and a list of launches. No GPU or CUDA compiler is involved."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import resources
from typing import Any

import tvm
from tvm import ir, tirx

from te_ops._errors import Unsupported
from te_ops._ir.expr import Buffer
from te_ops._ir.graph import Graph
from te_ops._runtime.cuda.program import Launch, Program
from te_ops.schedules.builder import sequence
from te_ops.schedules.cuda import checks
from te_ops.schedules.cuda.config import DEFAULT, SHARED_BYTES, Config
from te_ops.schedules.cuda.scheduler import in_place_pairs, plan
from te_ops.schedules.cuda.slow_paths import slow_parts
from te_ops.schedules.cuda.thread import Thread
from te_ops.schedules.explain import explain
from te_ops.schedules.groups import Tuned
from te_ops.schedules.step import Step
from te_ops.schedules.workspace import workspace

_SOURCE_ONLY = "TVM_COMPILE_FORCE_FALLBACK"


@dataclass(frozen=True)
class CudaCode:
    #: One file of `extern "C" __global__` functions.
    source: str
    #: An IRModule of the same functions.
    tir: Any
    program: Program
    explanation: str
    #: The (output, input) pairs that may be the very same memory.
    in_place: frozenset[tuple[int, int]]


def explain_graph(
    graph: Graph,
    arch: str,
    input_names: Sequence[str],
    output_names: Sequence[str],
    *,
    config: Config = DEFAULT,
) -> str:
    """What `compile_graph` would report, without generating code."""
    return _explain(graph, plan(graph, config), [*input_names, *output_names], config)


def compile_graph(
    graph: Graph,
    arch: str,
    input_names: Sequence[str],
    output_names: Sequence[str],
    *,
    config: Config = DEFAULT,
    tuned: Tuned | None = None,
) -> CudaCode:
    steps, argument_names = plan(graph, config, tuned), [*input_names, *output_names]
    temporaries = [buffer for buffer in workspace(graph, steps)[0] if buffer.size]
    buffers = [*graph.arguments, *temporaries]
    # The suffix keeps a name clear of C++'s own, and of those that the rules use.
    names = {
        b: re.sub(r"\W", "_", n, flags=re.ASCII) + "_p"
        for b, n in zip(buffers, argument_names, strict=False)
    }
    names |= {buffer: f"t{i}" for i, buffer in enumerate(temporaries)}
    scalars = [b for b, spec in zip(buffers, graph.inputs, strict=False) if not spec.shape]

    sources, tir = [prelude()], tvm.IRModule()
    launches, alignments = [], {buffer: buffer.itemsize for buffer in buffers}
    for number, step in enumerate(steps):
        name, thread = f"te_ops_step{number}", _emit(step, Thread(names, scalars))
        used = sorted(thread.arrays.pointers, key=buffers.index)
        # A stage's name may be in it, and a backslash or `??/` would join the next line on.
        remark = re.sub(r"[^ -~]|[\\?]", "_", step.schedule.describe().splitlines()[0])
        sources.append(f"// {remark}\n")
        tir[name] = function = function_of(thread, used)
        sources.append(print_function(function, name, arch))
        grid, block = (thread.grid, 1, 1), (thread.threads, 1, 1)
        numbers = tuple(buffers.index(buffer) for buffer in used if buffer in scalars)
        pointers = tuple(map(buffers.index, used))
        launches.append(Launch(name, grid, block, pointers, numbers, waits=True))
        alignments |= {b: max(alignments[b], n) for b, n in thread.arrays.alignments.items()}

    program = Program(
        tuple(launches),
        tuple(alignments[buffer] for buffer in graph.arguments),
        tuple(buffer.nbytes for buffer in temporaries),
    )
    explanation = _explain(graph, steps, argument_names, config)
    return CudaCode("".join(sources), tir, program, explanation, in_place_pairs(graph, steps))


def _explain(graph: Graph, steps: Sequence[Step], names: Sequence[str], config: Config) -> str:
    text = explain(graph, steps, names, slow_parts, task="block", configuration=config.name)
    return "\n".join([text, *checks.describe(graph)])


def _emit(step: Step, thread: Thread) -> Thread:
    step.schedule.emit(thread)
    needed = sum(thread.arrays.shared_bytes.values())
    if needed > SHARED_BYTES:
        raise Unsupported(
            f"its reductions need {needed} bytes of shared memory, and CUDA"
            f" allows {SHARED_BYTES}: reduce fewer values in one tuple"
        )
    return thread


def prelude() -> str:
    return resources.files("te_ops.schedules.cuda").joinpath("prelude.cuh").read_text()


def function_of(thread: Thread, parameters: Sequence[Buffer], *further: Any) -> Any:
    arrays = thread.arrays
    pointers = [arrays.pointers[buffer] for buffer in parameters]
    numbers = [arrays.numbers[buffer] for buffer in parameters if buffer in arrays.numbers]
    body = sequence([*arrays.declarations(), thread.body()])
    return tirx.PrimFunc([*pointers, *numbers, *further], body)


def print_function(function: Any, name: str, arch: str) -> str:
    """The function's definition, without TVM's headers.

    It is already in the form that the code generator takes. TVM's lowering passes are kept away
    from it, because their simplifier changes floating-point results.
    """
    target = tvm.target.Target({"kind": "cuda", "arch": arch})
    attributes = {
        "global_symbol": name,
        "target": target,
        "calling_conv": int(ir.CallingConv.DEVICE_KERNEL_LAUNCH),
    }
    module = tvm.IRModule({name: function.with_attr(attributes)})
    try:
        with _source_only():
            source = tvm.get_global_func("target.build.cuda")(module, target).inspect_source()
    except RuntimeError as error:
        if not (unknown := re.search(r'Unresolved call .*?name="([\w.]+)"', str(error))):
            raise
        raise Unsupported(f"it uses {unknown[1]}, which TVM cannot write in CUDA") from error
    return source[source.rindex('extern "C" __global__') :]


@contextmanager
def _source_only() -> Iterator[None]:
    """Where there is a driver, TVM would otherwise run a CUDA compiler on what it has printed."""
    before = os.environ.get(_SOURCE_ONLY)
    os.environ[_SOURCE_ONLY] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_SOURCE_ONLY]
        else:
            os.environ[_SOURCE_ONLY] = before
