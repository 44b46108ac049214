"""A vector with idle lanes writes its live lanes, and not a byte more."""

import os
import re
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from tvm import te, tirx, topi

import te_ops
from te_ops._runtime import devices
from te_ops._runtime.cpu import host
from te_ops._spec import ITEMSIZE, numpy_dtype
from tests.programs.cpu import Cpu

FULL = os.environ.get("TE_OPS_TEST_TAILS") == "full"
#: Every tail of 16 lanes, and one lane alone, after a whole row of vectors and after a loop.
LENGTHS = (*range(17, 33), 1, 49, 257)
# Each dtype gets the tail of one lane, and another of its own.
SAMPLE = [(dtype, length) for i, dtype in enumerate(ITEMSIZE) for length in (17, 18 + i)]
MATRIX = [(dtype, length) for dtype in ITEMSIZE for length in LENGTHS] if FULL else SAMPLE
AVX512 = ("skylake-avx512", "sapphirerapids", "znver4")
E8M0 = "float8_e8m0fnu"
GUARD, GUARD_BYTES = 0xA5, 64

_BYTES = {"BYTE": 1, "WORD": 2, "DWORD": 4, "QWORD": 8, "XMMWORD": 16, "YMMWORD": 32, "ZMMWORD": 64}
# In Intel's syntax the destination comes first.
_STORE = re.compile(r"\t(?:v?mov|vpmov|v?p?extr|vcvtps2ph|set)\w* +(\w+) PTR \[(?!rsp)")
on_x86 = pytest.mark.skipif(host.architecture() != "x86_64", reason="needs objdump for x86")


def casts_to(dtype, length):
    """An op that casts from every dtype, and its inputs.

    No two results share an input, since LLVM narrows a value in its store only if it has one use.
    """
    values = np.random.default_rng(length).integers(0, 100, (len(ITEMSIZE), length))
    # ml_dtypes makes NaN of a 0 in e8m0.
    values[[E8M0 in (source, dtype) for source in ITEMSIZE]] += 1
    inputs = [row.astype(numpy_dtype(source)) for row, source in zip(values, ITEMSIZE, strict=True)]
    return te_ops.op(lambda *xs: tuple(topi.cast(x, dtype) for x in xs)), inputs


def every_sixteenth(dtype):
    """A scalar loop. LLVM vectorises and unrolls it, and so makes masks of one lane by itself."""

    def loop(inputs, outputs):
        i = tirx.Var("i", "int32")
        store = tirx.BufferStore(outputs[0], inputs[0][i].astype(dtype), [i])
        return tirx.For(i, 0, 128, tirx.ForKind.SERIAL, tirx.IfThenElse(i % 16 == 13, store, None))

    return te_ops.op(lambda x: (te.extern((128,), [x], loop, dtype=dtype),))


def guarded(shape, dtype):
    """Rows in one buffer that have guard bytes between them, and that buffer."""
    memory = np.full((shape[0], shape[1] * ITEMSIZE[dtype] + 2 * GUARD_BYTES), GUARD, "uint8")
    return tuple(row[GUARD_BYTES:-GUARD_BYTES].view(numpy_dtype(dtype)) for row in memory), memory


def stored_bytes(cpu, op, inputs, folder):
    """The size of each store in the machine code, but for those to the stack."""
    (folder / "kernel.o").write_bytes(
        Cpu({"kind": "llvm", "mcpu": cpu}).build(op, inputs).objects[0]
    )
    command = "objdump", "--disassemble=te_ops_kernel", "-Mintel", folder / "kernel.o"
    return [_BYTES[size] for size in _STORE.findall(subprocess.check_output(command, text=True))]


@pytest.mark.parametrize(("dtype", "length"), MATRIX)
def test_a_cast_from_any_dtype_leaves_the_bytes_around_its_result(dtype, length):
    op, inputs = casts_to(dtype, length)
    (out, memory), (wanted, expected) = (guarded((len(inputs), length), dtype) for _ in range(2))
    for row, x in zip(wanted, inputs, strict=True):
        row[:] = x.astype("float64").astype(row.dtype)
    # Any other CPU borrows AVX-512's rules, so that its tails are masked too.
    built = Cpu(wide="avx512f" not in host.features()).build(op, inputs)
    te_ops.Kernel(devices.load(built))(*inputs, out=out)
    assert_array_equal(memory, expected)


def test_a_narrowed_row_leaves_the_next_row():
    x, scale = np.full((8, 49), 3, "float32"), np.arange(1, 9, dtype="float32")[:, None]
    (out,), memory = guarded((1, x.size), "uint8")
    te_ops.op(lambda x, scale: topi.cast(x * scale, "uint8"))(x, scale, out=out.reshape(x.shape))
    assert_array_equal(memory[0], np.pad((x * scale).ravel(), GUARD_BYTES, constant_values=GUARD))


@pytest.mark.parametrize(("source", "dtype"), [("int32", "int8"), ("int64", "int32")])
def test_a_fallback_writes_only_the_elements_that_it_picks(source, dtype):
    x = np.arange(128, dtype=source)
    (out, memory), ((wanted,), expected) = (guarded((1, 128), dtype) for _ in range(2))
    wanted[13::16] = x[13::16]
    every_sixteenth(dtype)(x, out=out)
    assert_array_equal(memory, expected)


@on_x86
@pytest.mark.parametrize("cpu", AVX512)
@pytest.mark.parametrize("dtype", ITEMSIZE if FULL else ("uint8", "bfloat16"))
def test_avx512_code_for_a_tail_of_one_lane_stores_exactly_its_bytes(dtype, cpu, tmp_path):
    op, inputs = casts_to(dtype, 17)
    assert sum(stored_bytes(cpu, op, inputs, tmp_path)) == len(inputs) * 17 * ITEMSIZE[dtype]


@on_x86
@pytest.mark.parametrize("cpu", AVX512)
@pytest.mark.parametrize(("source", "dtype"), [("int32", "int8"), ("int64", "int32")])
def test_avx512_code_for_a_fallback_stores_single_elements(source, dtype, cpu, tmp_path):
    sizes = stored_bytes(cpu, every_sixteenth(dtype), [np.zeros(128, source)], tmp_path)
    assert set(sizes) == {ITEMSIZE[dtype]}
