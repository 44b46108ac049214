"""`te-ops export --target cuda`: the C host code runs on the emulated driver."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import te_ops
from te_ops import Spec, ops
from te_ops._export import export
from te_ops._runtime.cuda import compiler
from tests.cli.conftest import te_ops_command  # noqa: F401
from tests.cuda import emulator, gpus
from tests.cuda.emulator import build, memory
from tests.export.programs import compile_c, function

pytestmark = pytest.mark.usefixtures("needs_emulator")

SHAPE = (4, 30, 30, 8)


@pytest.fixture(scope="module")
def folder(needs_emulator, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    with pytest.MonkeyPatch.context() as patch:
        gpus.emulate(patch)
        sums = ops.fused_bn_reduce.bind(layout="NHWC")
        export(sums.compile(Spec(SHAPE, "float32"), target="cuda:sm_90"), folder, "sums")
        export(ops.relu.compile(Spec((0,), "float32"), target="cuda:sm_90"), folder, "empty")
    include, sources = ("-isystem", build.cuda_headers()), folder.glob("*.c")
    compile_c(folder / "all.so", "-shared", "-fPIC", *include, *sources, build.device_library())
    return folder


def arguments(folder, device=0):
    """Small whole numbers, the two outputs and the workspace."""
    size = re.search(r"TE_OPS_sums_WORKSPACE_BYTES (\d+)u", (folder / "sums.h").read_text())
    x = emulator.empty(Spec(SHAPE, "float32"), 16, device)
    memory.write(x, np.random.default_rng(0).integers(-4, 5, SHAPE))
    outputs = [emulator.empty(Spec((8,), "float32"), 16, device) for _ in range(2)]
    return x, *outputs, memory.allocate(int(size[1]), 256, device)


def test_c_launches_on_the_stream_given(folder):
    x, total, squares, workspace = arguments(folder)
    assert workspace.size
    memory.take_activity()
    with emulator.device().made_current():
        assert function(folder / "all.so", "sums")(x, total, squares, workspace, 77) is None
        assert function(folder / "all.so", "empty")(None, None, None, None) is None
    assert memory.take_activity() == [("launch", 0, 77)] * 2
    assert np.array_equal(total, x.sum((0, 1, 2)))
    assert np.array_equal(squares, (x * x).sum((0, 1, 2)))


def test_c_says_what_is_wrong_and_launches_nothing(folder):
    sums, (x, *rest) = function(folder / "all.so", "sums"), arguments(folder)
    memory.take_activity()
    assert sums(x.ctypes.data + 4, *rest, None) == "sums: in_x must be aligned to 16 bytes"
    assert sums(x, *rest[:2], None, None) == "sums: workspace is NULL"
    with ThreadPoolExecutor(1) as fresh_thread:
        assert "call cudaSetDevice" in fresh_thread.submit(sums, x, *rest, None).result()
    with emulator.device(1).made_current():  # It is sm_80.
        assert "built for sm_90: cuModuleLoadData failed" in sums(*arguments(folder, 1), None)
    assert not memory.take_activity()


def test_python_runs_the_same_files(folder, monkeypatch):
    gpu, x = gpus.emulate(monkeypatch), np.ones(SHAPE, np.float32)
    total, _ = te_ops.load(folder / "sums.teops")(gpu.put(x))
    assert gpu.get(total).tolist() == [3600] * 8


def test_the_real_compilers_cubin_is_embedded(te_ops_command, tmp_path):  # noqa: F811
    flags = "--input", "64", "--target", "cuda:sm_80", "--output", tmp_path
    assert te_ops_command("export", "relu", *flags).status == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["relu.c", "relu.h", "relu.teops"]
    listed = re.search(r"cubin\[\] = {(.*?),\s*}", (tmp_path / "relu.c").read_text(), re.DOTALL)
    cubin = bytes(map(int, listed[1].split(",")))
    assert cubin.startswith(b"\x7fELF")
    assert (tmp_path / "relu.teops").read_bytes().endswith(cubin)


def test_with_no_compiler_it_says_what_to_install(te_ops_command, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr(compiler, "_find", compiler._find.__wrapped__)
    for kind in (compiler.Nvrtc, compiler.Nvcc):
        monkeypatch.setattr(kind, "installed", lambda: ())
    flags = "--input", "64", "--target", "cuda", "--output", tmp_path
    status, _, err = te_ops_command("export", "relu", *flags)
    assert (status, list(tmp_path.iterdir())) == (1, [])
    assert 'pip install "te-ops[cuda]"' in err
    assert re.search(r"none  cuda cc .*te-ops\[cuda\]", te_ops_command("doctor").out)
