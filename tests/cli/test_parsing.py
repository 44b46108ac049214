import re

import pytest

import te_ops
from te_ops._cli import lookup, parsing
from te_ops._cli.request import Request
from te_ops.ops._core.record import RECORDS


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("32x56x56x64", (32, 56, 56, 64)),
        ("32,56,56,64", (32, 56, 56, 64)),
        ("(32, 56, 56, 64)", (32, 56, 56, 64)),
        ("32,56x56,64", (32, 56, 56, 64)),
        ("08,07", (8, 7)),
        ("[4X0]", (4, 0)),
        ("(7,)", (7,)),
        ("7", (7,)),
        ("()", ()),
        ("n", ("n",)),
        ("batch, length, 768", ("batch", "length", 768)),
        ("nx56x56x64", ("n", 56, 56, 64)),
        ("batchx512", ("batch", 512)),
        ("NxHxWx64", ("N", "H", "W", 64)),
        ("max_len,x,8x8", ("max_len", "x", 8, 8)),
        ("(index,)", ("index",)),
        ("('n', 512)", ("n", 512)),
    ],
)
def test_shapes(text, shape):
    assert parsing.shape(text) == shape


@pytest.mark.parametrize(
    "text",
    [
        *("", "3x", "x3", "3x-1", "2.5x4", "3 4", "3xx4", "²", "32,5l2", "32,l2", "1,024"),
        *("32,x56", "maxlenx8", "index", "2*n,4", "None,4", "8x8xfloat16", "NHWC", "n,,4"),
    ],
)
def test_bad_shapes(text):
    with pytest.raises(te_ops.Error, match="--shape takes sizes"):
        parsing.shape(text)


def test_attributes_are_literals_or_strings():
    texts = ["a=1", "b=1e-3", "c=true", "d=None", "e=0,1", "f=SUM", "g=-inf", "h='7'"]
    expected = [1, 1e-3, True, None, (0, 1), "SUM", float("-inf"), "7"]
    assert list(parsing.attributes(texts).values()) == expected


def test_attributes_as_numpy_prints_them():
    texts = ["a=np.float32(0.5)", "b=np.int64(-3)", "c=np.True_", "d=torch.half", "out_dtype=bf16"]
    assert list(parsing.attributes(texts).values()) == [0.5, -3, True, "float16", "bfloat16"]
    assert parsing.attributes(["mode=half"]) == {"mode": "half"}


def test_an_input_may_name_its_dtype():
    assert parsing.spec("2x3:fp16", "float32") == te_ops.Spec((2, 3), "float16")
    assert parsing.spec("2,3", "float64") == te_ops.Spec((2, 3), "float64")


@pytest.mark.parametrize("name", ["fused_batch_norm", "FusedBatchNorm", "fused-batch-norm"])
def test_op_names(name):
    assert lookup.find(name) == [RECORDS["fused_batch_norm"]]


def test_no_two_ops_share_a_spelling():
    assert all(len(lookup.find(name)) == 1 for name in RECORDS)


@pytest.mark.parametrize(
    ("shape", "layouts", "attributes", "labels"),
    [
        ("2x3x4x5", [], [], ["2x3x4x5 NHWC float32", "2x5x3x4 NCHW float32"]),
        ("2x3x4x5", ["nchw"], [], ["2x3x4x5 NCHW float32"]),
        ("2x3x4x5", [], ["layout=NCHW"], ["2x3x4x5 NCHW float32"]),
        ("2x3x4x5", ["NCHW", "NHWC"], [], ["2x3x4x5 NCHW float32", "2x4x5x3 NHWC float32"]),
        ("2x3x4", ["NCHW"], [], ["2x3x1x4 NCHW float32"]),
        ("2x3", ["NHWC"], [], ["2x1x1x3 NHWC float32"]),
        ("3", ["NHWC"], [], ["1x1x1x3 NHWC float32"]),
    ],
)
def test_a_shape_is_read_in_the_first_layout(shape, layouts, attributes, labels):
    request = Request([shape], layouts, ["fp32"], None, attributes)
    assert [case.label for case in request.cases(RECORDS["fused_bn_reduce"])] == labels


@pytest.mark.parametrize("name", RECORDS)
def test_one_case_has_the_shape_as_typed(name):
    cases = Request(["2x3x4x5"], None, None, None, None).cases(RECORDS[name])
    assert cases[0].label.startswith("2x3x4x5 ")


def named_inputs(name, shape, *attributes, grad=False):
    case = Request([shape], ["NCHW"], None, None, attributes).one(name, grad=grad).make(True)
    return [x and str(x) if isinstance(x, te_ops.Spec | None) else x.shape for x in case.inputs]


def test_a_catalogue_ops_other_inputs_get_the_names():
    assert named_inputs("batch_norm", "n,c,24,64") == ["float32[n,c,24,64]", *["float32[c]"] * 4]
    assert named_inputs("batch_norm", "n,24,h,h") == ["float32[n,24,h,h]", *[(24,)] * 4]
    assert named_inputs("relu", "n,8", grad=True) == ["float32[n,8,1,1]"] * 2


def test_an_attribute_that_follows_a_name_must_be_given():
    with pytest.raises(te_ops.Error, match="give it with --attr count=VALUE"):
        named_inputs("bn_grad2", "n,8")
    assert named_inputs("bn_grad2", "n,8", "count=5")


@pytest.mark.parametrize("flags", [("run", "relu", "--input"), ("bench", "relu", "--shape")])
def test_commands_that_run_refuse_names(te_ops_command, flags):
    status, out, err = te_ops_command(*flags, "4,rows")
    assert (status, out) == (1, "")
    assert "got the name `rows`" in err


def test_explain_gives_figures_for_named_extents(te_ops_command):
    flags = "explain", "fused_bn_reduce", "--shape", "nx56x56x64"
    out = te_ops_command(*flags).out
    n = int(re.search(r"are for n = (\d+)", out)[1])
    assert f"reads {n * 56 * 56 * 64 * 4} bytes: x" in out
    assert "//" not in out
    listing = te_ops_command(*flags, "--ir").out
    assert f"are for n = {n}" in listing
    assert "range(3136*n) reduce" in listing
