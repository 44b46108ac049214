"""Builds a TOPI function for CUDA in a given configuration, and runs it on the device."""

from dataclasses import replace

import numpy as np

import te_ops
from te_ops._codegen import backend_for
from te_ops._pipeline.passes import run_passes
from te_ops._pipeline.trace import trace
from te_ops._runtime.arguments import read
from te_ops._runtime.target import Target
from te_ops._spec import with_extents
from te_ops._symbolic.assumptions import assuming
from te_ops._symbolic.size import evaluate
from te_ops.schedules.cuda.config import DEFAULT
from te_ops.schedules.cuda.scheduler import fused_stages
from te_ops.schedules.groups import keys
from tests.cuda import emulator, hardware

#: A small GPU, on which small arrays already get loops, split reductions and unrolling.
SMALL = replace(DEFAULT, name="small", threads=64, blocks=6, columns=4, merged_points=1024)


class Built:
    def __init__(self, function, *inputs, config=DEFAULT, attributes=None, groups=()):
        """`function` is an op or a TOPI function, and an input is an array or a Spec.

        `groups` has changes to the configuration for each fused group in turn.
        """
        op = function if isinstance(function, te_ops.Op) else te_ops.op(function)
        definition = op._definition
        specs = [
            x if x is None or isinstance(x, te_ops.Spec) else read("x", np.asarray(x)).spec
            for x in inputs
        ]
        specs += [None] * (len(definition.tensors) - len(specs)) * (not definition.variadic)
        self.graph = trace(definition, specs, {**definition.attributes, **(attributes or {})}).graph
        names = [f"x{i}" for i in range(len(self.graph.inputs))]
        outputs = [f"y{i}" for i in range(len(self.graph.outputs))]
        leaders = dict.fromkeys(keys(fused_stages(self.graph)).values())
        tuned = dict(zip(leaders, groups, strict=False))
        backend = backend_for(Target("cuda", "sm_90"), config)
        compiled = run_passes(definition.name, self.graph, names + outputs, backend, tuned)
        self.code, self.explanation = compiled.emitted.finish(), compiled.explanation
        self.source = self.code.source
        self.launches = self.code.program.launches

    def __call__(self, *arrays, overwriting=None, **extents):
        """`overwriting` maps outputs to the inputs whose memory they take."""
        outputs = [with_extents(spec, extents) for spec in self.graph.outputs]
        program = self.program_at(**extents)
        alignments = list(program.alignments)
        for output, source in (overwriting or {}).items():
            outputs[output], alignments[source] = source, 16
        program = replace(program, alignments=tuple(alignments))
        device = hardware if hardware.is_chosen() else emulator
        return device.run(self.source, program, arrays, outputs)

    def program_at(self, **extents):
        """With only the launches that run there."""
        program = self.code.program.map_sizes(lambda size: evaluate(size, extents))
        return replace(program, launches=tuple(one for one in program.launches if one.grid[0]))


def built_for(function, *specs, hints, example=None, **options):
    """A kernel with run-time extents, and in `conditions` what it has assumed about them."""
    with assuming(example or hints, hints) as assumed:
        built = Built(function, *specs, **options)
    built.conditions, built.reasons = assumed.conditions, assumed.reasons
    return built


def assert_same(actual, expected, story=""):
    """Equal dtypes, shapes and values; a NaN equals a NaN."""
    for position, (got, wanted) in enumerate(zip(actual, map(np.asarray, expected), strict=True)):
        assert got.dtype == wanted.dtype, f"output {position}\n{story}"
        # NumPy's comparison does not know bfloat16's NaN.
        if got.dtype.name == "bfloat16":
            got, wanted = got.astype("float32"), wanted.astype("float32")
        np.testing.assert_array_equal(got, wanted, f"output {position}\n{story}", strict=True)


def check(function, expected, *arrays, config=DEFAULT):
    built = Built(function, *arrays, config=config)
    assert_same(built(*arrays), expected, built.explanation)
    return built


def integers(shape, dtype="float32", low=-5, high=5, seed=0):
    """Whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(seed).integers(low, high + 1, shape).astype(dtype)
