"""`te-ops export` for the CPU, from Python and from C."""

import dataclasses
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tvm import te, tirx, topi

import te_ops
from te_ops import Spec, ops
from te_ops._export import cpu, export
from te_ops._runtime.artifact import Family
from tests.cli.conftest import te_ops_command  # noqa: F401
from tests.cuda.conftest import require
from tests.export.programs import compile_c, function, tvm_flags
from tests.runtime import modes
from tests.runtime.small_ops import add

ROOT = Path(__file__).parents[2]
ROWS = Spec((6, 40), "float32")
LONG = Spec((300_001,), "float32")


@pytest.fixture
def command(te_ops_command, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: te_ops_command("export", *arguments)


@te_ops.op
def pick(x, int, unused=None, *, note="*/ é"):
    """Its names and its attribute would break C that took them as they are."""
    return te.compute(int.shape, lambda i: x[0, int[i]]), None, x * 2


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """Several kernels in one shared library."""
    folder = tmp_path_factory.mktemp("exported")
    kernels = {
        "relu": ops.relu.compile(ROWS),
        "add": add.compile(LONG, LONG),
        "empty": ops.relu.compile(Spec((0, 4), "float16")),
        "pick": pick.compile(ROWS, Spec((3,), "int32")),
        "sort": te_ops.op(lambda x: topi.sort(x)).compile(ROWS),
        "sort_down": te_ops.op(lambda x: topi.sort(x, is_ascend=0)).compile(ROWS),
    }
    files = [path for name, kernel in kernels.items() for path in export(kernel, folder, name)]
    for suffix, content in cpu.files(_needing_more(kernels["relu"]), "exotic").items():
        files.append(folder / f"exotic.{suffix}")
        files[-1].write_bytes(content)
    sources = [path for path in files if path.suffix in (".c", ".o")]
    extra = "-Wl,--no-as-needed", "-ltvm_runtime_extra"
    assert " ".join(extra) in (folder / "sort.h").read_text()
    return compile_c(folder / "all.so", "-shared", "-fPIC", *sources, *tvm_flags(*extra))


def _needing_more(kernel):
    """No CPU has both AMD's old XOP and AVX-512."""
    saved = kernel._executable.artifact
    needs = dataclasses.replace(saved.requirements, triple="x86_64", features=("xop", "avx512f"))
    return Family.of(dataclasses.replace(saved, requirements=needs))


def normal():
    return np.random.default_rng(0).standard_normal(ROWS.shape, np.float32)


def test_the_example_runs_as_its_comment_says(tmp_path):
    require(None if sys.platform == "linux" else "the example's commands are for Linux")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    comment = (ROOT / "examples" / "from_c.c").read_text().partition("*/")[0]
    commands = "\n".join(re.findall(r"^ \*   (.*)", comment, re.MULTILINE))
    # The test's own interpreter and package, whatever is on PATH.
    prelude = f'python() {{ "{sys.executable}" "$@"; }}; te-ops() {{ python -m te_ops "$@"; }}'
    done = subprocess.run(
        ["bash", "-ec", f"{prelude}\n{commands}\nldd build/from_c"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "All 64 channels match" in done.stdout
    assert "libtvm_runtime" in done.stdout
    assert "libtvm_compiler" not in done.stdout


def test_flush_to_zero_reaches_neither_the_caller_nor_tvms_threads(library):
    x, result = modes.denormals(*LONG.shape), np.empty(LONG.shape, "float32")

    assert modes.beside_tvms_flushing_threads(function(library, "add"), x, x, result) is None
    assert np.array_equal(result.view("i4"), 2 * x.view("i4"))


def test_the_layout_is_version_1(command, tmp_path):
    status, out, _ = command("fused_bn_reduce", "--shape", "2x3x5x8", "--dtype", "bfloat16")
    names = [f"fused_bn_reduce.{suffix}" for suffix in ("teops", "h", "c", "kernel.o")]
    assert (status, out.split()[-4:]) == (0, names)
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(names)
    header = re.sub(r"\s*/\*.*?\*/", "", (tmp_path / names[1]).read_text(), flags=re.DOTALL)
    assert "#define TE_OPS_fused_bn_reduce_EXPORT_VERSION 1\n" in header
    assert re.search(
        r"const char \*te_ops_fused_bn_reduce\(\s+const uint16_t \*in_x,\s+"
        r"float \*out_\w+,\s+float \*out_\w+\);",
        header,
    )


def test_python_runs_an_export_without_the_compiler(command, python, tmp_path):
    assert command("relu", "--grad", "--input", "5", "--output", "new/folder").status == 0
    code = """
        import sys, numpy as np, te_ops
        (dx,) = te_ops.load(sys.argv[1])(np.float32([1, -1, 2, -2, 3]), np.float32([7] * 5))
        print(dx, "tvm" in sys.modules, "libtvm_compiler" in open("/proc/self/maps").read())
    """
    assert python(code, tmp_path / "new/folder/vjp_relu.teops") == "[7. 0. 7. 0. 7.] False False"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it names an x86 CPU")
def test_a_target_in_json_names_the_cpu(command, tmp_path):
    target = '{"kind": "llvm", "mcpu": "x86-64"}'
    assert command("relu", "--input", "64", "--target", target).status == 0
    assert "needed_features[] = {NULL}" in (tmp_path / "relu.c").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--name", "../relu"], "--name goes into a C function's name"),
        (["--name", ""], "--name goes into a C function's name"),
        (["--target", "gpu"], '--target must be "cpu"'),
        (["--target", "cuda:sm_9"], "--target must name an architecture"),
        (["--target", "{kind: llvm}"], "is not valid JSON"),
        (["--output", os.devnull], "relu.* cannot be written"),
    ],
)
def test_bad_flags_are_named_and_nothing_is_written(command, tmp_path, flags, message):
    status, _, err = command("relu", "--input", "5", *flags)
    assert status == 1
    assert message in err
    assert not list(tmp_path.iterdir())


def test_c_gets_the_right_result_in_place_too(library):
    x, y = normal(), np.empty(ROWS.shape, np.float32)
    assert function(library, "relu")(x, y) is None
    assert function(library, "relu")(x, x) is None
    assert np.array_equal(y, normal().clip(0))
    assert np.array_equal(x, y)
    assert function(library, "empty")(None, None) is None


def test_c_refuses_bad_pointers(library):
    relu, room = function(library, "relu"), np.full(2 * 240, -1, np.float32)
    start = room.ctypes.data
    assert relu(None, room) == "relu: in_x is NULL"
    assert relu(start, start + 961) == "relu: out must be aligned to 4 bytes"
    assert relu(start, start + 956) == "relu: out overlaps in_x"
    assert relu(start + 956, start) == "relu: out overlaps in_x"
    assert (room == -1).all()
    assert relu(start, start + 960) is None


def test_c_refuses_a_cpu_that_lacks_a_feature(library):
    assert function(library, "exotic")(normal(), normal()).startswith("exotic: this CPU lacks ")


def test_c_gets_the_kernels_own_error(library):
    x, picked, doubled = normal(), np.empty(3, np.float32), normal()
    assert function(library, "pick")(x, np.int32([4, 0, 39]), picked, doubled) is None
    assert np.array_equal(picked, x[0, [4, 0, 39]])
    assert np.array_equal(doubled, 2 * x)
    assert "out of bounds" in function(library, "pick")(x, np.int32([4, 400, 0]), picked, doubled)


def test_c_runs_stages_that_call_tvms_own_functions(library):
    up, down = normal(), normal()
    assert function(library, "sort")(normal(), up) is None
    assert function(library, "sort_down")(normal(), down) is None
    assert np.array_equal(up, np.sort(normal()))
    assert np.array_equal(down, up[:, ::-1])


def test_only_symbols_are_renamed():
    name = "@te_ops_kernel( @te_ops_stage0("

    @te_ops.op
    def named(x):
        def sort(inputs, outputs):
            return tirx.call_packed("tvm.contrib.sort.sort", inputs[0], outputs[0], 1, True)

        return te.extern(x.shape, [x], sort, name=name, dtype=x.dtype)

    saved = named.compile(ROWS)._executable.artifact
    assert name.encode() in cpu.files(Family.of(saved), "named")["kernel.o"]
