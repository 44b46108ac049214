import math
import operator

import pytest
import torch
from torch.nn import functional

import te_ops
from te_ops.torch._backend.lowerings import LOWERINGS, Result
from te_ops.torch._backend.regions.fusion import watching
from tests.backend.harness import check

aten = torch.ops.aten
ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv)
SPECIAL = [0.0, -0.0, math.inf, -math.inf, math.nan, 1, -1, 3, -3, 0.5, 2.5, 6, 1e-40, 100, -100]


def draw(*shape, seed=0):
    return 3 * torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def awkward():
    """Whole vectors of them, since eager's loop over the rest treats some NaNs differently."""
    return torch.cat([torch.tensor(SPECIAL), draw(64 - len(SPECIAL))])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_meets_a_number_as_in_eager(dtype):
    def function(x, wide, whole):
        results = [op(x, number) for op in ARITHMETIC for number in (0.1, wide, whole)]
        results += [op(number, x) for op in ARITHMETIC for number in (1.7003, wide)]
        results += [x.div(1.7003, rounding_mode="trunc"), x.div(x + 1, rounding_mode="trunc")]
        results += [x == 0.1, x < wide, x**3, x.round(), x.clamp(-0.1, 0.7), x.to(torch.int8)]
        return results, (x.double() * wide).to(dtype), x.to(torch.float8_e4m3fn).view(torch.uint8)

    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    # Rounded once and rounded through float32, it gives different 16-bit values.
    wide = torch.tensor(1 + 2**-8 + 2**-11 + 2**-40, dtype=torch.float64)
    saturates = torch.tensor(1e4).to(torch.float8_e4m3fn).item() == 448
    left = () if saturates else ["aten._to_copy.default"]
    check(function, x, wide, torch.tensor([2307]), exact=True, left=left)


def test_zeros_keep_their_signs_and_nans_pass():
    def function(x, y):
        results = [-x, x + 0, x - 0, 0 - x, x % 2, x // y, x.relu(), x.sign(), x.frac(), x.ceil()]
        results += [x.clamp(0, 1), x.nan_to_num(), x.masked_fill(y > 0, -0.0), x**-1, x.fmax(y)]
        return [(result, 1 / result) for result in results], x.isinf(), x != x, x.logical_xor(y)

    check(function, awkward(), draw(64, seed=1), exact=True)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64])
def test_integers_wrap_and_keep_every_bit(dtype):
    def function(x, y):
        results = [x * (2**62 + 1), x - (2**53 + 1), x.add(y, alpha=3), x // -7, x % -7, x.fmod(7)]
        results += [x**7, 2**y, x << y, x >> y, ~x & y, x == -1, x < 300, x > 0.5, x.abs(), x / y]
        return results, (x > 3) + (y > 3), x.bfloat16(), x.view(2, 4).triu(1), x.clamp(2.5)

    x = torch.tensor([-(2**63), 2**63 - 1, 2**53 + 1, 2**30 + 2**22 + 1, -1, 0, 44, -100])
    check(function, x.to(dtype), torch.tensor([0, 1, 7, 8, 63, 64, -1, 5]).to(dtype), exact=True)


@pytest.mark.parametrize(
    ("function", "dtype", "message"),
    [
        (lambda x: (x + 1) // (x - 1), torch.int64, "ZeroDivisionError"),
        (lambda x: (x + 1) % 256, torch.uint8, "ZeroDivisionError"),
        (lambda x: x.masked_fill(x > 0, -1e9), torch.float16, "without overflow"),
    ],
)
def test_errors_are_eagers(function, dtype, message):
    torch.compiler.reset()
    for run in (function, torch.compile(function, backend="te_ops", fullgraph=True)):
        with pytest.raises(RuntimeError, match=message):
            run(torch.ones(4, dtype=dtype))


def test_library_functions():
    names = ("exp2", "expm1", "log2", "log10", "log1p", "tan", "atanh", "asin", "rsqrt", "erf")

    def function(x, y):
        results = [getattr(x, name)() for name in names]
        return results, (x / 2).sinh(), (x / 2).cosh(), x**y, x**0.5, x.hypot(y)

    check(function, awkward(), draw(64, seed=1), rtol=5e-7, atol=1e-44)


def test_powers_of_two_are_exact():
    exponents = torch.arange(-149.0, 128.0)
    powers = (2 ** exponents.double()).float()
    check(lambda n, x: (n.exp2(), 2**n, x.log2()), exponents, powers, exact=True)


def test_libm_is_called_only_for_a_few_elements():
    def function(step, x):
        return x * (1 - 0.9**step), x.exp()

    step = torch.tensor(3.0, dtype=torch.float64)
    (graph,) = check(function, step, draw(1000).double(), left=["aten.exp.default"])
    assert "libm" in dict(graph.left)["aten.exp.default"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_activations_and_their_gradients(dtype):
    names = "relu relu6 hardswish hardsigmoid leaky_relu selu gelu silu mish softplus sigmoid tanh"
    activations = [getattr(functional, name) for name in (*names.split(), "softshrink")]
    activations += [lambda x: functional.gelu(x, approximate="tanh")]
    activations += [lambda x: functional.prelu(x, x.new_full((1,), 0.3))]
    x = torch.cat([torch.arange(-32.0, 32.0), draw(192)]).to(dtype)
    inputs = [x.clone().requires_grad_() for _ in activations]
    rtol = 2 * torch.finfo(dtype).eps
    check(lambda xs: [f(xs[i]) for i, f in enumerate(activations)], inputs, rtol=rtol, atol=4e-6)


def test_creation_has_eagers_strides_with_run_time_extents():
    def function(image, gaps):
        rows, columns = gaps.shape
        like = [torch.zeros_like(image) + 1, torch.ones_like(gaps), torch.full_like(gaps, rows)]
        copies = [torch.empty_like(image).copy_(image[0].half()), gaps.clone().fill_(gaps[0, 0])]
        ranges = [torch.arange(3, 4 * rows, 3) * 2, torch.eye(rows, columns) + gaps.new_ones(1)]
        return like, copies, ranges, gaps.tril(rows - 5) * torch.tensor([1.5])

    image = draw(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    check(function, image, draw(8, 12).t()[::2, 1:], exact=True, dynamic=True)


def test_a_tensor_that_is_only_measured_is_not_read():
    def function(x, y):
        return torch.ones_like(x.t()) + x.new_zeros(4) + torch.empty_like(x).copy_(y)

    (graph,) = check(function, draw(4, 4), draw(4), exact=True)
    assert [x.spec.shape for region, _ in graph.regions for x in region.program.inputs] == [(4,)]


def test_a_float_that_varies_compiles_once_and_has_eagers_bits():
    def function(x, y, s):
        results = [x * s, x / (1 - s), s - x, x.add(s, alpha=2), x.sub(y, alpha=s), x < s]
        results += [x.lerp(y, s), x.addcmul(y, y, value=s), x.clamp(max=s), torch.full_like(x, s)]
        return results, x.masked_fill(y > 0, s), x.float().addcmul_(y, y * 0 + 1, value=s) > 1

    torch.compiler.reset()
    compiled = torch.compile(function, backend="te_ops", fullgraph=True, dynamic=True)
    x, y = draw(256).bfloat16(), draw(256, seed=1).bfloat16()
    with watching() as graphs:
        for s in (0.1, 0.3, 0.7):
            torch.testing.assert_close(compiled(x, y, s), function(x, y, s), rtol=0, atol=0)
    assert [graph.left for graph in graphs] == [[]]


def test_on_cuda_numbers_stay_in_float32_and_a_quotient_is_a_product():
    def lower(x):
        out = Result((256,), str(x.dtype), "cuda")
        total = LOWERINGS[aten.add.Tensor].function(out, x, 1.7003, 1)
        return total, LOWERINGS[aten.div.Tensor].function(out, x, 1.7003)

    x = draw(256).bfloat16()
    # They are not yet rounded to the result's dtype.
    expected = x.float() + 1.7003, x.float() * (1 / 1.7003)
    torch.testing.assert_close(tuple(te_ops.op(lower)(x)), expected, rtol=0, atol=0)
