"""Builds an op for a CPU in a drawn way, and runs it between guard pages, then between rows."""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
from hypothesis import strategies as st

import te_ops
from te_ops._fusion import coalescing
from te_ops._pipeline.package import build, group_keys
from te_ops._pipeline.trace import trace
from te_ops._runtime import devices
from te_ops._runtime.arguments import read
from te_ops._runtime.devices import parse_target
from te_ops.schedules.cpu import (
    blocked,
    cache_policy,
    copies,
    entry,
    extremes,
    memory,
    nest_rule,
    reduction,
    unroll_and_jam,
)
from te_ops.schedules.cpu.config import OPTIONS, Config
from te_ops.schedules.cpu.machine import Machine
from tests.guard_pages import MiddleRow, fenced, fenced_bytes
from tests.programs.program import assert_within
from tests.programs.strategies import configurations
from tests.targets import TARGETS


@dataclass(frozen=True)
class Cpu:
    target: object = "cpu"
    #: The fields of the configuration that are not left at their defaults.
    choices: dict = field(default_factory=dict)
    #: Further changes for each fused group in turn, as tuning makes them.
    groups: list = field(default_factory=list)
    #: Whether to use AVX-512's rules. They run anywhere, since LLVM splits what is too wide.
    wide: bool = False
    #: The size of a toy machine, on which small arrays take the paths of large ones.
    toy: int | None = None

    def build(self, op, inputs):
        """An input is an array or a Spec."""
        specs = [x if isinstance(x, te_ops.Spec) else read("input", x).spec for x in inputs]
        with self._machine():
            traced, target = trace(op._definition, specs, {}), parse_target(self.target)
            tuned = dict(zip(group_keys(traced, target), self.groups, strict=False))
            return build(traced, target, config=Config(**self.choices), tuned=tuned)

    def check(self, op, arrays, expected):
        """Returns the kernel's explanation."""
        built = self.build(op, arrays)
        assert "fallback" not in built.explanation
        self.hold(built, arrays, expected, {})
        return built.explanation

    def hold(self, built, arrays, expected, extents):
        loaded = devices.load(built).at(extents) if extents else devices.load(built)
        first = _run(loaded, arrays, at_end=False)
        assert_within(first, expected, built.explanation)
        again = _run(loaded, arrays, at_end=True)
        assert _bits(again) == _bits(first), f"a second run differs\n{built.explanation}"
        inputs, outputs = loaded.signature.inputs, loaded.signature.outputs
        alike = [(o, i) for o, i in sorted(built.in_place) if outputs[o] == inputs[i]]
        for pair in alike[:3]:
            results = _run(loaded, arrays, at_end=True, in_place=dict([pair]))
            assert _bits(results) == _bits(first), f"{pair} in place differs\n{built.explanation}"
        for pairs in ([], *([pair] for pair in alike[:3])):
            results = _run_between_rows(loaded, arrays, dict(pairs))
            assert _bits(results) == _bits(first), f"{pairs} in rows differs\n{built.explanation}"
        for o, i in sorted(built.in_place - {*alike})[:3]:
            assert _bits_over_input(loaded, arrays, o, i) == _bits(first), f"{o} over {i} differs"

    @contextmanager
    def _machine(self):
        with ExitStack() as stack:
            for owner, name, value in self._changes():
                stack.enter_context(mock.patch.object(owner, name, value))
            yield

    def _changes(self):
        if self.wide:
            real = Machine.of
            yield Machine, "of", lambda target: replace(real(target), lanes=16, masks=True)
            # LLVM may drop a mask when it splits an access, which no real target asks it to.
            yield memory, "_pieces", _in_narrow_registers(memory._pieces)
        if self.toy:
            yield nest_rule, "PARALLEL_BYTES", 1
            yield cache_policy, "_PREFETCH_FROM_BYTES", 1
            yield cache_policy, "CACHE_BYTES", 1
            yield cache_policy, "MIN_RUN_BYTES", 1
            yield entry, "_STEPS_IN_A_FUNCTION", 1 + self.toy % 3
            yield unroll_and_jam, "_MIN_POINTS", 1
            yield blocked, "_MIN_RUN_BYTES", 1
            yield nest_rule, "_TASK_BYTES", 16 * self.toy
            yield cache_policy, "_CACHED_BYTES", 16 * self.toy
            yield copies, "_MIN_BYTES", 1
            yield coalescing, "_MIN_TERMS", 2
            yield extremes, "_MIN_TERMS", 2
            yield extremes, "_MIN_POINTS", 2 + self.toy
            yield reduction, "_MAX_RUN", 1 + self.toy % 5
            for module in (blocked, reduction):
                yield module, "CORES", 3
                yield module, "PARTIAL_SHARE", 4


def _in_narrow_registers(pieces):
    def narrow(builder, buffer, offsets, *, masked):
        machine = replace(builder.machine, lanes=4)
        return pieces(SimpleNamespace(machine=machine), buffer, offsets, masked=masked)

    return narrow


@st.composite
def cpus(draw, targets=("cpu", *TARGETS)):
    chosen, groups = draw(configurations(OPTIONS))
    toy = draw(st.none() | st.sampled_from(range(1, 98)))
    if toy:
        chosen = chosen | {"block": 64 * toy}
    wide = draw(st.sampled_from((False, False, False, True)))
    return Cpu(draw(st.sampled_from(targets)), chosen, groups, wide, toy)


def _run(loaded, arrays, *, at_end, in_place=None):
    """The two ends fill the outputs differently, which shows an element that is never written."""
    in_place, fill = in_place or {}, 0x55 if at_end else 0xAA
    inputs = [fenced(array, at_end=at_end) for array in arrays]
    outputs = [
        inputs[in_place[i]] if i in in_place else fenced_bytes(spec, fill, at_end=at_end)
        for i, spec in enumerate(loaded.signature.outputs)
    ]
    te_ops.Kernel(loaded)(*inputs, out=tuple(outputs))
    for i in set(range(len(inputs))) - set(in_place.values()):
        assert inputs[i].tobytes() == arrays[i].tobytes(), f"input {i} was changed"
    return outputs


def _run_between_rows(loaded, arrays, in_place):
    """Beside a guard page an array starts or ends on a vector's boundary, and a row does not."""
    inputs = [MiddleRow(spec) for spec in loaded.signature.inputs]
    for row, array in zip(inputs, arrays, strict=True):
        row.array[...] = array
    outputs = [
        inputs[in_place[i]] if i in in_place else MiddleRow(spec)
        for i, spec in enumerate(loaded.signature.outputs)
    ]
    results = tuple(row.array for row in outputs)
    te_ops.Kernel(loaded)(*(row.array for row in inputs), out=results)
    story = loaded.artifact.explanation
    for i, row in enumerate(outputs):
        assert row.has_whole_neighbours(), f"output {i} ran over its row\n{story}"
    return results


def _bits_over_input(loaded, arrays, output, source):
    """`out=` refuses an input of another shape, so this calls the kernel on addresses."""
    inputs = [fenced(array, at_end=True) for array in arrays]
    outputs = [fenced_bytes(spec, 0x55, at_end=True) for spec in loaded.signature.outputs]
    outputs[output] = inputs[source]
    extents = [np.array(loaded.extents, np.int64)] * bool(loaded.extents)
    if all(x.size for x in (*inputs, *outputs)):
        loaded.entries.run_addresses(*(x.ctypes.data for x in (*inputs, *extents, *outputs)))
        return _bits(outputs)
    return _bits(_run(loaded, arrays, at_end=True))


def _bits(arrays):
    return [np.ravel(array, "K").tobytes() for array in arrays]
