"""Every op of the catalogue, and its gradient, on the device.

This is the share of the op tests that CI has time to emulate. `everywhere.py` runs all of them.
"""

import numpy as np
import pytest

import te_ops
from te_ops._jit.op import Op
from te_ops._spec import is_float
from te_ops.ops._core.record import RECORDS
from te_ops.ops._core.samples import Workload
from te_ops.testing import assert_close
from tests.ops import test_catalogue
from tests.ops.quantize import test_abs_max, test_min_max
from tests.ops.test_catalogue import assert_right_on, every_op

pytestmark = pytest.mark.usefixtures("on_gpu")

call_on_cpu = Op.__call__

# No tile divides the first two. The last has whole packets in a row, as ResNet's shapes do.
WORKLOADS = [
    Workload((3, 13, 11, 37), "NHWC", "float32"),
    Workload((5, 31, 29, 3), "NCHW", "float16"),
    Workload((3, 7, 7, 72), "NHWC", "bfloat16"),
]

test_empty_input = test_catalogue.test_empty_input
test_min_max_is_exact_on_near_ties = test_min_max.test_exact_on_near_ties
test_abs_max_is_exact_on_near_ties = test_abs_max.test_exact_on_near_ties


@every_op
@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.dtype)
def test_matches_its_reference(record, workload):
    assert_right_on(record, workload)


@pytest.mark.parametrize("name", [name for name in RECORDS if name != "apply_momentum"])
def test_its_gradient_matches_the_cpus(name):
    """The CPU's are checked against PyTorch's autograd. An optimiser's update has none."""
    record = RECORDS[name]
    case, random = record.case(Workload((3, 7, 9, 5), "NCHW")), np.random.default_rng(1)
    cotangents = [
        np.asarray(random.standard_normal(output.shape), output.dtype)
        for output in record.expected(case)
        if output is not None and is_float(output.dtype.name)
    ]
    inputs = record.op._definition.complete_tensors(case.inputs)
    gradient = te_ops.vjp(record.op.bind(**case.attributes))
    assert_close(gradient(*inputs, *cotangents), call_on_cpu(gradient, *inputs, *cotangents))
