"""A kernel to tune, and the arrays to try it on."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from te_ops._errors import Unsupported, naming
from te_ops._jit import memory_cache
from te_ops._jit.dynamic_kernel import GrowingKernel
from te_ops._jit.op import Op
from te_ops._jit.request import Request
from te_ops._jit.specialisation import Specialised, specialise
from te_ops._runtime import arguments, arrays
from te_ops._runtime.domain import Extents
from te_ops._runtime.lock import LOCK
from te_ops._spec import (
    Spec,
    Specs,
    byte_size,
    is_fixed,
    is_float,
    is_number,
    numpy_dtype,
    specs_at,
)
from te_ops._symbolic.assumptions import Assumptions, assuming
from te_ops.ops._core.record import RECORDS
from te_ops.ops._core.samples import Draw, Workload


@dataclass(frozen=True)
class Job:
    wanted: Request
    #: Makes the user's own inputs. Where one is missing or a Spec, we make it up.
    examples: Callable[[], Sequence[Any]] = tuple
    #: How often the model or script called it.
    calls: int = 1

    @staticmethod
    def of_op(op: Op, inputs: Sequence[Any], target: Any) -> "Job":
        with memory_cache.recording() as used:
            kernel = op.compile(*inputs, target=target)
        if isinstance(kernel, GrowingKernel):
            for name, why in kernel._compiled[0].reasons.items():
                raise Unsupported(
                    f"{op.__name__}: it has a kernel for each value of {name}, since {why}; "
                    f"to tune one, give {name} as a number"
                )
        wanted = next(w for w in reversed(used.values()) if w.definition is op._definition)
        return Job(wanted, lambda: inputs)

    @staticmethod
    def used_by(function: Callable[[], object]) -> list["Job"]:
        """Call the function, and return a job for each kernel that it used."""
        with memory_cache.recording() as used:
            function()
        return [Job(wanted, calls=max(used.calls[key], 1)) for key, wanted in used.items()]

    @property
    def name(self) -> str:
        return self.wanted.definition.name

    @property
    def size(self) -> int:
        return sum(byte_size(spec) for spec in self.wanted.fixed().specs if spec)

    @functools.cached_property
    def specialised(self) -> Specialised[Any]:
        from te_ops._pipeline.trace import trace

        definition, specs, given, _, extents, _ = self.wanted
        attributes = definition.complete_attributes(given)
        with LOCK, naming(self.name):
            if extents:  # The passes after the trace may have refined them too.
                specs = memory_cache.find(self.wanted).domain.inputs
            return specialise(lambda specs: trace(definition, specs, attributes), specs, extents)

    @property
    def traced(self) -> Any:
        return self.specialised.result

    def assuming(self) -> contextlib.AbstractContextManager[Assumptions]:
        """The context for passes after the trace. What one assumes does not bind the next."""
        assumed = self.specialised.assumed
        return assuming(assumed.values, assumed.hints)

    def input_sets(self, extents: Extents | None = None) -> Iterator[list[np.ndarray]]:
        """The bytes of each input, in sets to try in turn.

        Arrays of one value would hide a candidate that reads the wrong element, so they come last.
        """
        formulas = self.specialised.specs
        inputs = specs_at(formulas, extents or {})
        specs = {i: spec for i, spec in enumerate(inputs) if spec}
        given = {
            i: _in_memory(_on_host(value, specs[i]), specs[i])
            for i, value in enumerate(self.examples())
            if not (value is None or isinstance(value, Spec)) and is_fixed(formulas[i] or specs[i])
        }
        varied = {i: content for i, content in given.items() if not _is_uniform(content, specs[i])}
        missing = {i: spec for i, spec in specs.items() if i not in varied}
        samples = self._samples(inputs) if missing else {}
        draw = Draw(Workload((1, 1, 1, 1)))

        def filled(known: dict[int, np.ndarray], *, positive: bool) -> list[np.ndarray]:
            def made_up(i: int, spec: Spec) -> np.ndarray:
                return samples[i] if i in samples else _random(spec, draw, positive=positive)

            return [
                known[i] if i in known else _in_memory(made_up(i, spec), spec)
                for i, spec in specs.items()
            ]

        yield filled(varied, positive=False)
        if missing:
            yield filled(varied, positive=True)
        if len(varied) < len(given):
            yield filled(given, positive=True)

    def _samples(self, specs: Specs) -> dict[int, np.ndarray]:
        """For a catalogue op or a gradient of one, its record's realistic inputs that fit."""
        definition, _, attributes, *_ = self.wanted
        for record in RECORDS.values():
            ours = record.op._definition
            if definition is ours or definition in ours.gradients.values():
                layout = attributes.get("layout", record.defaults.get("layout", "NHWC"))
                with contextlib.suppress(ValueError, TypeError):  # It has none of that form.
                    made = record.case(_workload(specs, str(layout))).inputs
                    pairs = enumerate(zip(map(np.asarray, made), specs, strict=False))
                    return {
                        i: x.reshape(spec.shape)
                        for i, (x, spec) in pairs
                        if spec and _fits(x, spec)
                    }
        return {}


def _workload(specs: Sequence[Spec | None], layout: str) -> Workload:
    largest = max(filter(None, specs), key=lambda spec: math.prod(spec.shape))
    *rest, channels = largest.shape
    if layout == "NCHW" and rest[1:]:
        channels, rest = rest[1], [rest[0], *rest[2:], channels]
    batch, *pixels = rest or [1]
    return Workload((batch, 1, math.prod(pixels), channels), layout, largest.dtype)


def _fits(sample: np.ndarray, spec: Spec) -> bool:
    return sample.size == math.prod(spec.shape) and sample.dtype.name == spec.dtype


def _is_uniform(content: np.ndarray, spec: Spec) -> bool:
    """Whether it has several elements, all the same."""
    width = numpy_dtype(spec.dtype).itemsize
    parts = content[:4096], content  # The start nearly always settles it.
    return content.size > width and all(np.array_equal(x[width:], x[:-width]) for x in parts)


def _random(spec: Spec, draw: Draw, *, positive: bool) -> np.ndarray:
    """Random values. Integers are 0 or 1, which suits most indices and flags; 0 if `positive`."""
    if not is_float(spec.dtype):
        return draw.random.integers(0, 1 if positive else 2, spec.shape, np.int8)
    if positive:
        return abs(draw.tensor(spec.shape, spec.dtype, mean=0.5, deviation=0.1))
    return draw.tensor(spec.shape, spec.dtype)


def _on_host(value: Any, spec: Any) -> np.ndarray:
    if is_number(value):
        return arrays.read_number("input", value, spec.dtype).view
    if arrays.is_torch(value):
        value = value.detach().cpu().resolve_neg()
    elif arrays.check_devices(["input"], [value]) != "cpu":
        value = value.get()  # CuPy's
    return arguments.read("input", value).view


def _in_memory(values: np.ndarray, spec: Spec) -> np.ndarray:
    dense = np.ascontiguousarray(np.transpose(values, spec.order), numpy_dtype(spec.dtype))
    return dense.reshape(-1).view(np.uint8)
