"""A kernel's TIR is what its code was made from, and builds to the same results."""

import pickle

import numpy as np
import pytest
import tvm
from tvm import relax, topi

import te_ops
from te_ops import Spec, ops
from te_ops.testing import assert_close
from tests.interop.support import (
    awkward_pair,
    gather,
    normal,
    program,
    rounding_error,
    run,
    run_into,
    sorted_rows,
)


def main_of(kernel):
    return tvm.compile(kernel.tir(), tir_pipeline="te_ops")["main"]


def test_our_pipeline_keeps_the_arithmetic_and_tvms_own_refuses():
    p, q = awkward_pair()
    kernel, expected = rounding_error.compile(p, q), (((p + q) - p) - q, np.isnan(p))
    assert "T.parallel" in kernel.tir()["te_ops_kernel"].script()
    assert_close(run_into(main_of(kernel), (p, q), expected), expected, exact=True)
    with pytest.raises((TypeError, tvm.error.InternalError)):
        tvm.compile(kernel.tir())


def test_main_takes_the_arrays_that_are_present_as_they_lie_in_memory():
    op = te_ops.op(lambda x, bias=None: (None, x * 2.0))
    main = op.compile(Spec((2, 3, 4), "float32", order=(2, 0, 1))).tir()["main"]
    assert [(p.name, [int(n) for n in p.shape]) for p in main.params] == [
        ("x", [4, 2, 3]),
        ("out1", [4, 2, 3]),
    ]


def test_main_raises_what_the_kernel_does():
    x, positions = normal(8), np.array([0, 8], "int32")
    main = main_of(gather.compile(x, positions))
    with pytest.raises(IndexError, match="out of bounds in stage 'gathered'"):
        run_into(main, (x, positions), [x[:2]])
    with pytest.raises((TypeError, ValueError), match=r"x\.shape"):
        run_into(main, (x[:4], positions), [x[:2]])


def test_it_joins_a_module_whose_other_functions_tvm_lowers():
    x = normal(3, 9)
    tir = sorted_rows.compile(x).tir()

    def body(builder, x):
        for name, function in tir.functions_items():
            if name.name_hint != "main":
                builder.add_func(function, name.name_hint)
        ours = builder.add_func(tir["main"].with_attr("global_symbol", "ours"), "ours")
        return relax.op.negative(builder.emit(relax.call_tir(ours, [x], x.ty)))

    target = tir["main"].attrs["target"]
    executable = tvm.compile(program(body, x), target, tir_pipeline="te_ops")
    main = relax.VirtualMachine(executable, tvm.cpu())["main"]
    assert_close(run(main, x)[0], -np.sort(2 * x), exact=True)


def test_a_kernel_from_the_cache_has_it_and_loads_tvm_only_then(python):
    ops.fused_bn_reduce.compile(Spec((4, 9, 9, 7), "float16"))
    code = """
        import sys, te_ops
        kernel = te_ops.ops.fused_bn_reduce.compile(te_ops.Spec((4, 9, 9, 7), "float16"))
        assert "tvm" not in sys.modules
        print(*(p.name for p in kernel.tir()["main"].params))
    """
    assert python(code) == "x sum_x sum_sq"


def test_it_is_never_that_of_another_computation():
    factor = 2.0
    op = te_ops.op(lambda x: x * factor)
    kernel = op.compile(normal(4))
    factor = 3.0
    with pytest.raises(ValueError, match="has changed since"):
        kernel.tir()
    assert "3.0" in op.compile(normal(4)).tir().script()


def test_a_saved_kernel_has_none():
    with pytest.raises(NotImplementedError, match=r"relu: .* has no TIR"):
        pickle.loads(pickle.dumps(ops.relu.compile(normal(4)))).tir()


def test_a_cuda_kernel_has_a_function_for_each_launch():
    kernel = ops.fused_bn_reduce.compile(Spec((32, 56, 56, 64), "float16"), target="cuda:sm_90")
    module = kernel.tir()
    names = sorted(name.name_hint for name in module.get_global_vars())
    assert names == ["te_ops_step0", "te_ops_step1"]
    assert all(f" {name}(" in kernel.source() for name in names)
    assert "threadIdx.x" in module.script()


def test_a_kernel_with_accumulators_in_memory_has_its_tir():
    target = {"kind": "llvm", "mcpu": "haswell", "mtriple": "x86_64-linux-gnu"}
    op = te_ops.op(lambda x: topi.sum(x * x, 0))
    kernel = op.compile(Spec((500, 300), "float32"), target=target)
    assert "!tbaa" in kernel.source() and '!"0x' not in kernel.source()
    assert "te_ops_kernel" in kernel.tir().script()
