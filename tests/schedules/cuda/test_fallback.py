"""Stages that only TVM can lower."""

import operator

import numpy as np
import pytest
from tvm import te, tirx, topi
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

import te_ops
from tests.cuda import emulator
from tests.schedules.cuda.harness import Built, check, integers

pytestmark = pytest.mark.usefixtures("needs_device")


def test_a_parallel_loop_gets_a_thread_for_each_turn():
    x = integers((301, 6))
    built = check(
        lambda x: (topi.scanop(x + x, operator.add, 0, "sums", 1) - x,), ((x + x).cumsum(1) - x,), x
    )
    assert "fallback in 301 thread(s), because sums" in built.explanation


def test_a_c_maths_function_gets_the_variant_for_its_dtype():
    def scale(x):
        return (te.compute(x.shape, lambda i: tirx.call_pure_extern("float32", "ldexp", x[i], 3)),)

    x = integers((70,))
    check(scale, (x * 8,), x)


def test_other_loops_get_one_thread():
    def loop(ins, outs):
        with IRBuilder() as builder, T.serial(40) as i:
            x, y = T.buffer_proxy(ins[0]), T.buffer_proxy(outs[0])
            y[i] = x[39 - i]
        return builder.get()

    x = integers((40,))
    built = check(lambda x: (te.extern(x.shape, [x], loop, dtype=x.dtype),), (x[::-1],), x)
    assert "fallback in 1 thread(s)" in built.explanation


def test_a_compute_gets_a_thread_for_each_result():
    def function(x):
        r = te.reduce_axis((0, 6))
        return (te.compute((5, 1, 3), lambda i, j, k: te.sum(tirx.popcount(x[i, j, k, r]), r)),)

    x = integers((5, 1, 3, 6), "uint32", 0, 999)
    built = check(function, (np.bitwise_count(x).sum(3, "uint32"),), x)
    assert "fallback in 15 thread(s)" in built.explanation


def test_intrinsics_that_tvm_lacks_for_cuda():
    def function(x, n):
        def fused(i):
            value = x[i].asobject()
            return tirx.call_intrin("float32", "tirx.fma", value, value, tirx.const(-1.0))

        return te.compute(x.shape, fused), te.compute(n.shape, lambda i: tirx.popcount(n[i]))

    x, n = np.float32([1 + 2**-20, 3]), np.int8([-1, 5])
    check(function, (np.float32([2**-19 + 2**-40, 8]), np.int8([8, 2])), x, n)


def test_an_intrinsic_that_cannot_be_written_is_named():
    with pytest.raises(te_ops.Error, match=r"uses \w+\.clz, which TVM cannot write in CUDA"):
        Built(lambda n: te.compute(n.shape, lambda i: tirx.clz(n[i])), te_ops.Spec((4,), "uint8"))


def test_constants_keep_every_bit():
    least, infinity = (tirx.const(value, "float64") for value in (1e-20, np.inf))

    def function(x):
        return (te.compute(x.shape, lambda i: tirx.nextafter(tirx.max(x[i], least), infinity)),)

    x = integers((9,), "float64")
    check(function, (np.nextafter(np.maximum(x, 1e-20), np.inf),), x)


def _copy_first(inputs, outputs):
    return tirx.BufferStore(outputs[0], inputs[0][0, 0], [0, 0])


@pytest.mark.parametrize(
    ("function", "dtype", "message"),
    [
        (lambda x: topi.sort(x), "float32", "calls the host function tvm.contrib.sort.argsort"),
        (
            lambda x: te.extern(x.shape, [x], _copy_first, dtype="float16"),
            "float16",
            "cannot compute in float16; cast its inputs",
        ),
    ],
)
def test_what_cannot_run_is_refused_with_the_reason(function, dtype, message):
    with pytest.raises(te_ops.Error, match=f"te.extern stage.*CUDA.*{message}"):
        Built(function, te_ops.Spec((4, 6), dtype))


def test_a_scatter_counts_from_the_end_and_traps_beyond_it(needs_emulator):
    data, updates = np.zeros(4, "float32"), np.float32([5, 6])
    built = Built(lambda *x: topi.scatter_elements(*x, 0), data, np.int32([0, 0]), updates)
    assert built(data, np.int32([-1, 0]), updates)[0].tolist() == [6, 0, 0, 5]
    for index in (4, -5):
        with pytest.raises(emulator.Fault, match="trap"):
            built(data, np.int32([index, 0]), updates)
