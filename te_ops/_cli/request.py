"""Turns a command's flags into the op cases that they describe."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

import te_ops
from te_ops._bench import op_cases, sampling
from te_ops._bench.op_cases import OpCase
from te_ops._cli import inputs as given
from te_ops._cli import lookup, named_extents, parsing
from te_ops._errors import BadValue, naming
from te_ops._runtime.devices import parse_target
from te_ops._spec import Spec
from te_ops._symbolic.size import are_constant
from te_ops.ops._core.checks import one_of
from te_ops.ops._core.record import Record

Texts = Sequence[str] | None


class Request:
    """The flags that choose an op's arguments, parsed."""

    def __init__(
        self,
        shapes: Texts,
        layouts: Texts,
        dtypes: Texts,
        inputs: Texts,
        attributes: Texts,
        target: str = "cpu",
    ) -> None:
        self.target = parsing.target(target)
        self.on_gpu = parse_target(self.target or "cpu").device == "cuda"
        self.attributes = parsing.attributes(attributes or ())
        # The layout also decides the order of the axes, however it was given.
        if "layout" in self.attributes and not layouts:
            if str(self.attributes["layout"]).upper() in parsing.LAYOUTS:
                layouts = [self.attributes.pop("layout")]
        elif "layout" in self.attributes:
            raise BadValue("give --layout or --attr layout=, not both")
        self.shapes = [parsing.shape(text) for text in shapes or ()]
        self.layouts = [parsing.layout(text) for text in layouts or ()]
        self.dtypes = [parsing.dtype(text) for text in dtypes or ()]
        if self.shapes and inputs:
            raise BadValue("give --shape or --input, not both")
        self.inputs = given.read(inputs or ())
        if self.inputs and all(one.path for one in self.inputs):
            held = {str(np.asarray(one.value).dtype) for one in self.inputs}
            if not held.issuperset(self.dtypes):
                raise BadValue(f"--dtype does not convert files, which hold {one_of(sorted(held))}")

    @staticmethod
    def of_one(
        shape: str | None,
        layout: str | None,
        dtype: str | None,
        inputs: Texts,
        attributes: Texts,
        target: str,
    ) -> "Request":
        """The request of a command that takes at most one shape, layout and dtype."""
        shapes, layouts, dtypes = ([] if one is None else [one] for one in (shape, layout, dtype))
        return Request(shapes, layouts, dtypes, inputs, attributes, target)

    def refuse_names(self) -> None:
        """For a command that runs the op, and so needs arrays."""
        texts = (one.value for one in self.inputs if isinstance(one.value, str))
        shapes = [*self.shapes, *(parsing.spec(text, "bool").shape for text in texts)]
        if named := [n for shape in shapes for n in shape if not are_constant(n)]:
            raise BadValue(
                f"running an op takes a number for each size, got the name `{named[0]}`; "
                "names are for explain, export and tune"
            )

    def one(self, name: str, *, grad: bool) -> OpCase:
        """The usual case of the one op named, or of its gradient."""
        found, *others = lookup.find(name)
        if others:
            raise BadValue(f"{name!r} matches {1 + len(others)} ops; name one")
        op_case = op_cases.usual(self.cases(found))
        return op_cases.gradient_of(op_case) if grad else op_case

    def cases(self, found: Record | te_ops.Op) -> list[OpCase]:
        return [dataclasses.replace(case, target=self.target) for case in self._cases(found)]

    def groups(self, names: Texts) -> list[list[OpCase]]:
        """The cases of each op named, by default of each in the catalogue."""
        found = {id(op): op for name in names or ["*"] for op in lookup.find(name)}
        return [self.cases(op) for op in found.values()]

    def choose(self, names: Texts, sample: int | None) -> list[OpCase]:
        """All the cases of the ops named, or `sample` of each op's."""
        self.refuse_names()
        groups = self.groups(names)
        if sample:
            return sampling.balanced_sample(groups, sample)
        return [case for group in groups for case in group]

    def _cases(self, found: Record | te_ops.Op) -> list[OpCase]:
        record, op = (found, found.op) if isinstance(found, Record) else (None, found)
        with naming(op._definition.name):
            op._definition.check_attribute_names(self.attributes)
            if self.inputs:
                return [
                    given.op_case(op, self.inputs, dtype, attributes, record)
                    for dtype in self.dtypes or ["float32"]
                    for attributes in self._attribute_sets(record)
                ]
            if not record:
                return [
                    op_cases.from_specs(op, specs, attributes)
                    for specs in self._specs(op)
                    for attributes in self._attribute_sets()
                ]
            typed_in = self.layouts[0] if self.layouts else record.workloads[0].layout
            sizes = [op_cases.size_of(shape, typed_in) for shape in self.shapes]
            layouts = self.layouts if op_cases.has_layouts(record) else self.layouts[:1]
            chosen = op_cases.select_workloads(record, sizes, layouts, self.dtypes, self.attributes)
            return [named_extents.from_workload(record, workload) for workload in chosen]

    def _specs(self, op: te_ops.Op) -> list[list[Spec]]:
        dtypes = self.dtypes or ["float32"]
        if not self.shapes:
            names = ", ".join(op._definition.tensors) or "its inputs"
            raise BadValue(f"give --shape, or --input once for each of: {names}")
        count = max(op._definition.required, 1)
        return [[Spec(shape, dtype)] * count for shape in self.shapes for dtype in dtypes]

    def _attribute_sets(self, record: Record | None = None) -> list[dict[str, Any]]:
        # The op's own default goes in too, so that the label shows how the axes were read.
        default = [record.defaults["layout"]] if record and "layout" in record.defaults else []
        layouts = self.layouts or ([] if "layout" in self.attributes else default)
        return [{**self.attributes, "layout": name} for name in layouts] or [self.attributes]
