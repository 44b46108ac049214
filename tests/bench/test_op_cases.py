from te_ops._bench import op_cases
from te_ops.ops._core.record import RECORDS
from te_ops.ops._core.samples import Workload


def cases(record, **choice):
    return [op_cases.from_workload(record, w) for w in op_cases.select_workloads(record, **choice)]


def labels(name, **choice):
    return [case.label for case in cases(RECORDS[name], **choice)]


def test_a_choice_replaces_only_its_own_field():
    assert labels("fused_bn_reduce", sizes=[(1, 2, 3, 4)], dtypes=["bfloat16"]) == [
        "1x2x3x4 NHWC bfloat16",
        "1x4x2x3 NCHW bfloat16",
    ]
    assert labels("top_k", sizes=[(2, 1, 1, 99)], dtypes=["float16"]) == [
        "2x1x1x99 float16 k=5",
        "2x1x1x99 float16 k=50",
    ]
    assert len(labels("top_k", attributes={"k": 3})) == len(labels("top_k")) // 2


def test_a_size_listed_in_one_layout_can_be_had_in_both():
    both = {"sizes": [(128, 32, 32, 64)], "layouts": ["NHWC", "NCHW"], "dtypes": ["float32"]}
    assert labels("batch_norm", **both) == [
        "128x32x32x64 NHWC float32",
        "128x64x32x32 NCHW float32",
    ]


def test_a_case_is_compiled_for_the_memory_order_of_its_inputs():
    record = RECORDS["fake_quant_with_min_max_vars_per_channel"]
    op_case = op_cases.from_workload(record, Workload((2, 3, 5, 8), "NCHW"))
    inputs = op_case.make(False).inputs
    assert not inputs[0].flags.c_contiguous
    assert record.mismatch(op_case.compile()(*inputs), record.expected(op_case.make(False))) is None
