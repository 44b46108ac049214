"""`te-ops run` on arrays from files, with its outputs saved."""

import dataclasses
import os
import pickle
import threading
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from te_ops._cli import array_files
from te_ops._errors import Error
from te_ops.ops._core.record import RECORDS
from tests.runtime.small_ops import ramp

X = ramp(2, 3, 4, 5) - 6
Y = ramp(5)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.fixture
def run(te_ops_command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    np.savez("named.npz", y=Y, x=X)
    return lambda line: te_ops_command("run", *line.split())


@pytest.mark.parametrize(
    "inputs",
    [
        "x.npy --input y=named.npz:y",
        "y=named.npz:y --input x.npy",
        "named.npz",
        "unnamed.npz",
        "lr=0.1.npy --input no_suffix",
    ],
)
def test_ways_to_give_the_inputs(run, inputs):
    np.savez_compressed("unnamed.npz", X, Y)
    np.save("lr=0.1.npy", np.asfortranarray(X).astype(">f4"))
    with open("no_suffix", "wb") as file:
        np.save(file, Y)
    status, out, _ = run(f"maximum --input {inputs} --output out.npy")
    assert (status, out.splitlines()[0]) == (0, "maximum 2x3x4x5:float32 5:float32")
    assert_array_equal(np.load("out.npy"), np.maximum(X, Y), strict=True)


def test_outputs_go_by_name_and_disabled_ones_are_left_out(run):
    arguments = "--input named.npz --input 2x3x4x5 --attr grad_x=false --output out.npz"
    assert run(f"maximum_grad {arguments}").status == 0
    with np.load("out.npz") as saved:
        assert {name: array.shape for name, array in saved.items()} == {"dy": (5,)}


def test_bfloat16_goes_in_and_out_as_numpy_saves_it(run):
    np.save("b.npy", X.astype(ml_dtypes.bfloat16))
    assert "2x3x4x5:bfloat16" in run("relu --input b.npy --output out.npy").out
    assert_array_equal(np.load("out.npy").view(ml_dtypes.bfloat16).astype("f4"), X.clip(0))


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_float8_goes_in_and_out_as_a_record_that_names_it(run, dtype):
    Path("flips.py").write_text("def flip(x):\n    return x[::-1]\n")
    x = Y.astype(dtype)
    np.save("q.npy", x.view([(dtype, "u1")]))
    assert f"5:{dtype}" in run("flips.py:flip --input q.npy --output out.npy").out
    assert_array_equal(array_files.read(Path("out.npy")), x[::-1], strict=True)
    assert_array_equal(np.load("out.npy").view(dtype), x[::-1])
    np.save("bare.npy", x)
    with pytest.raises(Error, match="does not say which float8"):
        array_files.read(Path("bare.npy"))


def test_a_gradient_with_given_cotangents(run):
    np.savez("douts.npz", sum_sq=Y, sum_x=Y + 1)
    arguments = "--input x.npy --grad --cotangent douts.npz --output dx.npy"
    assert run(f"fused_bn_reduce {arguments}").status == 0
    assert_array_equal(np.load("dx.npy"), Y + 1 + 2 * X * Y)


def test_the_label_shows_the_layout_that_the_op_assumed(run):
    assert "2x3x4x5:float32 layout=NCHW" in run("bn_training_reduce --input x.npy").out


def test_sums_that_cancel_are_right_and_wrong_ones_still_wrong(run, monkeypatch):
    x = np.random.default_rng(0).normal(size=(8, 14, 14, 6)).astype("f4")
    np.save("centred.npy", x - x.mean((0, 1, 2)))
    assert "matches the NumPy reference" in run("bn_beta_grad --input centred.npy").out
    record = RECORDS["bn_beta_grad"]
    one_row_short = lambda dy, **attributes: record.reference(dy[:, 1:], **attributes)  # noqa: E731
    monkeypatch.setitem(RECORDS, record.name, dataclasses.replace(record, reference=one_row_short))
    assert "differs from its NumPy reference" in run("bn_beta_grad --input centred.npy").err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("relu --input objects.npy", "objects.npy holds pickled Python objects"),
        ("relu --input objects.npz", "objects.npz:x holds pickled Python objects"),
        ("relu --input pickle.npy", "pickle.npy is not an .npy or .npz file"),
        ("relu --input complex.npy", "has dtype complex128"),
        ("relu --input two.npy", "goes on after its first array"),
        ("relu --input missing.npy", "missing.npy cannot be read: No such file"),
        ("relu --input missing.pt", "there is no file missing.pt"),
        ("relu --input x.npy:x", "holds one array with no name"),
        ("relu --input named.npz:z", "has no array 'z'; it has y, x"),
        ("relu --input named.npz", "no input `y` (its inputs: x); choose arrays as in"),
        ("relu --input x=named.npz", "name one, as in x=named.npz:KEY"),
        ("relu --input x=x.npy --input x=4", "`x` is given twice"),
        ("maximum --input y=x.npy", "missing `x`"),
        ("batch_norm --input gama=x.npy", "did you mean `gamma`?"),
        ("relu --input x.npy --dtype fp16", "--dtype does not convert files"),
        ("relu --input x.npy --output ./x.npy", "which is an input"),
        ("relu --input x.npy --output out.txt", "ends in .npy or .npz"),
        ("relu --input x.npy --output nowhere/out.npy", "in a folder that exists"),
        ("fused_bn_reduce --input x.npy --output out.npy", "use --output out.npz"),
        ("relu --input x.npy --cotangent x.npy", "--cotangent needs --grad"),
        ("fused_bn_reduce --input x.npy --grad --cotangent x.npy", "each of: sum_x, sum_sq"),
        ("utf16.py:f", "save it as UTF-8"),
        ("exits.py:f", "exits.py exits as it loads"),
    ],
)
def test_an_error_is_one_message_and_changes_no_file(run, arguments, message):
    np.save("objects.npy", np.array([Trap()]))
    np.savez("objects.npz", x=np.array([Trap()]))
    np.save("complex.npy", X.astype(complex))
    Path("pickle.npy").write_bytes(pickle.dumps(Trap()))
    Path("two.npy").write_bytes(Path("x.npy").read_bytes() * 2)
    Path("utf16.py").write_text("def f(x): return x", "utf-16")
    Path("exits.py").write_text("raise SystemExit(0)")

    def contents():
        return {p: p.is_dir() or p.read_bytes() for p in Path().iterdir()}

    before = contents()
    status, _, err = run(arguments)
    assert (status, err.count("\n"), err[:7]) == (1, 1, "Error: ")
    assert message in err
    assert contents() == before


@pytest.mark.parametrize("name", ["x.npy", "named.npz"])
def test_a_file_that_is_cut_short_anywhere_is_refused(run, name):
    whole, path = Path(name).read_bytes(), Path("cut")
    for length in range(0, len(whole), 7):
        path.write_bytes(whole[:length])
        with pytest.raises(Error, match=r"^cut is "):
            array_files.read(path)


def test_reading_from_a_pipe(run):
    os.mkfifo("pipe")
    writer = threading.Thread(target=Path("pipe").write_bytes, args=[Path("x.npy").read_bytes()])
    writer.start()
    assert_array_equal(array_files.read(Path("pipe")), X)
    writer.join()
