"""Op cases: an op, and the arguments to give it."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import te_ops
from te_ops._errors import BadValue
from te_ops._spec import Spec, is_fixed, is_float, specs_at, symbols_of
from te_ops._symbolic.size import symbol
from te_ops.ops._core.record import Record
from te_ops.ops._core.samples import Case, Draw, Workload

#: The output of ResNet-50's first stage, at batch 32.
_USUAL_SIZE = (32, 56, 56, 256)


@dataclass(frozen=True)
class OpCase:
    """An op and its arguments. The arrays are made on demand, as a benchmark has hundreds."""

    name: str
    op: te_ops.Op
    #: Makes the arguments. Given True, blank ones: good for their shapes and dtypes only.
    make: Callable[[bool], Case]
    #: What tells this case from the op's others.
    label: str
    #: The reference and the fewest passes. Only the catalogue's own ops have one.
    record: Record | None = None
    workload: Workload | None = None
    #: As `Op.compile` takes it. None is this machine's CPU.
    target: Any = None
    #: Makes the call to time from the arguments, if that is not a direct call of the op.
    prepare: Callable[[Case], Callable[[], Any]] | None = None

    def compile(self) -> te_ops.Kernel:
        case = self.make(True)
        return self.op.bind(**case.attributes).compile(*case.inputs, target=self.target)


def count_passes(kernel: te_ops.Kernel) -> int:
    return len(re.findall(r"^pass \d+", kernel.explain(), re.MULTILINE))


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "()"


def size_of(shape: tuple[int, ...], layout: str) -> tuple[int, int, int, int]:
    """A shape as (N, H, W, C). A shorter one has no H, then no W, then no N."""
    if not 1 <= len(shape) <= 4:
        raise BadValue(f"--shape takes 1 to 4 sizes, got {len(shape)}; --input takes any")
    batch, *rest = shape if len(shape) > 1 else (1, *shape)
    channels = rest.pop(0 if layout == "NCHW" else -1)
    height, width = [1, 1, *rest][-2:]
    return batch, height, width, channels


def _label(words: Sequence[str], attributes: Mapping[str, Any]) -> str:
    return " ".join([*words, *(f"{name}={value}" for name, value in attributes.items())])


def has_layouts(record: Record) -> bool:
    """Whether the layout matters to the op, through `layout` or an attribute for the axis."""
    return "layout" in record.defaults or len({w.layout for w in record.workloads}) > 1


def from_workload(record: Record, workload: Workload) -> OpCase:
    layout = [workload.layout] if has_layouts(record) else []
    words = [shape_text(workload.shape), *layout, workload.dtype]
    return OpCase(
        record.name,
        record.op,
        lambda blank: record.case(workload, blank=blank),
        _label(words, workload.attributes),
        record,
        workload,
    )


def from_specs(
    op: te_ops.Op,
    specs: Sequence[Spec],
    attributes: Mapping[str, Any],
    record: Record | None = None,
) -> OpCase:
    def make(blank: bool) -> Case:
        return Case(*_random_arrays(specs, seed=0, blank=blank), **attributes)

    words = [f"{shape_text(spec.shape)}:{spec.dtype}" for spec in specs]
    return OpCase(op._definition.name, op, make, _label(words, attributes), record)


def gradient_of(forward: OpCase) -> OpCase:
    """The op's vjp, on the same inputs and random cotangents."""
    signature = forward.compile()._signature
    # The outputs are those of one variant, whose extents may start above 1.
    plain = {s.name: symbol(s.name) for s in symbols_of(signature.inputs)}
    outputs = specs_at(signature.outputs, plain)
    cotangents = [spec for spec in outputs if spec is None or is_float(spec.dtype)]

    def make(blank: bool) -> Case:
        case = forward.make(blank)
        inputs = forward.op._definition.complete_tensors(case.inputs)
        return Case(*inputs, *_random_arrays(cotangents, seed=1, blank=blank), **case.attributes)

    name, gradient = f"vjp({forward.name})", te_ops.vjp(forward.op)
    return dataclasses.replace(forward, name=name, op=gradient, make=make, record=None)


def _random_arrays(specs: Sequence[Spec | None], seed: int, blank: bool) -> list[Any]:
    """Normal values. Integers are 0 or 1, which suits most indices, steps and flags."""
    draw = Draw(Workload((1, 1, 1, 1)), seed=seed, blank=blank)

    def random(spec: Spec) -> np.ndarray | Spec:
        if not is_fixed(spec):  # It can only be compiled for.
            return spec
        if blank or is_float(spec.dtype):
            return draw.tensor(spec.shape, spec.dtype)
        return np.asarray(draw.random.integers(0, 2, spec.shape, np.int8), spec.dtype)

    return [spec and random(spec) for spec in specs]


def select_workloads(
    record: Record,
    sizes: Sequence[tuple[int, int, int, int]] = (),
    layouts: Sequence[str] = (),
    dtypes: Sequence[str] = (),
    attributes: Mapping[str, Any] | None = None,
) -> list[Workload]:
    """The record's workloads, with each field that is given replaced by the values given."""
    listed = list(record.workloads)
    for name, values in (("size", sizes), ("layout", layouts), ("dtype", dtypes)):
        if values:
            listed = [made for value in values for made in _having(listed, name, value)]
    varied = [
        dataclasses.replace(w, attributes={**w.attributes, **(attributes or {})}) for w in listed
    ]
    return list({str(workload): workload for workload in varied}.values())


def _having(workloads: Sequence[Workload], name: str, value: Any) -> list[Workload]:
    """The workloads with this value. If there is none, all of them changed to have it."""
    matching = [workload for workload in workloads if getattr(workload, name) == value]
    return matching or [dataclasses.replace(workload, **{name: value}) for workload in workloads]


def usual(cases: Sequence[OpCase]) -> OpCase:
    """The case to take where only one is wanted."""
    return next((c for c in cases if c.workload and c.workload.size == _USUAL_SIZE), cases[0])
