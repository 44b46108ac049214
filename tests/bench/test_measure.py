import dataclasses

import pytest

from te_ops._bench import op_cases, peers
from te_ops._bench.figures import OURS, fastest_peer
from te_ops._bench.measure import measure
from te_ops._bench.roofline import Roofline
from te_ops.ops._core.record import RECORDS
from te_ops.ops._core.samples import Workload

SMALL = Workload((2, 3, 5, 8))
TENSOR_BYTES, VECTOR_BYTES = 2 * 3 * 5 * 8 * 4, 8 * 4


class Faulty(peers.Peer):
    def __init__(self, name, compute):
        self.name, self.xp, self.compute = name, None, compute

    def _bind(self, function, inputs):
        return lambda: self.compute(*inputs)

    def _to_numpy(self, output):
        return output


@pytest.fixture(scope="module")
def roofline():
    return Roofline(16 << 20)


@pytest.mark.parametrize(("compiled_passes", "reads"), [(1, 1), (2, 2), (3, 2)])
def test_bytes_come_from_the_fewest_passes_known(roofline, monkeypatch, compiled_passes, reads):
    monkeypatch.setattr("te_ops._bench.measure.count_passes", lambda kernel: compiled_passes)
    result = measure(op_cases.from_workload(RECORDS["fused_batch_norm"], SMALL), roofline, rounds=1)
    assert result["bytes_read"] == reads * TENSOR_BYTES + 4 * VECTOR_BYTES
    assert result["bytes_written"] == TENSOR_BYTES + 4 * VECTOR_BYTES
    assert result["streams"] == (reads, 1)
    assert not result["exceeds_cache"]
    assert result["contenders"][OURS]["status"] == "ok"


def test_other_attributes_get_no_credit_for_a_second_pass(roofline):
    inference = dataclasses.replace(SMALL, attributes={"is_training": False})
    result = measure(op_cases.from_workload(RECORDS["batch_norm"], inference), roofline, rounds=1)
    assert result["bytes_read"] == TENSOR_BYTES + 4 * VECTOR_BYTES


def test_each_peer_is_checked_and_none_is_dropped(roofline):
    rivals = [
        Faulty("right", lambda x: x.clip(0)),
        Faulty("lazy", lambda x: x),
        Faulty("broken", lambda x: 1 / 0),
    ]
    result = measure(op_cases.from_workload(RECORDS["relu"], SMALL), roofline, rivals, rounds=1)
    statuses = {name: entry["status"] for name, entry in result["contenders"].items()}
    assert statuses == {OURS: "ok", "right": "ok", "lazy": "wrong", "broken": "failed"}
    assert result["contenders"]["broken"]["detail"] == "ZeroDivisionError: division by zero"
    assert fastest_peer(result) == "right"


def test_our_own_result_is_checked(roofline):
    record = dataclasses.replace(RECORDS["relu"], reference=lambda x: x)
    result = measure(op_cases.from_workload(record, SMALL), roofline, rounds=1)
    assert result["contenders"][OURS]["status"] == "wrong"


def test_an_op_that_skips_most_of_its_input_has_no_roof(roofline):
    result = measure(op_cases.from_workload(RECORDS["matrix_diag_part"], SMALL), roofline, rounds=1)
    assert "roof" not in result
