"""A kernel that Relax calls gives the bits that it gives when called directly."""

import pickle

import ml_dtypes
import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import relax

import te_ops
from te_ops import Spec, ops
from te_ops._frontend.results import flatten
from te_ops.relax import call, link
from te_ops.testing import assert_close
from tests.interop.support import (
    awkward_pair,
    built,
    gather,
    normal,
    program,
    rounding_error,
    run,
    sorted_rows,
    variable,
)
from tests.runtime import modes
from tests.runtime.small_ops import add

X = normal(2, 3, 4, 5)


def calling(function, *arrays, **attributes):
    return program(lambda _, *variables: call(function, *variables, **attributes), *arrays)


def assert_same_bits(function, *arrays, **attributes):
    results = run(built(calling(function, *arrays, **attributes)), *arrays)
    assert_close(results, flatten(function(*arrays, **attributes)), exact=True)


def test_tvm_does_not_simplify_the_arithmetic():
    p, q = awkward_pair()
    error, is_nan = run(built(calling(rounding_error, p, q)), p, q)
    assert_close((error, is_nan), (((p + q) - p) - q, np.isnan(p)), exact=True)
    assert np.count_nonzero(error) > p.size / 2


@pytest.mark.parametrize("dtype", ["float16", ml_dtypes.bfloat16])
def test_attributes_and_several_outputs(dtype):
    assert_same_bits(ops.fused_bn_reduce, normal(8, 19, 30, 30, dtype=dtype), layout="NCHW")


def test_a_stage_that_calls_tvms_own_library():
    assert_same_bits(sorted_rows, X)


def test_flush_to_zero_reaches_neither_the_caller_nor_tvms_threads():
    x = modes.denormals(300_001)
    main = built(calling(add, x, x))

    (result,) = modes.beside_tvms_flushing_threads(run, main, x, x)
    assert np.array_equal(result.view("i4"), 2 * x.view("i4"))


def test_empty_tensors():
    assert_same_bits(ops.fused_bn_reduce, normal(2, 0, 3, 5))


def test_a_gradient_is_a_tuple_even_of_one():
    assert isinstance(calling(te_ops.vjp(ops.relu), X, X)["main"].ret_ty, tvm.ir.TupleType)
    assert_same_bits(te_ops.vjp(ops.relu), X, -X)


@te_ops.op
def affine(x, shift=None, gain=None):
    y = x if shift is None else x + shift
    return y, None, y if gain is None else y * gain


def test_absent_inputs_numbers_and_disabled_outputs():
    module = program(lambda _, x: call(affine, x, None, 3.0), X)
    assert module.script().count("call_dps_packed") == 1
    assert_close(run(built(module), X), (X, None, 3 * X), exact=True)


def test_another_memory_order_goes_by_its_shape_in_memory():
    kernel = affine.compile(Spec(X.shape, "float32", order=(0, 2, 3, 1)), Spec((3, 1, 1), "f32"))
    last, shift = np.ascontiguousarray(X.transpose(0, 2, 3, 1)), normal(3, 1, 1)
    y, _, _ = run(built(calling(kernel, last, shift)), last, shift)
    assert_close(y, last + shift.ravel(), exact=True)
    with pytest.raises(ValueError, match=r"`x` must have shape \(2, 4, 5, 3\), which is how"):
        calling(kernel, X, shift)


def test_a_loaded_kernel_in_a_module_that_was_pickled(tmp_path):
    ops.relu.compile(X).save(tmp_path / "relu.teops")
    module = pickle.loads(pickle.dumps(calling(te_ops.load(tmp_path / "relu.teops"), X)))
    assert_close(run(built(module), X)[0], np.maximum(X, 0), exact=True)


def between_tvms_ops(builder, x):
    with builder.dataflow():
        y = builder.emit(call(ops.relu, builder.emit(relax.op.negative(x))))
        y = builder.emit(call(ops.relu, builder.emit(y - x)))
        return builder.emit_output(call(sorted_rows, y))


BETWEEN = np.sort(2 * np.maximum(np.maximum(-X, 0) - X, 0))


def test_tvms_fusion_leaves_the_calls_alone():
    module = link(link(program(between_tvms_ops, X)))
    assert len(module.attrs["external_mods"]) == 2
    fused = relax.get_pipeline("zero")(module)
    assert_close(run(built(fused), X)[0], BETWEEN, exact=True)


def test_an_exported_program_runs_without_te_ops(tmp_path, python):
    tvm.compile(link(program(between_tvms_ops, X)), "llvm").export_library(str(tmp_path / "a.so"))
    np.save(tmp_path / "x.npy", X)
    code = """
        import os, sys
        sys.modules["te_ops"] = sys.modules["torch"] = None
        import numpy as np, tvm
        os.chdir(sys.argv[1])
        machine = tvm.relax.VirtualMachine(tvm.runtime.load_module("./a.so"), tvm.cpu())
        np.save("y.npy", machine["main"](tvm.runtime.tensor(np.load("x.npy"))).numpy())
    """
    python(code, tmp_path)
    assert_close(np.load(tmp_path / "y.npy"), BETWEEN, exact=True)


def test_errors_at_run_time():
    x, positions = normal(8), np.array([0, 7], "int32")
    main = built(calling(gather, x, positions))
    assert_close(run(main, x, positions)[0], x[positions], exact=True)
    with pytest.raises(IndexError, match="out of bounds in stage 'gathered'"):
        run(main, x, positions + 1)
    # Relax checks a tensor's shape and dtype, but not its strides.
    with pytest.raises(ValueError, match=r"gather: `x` must be a contiguous, aligned float32\[8\]"):
        main(tvm_ffi.from_dlpack(normal(16)[::2]), tvm.runtime.tensor(positions))


def typed(*arguments, **keywords):
    return relax.Var("v", relax.TensorType(*arguments, **keywords))


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ([variable(X[0])], r"`x` must have shape \(2, 3, 4, 5\), got \(3, 4, 5\)"),
        ([variable(X.astype("float16"))], "`x` must have dtype float32, got float16"),
        ([typed([tvm.tirx.Var("n", "int64"), 3, 4, 5], "float32")], "a name for that extent"),
        ([typed(dtype="float32", ndim=4)], "known shape and dtype"),
        ([typed(X.shape, None)], "known shape and dtype"),
        ([typed(X.shape, "float8_e5m2fnuz")], "`x`.* float8_e5m2fnuz"),
        ([typed(X.shape, "float32", relax.VDevice("cuda"))], "only kernels for the CPU"),
        ([relax.op.negative(variable(X))], "bound to a variable"),
        ([X], "`x` must be a Relax tensor or a number, got ndarray"),
        ([None], "`x` must be a Relax tensor or a number, got NoneType"),
        ([], "expected the tensors"),
        ([variable(X)] * 2, "`shift` must be None"),
    ],
)
def test_a_wrong_argument_is_refused(tensors, message):
    with pytest.raises(te_ops.Error, match=f"^affine: .*{message}"):
        call(affine.compile(X), *tensors)


def test_other_refusals():
    x = variable(X)
    with pytest.raises(NotImplementedError, match=r"relu: .* this one is for CUDA"):
        call(ops.relu.compile(X, target="cuda:sm_90"), x)
    with pytest.raises(TypeError, match="fix attributes with `bind`"):
        call(ops.relu.compile(X), x, layout="NCHW")
    with pytest.raises(TypeError, match="relu: unknown attribute `layout`"):
        call(ops.relu, x, layout="NCHW")
    with pytest.raises(TypeError, match="expected an op or a kernel, got function"):
        call(lambda x: x, x)
    with pytest.raises(TypeError, match="must be an IRModule"):
        link(x)
