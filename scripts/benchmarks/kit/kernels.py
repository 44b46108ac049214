"""Builds a case's kernel in each configuration that the kit times."""

import dataclasses
from collections.abc import Iterator

from te_ops import _libraries
from te_ops._bench.figures import OURS
from te_ops._bench.op_cases import OpCase
from te_ops._runtime.artifact import Artifact
from te_ops._runtime.target import Target

#: The source is the same for every architecture, and the kit compiles it for the GPU it finds.
_TARGET = Target("cuda", "sm_70")


def configurations(case: OpCase) -> dict[str, Artifact]:
    """First the kernel that a user gets, then each alternative that changes its code."""
    distinct: dict[object, tuple[str, Artifact]] = {}
    for name, built in _build_all(case):
        distinct.setdefault((built.compressed_source, built.objects), (name, built))
    return dict(distinct.values())


def _build_all(case: OpCase) -> Iterator[tuple[str, Artifact]]:
    _libraries.import_compiler()
    from te_ops._pipeline import package
    from te_ops._pipeline.trace import trace
    from te_ops.schedules.cuda.config import CONFIGS, DEFAULT

    ours = dataclasses.replace(case, target=f"cuda:{_TARGET.options}").compile()
    yield OURS, ours._executable.artifact
    op = case.op.bind(**case.make(True).attributes)
    attributes = op._definition.complete_attributes(op._attributes)
    traced = trace(op._definition, ours._signature.inputs, attributes)
    for name, config in CONFIGS.items():
        if config != DEFAULT:
            yield name, package.build(traced, _TARGET, config=config)
