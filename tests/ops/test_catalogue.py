"""What every op of the catalogue is held to, by virtue of having a record."""

import re

import numpy as np
import pytest

import te_ops
from te_ops._spec import is_float
from te_ops.ops._core.record import RECORDS
from te_ops.ops._core.samples import Case, Draw, Workload
from te_ops.testing import check_gradients

# No vector width divides these, and no two axes are equally long.
WIDE, NARROW = (3, 5, 7, 37), (2, 9, 11, 3)
USUAL = Workload(WIDE)
WORKLOADS = [
    USUAL,
    Workload(NARROW, "NCHW", "float16"),
    Workload(NARROW, "NHWC", "bfloat16"),
    Workload(WIDE, "NCHW", "float64"),
]
# An op that depends on the layout also gets the other two pairs that are benchmarked.
LAYOUT_WORKLOADS = [Workload(NARROW, "NCHW", "float32"), Workload(WIDE, "NHWC", "float16")]
# Gradient rules that are not the slope of the op's values. Their families' tests check them.
BY_CONVENTION = {
    # It refuses.
    "apply_momentum",
    # They hold running statistics constant.
    "batch_norm",
    "batch_norm_fold",
    "batch_norm_fold2",
    "correction_mul",
    # Its usual `y` is a ReLU's output, so on the step at 0.
    "relu_grad",
    # They pass straight through a rounding.
    *(name for name in RECORDS if name.startswith("fake_")),
}

every_op = pytest.mark.parametrize("record", RECORDS.values(), ids=RECORDS)


def workloads_of(record):
    both_layouts = len({workload.layout for workload in record.workloads}) == 2
    return WORKLOADS + LAYOUT_WORKLOADS * both_layouts


def assert_matches_reference(record, case, what):
    before = [np.asarray(value).tobytes() for value in case.inputs if value is not None]
    outputs = record.op(*case.inputs, **case.attributes)
    assert [np.asarray(value).tobytes() for value in case.inputs if value is not None] == before
    assert record.mismatch(outputs, record.expected(case)) is None, what


def assert_refused(record, case, argument):
    with pytest.raises(te_ops.Error) as caught:
        record.op(*case.inputs, **case.attributes)
    op, _, reason = str(caught.value).partition(": ")
    assert op == record.name
    assert re.search(rf"\b{argument}\b", reason), f"does not name {argument}: {reason}"


def replaced(record, case, argument, value):
    arguments = dict(zip(record.input_names, case.inputs, strict=False))
    attributes = dict(case.attributes)
    target = arguments if argument in arguments else attributes
    target[argument] = value(target[argument]) if callable(value) else value
    return Case(*arguments.values(), **attributes)


def full_size_inputs(record, case):
    named = zip(record.input_names, case.inputs, strict=False)
    return [name for name, value in named if np.ndim(value) > 2]


def with_nonfinite(array):
    """NaN and both infinities, in three channels whatever the layout."""
    array = array.copy(order="K")
    array[0, 0, 0, 0], array[1, 1, 1, 1], array[-1, -1, -1, -1] = np.nan, np.inf, -np.inf
    return array


def assert_right_on(record, workload):
    case = record.case(workload)
    assert_matches_reference(record, case, workload)
    for name, value in zip(record.input_names, case.inputs, strict=False):
        if record.nonfinite and np.ndim(value) == 4 and is_float(value.dtype.name):
            poisoned = replaced(record, case, name, with_nonfinite)
            assert_matches_reference(record, poisoned, f"{workload}, NaN and inf in {name}")


@every_op
def test_matches_its_reference(record):
    for workload in workloads_of(record):
        assert_right_on(record, workload)


@pytest.mark.parametrize(
    ("record", "case"),
    [
        pytest.param(record, case, id=f"{name}-{number}")
        for name, record in RECORDS.items()
        for number, case in enumerate(record.samples(Draw(USUAL)))
    ],
)
def test_matches_its_reference_on_samples(record, case):
    assert_matches_reference(record, case, case.attributes)


@pytest.mark.parametrize(
    "name", [name for name in RECORDS if RECORDS[name].bprop and name not in BY_CONVENTION]
)
def test_its_gradient_rule_matches_finite_differences(name):
    case = RECORDS[name].case(Workload((2, 3, 2, 5), dtype="float64"))
    check_gradients(RECORDS[name].op, *case.inputs, attributes=case.attributes, order=1)


@every_op
def test_empty_input(record):
    case = record.case(Workload((2, 0, 3, 5)))
    if record.refuses_empty:
        assert_refused(record, case, "x")
    else:
        assert_matches_reference(record, case, "empty")


@every_op
def test_refuses_its_invalid_samples(record):
    case = record.case(USUAL)
    for invalid in record.invalid:
        assert_refused(
            record, replaced(record, case, invalid.argument, invalid.value), invalid.argument
        )
    if "layout" in record.defaults:
        assert_refused(record, replaced(record, case, "layout", "NHCW"), "layout")


@every_op
def test_refuses_a_wrong_shape_or_dtype(record):
    case = record.case(USUAL)
    for name in record.input_names[: len(case.inputs)]:
        # A lone full-size input has nothing to disagree with.
        if full_size_inputs(record, case) != [name]:
            misshapen = replaced(record, case, name, lambda value: np.stack([value] * 13, -1))
            assert_refused(record, misshapen, name)
        if not record.gathers:
            assert_refused(record, replaced(record, case, name, lambda v: np.asarray(v) > 0), name)


@every_op
def test_the_comparison_notices_a_wrong_output(record):
    expected = record.expected(record.case(USUAL))
    assert record.mismatch(expected, expected) is None
    for position, output in enumerate(expected):
        if output is not None:
            wrong = output.copy()
            wrong.flat[-1] = not wrong.flat[-1] if wrong.dtype == bool else wrong.flat[-1] + 1
            outputs = (*expected[:position], wrong, *expected[position + 1 :])
            assert f"output {position}" in record.mismatch(outputs, expected)
