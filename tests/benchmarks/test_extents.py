import dataclasses
import logging

import pytest

import te_ops
from benchmarks import extents
from te_ops._bench import op_cases
from te_ops.ops._core.record import RECORDS
from te_ops.ops._core.samples import Workload

RELU = op_cases.from_workload(RECORDS["relu"], Workload((2, 3, 5, 8)))


@pytest.mark.usefixtures("cache_dir")
@pytest.mark.parametrize("named", [False, True])
def test_each_column_has_a_kernel_for_the_axes_that_it_names(named, caplog):
    caplog.set_level(logging.INFO, "te_ops.cache")
    result = extents.compare(extents.from_catalogue(RELU), rounds=1, named=named)
    shapes = {message.partition("[")[2].partition("]")[0] for message in caplog.messages}
    assert shapes == {"2,3,5,8", "n0,3,5,8", "n0,n1,n2,8", "n0,n1,n2,n3"}
    assert result["ratios"]["all"] == result["all"]["seconds"] / result["fixed"]["seconds"]


def test_a_wrong_result_is_not_timed():
    wrong = dataclasses.replace(RELU, op=te_ops.op(lambda x: x + 1.0))
    with pytest.raises(te_ops.Error, match="relu is wrong on 2x3x5x8"):
        extents.compare(extents.from_catalogue(wrong), rounds=1)
