"""Kernels compiled for fixed arrays, and their files."""

import dataclasses
import os
import pickle
import platform
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import te_ops
from te_ops import Spec
from te_ops._runtime import artifact
from te_ops._runtime.cpu import host
from te_ops.lang import topi
from tests.runtime.small_ops import Summary, add, ramp, reverse, summarise

X = ramp(4, 6)
SPEC = Spec((4, 6), "float32")
FIXTURES = Path(__file__).parents[1] / "fixtures"

on_x86_linux = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs x86-64 Linux"
)


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "summarise.teops"
    summarise.bind(total=False).compile(SPEC).save(path)
    return path


def test_a_kernel_runs_on_any_arrays_like_its_specs():
    kernel = add.compile(SPEC, torch.empty(4, 6))
    for _ in range(2):
        assert_array_equal(kernel(X, X), 2 * X)
        assert_array_equal(kernel(X, ramp(8, 6)[::2]), X + ramp(8, 6)[::2])
        assert torch.equal(kernel(torch.tensor(X), torch.tensor(X)), torch.tensor(2 * X))


def test_numbers_take_the_kernels_dtype():
    kernel = add.compile(Spec((), "int8"), Spec((), "int8"))
    assert_array_equal([kernel(1, 2), kernel(3, 4)], np.array([3, 7], np.int8), strict=True)
    with pytest.raises(te_ops.Error, match="add: `y` must fit in int8, got 300"):
        kernel(1, 300)
    with pytest.raises(te_ops.Error, match="add: `y` must be int8, got the float"):
        kernel(1, 2.5)


def test_an_example_may_require_grad():
    assert_array_equal(reverse.compile(torch.ones(4, 6, requires_grad=True))(X), X[::-1])


@pytest.mark.parametrize(
    ("tensors", "keywords", "message"),
    [
        ((X[:2],), {}, r"`x` must have shape \(4, 6\), got \(2, 6\)"),
        ((X.astype("f8"),), {}, "`x` must have dtype float32, got float64"),
        (
            (np.asfortranarray(X),),
            {},
            r"`x` .*\(0, 1\) \(C order\), got \(1, 0\) \(Fortran order\)",
        ),
        (
            (X,),
            {"out": (np.asfortranarray(X), None, None)},
            r"`out\[0\]` must have the memory order",
        ),
        ((X, X), {}, "`shift` must be None"),
        ((None,), {}, "`x` must be a NumPy, PyTorch or other DLPack array"),
        ((), {}, r"expected the tensors \(x, shift\)"),
        ((X, None, X), {}, r"expected the tensors \(x, shift\)"),
        ((X,), {"total": True}, "a kernel takes no keyword but `out`, got `total`"),
    ],
)
def test_a_kernel_refuses_other_arrays(tensors, keywords, message):
    kernel = summarise.compile(SPEC)
    kernel(X)
    with pytest.raises(te_ops.Error, match=f"summarise: {message}"):
        kernel(*tensors, **keywords)


def test_channels_last_is_refused_by_name():
    kernel = reverse.compile(Spec((2, 3, 4, 5), "float32"))
    with pytest.raises(te_ops.Error, match=r"got .* \(channels_last\)"):
        kernel(torch.ones(2, 3, 4, 5).contiguous(memory_format=torch.channels_last))


def test_source_and_explanation():
    kernel = summarise.compile(SPEC)
    assert re.search(r"^define .*@te_ops_kernel", kernel.source(), re.MULTILINE)
    first, *rest = kernel.explain().splitlines()
    assert first == (
        "summarise(x: float32[4,6], shift: None, total=True) "
        "-> float32[4,6], float32[6], float32[4,6]"
    )
    assert any(line.startswith("pass 1") for line in rest)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("cuda:0", "must name an architecture from sm_70 on"),
        ("cuda:sm_60", "must name an architecture"),
        ({"kind": "cuda", "arch": 90}, "must name an architecture"),
        ("tpu", 'must be "cpu"'),
        (3, "must be a name or a TVM target dict"),
        ({"kind": "llvm", "mcpu": "nonesuch"}, "has the mcpu 'nonesuch'"),
        ({"kind": "llvm", "mtriple": "nonesuch"}, "must have an mtriple"),
        ({"kind": "llvm", "colour": "red"}, "is not a valid TVM target"),
    ],
)
def test_bad_targets(target, message):
    with pytest.raises(te_ops.Error, match=f"reverse: `target` .*{message}"):
        reverse.compile(SPEC, target=target)


@on_x86_linux
def test_a_kernel_for_another_machine_compiles_and_will_not_run():
    kernel = reverse.compile(SPEC, target={"kind": "llvm", "mtriple": "aarch64-linux-gnu"})
    assert "aarch64" in kernel.source()
    with pytest.raises(te_ops.Error, match="reverse: the kernel was built for aarch64"):
        kernel(X)


@on_x86_linux
def test_the_host_target_leaves_out_what_the_system_withholds(monkeypatch):
    from te_ops._codegen.cpu import llvm_target as target
    from te_ops._runtime.target import HOST

    assert set(target.required_features(target.tvm_target(HOST))) == host.features()
    monkeypatch.setattr(host, "features", lambda: frozenset({"sse3", "ssse3"}))
    assert target.required_features(target.tvm_target.__wrapped__(HOST)) == ("sse3", "ssse3")


def test_save_and_load(saved):
    kernel, original = te_ops.load(str(saved)), summarise.bind(total=False).compile(SPEC)
    assert (kernel.explain(), kernel.source()) == (original.explain(), original.source())
    result = kernel(X)
    assert type(result) is Summary
    assert result.total is None
    assert_array_equal(result.flipped, X[::-1])
    assert list(saved.parent.iterdir()) == [saved]


def test_saving_keeps_a_link_a_pipe_and_a_private_mode(saved, tmp_path):
    kernel, link, pipe = reverse.compile(SPEC), tmp_path / "link", tmp_path / "pipe"
    link.symlink_to(saved)
    saved.chmod(0o600)
    kernel.save(link)
    assert link.is_symlink() and saved.stat().st_mode & 0o777 == 0o600
    assert_array_equal(te_ops.load(saved)(X), X[::-1])
    os.mkfifo(pipe)
    with ThreadPoolExecutor() as pool:
        piped = pool.submit(pipe.read_bytes)
        kernel.save(pipe)
        assert piped.result() == saved.read_bytes()


def test_a_kernel_that_has_run_can_be_pickled():
    kernel = summarise.compile(SPEC)
    kernel(X), kernel(X)
    result = pickle.loads(pickle.dumps(kernel))(X)
    assert type(result) is Summary
    assert_array_equal(result.total, X.sum(0))


def test_loading_needs_no_compiler_and_no_cache(saved, tmp_path, python, cache_dir):
    te_ops.op(lambda x: topi.sort(x)).compile(SPEC).save(tmp_path / "sort.teops")
    before = set(cache_dir.iterdir())
    code = """
        import sys, numpy as np, te_ops
        x = -np.arange(24, dtype="float32").reshape(4, 6)
        print(te_ops.load(sys.argv[1])(x).flipped[0, 0], te_ops.load(sys.argv[2])(x)[0, 0])
        print(sorted({"tvm", "torch"} & set(sys.modules)))
        print("libtvm_compiler" in open("/proc/self/maps").read())
    """
    lines = python(code, saved, tmp_path / "sort.teops", PATH="").splitlines()
    assert lines == ["-18.0 -5.0", "[]", "False"]
    assert set(cache_dir.iterdir()) == before


@on_x86_linux
def test_a_file_of_format_version_1_still_runs():
    kernel = te_ops.load(FIXTURES / "column_sums_v1.teops")
    x = ramp(4096, 64)
    for convert in (np.asarray, np.asarray, torch.from_numpy, torch.from_numpy):
        doubled, sums = kernel(convert(x))
        assert_array_equal(doubled, 2 * x)
        assert_array_equal(sums, x.sum(0))
    assert "__TVMBackendParallelLaunch" in kernel.source()
    assert kernel._executable.artifact.requirements.features == ()


def test_damaged_files_are_refused(saved):
    sound = saved.read_bytes()
    flips = [*range(64), *range(64, len(sound), 97), len(sound) - 1]
    damaged = [sound[:i] + bytes([sound[i] ^ 1 << i % 8]) + sound[i + 1 :] for i in flips]
    for data in [*damaged, b"", sound[:20], sound[:-1], sound + b"\0"]:
        saved.write_bytes(data)
        with pytest.raises(te_ops.Error, match=r"summarise\.teops .*damaged"):
            te_ops.load(saved)


def test_a_newer_format_is_refused_by_name(saved):
    data = saved.read_bytes()
    saved.write_bytes(data[:8] + (3).to_bytes(4, "little") + data[12:])
    with pytest.raises(te_ops.Error, match="has format version 3"):
        te_ops.load(saved)


@pytest.mark.parametrize(
    ("needs", "message"),
    [
        ({"features": ("avx1024",)}, "CPU features that are missing: avx1024"),
        ({"triple": "riscv64-linux-gnu"}, "built for riscv64"),
        ({"triple": f"{platform.machine()}-pc-windows-msvc"}, "windows"),
        ({"abi": 2}, "ABI 2"),
        ({"device": "rocm"}, "device rocm"),
        ({"versions": {"apache-tvm": "9.0", "apache-tvm-ffi": "0.1"}}, "apache-tvm 9.0 or later"),
    ],
)
def test_a_file_that_needs_more_than_this_machine_has(saved, needs, message):
    sound = artifact.decode(saved.read_bytes())
    requirements = dataclasses.replace(sound.requirements, **needs)
    saved.write_bytes(artifact.encode(dataclasses.replace(sound, requirements=requirements)))
    with pytest.raises(te_ops.Error, match=f"summarise: .*{message}"):
        te_ops.load(saved)


def test_bad_paths(tmp_path):
    with pytest.raises(te_ops.Error, match="cannot be read: No such file"):
        te_ops.load(tmp_path / "missing")
    with pytest.raises(te_ops.Error, match=r"reverse: .* cannot be written: No such file"):
        reverse.compile(SPEC).save(tmp_path / "missing" / "kernel")
    with pytest.raises(te_ops.Error, match="`path` must be a file's path, got int"):
        te_ops.load(3)
    for path in ("", "a\0b"):
        with pytest.raises(te_ops.Error, match="`path` must be a file's path"):
            reverse.compile(SPEC).save(path)
