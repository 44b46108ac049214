"""Defining ops, their attributes, and what is remembered between calls."""

import copy
import enum
import itertools
import pickle
import types

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import te_ops
from te_ops._frontend import attribute_values
from te_ops._jit import memory_cache
from te_ops.lang import const, te, topi
from tests.runtime.small_ops import Summary, add, ramp, summarise

X = ramp(5)
FACTOR = 2.0


@te_ops.op
def scale(x, *, by=1.0, dtype=None):
    """Multiplies."""
    return topi.cast(x * const(by, x.dtype), dtype or x.dtype)


def test_an_op_looks_like_its_function():
    assert (scale.__name__, scale.__doc__) == ("scale", "Multiplies.")
    assert repr(scale.bind(by=2)) == "<te_ops.Op scale with by=2>"
    assert copy.deepcopy(scale) is scale
    assert_array_equal(pickle.loads(pickle.dumps(summarise.bind(total=False)))(X).total, None)


def test_attributes_by_keyword_and_bound():
    assert_array_equal(scale(X, by=3.0), 3 * X)
    assert_array_equal(scale.bind(by=3.0)(X), 3 * X)
    assert_array_equal(scale.bind(by=4.0)(X, by=np.float32(3)), 3 * X)
    assert_array_equal(scale(X), X)
    for dtype in ("float16", np.float16, np.dtype("float16"), torch.half):
        assert scale(X, dtype=dtype).dtype == np.float16


def test_attributes_that_compare_equal_are_told_apart():
    seen = []

    @te_ops.op
    def record(x, *, value):
        seen.append(value)
        return x

    class Level(enum.IntEnum):
        ONE = 1

    values = [1, 1.0, True, Level.ONE, 0.0, -0.0, (1,), (1.0,), [1], "1", None, float("nan")]
    for value in values + values:
        record.bind(value=value).compile(X)
    assert list(map(repr, seen)) == list(map(repr, values))
    assert len({attribute_values.key({"value": value}) for value in values}) == len(values)


def test_a_warm_call_tells_the_zeros_apart():
    @te_ops.op
    def divide(x, *, by):
        return x * float(np.copysign(1, by))

    for by, sign in [(0.0, 1), (-0.0, -1), (np.float32(0), 1), (np.float32(-0.0), -1)] * 2:
        assert_array_equal(divide(X, by=by), sign * X)


def test_a_list_is_copied_when_it_is_bound():
    @te_ops.op
    def total(x, *, axes):
        return topi.sum(x, axes)

    axes = [0]
    bound = total.bind(axes=axes)
    axes[0] = 1
    assert_array_equal(bound(ramp(2, 3)), ramp(2, 3).sum(0))
    assert_array_equal(total(ramp(2, 3), axes=axes), ramp(2, 3).sum(1))


def test_functions_are_attributes():
    @te_ops.op
    def apply(x, *, function):
        return function(x)

    assert_array_equal(apply(X, function=topi.negative), -X)
    assert_array_equal(apply(X, function=scale.bind(by=3.0)), 3 * X)


def test_forms_of_result():
    result = summarise(X, total=False)
    assert type(result) is Summary
    assert result.total is None
    assert not np.shares_memory(result.shifted, X)
    pair = te_ops.op(lambda *xs: [xs[1], xs[0]])(X, X + 1)
    assert type(pair) is tuple
    assert_array_equal(pair, (X + 1, X))


def test_ops_compose_on_te_tensors():
    assert isinstance(add(te.placeholder((2,)), 1.0), te.Tensor)
    nested = te_ops.op(lambda x, s: add(scale(x, by=x.shape[0], dtype=x.dtype), add(s, s)))
    assert_array_equal(nested(X, 1.0), 5 * X + 2)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: scale(), TypeError, "scale: missing `x`"),
        (lambda: scale(X, 2.0), TypeError, r"scale: expected 1 tensor .* by keyword \(by, dtype\)"),
        (lambda: scale(X, dtpye=1), TypeError, "scale: unknown attribute .* did you mean `dtype`"),
        (lambda: scale.bind(out=X), TypeError, "scale: `out` cannot be an attribute"),
        (lambda: scale(X, by=X), TypeError, "scale: attribute `by` .* pass an array as a tensor"),
        (lambda: scale(X, by={}), TypeError, "scale: attribute `by` must be"),
        (lambda: scale(X, dtype=np.complex64), TypeError, "scale: attribute `dtype`"),
        (lambda: scale([1.0]), TypeError, "scale: `x` must be an array or a number, got list"),
        (lambda: scale(te_ops.Spec((1,), "f32")), TypeError, "pass a Spec to `compile`"),
        (lambda: scale(None), te_ops.Error, "scale: .*`x` is None"),
        (lambda: scale(te.placeholder((2,)), out=X), TypeError, "scale: `out` is for arrays"),
        (lambda: scale.bprop(3), TypeError, "scale: a bprop must be a function"),
        (lambda: add(X, ramp(3)), te_ops.Error, r"(?s)add: .*x: float32\[5\], y: float32\[3\]"),
        (lambda: te_ops.op(lambda x, *, k: x)(X), TypeError, "missing attribute `k`"),
        (lambda: te_ops.op(lambda x, *, dout: x), TypeError, "`dout` cannot be an attribute"),
        (lambda: te_ops.op(lambda x: None)(X), TypeError, "must return at least one TE tensor"),
        (lambda: te_ops.op(lambda x: (x, 1))(X), TypeError, "output 1 must be a TE tensor"),
        (lambda: te_ops.op(3), TypeError, "made from a Python function"),
    ],
)
def test_bad_calls(call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call()
    assert isinstance(caught.value, te_ops.Error)


def test_an_error_in_the_function_is_chained():
    @te_ops.op
    def broken(x):
        raise KeyError("no such layer")

    with pytest.raises(te_ops.Error, match="broken: tracing failed with KeyError") as caught:
        broken(X)
    assert isinstance(caught.value.__cause__, KeyError)


def old_style(x, mode):
    return topi.negative(x) if mode == 1 else x


@pytest.mark.parametrize(
    "call",
    [
        lambda: te_ops.op(lambda x, mode="NHWC": x),
        lambda: te_ops.op(old_style)(X, "NHWC"),
        lambda: te_ops.op(old_style)(X, mode=1),
        lambda: te_ops.op(old_style).bind(mode=1),
        lambda: te_ops.op(old_style)(X, 1),
        lambda: te_ops.op(lambda x, mode: topi.negative(x) if mode else x)(X, False),
        lambda: te_ops.op(lambda x, mode: topi.sum(x, [range(2)[mode]]))(X, 0),
    ],
)
def test_an_attribute_with_no_star_before_it(call):
    with pytest.raises(te_ops.Error, match=r"if `mode` is an attribute, put a `\*` before it"):
        call()


def times_factor(x):
    return x * FACTOR


def test_rebinding_a_global_is_noticed_through_helpers_and_ops(monkeypatch):
    inner = te_ops.op(lambda x: times_factor(x))
    outer = te_ops.op(lambda x: inner(x))
    for factor in (2.0, 2.0, 3.0, 3.0):
        monkeypatch.setitem(globals(), "FACTOR", factor)
        assert_array_equal(outer(X), factor * X)


def test_rebinding_in_a_closure_is_noticed():
    factor, options, table, row = 1.0, types.SimpleNamespace(by=1.0), {"by": 1.0}, [1.0]

    class Layer:
        by = 1.0

        def forward(self, x):
            return x * (factor * options.by * table["by"] * row[0] * self.by)

    layer = Layer()
    layer.by = 1.0
    product = te_ops.op(layer.forward)
    assert product(X)[1] == product(X)[1] == 1
    factor = 2.0
    assert product(X)[1] == 2
    options.by = 2.0
    assert product(X)[1] == 4
    table["by"] = 2.0
    assert product(X)[1] == 8
    row[0] = 2.0
    assert product(X)[1] == 16
    layer.by = 2.0
    assert product(X)[1] == 32


def test_changes_that_the_op_cannot_see_do_not_retrace_it():
    settings, traces = {"by": 2.0, "step": 0}, itertools.count()

    @te_ops.op
    def times(x):
        next(traces)
        return x * settings["by"]

    for step in range(3):
        settings.update(by=float("2"), step=step)
        assert_array_equal(times(X), 2 * X)
    assert next(traces) == 1


def test_a_bprop_registered_late_replaces_the_derived_gradient():
    double = te_ops.op(lambda x: x * 2.0)
    gradient = te_ops.vjp(te_ops.op(lambda x: double(x)))
    assert_array_equal(gradient(X, X)[0], 2 * X)

    @double.bind().bprop
    def triple(x, *, out, dout):
        return (dout * 3.0,)

    assert double._definition.rule is triple
    assert_array_equal(gradient(X, X)[0], 3 * X)


def test_a_users_bprop_on_a_catalogue_op_is_not_served_from_disk(monkeypatch):
    relu = te_ops.ops.relu
    monkeypatch.setattr(memory_cache, "_identities_hold", True)
    original = relu._definition.rule
    assert_array_equal(te_ops.vjp(relu)(X - 2, X)[0], np.where(X > 2, X, 0))
    try:
        relu.bprop(lambda x, *, out, dout: (dout,))
        assert_array_equal(te_ops.vjp(relu)(X - 2, X)[0], X)
    finally:
        relu.bprop(original)
    assert_array_equal(te_ops.vjp(relu)(X - 2, X)[0], np.where(X > 2, X, 0))


def test_the_memory_cache_drops_the_least_recently_used(monkeypatch):
    monkeypatch.setattr(memory_cache, "_KERNELS_PER_OP", 2)
    traced = []

    @te_ops.op
    def same(x):
        traced.append(x.shape[0].value)
        return x

    for size in (1, 2, 1, 3, 1, 2):
        same.compile(ramp(size))
    assert traced == [1, 2, 3, 2]


def test_importing_loads_no_compiler_and_writes_nothing(python, cache_dir):
    code = """
        import sys, te_ops
        from te_ops import lang, ops, vjp
        print(sorted({"tvm", "tvm_ffi", "torch"} & set(sys.modules)))
    """
    assert python(code) == "[]"
    assert not cache_dir.exists()
