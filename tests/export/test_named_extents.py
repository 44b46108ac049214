"""Exported kernels with run-time extents, called from C on the CPU and the emulated GPU."""

import ctypes
import itertools
import subprocess

import numpy as np
import pytest
from tvm import te, topi

import te_ops
from te_ops import Spec
from te_ops._export import export, formulas, interface
from te_ops._symbolic.size import count, evaluate, floor_divide, maximum, symbol
from tests.cuda import emulator, gpus
from tests.cuda.emulator import build, memory
from tests.export.programs import compile_c, function, tvm_flags


@te_ops.op
def totals(x):
    return x + x, topi.sum(x, axis=tuple(range(len(x.shape) - 1)))


@te_ops.op
def tail(x):
    """It has two formulas for its shape, and none for an empty input."""
    if x.shape[0] < 1:
        raise ValueError("no tail")
    skipped = 4 if x.shape[0] > 4 else 0
    return te.compute((x.shape[0] - skipped,), lambda i: x[i + skipped])


def whole_numbers(*shape):
    return np.random.default_rng(0).integers(-4, 5, shape).astype("float32")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    # The names are not C's, and their sorted order is not that of the axes.
    export(totals.compile(Spec(("längd", "int"), "float32")), folder, "totals")
    export(tail.compile(Spec(("x",), "float32")), folder, "tail")
    sources = *folder.glob("*.c"), *folder.glob("*.a")
    compile_c(folder / "all.so", "-shared", "-fPIC", *sources, *tvm_flags())
    return folder


@pytest.mark.parametrize("shape", [(0, 0), (0, 5), (5, 0), (1, 1), (3, 70), (5001, 33)])
def test_c_runs_at_any_extents(folder, shape):
    first, second = np.full(2, -1), np.full(1, -1)
    assert function(folder / "all.so", "totals_shapes")(*shape, first, second) is None
    assert (*first, *second) == (*shape, shape[1])
    x, doubled, total = whole_numbers(*shape), np.ones(first, "f4"), np.ones(second, "f4")
    arrays = (array if array.size else None for array in (x, doubled, total))
    assert function(folder / "all.so", "totals")(*shape, *arrays) is None
    assert np.array_equal(doubled, 2 * x)
    assert np.array_equal(total, x.sum(0))


def test_c_picks_the_variant(folder):
    for n, length in (1, 1), (4, 4), (5, 1), (100, 96):
        shape, x, out = np.zeros(1, "i8"), np.arange(n, dtype="f4"), np.full(n + 1, -1, "f4")
        assert function(folder / "all.so", "tail_shapes")(n, shape) is None
        assert function(folder / "all.so", "tail")(n, x, out) is None
        assert shape == length
        assert out.tolist() == [*x[-length:], *[-1] * (n + 1 - length)]


def test_c_refuses_bad_extents(folder):
    call, x, total = function(folder / "all.so", "totals"), np.ones(8, "f4"), np.ones(2, "f4")
    assert call(2, -1, x, x, total) == "totals: extent_int is negative"
    for rows, columns in (2**62, 4), (2**32, 2**32), (2**40, 2**20):
        assert call(rows, columns, x, x, total) == "totals: the size of in_x is out of range"
    assert call(0, 2**61, None, None, total) == "totals: the size of out1 is out of range"
    assert call(3, 2, x, x[4:], total) == "totals: out0 overlaps in_x"
    assert call(0, 2, None, None, None) == "totals: out1 is NULL"
    assert "does not accept these extents" in function(folder / "all.so", "tail")(0, None, None)
    assert (x == 1).all()


def test_the_header_states_only_shapes_that_always_hold(folder):
    header = (folder / "totals.h").read_text()
    assert "#define TE_OPS_totals_EXPORT_VERSION 2" in header
    assert "float *out0, /* float32[l\\xe4ngd,int]" in header
    assert "float *out1); /* float32[int] */" in header
    assert "float *out); /* float32[as out_shape below says] */" in (folder / "tail.h").read_text()


def test_outputs_that_change_rank_are_refused(tmp_path):
    flat = te_ops.op(lambda x: topi.sum(x) if x.shape[0] < 2 else x + x)
    with pytest.raises(NotImplementedError, match="cannot change in number, rank"):
        export(flat.compile(Spec("n,", "float32")), tmp_path, "flat")
    assert not [*tmp_path.iterdir()]


def test_formulas_in_c_round_down_and_notice_overflow(tmp_path):
    n, m = symbol("n"), symbol("m")
    sizes = [floor_divide(5 - n, m), maximum(n - 7, m) * n - 1, count(n - 3, m), count(n * m - 9)]
    points = [*itertools.product((1, 6, 12, 2**40), (1, 3, 2**30))]
    prints = (
        f'printf("%lld\\n", (long long){formulas.expression(size, {"n": str(a), "m": str(b)})});'
        for size in sizes
        for a, b in points
    )
    includes = "".join(f"#include <std{name}.h>\n" for name in ("bool", "int", "io"))
    main = f"int main(void) {{ {' '.join(prints)} }}\n"
    (tmp_path / "main.c").write_text(includes + interface.fill("formulas.c.in") + main)
    printed = subprocess.check_output([compile_c(tmp_path / "main", tmp_path / "main.c")])
    values = (evaluate(size, {"n": a, "m": b}) for size in sizes for a, b in points)
    assert [*map(int, printed.split())] == [v if v < 2**63 else -(2**63) for v in values]


def test_c_launches_at_any_extents(needs_emulator, tmp_path, monkeypatch):
    gpus.emulate(monkeypatch)
    export(totals.compile(Spec(("n", 900, 8), "float32"), target="cuda:sm_90"), tmp_path, "totals")
    flags = "-shared", "-fPIC", "-isystem", build.cuda_headers()
    library = compile_c(tmp_path / "all.so", *flags, tmp_path / "totals.c", build.device_library())
    call, shapes = function(library, "totals"), function(library, "totals_shapes")
    for n in 0, 1, 21:
        room = ctypes.c_int64(-1)
        assert shapes(n, None, None, ctypes.addressof(room)) is None
        specs = (Spec(shape, "float32") for shape in ((n, 900, 8), (n, 900, 8), (8,)))
        x, doubled, total = (emulator.empty(spec, 16, 0) for spec in specs)
        memory.write(x, whole_numbers(n, 900, 8))
        arguments = n, x, doubled, total, memory.allocate(room.value, 256, 0)
        with emulator.device().made_current():
            assert call(*arguments, room.value - 1, None) == "totals: workspace is too small"
            assert call(*arguments, room.value, None) is None
        assert np.array_equal(doubled, 2 * x)
        assert np.array_equal(total, x.sum((0, 1)))
    assert room.value
