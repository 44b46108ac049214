import ml_dtypes
import numpy as np
import pytest
import torch

import te_ops
from te_ops import Spec


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("float16", ["fp16", "FP16", "half", "f2", "f16", "np.float16", "torch.half", " half "]),
        ("float16", [np.float16, np.dtype(">f2"), torch.half]),
        ("bfloat16", ["bf16", ml_dtypes.bfloat16, np.dtype(ml_dtypes.bfloat16), torch.bfloat16]),
        ("float32", ["f32", "f4", "<f4", "torch.float", "numpy.float32", np.single, torch.float]),
        ("float64", ["f8", "f64", "double"]),
        ("int32", ["i4", "i32", "torch.int"]),
        ("uint8", ["u1", "|u1"]),
        ("int64", ["<i8", "i64", "torch.long", np.longlong, np.int64, torch.long]),
        ("bool", [bool, np.bool_, torch.bool]),
    ],
)
def test_dtype_spellings(name, spellings):
    assert {Spec((1,), spelling).dtype for spelling in spellings} == {name}


@pytest.mark.parametrize(
    "shape", ["2x3", "2,3", "(2, 3)", str(torch.Size([2, 3])), np.int8([2, 3])]
)
def test_shape_spellings(shape):
    assert Spec(shape, "f4").shape == (2, 3)


def test_specs_of_the_same_memory_are_equal():
    channels_last = (0, 2, 3, 1)
    assert Spec((2, 1, 4, 5), "f32", order=channels_last) == Spec([2, 1, 4, 5], "f32")
    assert Spec((2, 3, 1, 1), "f32", order=channels_last) == Spec((2, 3, 1, 1), "f32")
    assert Spec((0, 3, 4, 5), "f32", order=channels_last) == Spec((0, 3, 4, 5), "f32")
    assert Spec((2, 3, 4, 5), "f32", order=channels_last) != Spec((2, 3, 4, 5), "f32")


def test_repr_rebuilds_the_spec():
    spec = Spec(np.array([2, 3]), "int8", order=(1, 0))
    assert repr(spec) == "Spec((2, 3), 'int8', order=(1, 0))"


@pytest.mark.parametrize(
    ("shape", "dtype", "order", "kind", "message"),
    [
        (5, "f32", None, TypeError, "`shape` must be a sequence of integers"),
        ((2.0,), "f32", None, TypeError, "`shape` must be a sequence of integers"),
        ((-1,), "f32", None, ValueError, "sizes of 0 or more"),
        ((2**40, 2**40), "f32", None, ValueError, "too large"),
        ((2,), "complex64", None, TypeError, "expected a dtype"),
        ((2,), "flaot16", None, TypeError, "did you mean float16"),
        ((2,), "float128", None, TypeError, "got 'float128'$"),
        ((2,), "float8", None, TypeError, "could be float8_e4m3fn or float8_e5m2"),
        ((2,), float, None, TypeError, "could be float32 or float64"),
        ((2,), "i8", None, TypeError, "could be int8 or int64"),
        ("4,096x3", "f32", None, ValueError, "`shape` takes sizes such as"),
        ("1,024", "f32", None, ValueError, "`shape` takes sizes such as"),
        ((2,), None, None, TypeError, "expected a dtype"),
        ((2, 3), "f32", (0, 0), ValueError, "`order` must list each"),
        ((2, 3), "f32", (), ValueError, "`order` must list each"),
    ],
)
def test_bad_specs(shape, dtype, order, kind, message):
    with pytest.raises(kind, match=message) as caught:
        Spec(shape, dtype, order=order)
    assert isinstance(caught.value, te_ops.Error)
