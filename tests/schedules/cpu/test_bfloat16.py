"""Rounding to bfloat16, where the CPU's own instruction would take a denormal for zero."""

import os

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_array_equal
from tvm import topi

import te_ops
from te_ops import Spec
from tests.targets import TARGETS, target_name


@te_ops.op
def rounded(x):
    narrow = x.astype("bfloat16")
    return narrow, narrow.astype("float32")


def assert_rounds(kernel, x):
    with np.errstate(invalid="ignore"):
        expected = x.astype(bfloat16).astype("float32")
    for result in kernel(x):
        found = result.astype("float32")
        assert_array_equal(np.isnan(found), np.isnan(x))
        assert_array_equal(found[x == x].view("uint32"), expected[x == x].view("uint32"))


@pytest.mark.parametrize("target", TARGETS, ids=target_name)
def test_every_value_and_its_ties(target):
    lows = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], "uint32")
    x = (np.arange(1 << 16, dtype="uint32")[:, None] << 16 | lows).view("float32").ravel()[:-1]
    assert_rounds(rounded.compile(x, target=target), x)


@pytest.mark.parametrize("columns", [64, 48, 83])
def test_one_denormal_in_any_lane_of_any_vector(columns):
    x = np.full((columns, columns), 1.004, "float32")
    np.fill_diagonal(x, -3e-39)
    op = te_ops.op(lambda x, sign: rounded(x * sign))
    sign = np.ones((columns, 1), "float32")
    assert_rounds(lambda x: op(x, sign), x)


@pytest.mark.parametrize(("cpu", "has_it"), [("znver4", True), ("icelake-server", False)])
def test_the_instruction_is_used_only_where_there_is_one(cpu, has_it):
    target = {"kind": "llvm", "mcpu": cpu, "mtriple": "x86_64-linux-gnu"}
    kernel = rounded.compile(Spec((4096,), "float32"), target=target)
    assert ("avx512bf16.cvtne2ps2bf16" in kernel.source()) == has_it


@pytest.mark.skipif(os.environ.get("TE_OPS_TEST_BFLOAT16") != "full", reason="takes minutes")
def test_every_float32_rounds_to_bfloat16():
    block = np.arange(1 << 24, dtype="uint32")
    for high in range(1 << 8):
        assert_rounds(rounded, (block | high << 24).view("float32"))


@pytest.mark.parametrize(("dtype", "rounding"), [("bfloat16", "cvtne2"), ("float16", "fptrunc")])
def test_a_value_that_fits_is_not_rounded_again(dtype, rounding):
    def fits(x):
        whole = topi.floor(x.astype("float32")).astype(dtype)
        return topi.clip(topi.ceil(whole).astype("float32"), -128, 127).astype(dtype) * 0.5

    def does_not_fit(x):
        return topi.clip(x.astype("float32"), -128, 2049).astype(dtype) * 0.5

    x = np.arange(1 << 16, dtype="uint16").view(dtype)
    with np.errstate(invalid="ignore"):
        wide = x.astype("float32")
        assert_array_equal(te_ops.op(fits)(x), np.floor(wide).clip(-128, 127) / 2)
        assert_array_equal(te_ops.op(does_not_fit)(x), wide.clip(-128, 2048) / 2)
    target = {"kind": "llvm", "mcpu": "znver4", "mtriple": "x86_64-linux-gnu"}
    sources = [te_ops.op(f).compile(x, target=target).source() for f in (fits, does_not_fit)]
    assert [rounding in source for source in sources] == [False, True]
