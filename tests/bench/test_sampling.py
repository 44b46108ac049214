import json
import math
from collections import Counter

import pytest

import te_ops
from te_ops._bench import measure, op_cases, sampling
from te_ops.ops._core.record import RECORDS
from te_ops.ops._core.samples import BENCHMARK_DTYPES, BENCHMARK_SIZES

GROUPS = {
    name: [op_cases.from_workload(record, workload) for workload in record.workloads]
    for name, record in RECORDS.items()
}


def names(cases):
    return [(case.name, case.label) for case in cases]


def test_six_cases_of_an_op_cover_its_layouts_and_dtypes():
    sample = sampling.balanced_sample([GROUPS["fused_bn_reduce"]], 6)
    assert len({(case.workload.layout, case.workload.dtype) for case in sample}) == 6
    assert len({case.workload.size for case in sample}) == 6


def test_the_ops_between_them_cover_the_sizes_evenly():
    uses = Counter(case.workload.size for case in sampling.balanced_sample([*GROUPS.values()], 6))
    counts = [uses[size] for size in BENCHMARK_SIZES]
    assert min(counts) > 0.7 * max(counts)


def test_an_ops_sample_depends_neither_on_other_ops_nor_on_the_count():
    whole = sampling.balanced_sample([*GROUPS.values()], 6)
    assert [case.name for case in whole[: len(GROUPS)]] == list(GROUPS)
    alone = sampling.balanced_sample([GROUPS["relu"]], 3)
    assert names(alone) == names(case for case in whole if case.name == "relu")[:3]


def test_a_sample_larger_than_the_benchmark_is_all_of_it():
    group = GROUPS["top_k"]
    assert sorted(names(sampling.balanced_sample([group], 99))) == sorted(names(group))


def test_random_shapes_follow_the_seed_and_reach_every_op_with_a_roof():
    first, again, other = (sampling.on_random_shapes([*GROUPS.values()], 20, s) for s in (1, 1, 2))
    assert names(first) == names(again)
    sizes = {case.workload.size for case in first}
    assert len(sizes) == 20
    assert sizes.isdisjoint(case.workload.size for case in other)
    assert all(1e6 <= math.prod(size) <= 32e6 for size in sizes)
    assert {case.name for case in first} == {n for n, r in RECORDS.items() if r.bandwidth_bound}
    kinds = {(case.workload.layout, case.workload.dtype) for case in first}
    assert len(kinds) == 2 * len(BENCHMARK_DTYPES)


def test_a_case_is_found_again_from_its_result():
    drawn = sampling.on_random_shapes([GROUPS["batch_norm"]], 4, seed=0)
    for case in [*drawn, *GROUPS["top_k"]]:
        result = json.loads(json.dumps(measure.describe(case)))
        assert sampling.case_of(result).workload == case.workload
    with pytest.raises(te_ops.Error, match="got top_k mine"):
        sampling.case_of(result | {"case": "mine"})
