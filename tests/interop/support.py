"""Ops that the tests of TVM's routes share, and ways to run them there."""

import numpy as np
import tvm
from tvm import relax

import te_ops.relax
from te_ops._frontend.results import flatten
from te_ops.lang import te, topi

HOST = {"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu()}


@te_ops.op
def rounding_error(p, q):
    """TVM's simplifier makes 0 of the first output, and False of the second."""
    return ((p + q) - p) - q, p != p


@te_ops.op
def gather(x, positions):
    return te.compute(positions.shape, lambda i: x[positions[i]], "gathered")


@te_ops.op
def sorted_rows(x):
    return topi.sort(x * 2.0)


def normal(*shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def awkward_pair():
    """Long enough for a parallel loop."""
    p, q = normal(300_001) * 1e4, normal(300_001, seed=1)
    p[7] = np.nan
    return p, q


def variable(array, name="v"):
    return relax.Var(name, relax.TensorType(array.shape, array.dtype.name))


def program(body, *arrays):
    """A module whose `main` is `body(builder, *variables)`."""
    builder, variables = relax.BlockBuilder(), [variable(a, f"v{i}") for i, a in enumerate(arrays)]
    with builder.function("main", variables):
        builder.emit_func_output(body(builder, *variables))
    return builder.get()


def built(module, **options):
    executable = tvm.compile(te_ops.relax.link(module), "llvm", **options)
    return relax.VirtualMachine(executable, tvm.cpu())["main"]


def run(function, *arrays):
    results = flatten(function(*map(tvm.runtime.tensor, arrays)))
    return tuple(None if result is None else result.numpy() for result in results)


def run_into(function, inputs, outputs):
    """Of a function that takes its outputs last. `outputs` have their shapes and dtypes."""
    results = [tvm.runtime.empty([int(n) for n in o.shape], str(o.dtype)) for o in outputs]
    function(*map(tvm.runtime.tensor, inputs), *results)
    return tuple(result.numpy() for result in results)
