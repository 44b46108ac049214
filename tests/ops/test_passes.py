"""Every benchmark workload takes the fewest passes, and none reaches the fallback.

The kernels are fused and scheduled at full size, but no code is generated and nothing runs.
"""

import re

import pytest

from te_ops._pipeline.trace import trace
from te_ops._runtime.target import HOST
from te_ops._spec import Spec
from te_ops.ops._core.record import RECORDS
from tests.explanations import explain_graph


def spec_of(array):
    order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
    return Spec(array.shape, array.dtype.name, order=order)


def explain(record, workload):
    case = record.case(workload, blank=True)
    specs = [spec_of(array) for array in case.inputs]
    traced = trace(record.op._definition, specs, {**record.defaults, **case.attributes})
    names = traced.signature.input_names, traced.signature.output_names
    return explain_graph(traced.graph, HOST, *names)


@pytest.mark.parametrize("record", RECORDS.values(), ids=RECORDS)
def test_fewest_passes_and_no_fallback(record):
    assert record.workloads
    for workload in record.workloads:
        explanation = explain(record, workload)
        passes = re.findall(r"^pass \d+.*", explanation, re.MULTILINE)
        # A block that stays in the cache is reduced and then used in a single pass.
        saved = sum("in cache" in line for line in passes)
        assert record.passes - saved <= len(passes) <= record.passes, f"{workload}\n{explanation}"
        assert "fallback" not in explanation, f"{workload}\n{explanation}"
