"""Finding NVIDIA's compilers, and what they are asked for. These run the real ones."""

import struct

import pytest

import te_ops
from te_ops._runtime.cuda import compiler
from tests.cuda.conftest import require
from tests.runtime.small_ops import ramp, summarise

DIVIDE = 'extern "C" __global__ void divide(float* x) { x[0] = x[1] / x[2] + x[3] * x[4]; }'
EM_CUDA = 190


@pytest.fixture(autouse=True)
def _search_afresh(monkeypatch):
    monkeypatch.delenv("TE_OPS_CUDA_COMPILER", raising=False)
    monkeypatch.setattr(compiler, "_find", compiler._find.__wrapped__)


@pytest.fixture(params=["nvrtc", "nvcc"])
def chosen(request, monkeypatch):
    monkeypatch.setenv("TE_OPS_CUDA_COMPILER", request.param)
    try:
        return compiler.find()
    except te_ops.Error as error:
        missing = str(error)
    require(missing)


def test_makes_a_cubin_for_each_architecture(chosen, cache_dir):
    kernel = summarise.compile(ramp(64, 8, dtype="float16"), target="cuda:sm_80")
    cubins = [compiler.compile_cubin(kernel.source(), arch) for arch in ("sm_80", "sm_90")]
    assert cubins[0] != cubins[1]
    for cubin in cubins:
        assert struct.unpack_from("<4s14xH", cubin) == (b"\x7fELF", EM_CUDA)
        for launch in kernel._executable.program.launches:
            assert f"\0{launch.kernel}\0".encode() in cubin


def test_a_failure_carries_the_compilers_words(chosen):
    with pytest.raises(te_ops.Error, match=rf"(?s){chosen.name} .* for sm_90: .*nonesuch"):
        chosen.compile("__global__ void broken() { nonesuch(); }", "sm_90")
    with pytest.raises(te_ops.Error, match=f"{chosen.name} .* for sm_999"):
        chosen.compile(DIVIDE, "sm_999")


@pytest.mark.parametrize("chosen", ["nvcc"], indirect=True)
def test_the_environment_cannot_turn_fast_math_on(chosen, monkeypatch):
    source = 'extern "C" __global__ void sine(float* x) { x[0] = sinf(x[1]); }'
    plain = chosen.compile(source, "sm_90")
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "--use_fast_math")
    assert len(chosen.compile(source, "sm_90")) == len(plain)


@pytest.mark.parametrize("chosen", ["nvrtc"], indirect=True)
def test_nvrtc_needs_no_toolkit(chosen, python):
    code = """
        import sys
        from te_ops._runtime.cuda import compiler

        compiler._toolkits = list
        print(compiler.find().name, compiler.find().compile(sys.argv[1], "sm_90")[1:4].decode())
    """
    assert python(code, DIVIDE, PATH="", LD_LIBRARY_PATH="") == "NVRTC ELF"


def test_takes_a_compiler_that_the_driver_can_follow(monkeypatch):
    newer, older = (compiler.Nvcc("nvcc", (major, 1)) for major in (13, 12))
    monkeypatch.setattr(compiler.Nvrtc, "installed", list)
    monkeypatch.setattr(compiler.Nvcc, "installed", lambda: [newer, older])
    assert [compiler.find(newest) for newest in (None, 13, 12)] == [newer, newer, older]
    with pytest.raises(te_ops.Error, match=r"driver runs CUDA 11, .* nvcc 12\.1: update"):
        compiler.find(11)


def test_takes_a_compiler_that_knows_the_architecture(monkeypatch):
    newer, older = (compiler.Nvcc("nvcc", (major, 1)) for major in (13, 12))
    newer.architectures, older.architectures = {"sm_90", "sm_120"}, {"sm_70", "sm_90"}
    monkeypatch.setattr(compiler.Nvrtc, "installed", list)
    monkeypatch.setattr(compiler.Nvcc, "installed", lambda: [newer, older])
    assert [compiler.find(13, arch) for arch in ("sm_70", "sm_90")] == [older, newer]
    with pytest.raises(te_ops.Error, match=r"sm_120 is unknown to nvcc 12\.1: .* pip install"):
        compiler.find(12, "sm_120")


def test_a_compiler_lists_its_architectures(chosen):
    assert "sm_90" in chosen.architectures and "sm_999" not in chosen.architectures


def test_a_bad_choice(monkeypatch):
    monkeypatch.setenv("TE_OPS_CUDA_COMPILER", "clang")
    with pytest.raises(te_ops.Error, match='TE_OPS_CUDA_COMPILER must be "nvrtc" or "nvcc"'):
        compiler.find()
