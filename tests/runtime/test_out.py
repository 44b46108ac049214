"""`out=` is right or refused, on a first call and on a repeat, for NumPy and PyTorch."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import te_ops
from te_ops._runtime.cpu.executable import CpuExecutable
from tests.runtime.small_ops import add, ramp, reverse, summarise

X = ramp(4, 6)
REPEATS = range(2)


@pytest.fixture(params=[np.array, torch.tensor], ids=["numpy", "torch"])
def copy(request):
    return request.param


def test_the_given_arrays_are_filled_and_returned(copy):
    for _ in REPEATS:
        out, total = copy(X), copy(X[0])
        assert add(copy(X), copy(X), out=out) is out
        assert_array_equal(out, 2 * X)
        result = summarise(copy(X), out=(None, total, out))
        assert result.total is total
        assert result.flipped is out
        assert_array_equal(result.shifted, X)
        assert_array_equal(total, X.sum(0))
        assert_array_equal(out, X[::-1])


def test_in_place(copy):
    for _ in REPEATS:
        x = copy(X)
        assert add(x, x, out=x) is x
        assert_array_equal(x, 2 * X)
        assert reverse(x, out=x) is x
        assert_array_equal(x, 2 * X[::-1])


def test_outputs_that_swap_places_with_inputs(copy):
    for _ in REPEATS:
        x, shift = copy(X), copy(X + 1)
        summarise(x, shift, total=False, out=(shift, None, x))
        assert_array_equal(shift, 2 * X + 1)
        assert_array_equal(x, X[::-1])


def test_a_repeat_in_place_after_one_that_was_not(copy):
    flip = te_ops.op(lambda x: reverse(x))
    x = copy(X)
    flip(x, out=copy(X))
    assert_array_equal(flip(x, out=x), X[::-1])


@pytest.mark.parametrize(
    "out",
    [np.empty((6, 4), "f4").T, np.empty((8, 6), "f4")[::-2], np.empty((4, 6), ">f4")],
    ids=["fortran", "stepped", "byte-swapped"],
)
def test_an_output_may_lie_any_way(out):
    add(X, X, out=np.empty_like(X))
    assert_array_equal(add(X, X, out=out), 2 * X)


def test_interleaved_views_do_not_overlap():
    both = ramp(4, 12)
    even = both[:, ::2].copy()
    reverse(both[:, ::2], out=both[:, 1::2])
    assert_array_equal(both[:, 1::2], even[::-1])


def test_a_negated_view_as_output():
    out = torch.empty(4, 6)._neg_view()
    assert add(X, X, out=out).tolist() == (2 * X).tolist()


def test_overlaps_are_refused_before_anything_is_written(copy):
    memory = copy(ramp(6, 6))
    square = copy(ramp(4, 4))
    add(memory[:4], memory[:4], out=copy(X))
    reverse(memory[:4], out=memory[:4]), reverse(memory[:4], out=memory[:4])
    summarise(copy(X), out=(copy(X), None, copy(X)))
    with pytest.raises(te_ops.Error, match="add: `out` overlaps the input `x`"):
        add(memory[:4], memory[:4], out=memory[1:5])
    with pytest.raises(te_ops.Error, match="add: `out` overlaps the input `y`"):
        add(memory[:4], memory[2:], out=memory[:4])
    with pytest.raises(te_ops.Error, match="reverse: `out` overlaps the input `x`"):
        reverse(memory[:4], out=memory[1:5])
    with pytest.raises(te_ops.Error, match="add: `out` overlaps the input `x`"):
        add(square, square, out=square.T)
    with pytest.raises(te_ops.Error, match=r"summarise: `out\[2\]` overlaps `out\[0\]`"):
        summarise(copy(X), out=(memory[:4], None, memory[:4]))
    assert_array_equal(memory, ramp(6, 6))


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ((X.copy(),), r"`out` must be a tuple .* \(shifted, total, flipped\), got 1"),
        (X.copy(), "`out` must be a tuple .* got ndarray"),
        ((ramp(6, 4), None, None), r"`out\[0\]` must have shape \(4, 6\), got \(6, 4\)"),
        ((X.astype("i4"), None, None), r"`out\[0\]` must have dtype float32, got int32"),
        ((None, X[0].copy(), None), r"`out\[1\]` must be None, since that output is disabled"),
        ((3.0, None, None), r"`out\[0\]` must be a NumPy, PyTorch or other DLPack array"),
        ((np.broadcast_to(X.copy(), X.shape), None, None), r"`out\[0\]` must be writable"),
        ((torch.empty(6).expand(4, 6), None, None), r"`out\[0\]` overlaps itself"),
        ((torch.empty(4, 6, requires_grad=True), None, None), r"`out\[0\]` requires grad"),
        ((torch.empty(4, 6, device="meta"), None, None), r"`out\[0\]` is on meta"),
    ],
)
def test_bad_out(out, message):
    summarise(X, total=False, out=(X.copy(), None, None))
    with pytest.raises(te_ops.Error, match=f"summarise: {message}"):
        summarise(X, total=False, out=out)


def test_autograd_learns_of_the_write():
    weight, x = torch.ones(4, 6, requires_grad=True), torch.ones(4, 6)
    for _ in REPEATS:
        loss = (weight * x).sum()
        add(x, x, out=x)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_inference_tensors_are_written_only_in_inference_mode():
    with torch.inference_mode():
        x = torch.tensor(X)
        for _ in REPEATS:
            add(x, x, out=x)
    with pytest.raises(te_ops.Error, match="add: `out` is an inference tensor"):
        add(x, x, out=x)
    assert_array_equal(x, 4 * X)


def test_repeats_take_the_fast_path(copy, monkeypatch):
    x, y = copy(X), copy(X)
    kernel = add.compile(x, y)
    calls = [
        lambda: add(x, y),
        lambda: add(x, 2.0),
        lambda: add(x, y, out=x),
        lambda: reverse(x, out=x),
        lambda: summarise(x, None, total=False),
        lambda: summarise.bind(total=True)(x, y, out=(None, None, y)),
        lambda: summarise(x, total=np.False_),
        lambda: kernel(x, y, out=y),
    ]
    # Twice, since a new kernel drops the fast paths of an op that other tests have given variants.
    for call in calls * 2:
        call()
    monkeypatch.delattr(CpuExecutable, "run")
    for call in calls:
        assert call() is not None
