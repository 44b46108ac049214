"""Float8 and reinterpreted bits, against PyTorch."""

import os

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from tvm import te, tirx, topi

import te_ops
from te_ops import lang, testing
from te_ops._bench.peers import from_torch, to_torch
from te_ops._dtypes import ARITHMETIC, DTYPES, FLOAT8, HALVES, INTEGERS
from te_ops._spec import numpy_dtype
from te_ops.torch import wrap
from tests.cuda.conftest import on_gpu  # noqa: F401
from tests.targets import TARGETS, target_name

E4M3, E5M2, E8M0 = FLOAT8
BYTES = np.arange(256, dtype="uint8")
WORDS = np.arange(2**16, dtype="uint16")

needs_saturation = pytest.mark.skipif(
    bool(torch.tensor(1e4).to(torch.float8_e4m3fn).isnan()),
    reason="this PyTorch's cast to float8_e4m3fn overflows to NaN",
)
CASTS = [pytest.param(E4M3, marks=needs_saturation), E5M2, E8M0]


def bits(array):
    return array.view(DTYPES[array.dtype.name].unsigned)


def in_torch(array, *dtypes):
    tensor = to_torch(array)
    for dtype in dtypes:
        tensor = tensor.to(getattr(torch, dtype))
    return from_torch(tensor)


def sources():
    """Every 16-bit float, and wider numbers on each tie and on either side of it."""
    ties = (WORDS.astype("uint32") << 16).view("float32")
    singles = np.concatenate([bits(ties) + np.uint32(step) for step in (0, 1, 2**32 - 1)])
    with np.errstate(invalid="ignore"):
        doubles = np.outer(ties[::8].astype("float64"), [1 - 2**-40, 1 + 2**-40, 1e200]).ravel()
    whole = np.concatenate([np.arange(-600, 600), *((3 << np.arange(62)) + i for i in (-1, 0))])
    return [
        *(WORDS.view(numpy_dtype(dtype)) for dtype in HALVES),
        *(BYTES.view(numpy_dtype(dtype)) for dtype in FLOAT8),
        *(whole.astype(dtype) for dtype in (*INTEGERS, "bool")),
        singles.view("float32"),
        doubles,
    ]


def check_casts_to(dtype, run, arrays):
    """The bytes, and the values that a kernel goes on with, which are worked out apart."""

    def casts(*xs):
        return [y for x in xs for y in (x.astype(dtype), x.astype(dtype).astype("float32"))]

    results = iter(run(te_ops.op(casts), arrays))
    for x in arrays:
        assert_array_equal(bits(next(results)), bits(in_torch(x, dtype)), x.dtype.name)
        assert_array_equal(bits(next(results)), bits(in_torch(x, dtype, "float32")), x.dtype.name)


def check_casts_from(dtype, run):
    x = BYTES.view(numpy_dtype(dtype))
    results = run(te_ops.op(lambda x: [x.astype(to) for to in ARITHMETIC]), [x])
    values = in_torch(x, "float32")
    for to, result in zip(ARITHMETIC, results, strict=True):
        # Beyond its range, PyTorch's integer is undefined.
        low, high = (np.iinfo(to).min, np.iinfo(to).max) if to in INTEGERS else (None, None)
        kept = (values >= low) & (values < high) if to in INTEGERS else slice(None)
        testing.assert_close(result[kept], in_torch(x, to)[kept], exact=True)
    assert_array_equal(bits(results[ARITHMETIC.index("float32")]), bits(values))


def on(target):
    return lambda op, arrays: op.compile(*arrays, target=target)(*arrays)


def directly(op, arrays):
    return op(*arrays)


@pytest.mark.parametrize("dtype", CASTS)
def test_casts_have_pytorchs_bits(dtype):
    check_casts_to(dtype, directly, sources())
    check_casts_from(dtype, directly)


@pytest.mark.parametrize("target", TARGETS[1:], ids=target_name)
@pytest.mark.parametrize("dtype", CASTS)
def test_casts_on_older_cpus(dtype, target):
    chosen = [x for x in sources() if x.dtype.name in ("float32", E4M3, E8M0)]
    check_casts_to(dtype, on(target), chosen)


@pytest.mark.usefixtures("on_gpu")
@needs_saturation
def test_casts_and_copies_on_cuda():
    def casts(x, *codes):
        narrow = [x.astype(dtype) for dtype in FLOAT8]
        return [*narrow, *(q.astype("float32") for q in (*narrow, *codes)), codes[1][::-1]]

    x = np.concatenate([sources()[-2][::8], np.float32([np.nan, -np.nan])])
    codes = [BYTES.view(numpy_dtype(dtype)) for dtype in FLOAT8]
    narrow = [in_torch(x, dtype) for dtype in FLOAT8]
    expected = [*narrow, *(in_torch(q, "float32") for q in (*narrow, *codes)), codes[1][::-1]]
    for result, wanted in zip(te_ops.op(casts)(x, *codes), expected, strict=True):
        assert_array_equal(bits(result), bits(wanted))


@pytest.mark.skipif(os.environ.get("TE_OPS_TEST_FLOAT8") != "full", reason="it takes minutes")
@pytest.mark.parametrize("dtype", CASTS)
def test_every_float32(dtype):
    op = te_ops.op(lambda x: (x.astype(dtype), x.astype(dtype).astype("float32")))
    low = np.arange(2**20, dtype="uint32")
    for start in range(0, 2**32, low.size):
        x = (low + np.uint32(start)).view("float32")
        codes, values = op(x)
        assert np.array_equal(bits(codes), bits(wanted := in_torch(x, dtype))), hex(start)
        assert np.array_equal(bits(values), bits(in_torch(wanted, "float32"))), hex(start)


@pytest.mark.parametrize("dtype", CASTS)
def test_moves_keep_every_bit_and_constants_round_as_casts_do(dtype):
    def moves(q, mask):
        constant = lang.const(1.1, dtype).astype("float32")
        chosen = topi.where(mask, q, -1000.0)
        return q.T, topi.concatenate([q, q[::-1]]), topi.nn.pad(q, [0, 1]), chosen, constant

    codes = BYTES.reshape(16, 16)
    zero, large, near = in_torch(np.float32([0, -1000, 1.1]), dtype)
    *moved, constant = te_ops.op(moves)(codes.view(numpy_dtype(dtype)), codes % 3 > 0)
    expected = (
        codes.T,
        np.concatenate([codes, codes[::-1]]),
        np.pad(codes, [(0, 0), (1, 1)], constant_values=bits(zero)),
        np.where(codes % 3 > 0, codes, bits(large)),
    )
    for result, wanted in zip(moved, expected, strict=True):
        assert result.dtype.name == dtype
        assert_array_equal(bits(result), wanted)
    assert constant == float(near)


@pytest.mark.parametrize("dtype", [*FLOAT8, *HALVES, "float32", "float64"])
def test_reinterpreting_keeps_every_bit(dtype):
    unsigned, width = DTYPES[dtype].unsigned, 8 * DTYPES[dtype].itemsize
    codes = BYTES if width == 8 else WORDS.astype(unsigned) << width - 16 | (width > 16)

    def views(x, n):
        by_element = te.compute(n.shape, lambda i: tirx.reinterpret(dtype, n[i]))
        there_and_back = n.view(dtype)[::-1].view(unsigned)[::-1]
        return x.view(unsigned), topi.reinterpret(n, dtype), by_element, there_and_back

    results = te_ops.op(views)(codes.view(numpy_dtype(dtype)), codes)
    assert [result.dtype.name for result in results] == [unsigned, dtype, dtype, unsigned]
    for result in results:
        assert_array_equal(bits(result), codes)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        *(
            (expression, "cannot compute in float8_e4m3fn; cast")
            for expression in (
                *("q * x", "-q", "q < 500", "q.sum()", "q.mean()", "topi.argmax(q)", "topi.exp(q)"),
                *("topi.add(q, 1)", "topi.equal(q, q)", "topi.abs(q)", "topi.sort(q)"),
                "topi.where(x > 0, q, x.astype('int32'))",
                "topi.where(x > 0, q, x.astype('float8_e5m2'))",
                *("lang.expm1(q)", "topi.nn.softmax(q)", "te.extern((4,), [q], copy, dtype=E4M3)"),
            )
        ),
        ("x.astype('float8')", "could be float8_e4m3fn or"),
        ("x.view(E4M3)", "another width"),
        ("topi.reinterpret(x, 'int64')", "another width"),
        ("q.view(bool)", "only 0 and 1"),
        ("x.view(2, 2)", "use reshape"),
    ],
)
def test_what_is_refused_says_what_to_write(expression, message):
    def copy(inputs, outputs):
        return tirx.BufferStore(outputs[0], inputs[0][0], [0])

    names = {"te": te, "topi": topi, "lang": lang, "E4M3": E4M3, "copy": copy}
    op = te_ops.op(eval(f"lambda q, x: {expression}", names))
    with pytest.raises(te_ops.Error, match=message):
        op(np.ones(4, numpy_dtype(E4M3)), np.ones(4, "float32"))


@needs_saturation
def test_a_gradient_passes_a_cast_unrounded_also_where_it_saturates():
    x = torch.tensor([1.1, -1000.0, 1e-5], requires_grad=True)
    y = wrap(te_ops.op(lambda x: x.astype(E4M3).astype("float32") * x))(x)
    (dx,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    assert torch.equal(dx, x.to(torch.float8_e4m3fn).float() + x)
    assert torch.autograd.grad(dx.sum(), x)[0].tolist() == [2, 2, 2]


@pytest.mark.parametrize("dtype", CASTS)
def test_the_gradient_of_a_float8_array_is_pytorchs(dtype):
    q = torch.tensor([1.0, 2, 3]).to(getattr(torch, dtype)).requires_grad_()
    dy = torch.tensor([0.3, 1e-5, 1000])
    ours = torch.autograd.grad(wrap(te_ops.op(lambda q: q.astype("float32")))(q), q, dy)
    testing.assert_close(ours, torch.autograd.grad(q.float(), q, dy), exact=True)


@pytest.mark.parametrize("convert", [np.asarray, to_torch], ids=["numpy", "torch"])
def test_a_saved_kernel_takes_any_length_and_out_and_only_its_own_float8(convert, tmp_path):
    op = te_ops.op(lambda q: (q.astype("float32") * 3).astype(E5M2))
    op.compile(te_ops.Spec(["n"], "e4m3fn")).save(tmp_path / "triple.teops")
    kernel = te_ops.load(tmp_path / "triple.teops")
    for length in (100, 100, 37, 37):
        q = BYTES[:length].view(numpy_dtype(E4M3))
        out = convert(np.zeros(length, numpy_dtype(E5M2)))
        assert kernel(convert(q), out=out) is out
        testing.assert_close(out, in_torch(in_torch(q, "float32") * 3, E5M2), exact=True)
    with pytest.raises(te_ops.Error, match=E8M0):
        kernel(convert(q.view(numpy_dtype(E8M0))), out=out)


def test_a_check_allows_a_rounding_and_saturation_and_no_more():
    x = np.float32([1.06, 500, -np.inf])
    op = te_ops.op(lambda x: x.astype(E4M3))
    testing.check_op(op, lambda x: x, x)
    with pytest.raises(AssertionError, match="1 of 3"):
        testing.check_op(op, lambda x: x * 1.2, x, scale=0)
