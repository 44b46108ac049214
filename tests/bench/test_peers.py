"""The peers compute the catalogue's ops, or their times would mean nothing."""

from dataclasses import replace

import numpy as np
import pytest

from te_ops._bench import peers
from te_ops._bench.accuracy import comparable, judge_peer
from te_ops._bench.peers.baselines import Unscheduled
from te_ops.ops._core.record import RECORDS
from te_ops.ops._core.samples import Workload

ON_VECTORS_ONLY = {"bn_grad2", "fused_bn_update", "fused_mul_div_rsqrt_mul_isfinite_red"}


def make(kind):
    if not kind.installed():
        pytest.skip(f"{kind.package} is not installed")
    return kind()


def small_workloads(record):
    return {str(w): w for w in (replace(w, size=(4, 5, 6, 56)) for w in record.workloads)}.values()


def run(peer, record, case):
    return peer.to_numpy(peer.prepare(record, case)())


def assert_agrees(peer, record, case):
    got, expected = (
        comparable(record, case, o) for o in (run(peer, record, case), record.expected(case))
    )
    assert record.mismatch(got, expected, exact=False) is None


def test_every_op_with_a_full_size_tensor_has_a_formula():
    assert set(peers.FORMULAS) == set(RECORDS) - ON_VECTORS_ONLY


@pytest.mark.parametrize("name", peers.FORMULAS)
def test_eager_meets_the_catalogues_tolerance(name):
    peer, record = make(peers.Eager), RECORDS[name]
    for workload in small_workloads(record):
        assert_agrees(peer, record, record.case(workload))


@pytest.mark.parametrize("name", peers.FORMULAS)
def test_the_formulas_that_get_compiled_are_right(name):
    peer, record = make(peers.Eager), RECORDS[name]
    peer.xp = make(peers.Compiled).xp
    for workload in small_workloads(record):
        assert_agrees(peer, record, record.case(workload))


def assert_is_a_rival(peer, record):
    for workload in small_workloads(record):
        case = record.case(workload)
        verdict = judge_peer(record, case, run(peer, record, case), record.expected(case))
        assert verdict["status"] == "ok", (record.name, str(workload), verdict)


@pytest.mark.parametrize("name", peers.FORMULAS)
def test_jax_is_a_rival(name):
    assert_is_a_rival(make(peers.Jax), RECORDS[name])


def test_pytorchs_own_ops_are_rivals():
    peer = make(peers.Native)
    assert "fake_quant_with_min_max" in peer.formulas
    for name in peer.formulas:
        assert_is_a_rival(peer, RECORDS[name])


def test_unscheduled_tvm_is_a_rival():
    record, peer = RECORDS["fused_batch_norm"], Unscheduled()
    assert_agrees(peer, record, record.case(Workload((4, 5, 6, 7))))


@pytest.mark.parametrize(
    ("name", "attributes"),
    [
        ("apply_momentum", {"use_nesterov": True, "gradient_scale": 0.5}),
        ("batch_norm", {"is_training": False}),
        ("batch_norm_grad", {"is_training": False}),
        ("batch_norm_fold", {"freeze_bn": 0}),
        ("batch_norm_fold_grad", {"freeze_bn": 0}),
        ("batch_norm_fold2", {"freeze_bn": 0}),
        ("batch_norm_fold2_grad", {"freeze_bn": 0}),
        ("fake_quant_with_min_max", {"quant_delay": 100, "ema": False}),
        ("fake_quant_with_min_max", {"symmetric": True, "narrow_range": True, "training": False}),
        ("fake_quant_with_min_max_grad", {"quant_delay": 100}),
        ("fake_quantize_dequantize_abs_max", {"round_type": 0, "bit_length": 4}),
        ("fake_quantize_dequantize_moving_average_abs_max", {"is_test": True}),
        ("maximum_grad", {"grad_x": False}),
        ("reduction_layer", {"op": "MEAN", "axis": -2}),
        ("reduction_layer", {"op": "ASUM"}),
        ("top_k", {"sorted": False}),
    ],
)
def test_formulas_follow_the_attributes(name, attributes):
    record = RECORDS[name]
    case = record.case(Workload((4, 5, 6, 7), attributes=attributes))
    assert_agrees(make(peers.Eager), record, case)


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_other_dtypes_reach_pytorch_and_come_back(dtype):
    record = RECORDS["fused_bn_follow_relu"]
    assert_agrees(make(peers.Eager), record, record.case(Workload((4, 5, 6, 7), dtype=dtype)))


@pytest.mark.parametrize("name", peers.FORMULAS)
def test_a_peer_writes_its_outputs_and_leaves_the_inputs_alone(name):
    record = RECORDS[name]
    workload = replace(record.workloads[0], size=(4, 5, 6, 56))
    case = record.case(workload)
    outputs = run(make(peers.Eager), record, case)
    for given, original in zip(case.inputs, record.case(workload).inputs, strict=True):
        np.testing.assert_array_equal(given, original)
        if np.ndim(given) > 1:
            assert not any(np.shares_memory(given, output) for output in outputs)


def test_every_case_is_compiled_however_many_there_are(monkeypatch):
    torch = pytest.importorskip("torch")
    graphs = []

    def counting_backend(graph, _):
        graphs.append(graph)
        return graph

    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **k: compile_(f, backend=counting_backend, **k))
    peer, record = peers.Compiled(), RECORDS["relu"]
    sizes = range(1, torch._dynamo.config.recompile_limit + 3)
    for size in sizes:
        assert_agrees(peer, record, record.case(Workload((size, 2, 2, 2))))
    assert len(graphs) == len(sizes)
