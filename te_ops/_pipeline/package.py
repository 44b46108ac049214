"""Compiles a traced op, and packs it with its glue into an artifact."""

import functools
import zlib
from collections.abc import Sequence
from importlib import resources
from typing import Any

from te_ops import _libraries
from te_ops._codegen.cpu import llvm_target
from te_ops._codegen.cpu.generate import compile_graph
from te_ops._codegen.cpu.objects import assemble
from te_ops._ir.graph import Graph
from te_ops._pipeline.trace import Traced, as_our_error
from te_ops._runtime import cache
from te_ops._runtime.artifact import Artifact, Requirements
from te_ops._runtime.cpu import loader
from te_ops._runtime.target import Target
from te_ops._spec import Spec
from te_ops.schedules import groups


def build(traced: Traced, target: Target, **options: Any) -> Artifact:
    """`options` go to the target's `compile_graph`. The caller puts them in its cache key."""
    signature = traced.signature
    inputs, outputs = _positions(signature.inputs), _positions(signature.outputs)
    code, requirements, objects = _compile(traced, target, **options)
    return Artifact(
        signature=signature,
        requirements=requirements,
        in_place=frozenset((outputs[o], inputs[i]) for o, i in code.in_place),
        explanation=code.explanation,
        compressed_source=zlib.compress(code.source.encode()),
        objects=objects,
    )


def source_and_tir(traced: Traced, target: Target, **options: Any) -> tuple[str, Any]:
    code, _, _ = _compile(traced, target, **options)
    if target.device == "cuda":
        return code.source, code.tir
    from te_ops._codegen.cpu.tir import with_main

    return code.source, with_main(code.tir, traced.signature)


def group_keys(traced: Traced, target: Target) -> list[str]:
    """The fused groups whose tuning records would shape the kernel."""
    if target.device == "cuda":
        from te_ops.schedules.cuda.scheduler import fused_stages
    else:
        from te_ops.schedules.cpu.scheduler import fused_stages
    with as_our_error("compiling"):
        return list(dict.fromkeys(groups.keys(fused_stages(traced.graph)).values()))


def _compile(
    traced: Traced, target: Target, **options: Any
) -> tuple[Any, Requirements, tuple[bytes, ...]]:
    signature = traced.signature
    compile_for = _for_cuda if target.device == "cuda" else _for_cpu
    with as_our_error("compiling"):
        return compile_for(
            traced.graph,
            target,
            [signature.input_names[i] for i in _positions(signature.inputs)],
            [signature.output_names[i] for i in _positions(signature.outputs)],
            **options,
        )


def _for_cpu(
    graph: Graph,
    target: Target,
    input_names: Sequence[str],
    output_names: Sequence[str],
    **options: Any,
) -> tuple[Any, Requirements, tuple[bytes, ...]]:
    tvm_target = llvm_target.tvm_target(target)
    code = compile_graph(graph, tvm_target, input_names, output_names, **options)
    requirements = Requirements(
        device=target.device,
        triple=llvm_target.triple(tvm_target),
        features=llvm_target.required_features(tvm_target),
        abi=loader.ABI,
        versions={name: _libraries.version(name) for name in _libraries.TVM},
        libraries=tuple(code.libraries),
    )
    return code, requirements, (bytes(code.object_code), glue(requirements.triple))


def _for_cuda(
    graph: Graph,
    target: Target,
    input_names: Sequence[str],
    output_names: Sequence[str],
    **options: Any,
) -> tuple[Any, Requirements, tuple[bytes, ...]]:
    """Needs no CUDA compiler: the source becomes a cubin when it is first run, or saved."""
    from te_ops._codegen.cuda import generate
    from te_ops._runtime.cuda import binary

    arch = str(target.options)
    code = generate.compile_graph(graph, arch, input_names, output_names, **options)
    return code, binary.requirements(arch), (binary.encode_program(code.program),)


def _positions(specs: Sequence[Spec | None]) -> list[int]:
    return [position for position, spec in enumerate(specs) if spec]


@functools.cache
def glue(triple: str) -> bytes:
    """The entry points and the launcher as an object file, for the plainest CPU of the triple."""
    files = "entry.ll", "launch.ll", "mode.ll", f"mode_{llvm_target.architecture(triple)}.ll"
    parts = (resources.files("te_ops._codegen.cpu").joinpath(file).read_text() for file in files)
    text = "\n".join((f'target triple = "{triple}"', *parts))
    name = cache.entry_name(cache.GLUE, text, _libraries.version("apache-tvm"))
    if cached := cache.read(name):
        return cached
    object_code = assemble(text)
    cache.write(name, object_code)
    return object_code
