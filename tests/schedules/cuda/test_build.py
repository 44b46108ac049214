"""Building for CUDA needs neither a GPU nor a CUDA compiler."""

import os

import tvm_ffi

from te_ops import Spec
from te_ops._codegen import backend_for
from te_ops._pipeline.passes import run_passes
from te_ops._runtime.target import Target
from tests.explanations import explain_graph
from tests.schedules.cuda.harness import Built

SPEC = Spec((1_000, 3), "float32")


def test_tvm_compiles_nothing_even_where_it_has_a_driver():
    # TVM's CUDA runtime registers this when it loads, and the code generator then calls it.
    name, calls = "ffi.Module.create.cuda", []
    before = tvm_ffi.get_global_func(name, allow_missing=True)
    tvm_ffi.register_global_func(name, lambda *arguments: calls.append(arguments), override=True)
    try:
        environment = dict(os.environ)
        assert "__global__" in Built(lambda x: x + x, SPEC).source
        assert not calls and os.environ == environment
    finally:
        tvm_ffi.registry.remove_global_func(name)
        if before:
            tvm_ffi.register_global_func(name, before)


def test_the_source_is_the_same_every_time_and_explained_without_it():
    first, second = (Built(lambda x: x + x, SPEC) for _ in range(2))
    assert first.source == second.source
    assert explain_graph(first.graph, Target("cuda", "sm_90"), ["x0"], ["y0"]) == first.explanation


def test_any_name_of_an_argument_makes_a_valid_parameter():
    graph = Built(lambda a, b: a + b, SPEC, SPEC).graph
    backend = backend_for(Target("cuda", "sm_80"))
    source = run_passes("op", graph, ["float", "xs[0]", "größe"], backend).emitted.finish().source
    assert "(float* float_p, float* xs_0__p, float* gr__e_p)" in source
