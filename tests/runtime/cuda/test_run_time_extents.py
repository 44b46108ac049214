"""Calls of one CUDA kernel at several values of its run-time extents."""

import json

from numpy.testing import assert_array_equal

import te_ops
from te_ops import Spec
from te_ops._runtime.cuda import driver
from tests.runtime.cuda.test_kernels import remove_compilers
from tests.runtime.small_ops import ramp, summarise
from tests.symbolic.kernels import Variant

SPECS = [Spec(("n", "c"), "float32"), Spec((), "float32")]


def test_each_size_has_a_fast_path_and_all_share_one_module(gpu, general_calls, monkeypatch):
    loads, load = [], driver.Device.load
    monkeypatch.setattr(driver.Device, "load", lambda *args: loads.append(1) or load(*args))
    variant = Variant(summarise, SPECS, {"n": 4_096, "c": 64}, "cuda")
    kernels = {(n, c): variant.at(n=n, c=c) for n, c in [(1, 1), (301, 8), (7, 13)]}
    for shift in (2.0, -3.0):
        for shape, kernel in kernels.items():
            x = ramp(*shape)
            results = kernel(gpu.put(x), shift)
            for got, expected in zip(results, (x + shift, x.sum(0), x[::-1]), strict=True):
                assert_array_equal(gpu.get(got), expected, strict=True)
    assert len(general_calls) == len(kernels) and len(loads) == 1


def test_only_run_time_extents_need_the_later_abi():
    symbolic = Variant(summarise, SPECS, {"n": 64, "c": 64}, "cuda").artifact
    fixed = summarise.compile(ramp(64, 64), 0.0, target="cuda")._executable.artifact
    assert (symbolic.requirements.abi, fixed.requirements.abi) == (3, 2)
    # A release that knows only ABI 2 would refuse a further field.
    for launch in json.loads(fixed.objects[0])["launches"]:
        assert launch.keys() == {"kernel", "grid", "block", "buffers", "numbers", "waits"}


def test_a_saved_kernel_serves_every_extent_without_a_compiler(emulated_gpu, monkeypatch, tmp_path):
    summarise.compile(*SPECS, target="cuda").save(tmp_path / "kernel.teops")
    remove_compilers(monkeypatch)
    kernel = te_ops.load(tmp_path / "kernel.teops")
    for shape in [(1, 1), (301, 8), (7, 13)]:
        x = ramp(*shape)
        assert_array_equal(emulated_gpu.get(kernel(emulated_gpu.put(x), 1.0).total), x.sum(0))
