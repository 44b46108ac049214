"""Kernels for named extents: their calls, their variants, and their saved form."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import te_ops
from te_ops import Spec
from te_ops._runtime import artifact
from te_ops.lang import topi

SETTINGS = SimpleNamespace(gain=2.0)
ROWS, VECTOR = Spec(("n", 6), "float32"), Spec(("n",), "float32")


def values(*shape):
    return np.random.default_rng(1).integers(-8, 8, shape).astype("float32")


def weighted(x, w):
    return topi.sum(x * topi.expand_dims(w, 1), 0)


def through_a_file(kernel, folder):
    kernel.save(folder / "kernel.teops")
    return te_ops.load(folder / "kernel.teops")


@pytest.fixture(scope="module")
def kernel():
    return te_ops.op(weighted).compile(ROWS, VECTOR)


def check(kernel, *lengths):
    for length in lengths:
        x, w = values(length, 6), values(length)
        for _ in range(2):
            np.testing.assert_array_equal(kernel(x, w), w @ x, strict=True)


def test_it_is_right_at_every_extent(kernel):
    assert isinstance(kernel, te_ops.Kernel)
    assert repr(kernel).endswith("weighted(x: float32[n,6], w: float32[n]) -> float32[6]>")
    check(kernel, 0, 1, 2, 3, 47, 48, 49, 100_003)


def test_out_is_checked_against_the_call(kernel):
    doubled = te_ops.op(lambda x: x * 2.0).compile(VECTOR)
    x = values(9)
    assert doubled(x, out=x) is x
    np.testing.assert_array_equal(x, 2 * values(9))
    with pytest.raises(ValueError, match=r"`out` must have shape \(9,\), got \(8,\)"):
        doubled(x, out=values(8))


@pytest.mark.parametrize(
    ("x", "w", "message"),
    [
        ((3, 6), (4,), r"`w` must have shape \(n,\), where n is 3 as in `x`, got \(4,\)"),
        ((3, 5), (3,), r"`x` must have shape \(n, 6\), got \(3, 5\)"),
        ((6,), (1,), r"`x` must have shape \(n, 6\), got \(6,\)"),
    ],
)
def test_a_call_that_disagrees_is_refused(kernel, x, w, message):
    with pytest.raises(ValueError, match=f"^weighted: {message}"):
        kernel(values(*x), values(*w))


def test_other_faults_of_a_call_are_named_as_for_fixed_shapes(kernel):
    check(kernel, 3)
    with pytest.raises(TypeError, match="`w` must have dtype float32, got float64"):
        kernel(values(3, 6), np.ones(3))
    with pytest.raises(ValueError, match="`x` must have the memory order"):
        kernel(np.asfortranarray(values(3, 6)), values(3))
    with pytest.raises(TypeError, match="expected the tensors"):
        kernel(values(3, 6))


@pytest.mark.parametrize("is_special", [lambda n: False, lambda n: n % 7 == 6], ids=["no", "some"])
def test_it_is_scheduled_for_large_calls_whatever_conditions_it_has(is_special):
    op = te_ops.op(lambda x: -x if is_special(x.shape[0]) else x + 1.0)
    target = {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "x86-64-v3"}
    explanation = op.compile(VECTOR, target=target).explain()
    assert "non-temporal stores in large calls, 256 task" in explanation


def test_a_large_call_fixes_short_rows_and_the_kernel_can_still_be_saved(tmp_path):
    made = te_ops.op(lambda x: topi.sum(x, 0)).compile(Spec(("n", "c"), "float32"))
    x = values(100_000, 3)
    np.testing.assert_array_equal(made(x[:9]), x[:9].sum(0))
    assert "specialised" not in made.explain()
    np.testing.assert_array_equal(made(x), x.sum(0))
    assert "specialised for each value of c, since short rows" in made.explain()
    np.testing.assert_array_equal(through_a_file(made, tmp_path)(x), x.sum(0))


def test_it_has_its_source_and_its_tir(kernel):
    assert "te_ops_kernel" in kernel.source()
    assert "te_ops_kernel" in kernel.tir().script()


def test_a_saved_one_needs_no_compiler_at_any_extent(tmp_path, python):
    specs = Spec(("b", "n", 3), "float32"), Spec(("n", 1), "float32")
    te_ops.op(lambda x, y: topi.sum(x + y, 1)).compile(*specs).save(tmp_path / "sum.teops")
    code = """
        import itertools, sys, numpy as np, te_ops
        kernel = te_ops.load(sys.argv[1])
        for b, n in itertools.product((0, 1, 2, 77), repeat=2):
            x, y = np.ones((b, n, 3), "float32"), np.ones((n, 1), "float32")
            np.testing.assert_array_equal(kernel(x, y), (x + y).sum(1), strict=True)
        print("tvm" in sys.modules)
    """
    assert python(code, tmp_path / "sum.teops") == "False"


def test_it_is_pickled_whole(kernel):
    check(pickle.loads(pickle.dumps(kernel)), 0, 1, 5)


def test_only_run_time_extents_need_the_second_format(kernel):
    fixed = te_ops.op(weighted).compile(values(3, 6), values(3))
    versions = [int.from_bytes(k._encode()[8:12], "little") for k in (fixed, kernel)]
    assert versions == [artifact.FIXED_FORMAT, artifact.FAMILY_FORMAT] == [1, 2]


def test_a_saved_one_has_every_branch(tmp_path):
    def branching(x):
        n = x.shape[0]
        return x * (1.0 if n == 5 else 2.0 if n > 1000 else 3.0 if n % 3 == 1 else 4.0)

    loaded = through_a_file(te_ops.op(branching).compile(VECTOR), tmp_path)
    for n in (1, 2, 3, 4, 5, 6, 7, 999, 1000, 1001, 5000):
        factor = 1 if n == 5 else 2 if n > 1000 else 3 if n % 3 == 1 else 4
        assert loaded(np.ones(n, "float32")).tolist() == [factor] * n


def test_extents_that_the_op_refuses_stay_refused(tmp_path):
    made = te_ops.op(lambda x: topi.sum(topi.reshape(x, (x.shape[0] // 4, 4)), 1)).compile(VECTOR)
    loaded = through_a_file(made, tmp_path)
    assert loaded(np.ones(12, "float32")).tolist() == [4, 4, 4]
    with pytest.raises(te_ops.Error, match="reshape"):
        made(values(13))
    with pytest.raises(ValueError, match="no variant for n = 13"):
        loaded(values(13))


def test_an_op_that_needs_a_number_specialises_and_says_so(tmp_path):
    made = te_ops.op(lambda x: x * float(len(range(int(x.shape[0]))))).compile(VECTOR)
    assert made(np.ones(3, "float32")).tolist() == [3] * 3
    assert "specialised for each value of n, since test_dynamic_kernel.py:" in made.explain()
    with pytest.raises(te_ops.Error, match=r"cannot be saved.*each value of n"):
        made.save(tmp_path / "kernel.teops")
    assert not list(tmp_path.iterdir())


def test_a_later_variant_is_never_of_other_maths(monkeypatch):
    made = te_ops.op(lambda x: x * SETTINGS.gain if x.shape[0] > 3 else -x).compile(VECTOR)
    monkeypatch.setattr(SETTINGS, "gain", 3.0)
    assert made(np.ones(9, "float32"))[0] == 2
    with pytest.raises(ValueError, match="another variant for n = 2, and the op has changed"):
        made(np.ones(2, "float32"))


def test_an_op_that_needs_long_axes_compiles():
    made = te_ops.ops.top_k.bind(k=100).compile(Spec((2, "n"), "float32"))
    x = np.random.default_rng(0).permutation(400).reshape(2, 200).astype("float32")
    np.testing.assert_array_equal(made(x)[0], -np.sort(-x)[:, :100])


def test_an_op_that_needs_equal_extents_or_odd_divisors_compiles():
    added = te_ops.op(lambda x, y: x + y).compile(VECTOR, Spec(("m",), "float32"))
    np.testing.assert_array_equal(added(values(5), values(5)), 2 * values(5))
    np.testing.assert_array_equal(added(values(5), values(1)), values(5) + values(1))
    weeks = te_ops.op(lambda x: x.reshape((-1, 7))).compile(VECTOR)
    assert weeks(values(21)).shape == (3, 7)


def test_an_op_that_accepts_no_example_says_which_was_tried():
    with pytest.raises(te_ops.Error, match=r"tried with n = 48"):
        te_ops.op(lambda x: x.reshape(11)).compile(VECTOR)


def test_a_later_variant_checks_what_every_earlier_one_read(monkeypatch):
    def branching(x):
        return x if x.shape[0] < 100 else x * SETTINGS.gain if x.shape[0] < 1000 else -x

    made = te_ops.op(branching).compile(VECTOR)
    assert made(np.ones(200, "float32"))[0] == 2
    monkeypatch.setattr(SETTINGS, "gain", 5.0)
    with pytest.raises(ValueError, match="the op has changed"):
        made(values(2000))


def test_a_later_variant_never_follows_another_rule():
    inner = te_ops.op(lambda x: x * 2.0)
    outer = te_ops.op(lambda x: inner(x) if x.shape[0] < 100 else inner(x) + 1.0)
    made = te_ops.vjp(outer).compile(VECTOR, VECTOR)
    te_ops.op(lambda x: -x).bprop(lambda x, *, out, dout: dout)  # of no concern to it
    assert made(values(0), values(0))[0].shape == (0,)
    inner.bprop(lambda x, *, out, dout: dout * 7.0)
    with pytest.raises(ValueError, match="the op has changed"):
        made(values(200), values(200))


def test_a_saved_one_has_branches_that_lie_far_from_its_example(tmp_path):
    def branching(x):
        if 100 <= (n := x.shape[0]) < 200:
            raise ValueError("not these")
        return x * (2.0 if n % 1000 == 0 else 3.0)

    loaded = through_a_file(te_ops.op(branching).compile(VECTOR), tmp_path)
    assert [loaded(np.ones(n, "float32"))[0] for n in (5, 300, 1000)] == [3, 3, 2]


def test_an_array_with_no_shape_attribute_may_have_any_size(kernel):
    for n in (3, 4):
        x, w = values(n, 6), values(n)
        bare = (
            type(
                "Bare", (), {name: getattr(a, name) for name in ("__dlpack__", "__dlpack_device__")}
            )()
            for a in (x, w)
        )
        np.testing.assert_array_equal(kernel(*bare), w @ x)


@pytest.mark.parametrize("name", ["int", "x", "i", "长度", "lambda"])
def test_a_name_is_only_a_name(name):
    spec = Spec((name, 3), "float32")
    op = te_ops.op(lambda x: topi.sum(x, 0))
    assert op.compile(spec)(np.ones((4, 3), "float32")).tolist() == [4] * 3
    assert op.compile(spec, target="cuda:sm_90")._to_save().variants
