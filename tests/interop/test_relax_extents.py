"""Relax programs with symbolic dimensions, and kernels with named extents."""

import numpy as np
import pytest
import tvm
from tvm import relax, te, topi

import te_ops
from te_ops import Spec
from te_ops.relax import call
from tests.interop.support import built, run


@te_ops.op
def evens_and_totals(x, y):
    evens = te.compute(((x.shape[0] + 1) // 2, x.shape[1]), lambda i, j: x[2 * i, j] + y[j])
    return evens, topi.sum(x, axis=0)


@te_ops.op
def scaled(x):
    """It has two variants, and none for fewer than two rows."""
    if x.shape[0] < 2:
        raise ValueError("too short")
    return x * 2 if x.shape[0] % 3 == 0 else x * 3


def extent(name):
    return tvm.tirx.Var(name, "int64")


def main_of(function, *shapes):
    variables = [relax.Var("x", relax.TensorType(shape, "float32")) for shape in shapes]
    builder = relax.BlockBuilder()
    with builder.function("main", variables):
        with builder.dataflow():
            result = builder.emit_output(call(function, *variables))
        builder.emit_func_output(result)
    return built(builder.get())


def ramp(*shape):
    return np.arange(np.prod(shape), dtype="float32").reshape(shape) % 7


def test_one_program_runs_at_any_extents():
    rows, columns = extent("n"), extent("n")  # Two extents, whatever they are called.
    main = main_of(evens_and_totals, (rows, columns), (columns,))
    for shape in (0, 0), (0, 3), (3, 0), (1, 1), (6, 37), (5001, 40):
        x, y = ramp(*shape), ramp(shape[1])
        evens, totals = run(main, x, y)
        assert np.array_equal(evens, x[::2] + y)
        assert np.array_equal(totals, x.sum(0))


def test_each_call_gets_its_variant_or_an_error():
    kernel = scaled.compile(Spec("n,4", "float32"))
    main = main_of(kernel, (extent("m"), 4))
    for n in 2, 3, 47, 48:
        assert np.array_equal(*run(main, ramp(n, 4)), ramp(n, 4) * (3 if n % 3 else 2))
    for n in 0, 1:
        with pytest.raises(ValueError, match=r"scaled: .*\[n,4\] on the CPU, of extents that it"):
            run(main, ramp(n, 4))
    assert np.array_equal(*run(main_of(kernel, (5, 4)), ramp(5, 4)), ramp(5, 4) * 3)


def test_extents_of_one_name_must_agree():
    kernel = evens_and_totals.compile(Spec("4,n", "float32"), Spec("n,", "float32"))
    with pytest.raises(ValueError, match=r"`y` must have shape \(n,\), where n is 3, got \(5,\)"):
        main_of(kernel, (4, 3), (5,))
    main = main_of(kernel, (4, extent("a")), (extent("b"),))
    for columns, length in (3, 5), (0, 5), (3, 0):
        with pytest.raises(ValueError, match="evens_and_totals: the inputs must be"):
            run(main, ramp(4, columns), ramp(length))


def test_every_variant_takes_its_axes_in_memory_order():
    kernel = te_ops.ops.relu.compile(Spec("n,3", "float32", order=(1, 0)))
    main = main_of(kernel, (3, extent("n")))
    for n in 0, 1, 5:
        x = ramp(3, n) - 2
        for one in main, main_of(kernel, (3, n)):
            assert np.array_equal(*run(one, x), x.clip(0))


def test_an_output_needs_one_formula():
    head = te_ops.op(lambda x: te.compute((min(x.shape[0], 4),), lambda i: x[i]))
    with pytest.raises(NotImplementedError, match="one formula for the shape of `out`"):
        main_of(head, (extent("n"),))
