"""The text of `Kernel.explain`."""

import re

import pytest
from tvm import topi

import te_ops


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90"])
def test_a_split_reduction_writes_the_bytes_that_the_next_step_reads(target):
    column_sums = te_ops.op(lambda x: topi.sum(x, axis=0))
    text = column_sums.compile(te_ops.Spec((65536, 64), "float32"), target=target).explain()
    ways = int(re.search(r"split (\d+) ways", text)[1])
    moved = re.findall(r"(reads|writes) (\d+) bytes: t0$", text, re.MULTILINE)
    assert moved == [("writes", str(ways * 64 * 4)), ("reads", str(ways * 64 * 4))]
