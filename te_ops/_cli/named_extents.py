"""Cases whose shapes have names in them. They can be compiled, and have no arrays to run on."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from te_ops._bench import op_cases
from te_ops._bench.op_cases import OpCase
from te_ops._errors import BadValue
from te_ops._frontend import attribute_values
from te_ops._spec import Spec
from te_ops._symbolic.size import evaluate, symbol, symbols
from te_ops.ops._core.record import Record
from te_ops.ops._core.samples import Case, Workload


def from_workload(record: Record, workload: Workload) -> OpCase:
    """A record makes its arguments from numbers, so it is asked twice, with other numbers.

    An axis that follows a name's value in both gets that name. Anything else must not change.
    """
    usual = op_cases.from_workload(record, workload)
    names = sorted({s.name for n in workload.size for s in symbols(n)})
    if not names:
        return usual
    # They are multiples of 8, as packed masks need, and no simple formula maps one pair to another.
    trials = [dict(zip(names, v, strict=False)) for v in ((24, 40, 56, 16), (64, 48, 32, 88))]

    def case_at(values: Mapping[str, int]) -> Case:
        size: Any = tuple(evaluate(n, values) for n in workload.size)
        return record.case(dataclasses.replace(workload, size=size), blank=True)

    def make(blank: bool) -> Case:
        assert blank, "a case with named extents has no values"
        first, second = map(case_at, trials)
        for name, value in first.attributes.items():
            if attribute_values.key({name: value}) != attribute_values.key(
                {name: second.attributes[name]}
            ):
                raise BadValue(
                    f"{record.name}: the usual `{name}` depends on the extents that have names; "
                    f"give it with --attr {name}=VALUE"
                )
        pairs = zip(record.input_names, first.inputs, second.inputs, strict=False)
        inputs = [_named(f"{record.name}: `{name}`", pair, trials) for name, *pair in pairs]
        return Case(*inputs, **first.attributes)

    return dataclasses.replace(usual, make=make)


def _named(subject: str, values: Sequence[Any], trials: Sequence[Mapping[str, int]]) -> Any:
    """The input that has these values in the trials."""
    first, second = values
    if np.shape(first) == np.shape(second):
        return first
    known = {(value, trials[1][name]): symbol(name) for name, value in trials[0].items()}
    axes = [*zip(first.shape, second.shape, strict=False)]
    if first.ndim != second.ndim or any(a != b and (a, b) not in known for a, b in axes):
        raise BadValue(
            f"{subject} has an extent that is a formula of those in --shape; "
            "give each input with --input, and that extent a name of its own"
        )
    return Spec([known.get(axis, axis[0]) for axis in axes], first.dtype)
