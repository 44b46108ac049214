"""A shape that has been tuned keeps a kernel of its own, where others share one."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import te_ops
from te_ops import Spec
from te_ops._jit import dynamic, lookup, memory_cache
from te_ops._runtime.cpu import host
from te_ops.lang import topi
from tests.tuning.support import FIXTURES, PATIENT, X, keys_of, plant, some_change


@pytest.fixture
def ran(monkeypatch):
    """For the kernel of each general call, whether its shapes are fixed and whether it is tuned."""
    kernels, find = [], dynamic.find

    def noting(request):
        executable, guards = find(request)
        is_tuned = "tuned configuration" in executable.artifact.explanation
        kernels.append(("any size" if executable.extents else "fixed", is_tuned))
        return executable, guards

    monkeypatch.setattr(dynamic, "find", noting)
    return kernels


def test_imported_records_fix_their_shape_alone(te_ops_command, ran, monkeypatch):
    @te_ops.op(dynamic=True)
    def column_sums(x):
        return x + x, topi.sum(x, axis=0)

    def check(length):
        x = np.arange(length * 64, dtype="float32").reshape(-1, 64) % 7
        doubled, sums = column_sums(x)
        assert_array_equal(doubled, 2 * x)
        assert_array_equal(sums, x.sum(0))
        return ran[-1]

    monkeypatch.setattr(host, "identity", lambda: "Linux x86_64 AuthenticAMD 25 1")
    monkeypatch.setenv("TE_OPS_NUM_THREADS", "2")
    assert check(512) == ("any size", False)
    te_ops_command("tuning", "import", FIXTURES / "records_v1.jsonl")
    assert check(500) == ("any size", False)
    assert check(512) == ("fixed", True)
    monkeypatch.setattr(lookup, "_trace", None)
    assert check(513) == ("any size", False)


def test_a_tuned_weight_does_not_fix_every_batch_size(ran, monkeypatch):
    op = te_ops.op(lambda x, weight: (x * 3.0, weight + weight), dynamic=True)
    kernel = str(op.compile(X[:20], X)._signature)
    for key in keys_of(op, X[:20], X):
        plant(key, some_change(), kernel=kernel)
    memory_cache.forget_all()
    op(X[:20], X)
    op(X[:21], X)
    monkeypatch.setattr(lookup, "_trace", None)
    op(X[:22], X)
    assert ran == [("fixed", True), ("any size", False), ("any size", False)]


def test_a_model_runs_what_was_tuned(slow_default, ran):
    import torch

    import te_ops.torch

    layers = torch.nn.Sequential(torch.nn.BatchNorm2d(8), torch.nn.ReLU()).eval()
    model, x = te_ops.torch.accelerate(layers), torch.tensor(X).reshape(4, 8, 12, 20)
    with torch.no_grad():
        model(x)
        assert ran == [("any size", False)]
        (tuned,) = te_ops.tune(model, x, trials=1, timeout=PATIENT).kernels
        ran.clear()
        for batch in (x[:3], x):
            assert_allclose(model(batch), np.maximum(batch.numpy(), 0) / np.sqrt(1 + 1e-5), 1e-6)
    assert ran == [("any size", False), ("fixed", True)]
    assert tuned.configuration != "default"


def test_a_later_process_needs_no_compiler_for_either_kind(python):
    op, spec = te_ops.ops.relu, Spec((96, 80), "float32")
    plant(*keys_of(op, spec), some_change(), kernel=str(op.compile(spec)._signature))
    memory_cache.forget_all()
    code = """
        import sys, numpy as np, te_ops
        for length in (3, 4, 5, 96, 97):
            te_ops.ops.relu(np.ones((length, 80), "float32"))
        for kernel in te_ops.ops.relu._memory.kernels.values():
            is_tuned = "tuned configuration" in kernel.executable().artifact.explanation
            print(kernel.signature.inputs[0], is_tuned)
        print("tvm" in sys.modules)
    """
    python(code)
    *_, shared, tuned, has_compiler = python(code).splitlines()
    assert (shared, tuned) == ("float32[n0,80] False", "float32[96,80] True")
    assert has_compiler == "False"
