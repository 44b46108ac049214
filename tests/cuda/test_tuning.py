"""Tuning for CUDA. The emulator's clock says nothing about a GPU, so no test asks who won."""

import random
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import te_ops
from te_ops import Spec
from te_ops._runtime.cuda import driver
from te_ops._tuning import runners
from te_ops.lang import topi
from te_ops.schedules.cuda.config import DEFAULT, OPTIONS
from tests.cuda import gpus
from tests.schedules.cuda.harness import check
from tests.tuning.support import PATIENT, keys_of, plant, stored

X = np.random.default_rng(0).integers(-4, 5, (150, 24)).astype("float32")
CHANGE = {name: values[0] for name, values in list(OPTIONS.items())[:1]}


def column_sums(x):
    return topi.sum(x, axis=0)


def test_candidates_are_checked_and_timed_on_the_gpu(needs_emulator, cache_dir, monkeypatch):
    gpu, op = gpus.emulate(monkeypatch), te_ops.op(column_sums)
    monkeypatch.setattr(runners, "_WORKER", "tests.tuning.emulated_worker")
    x = gpu.put(X)
    report = te_ops.tune(op, x, trials=2, timeout=PATIENT)
    assert report.trials == 2 and not report.failures
    assert {trial.device for trial in stored("trial")} == {"cuda sm_90 Emulated GPU 0"}

    plant(*keys_of(op, x), CHANGE, "cuda sm_90 Emulated GPU 0", when=4e9)
    te_ops._jit.memory_cache.forget_all()
    assert f"tuned configuration ({next(iter(CHANGE))}=" in op.compile(x).explain()
    assert_allclose(gpu.get(op(x)), X.sum(0))
    assert "tuned" not in op.compile(gpu.put(X, device=1)).explain()
    with pytest.raises(te_ops.Error, match="tuning for sm_75 needs such a GPU"):
        te_ops.tune(op, X, target="cuda:sm_75")


def test_a_kernel_for_any_size_is_tuned_on_the_gpu(needs_emulator, cache_dir, monkeypatch):
    gpu, op = gpus.emulate(monkeypatch), te_ops.op(column_sums)
    monkeypatch.setattr(runners, "_WORKER", "tests.tuning.emulated_worker")
    spec = Spec(("n", 24), "float32")
    report = te_ops.tune(op, spec, target="cuda", trials=1, timeout=PATIENT)
    assert report.trials == 1 and not [f for f in report.failures if ": slow: " not in f]

    plant(stored("trial")[0].group, CHANGE, "cuda sm_90 Emulated GPU 0", when=4e9)
    te_ops._jit.memory_cache.forget_all()
    kernel = op.compile(spec, target="cuda")
    assert f"tuned configuration ({next(iter(CHANGE))}=" in kernel.explain()
    assert_allclose(gpu.get(kernel(gpu.put(X))), X.sum(0))


def test_without_a_gpu_a_kernel_takes_the_records_of_its_architecture(cache_dir, monkeypatch):
    monkeypatch.setattr(driver, "LIBRARY", "no-such-driver.so")
    op, spec = te_ops.op(column_sums), Spec(X.shape, X.dtype)
    plant(*keys_of(op, spec, target="cuda:sm_90"), CHANGE, "cuda sm_90 NVIDIA H100")
    te_ops._jit.memory_cache.forget_all()
    assert "tuned" in op.compile(spec, target="cuda:sm_90").explain()
    assert "tuned" not in op.compile(spec, target="cuda:sm_80").explain()
    with pytest.raises(te_ops.Error, match="needs an NVIDIA GPU"):
        te_ops.tune(op, spec, target="cuda")


@pytest.mark.parametrize("seed", range(2))
def test_any_combination_of_options_is_right(needs_emulator, seed):
    draw = random.Random(seed)
    config = replace(DEFAULT, **{name: draw.choice(values) for name, values in OPTIONS.items()})

    def function(x):
        return topi.sum(x, axis=0), x - topi.max(x, axis=1, keepdims=True)

    check(function, (X.sum(0), X - X.max(1, keepdims=True)), X, config=config)
