"""CUDA kernels as things to compile, cache, save and load."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import te_ops
from te_ops._runtime import artifact, cache
from te_ops._runtime.cuda import binary, compiler, driver
from te_ops._runtime.devices import parse_target
from tests.cuda import emulator, gpus
from tests.runtime.small_ops import ramp, reverse, summarise

X = ramp(8, 16)
FIXTURE = Path(__file__).parents[2] / "fixtures" / "column_sums_cuda_v1.teops"


def architecture(kernel):
    return binary.architecture(kernel._executable.artifact)


@pytest.fixture
def emulated(needs_emulator, monkeypatch):
    """Device 0 is sm_90, and device 1 is sm_80."""
    return gpus.emulate(monkeypatch)


@pytest.fixture
def compiled(emulated, cache_dir, monkeypatch):
    """The architectures that cubins are made for during the test, which starts with none."""
    made, found = [], compiler.find()
    compile_image = found.compile
    found.compile = lambda source, arch: made.append(arch) or compile_image(source, arch)
    monkeypatch.setattr(compiler, "find", lambda *needs: found)
    return made


@pytest.fixture
def no_driver(monkeypatch, tmp_path):
    monkeypatch.setattr(driver, "LIBRARY", str(tmp_path / "libcuda.so.1"))


def remove_compilers(monkeypatch):
    for kind in (compiler.Nvrtc, compiler.Nvcc):
        monkeypatch.setattr(kind, "installed", list)
    monkeypatch.setattr(compiler, "find", lambda *needs: compiler._find.__wrapped__("", *needs))


@pytest.mark.parametrize(
    ("target", "arch"),
    [
        ("cuda", "sm_80"),
        ({"kind": "cuda"}, "sm_80"),
        ("cuda:sm_90", "sm_90"),
        ("CUDA:sm_120", "sm_120"),
        ({"kind": "cuda", "arch": "sm_86"}, "sm_86"),
    ],
)
def test_targets_without_a_gpu(no_driver, target, arch):
    assert parse_target(target).options == arch


def test_the_bare_target_is_the_gpu_at_hand(emulated):
    assert architecture(reverse.compile(X, target="cuda")) == "sm_90"
    assert architecture(reverse.compile(emulated.put(X, 1), target="cuda")) == "sm_80"
    with emulator.device(1).made_current():
        assert architecture(reverse.compile(X, target="cuda")) == "sm_80"


def test_only_a_call_needs_a_driver_or_a_compiler(no_driver, monkeypatch, tmp_path):
    remove_compilers(monkeypatch)
    kernel = summarise.compile(X, target="cuda")
    kernel.save(tmp_path / "kernel.teops")
    loaded = te_ops.load(tmp_path / "kernel.teops")
    assert "__global__" in kernel.source() and "pass 1" in kernel.explain()
    assert (loaded.source(), loaded.explain()) == (kernel.source(), kernel.explain())
    with pytest.raises(te_ops.Error, match=r"summarise: .* install the driver"):
        loaded(X)


def test_without_a_compiler_a_call_says_what_to_install(emulated, monkeypatch):
    remove_compilers(monkeypatch)
    with pytest.raises(te_ops.Error, match=r'reverse: .* pip install "te-ops\[cuda\]"'):
        te_ops.op(reverse.__wrapped__)(emulated.put(X))


def test_the_cache_holds_a_cubin_per_architecture(emulated, compiled, cache_dir, builds):
    def call_as_a_new_process():
        op = te_ops.op(reverse.__wrapped__)
        for device in (0, 1):
            assert_array_equal(op(emulated.put(X, device)).get(), X[::-1])

    call_as_a_new_process()
    call_as_a_new_process()
    assert compiled == ["sm_90", "sm_80"] and len(builds) == 2

    for cubin in cache_dir.glob("*.cubin"):
        cubin.write_bytes(cubin.read_bytes()[:-1])
    call_as_a_new_process()
    assert compiled == ["sm_90", "sm_80"] * 2
    cache.clear()
    assert not list(cache_dir.iterdir())


def test_a_saved_kernel_runs_without_a_compiler(emulated, monkeypatch, tmp_path):
    summarise.compile(X, 0.0, target="cuda").save(tmp_path / "kernel.teops")
    remove_compilers(monkeypatch)
    te_ops.load(tmp_path / "kernel.teops").save(tmp_path / "again.teops")
    result = te_ops.load(tmp_path / "again.teops")(emulated.put(X), 2)
    assert_array_equal(result.shifted.get(), X + 2)
    assert_array_equal(result.total.get(), X.sum(0))


def test_a_kernel_runs_on_a_later_architecture_and_not_an_earlier(emulated, compiled, tmp_path):
    reverse.compile(X, target="cuda:sm_80").save(tmp_path / "kernel.teops")
    older = te_ops.load(tmp_path / "kernel.teops")
    for device in (1, 0):
        assert_array_equal(older(emulated.put(X, device)).get(), X[::-1])
    assert compiled == ["sm_80", "sm_90"]
    with pytest.raises(te_ops.Error, match=r"reverse: .* sm_90 or later, and cuda:1 is sm_80"):
        reverse.compile(X, target="cuda:sm_90")(emulated.put(X, 1))


def test_a_file_of_a_later_abi_is_refused(tmp_path):
    saved = artifact.decode(FIXTURE.read_bytes())
    needs = dataclasses.replace(saved.requirements, abi=4)
    (tmp_path / "later").write_bytes(
        artifact.encode(dataclasses.replace(saved, requirements=needs))
    )
    with pytest.raises(te_ops.Error, match="column_sums: the kernel needs CUDA ABI 4"):
        te_ops.load(tmp_path / "later")


def test_a_file_of_format_version_1(gpu):
    x = ramp(4096, 64)
    doubled, sums = te_ops.load(FIXTURE)(gpu.put(x))
    assert_array_equal(gpu.get(doubled), x + x)
    assert_array_equal(gpu.get(sums), x.sum(0))


@pytest.mark.parametrize("abi", [1, 2])
def test_a_file_of_each_abi_takes_numbers(gpu, abi):
    kernel, x = te_ops.load(FIXTURE.with_name(f"scaled_sums_cuda_abi{abi}.teops")), ramp(4096, 64)
    assert kernel._executable.artifact.requirements.abi == abi
    for factor in (2.0, -0.5, gpu.put(np.array(4, "float32"))):
        value = factor if isinstance(factor, float) else 4
        scaled, sums = kernel(gpu.put(x), factor)
        assert_array_equal(gpu.get(scaled), x * value)
        assert_array_equal(gpu.get(sums), x.sum(0) * value)


def test_loading_and_warm_calls_need_no_part_of_tvm(emulated, python):
    te_ops.ops.relu(emulated.put(X))
    code = """
        import sys, numpy, pytest, te_ops
        from tests.cuda import gpus

        gpu = gpus.emulate(pytest.MonkeyPatch())
        _, sums = te_ops.load(sys.argv[1])(gpu.put(numpy.ones((4096, 64), "float32")))
        positive = te_ops.ops.relu(gpu.put(numpy.full((8, 16), -1, "float32")))
        print(sums.get()[0], positive.get().max(), [m for m in sys.modules if m.startswith("tvm")])
    """
    assert python(code, FIXTURE) == "4096.0 0.0 []"
