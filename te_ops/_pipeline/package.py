"""Compiles a traced op for a target, and packs the code into an artifact."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

from te_ops._codegen import backend_for
from te_ops._codegen.backend import Code, Emitted
from te_ops._pipeline.isolation import beside_others
from te_ops._pipeline.observers import Pass, Reporter
from te_ops._pipeline.passes import PassResults, run_passes
from te_ops._pipeline.trace import Traced, as_our_error
from te_ops._runtime.artifact import Artifact
from te_ops._runtime.target import Target
from te_ops._spec import Spec
from te_ops.schedules import groups


def build(traced: Traced, target: Target, **options: Any) -> Artifact:
    """`options` are `config` and `tuned`. The caller puts them in its cache key."""
    return emit(traced, target, **options)()


def emit(traced: Traced, target: Target, **options: Any) -> Callable[[], Artifact]:
    """The first half of `build`: all the work in Python, and so every question about extents.

    It returns the second half, which is LLVM's. That may run on any thread and beside others, for
    it takes no lock and frees the GIL. Either half may raise a te_ops.Error.
    """
    signature = traced.signature
    inputs, outputs = _positions(signature.inputs), _positions(signature.outputs)
    compiled = _compile(traced, target, **options)

    def finish() -> Artifact:
        code = _finish(signature.op, compiled.emitted)
        return Artifact(
            signature=signature,
            requirements=code.requirements,
            in_place=frozenset((outputs[o], inputs[i]) for o, i in code.in_place),
            explanation=compiled.explanation,
            compressed_source=zlib.compress(code.source.encode()),
            objects=code.objects,
        )

    return finish


def source_and_tir(traced: Traced, target: Target, **options: Any) -> tuple[str, Any]:
    code = _finish(traced.signature.op, _compile(traced, target, **options).emitted)
    return code.source, backend_for(target).public_tir(code, traced.signature)


def group_keys(traced: Traced, target: Target) -> list[str]:
    """The keys of the kernel's fused groups, under which their tuning records are stored."""
    fused = _compile(traced, target, until=Pass.FUSED).fused
    return list(dict.fromkeys(groups.keys(fused).values()))


def _compile(
    traced: Traced,
    target: Target,
    config: Any = None,
    tuned: groups.Tuned | None = None,
    until: Pass = Pass.TIR,
) -> PassResults:
    with as_our_error("compiling"):
        op, backend = traced.signature.op, backend_for(target, config)
        return run_passes(op, traced.graph, traced.argument_names, backend, tuned, until=until)


def _finish(op: str, emitted: Emitted) -> Code:
    with as_our_error("compiling", isolation=beside_others):
        reporter = Reporter(op)
        code = emitted.finish()
        reporter.log("code generated")
        return code


def _positions(specs: Sequence[Spec | None]) -> list[int]:
    return [position for position, spec in enumerate(specs) if spec]
