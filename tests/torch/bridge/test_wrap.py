import copy
import pickle
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import te_ops
from te_ops import ops
from te_ops.lang import stop_gradient, topi
from te_ops.torch import wrap


@te_ops.op
def swish(x, *, beta=1.0):
    return x * topi.sigmoid(x * beta)


@te_ops.op
def rms_norm(x, gain, shift):
    mean_square = topi.sum(x * x, axis=1, keepdims=True) / x.shape[1].astype(x.dtype)
    return x * topi.rsqrt(mean_square) * gain + shift


class Parts(NamedTuple):
    product: object
    disabled: object
    winner: object
    square: object


@te_ops.op
def parts(x, factor, shift=None):
    product = x * factor if shift is None else x * factor + shift
    return Parts(product, None, topi.argmax(x, axis=1), x * x)


def normal(*shape, dtype=torch.float64, grad=True):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, dtype=dtype).requires_grad_(grad)


def saved_by(function, *inputs, **attributes):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        return function(*inputs, **attributes), saved


def addresses(*tensors):
    return {tensor.data_ptr() for tensor in tensors}


def assert_same_training(ours, theirs, *inputs):
    wanted = [x for x in inputs if torch.is_tensor(x) and x.requires_grad]
    y, expected = ours(*inputs), theirs(*inputs)
    assert_close(y, expected)
    dy = torch.linspace(-1, 2, y.numel(), dtype=y.dtype).view(y.shape)
    assert_close(torch.autograd.grad(y, wanted, dy), torch.autograd.grad(expected, wanted, dy))


def test_attributes_by_keyword_or_bound():
    def expected(x):
        return x * torch.sigmoid(2 * x)

    assert_same_training(lambda x: wrap(swish)(x, beta=2.0), expected, normal(3, 4))
    assert_same_training(wrap(swish.bind(beta=2.0)), expected, normal(3, 4))


def test_named_results_with_none_integers_and_numbers():
    x = normal(3, 4)
    result = wrap(parts)(x, 2.5)
    assert type(result) is Parts and result.disabled is None and not result.winner.requires_grad
    assert result.winner.tolist() == x.argmax(1).tolist()
    assert_close(torch.autograd.grad(result.product.sum(), x)[0], torch.full_like(x, 2.5))
    assert_close(torch.autograd.grad(wrap(parts)(x, 3.5, None).square.sum(), x)[0], 2 * x)


def test_an_unused_output_sends_no_zeros():
    """Zeros through the root would give 0·inf at 0."""
    both = wrap(te_ops.op(lambda x: (x + x, topi.sqrt(x))))
    x = torch.zeros(3, requires_grad=True)
    both(x)[0].sum().backward()
    assert x.grad.tolist() == [2, 2, 2]


def test_an_output_with_no_gradient_matters_only_if_it_is_used():
    x = normal(3)
    square, product = wrap(te_ops.op(lambda x: (x * x, topi.prod(x))))(x)
    assert_close(torch.autograd.grad(square.sum(), x, retain_graph=True)[0], 2 * x)
    with pytest.raises(te_ops.Error, match="cannot differentiate a product"):
        product.backward()


def test_outputs_that_no_gradient_passes():
    x = normal(3)
    y, statistic = wrap(te_ops.op(lambda x: (x * x, stop_gradient(x + x))))(x)
    assert y.requires_grad and not statistic.requires_grad
    wrap(te_ops.op(lambda x: topi.floor(x)))(x).sum().backward()
    assert x.grad.tolist() == [0, 0, 0]


def test_it_saves_the_output_that_a_rule_reads():
    x = normal(3, 4)
    y, saved = saved_by(wrap(ops.relu), x)
    assert addresses(*saved) == addresses(y)
    assert gradgradcheck(lambda x: wrap(ops.relu)(x) ** 2, x, fast_mode=True)


def test_it_saves_small_intermediates_and_only_the_inputs_that_are_read():
    x, gain, shift = normal(2, 8), normal(8), normal(8)
    y, saved = saved_by(wrap(rms_norm), x, gain, shift)
    assert addresses(*saved) & addresses(x, gain, shift, y) == addresses(x, gain)
    assert {t.shape for t in saved} == {x.shape, gain.shape, (2, 1)}
    assert_same_training(
        wrap(rms_norm), lambda x, g, b: F.rms_norm(x, [8], g, 0.0) + b, x, gain, shift
    )
    assert gradgradcheck(wrap(rms_norm), (x, gain, shift), fast_mode=True)


def test_it_saves_only_for_the_gradients_that_are_needed():
    x, factor = normal(3, 4), normal(3, 4, grad=False)
    _, saved = saved_by(wrap(te_ops.op(lambda x, factor: x * factor)), x, factor)
    assert addresses(*saved) == addresses(factor)


def test_a_straight_through_gradient_takes_no_kernel():
    x, dy = normal(3, 4), normal(3, 4, grad=False)
    result, saved = saved_by(wrap(ops.fake_quantize_dequantize_abs_max), x)
    assert not saved
    assert addresses(*torch.autograd.grad(result.y, x, dy)) == addresses(dy)


def test_state_may_be_updated_in_place_but_a_saved_tensor_may_not():
    x, state = normal(3, 4), torch.full((4,), 2.0, dtype=torch.float64)
    y = wrap(parts)(x, state).product
    state.add_(1)
    assert_close(torch.autograd.grad(y.sum(), x)[0], torch.full_like(x, 2))
    y = wrap(ops.relu)(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.add_(1).sum().backward()


@te_ops.op
def bn_relu_squared(x, gamma, beta, mean, variance):
    y = ops.relu(ops.batch_norm(x, gamma, beta, mean, variance, is_training=True).y)
    return y * y


@pytest.mark.parametrize("nested", [False, True], ids=["batch_norm", "inside another op"])
def test_a_gradient_penalty_through_batch_norm_equals_pytorch(nested):
    x, gamma, beta = normal(9, 2), normal(2), normal(2)
    running = torch.zeros(2).double(), torch.ones(2).double()
    if nested:
        ours = wrap(bn_relu_squared)(x, gamma, beta, *running)
    else:
        ours = wrap(ops.batch_norm)(x, gamma, beta, *running, is_training=True).y.relu() ** 2
    theirs = F.batch_norm(x, None, None, gamma, beta, training=True).relu() ** 2

    def penalty_gradients(y):
        (dx,) = torch.autograd.grad((y * torch.arange(9)[:, None]).sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), (x, gamma, beta))

    assert_close(penalty_gradients(ours), penalty_gradients(theirs))


def test_rules_hold_at_second_order():
    @te_ops.op
    def rounded(x):
        return topi.round(x)

    rounded.bprop(lambda x, *, out, dout: (dout,))
    x = normal(3)
    y = wrap(te_ops.op(lambda x: topi.exp(rounded(x))))(x)
    (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), x, create_graph=True)
    (third,) = torch.autograd.grad(second.sum(), x)
    assert_close([first, second, third], [x.round().exp()] * 3)


def test_a_vjp_is_wrapped_like_any_op():
    gradient = wrap(te_ops.vjp(swish))
    assert gradcheck(gradient, (normal(3), normal(3).detach().cos().requires_grad_()))


def test_the_indices_of_top_k_are_saved():
    assert_same_training(
        lambda x: wrap(ops.top_k)(x, k=2).values, lambda x: x.topk(2).values, normal(3, 5)
    )


def test_channels_last_stays_and_any_cotangent_shares_one_kernel(builds):
    x = normal(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    y, saved = saved_by(wrap(swish), x)
    assert y.stride() == x.stride() and addresses(*saved) == addresses(x)
    ramp = torch.arange(96.0).double().view(x.shape)
    for i, dy in enumerate([x.detach(), ramp, ramp.mT, ramp[:1, :, :1].expand(x.shape)]):
        (dx,) = torch.autograd.grad(y, x, dy, retain_graph=True)
        assert dx.stride() == x.stride()
        assert_close(dx, torch.autograd.grad(F.silu(x), x, dy)[0])
        assert i == 0 or not builds
        builds.clear()


def test_the_gradient_of_a_pooling_is_channels_last():
    x = normal(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    y, saved = saved_by(wrap(te_ops.op(lambda x: topi.sum(x, axis=(2, 3)))), x)
    (dx,) = torch.autograd.grad(y, x, y)
    assert not saved and dx.stride() == x.stride()
    assert_close(dx, x.sum((2, 3), keepdim=True).expand(x.shape))


def test_autocast_keeps_16_bits_unless_the_op_refuses_the_mix():
    x, w, floor = (normal(*shape, dtype=torch.float32) for shape in [(3, 4), (4, 4), (3, 4)])
    with torch.autocast("cpu", torch.bfloat16):
        assert wrap(ops.relu)(x @ w).dtype == torch.bfloat16
        for _ in range(2):
            assert_same_training(
                lambda x: wrap(ops.maximum)(x @ w.detach(), floor / 3),
                lambda x: torch.maximum(x @ w.detach(), floor / 3),
                x,
            )
    with pytest.raises(TypeError, match="dtype"):
        wrap(ops.maximum)(x.bfloat16(), floor)


def test_it_follows_a_new_rule_and_a_new_setting():
    settings = {"factor": 2.0}

    @te_ops.op
    def scaled(x):
        return x * settings["factor"]

    x = normal(3, dtype=torch.float32)
    stale = wrap(scaled)(x)
    settings["factor"] = 3.0
    with pytest.raises(te_ops.Error, match="changed since the forward pass"):
        stale.sum().backward()
    assert_same_training(wrap(scaled), lambda x: 3 * x, x)
    scaled.bprop(lambda x, *, out, dout: (dout * out,))
    assert_close(torch.autograd.grad(wrap(scaled)(x).sum(), x)[0], 3 * x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: wrap(torch.relu), "must be an op"),
        (lambda x: wrap(swish)(x, bta=1.0), "swish: unknown attribute `bta`"),
        (lambda x: wrap(swish)(x, out=x), "`out` cannot be"),
        (lambda x: wrap(swish)(x, 2.0), "swish: expected 1 tensor"),
        (lambda x: wrap(parts)(x, np.ones(4)), "parts: `factor` must be a PyTorch tensor"),
        (lambda x: wrap(swish)(x.to_sparse()), "swish: `x` must be a strided tensor"),
        (lambda x: torch.vmap(wrap(swish))(x), "swish: torch.func transforms"),
        (lambda x: wrap(swish)(x.cfloat()), "swish: `x` has dtype"),
        (lambda x: wrap(ops.maximum)(x, x.T), "maximum: .*broadcast"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises(te_ops.Error, match=message):
        call(normal(3, 4))


def test_copies_and_pickles():
    wrapped, x = wrap(ops.top_k.bind(k=2)), normal(3, 5, grad=False)
    for again in copy.deepcopy(wrapped), pickle.loads(pickle.dumps(wrapped)):
        assert_close(again(x).values, x.topk(2).values)


def test_a_warm_process_needs_neither_the_compiler_nor_dynamo(python):
    code = """
        import sys, torch, te_ops.torch
        from te_ops import ops
        x = torch.tensor([-1.0, 2.0], requires_grad=True)
        te_ops.torch.wrap(ops.maximum)(x, 0.5).sum().backward()
        """
    exec(code.replace("\n        ", "\n"), {})
    loaded = "{'tvm', 'torch._dynamo', 'torchao'} & set(sys.modules)"
    assert python(f"{code}print(x.grad.tolist(), {loaded})") == "[0.0, 1.0] set()"


def test_the_error_without_pytorch(python):
    assert "te-ops[torch]" in python("""
        import sys
        sys.modules["torch"] = None
        try:
            import te_ops.torch
        except ImportError as error:
            print(error)
        """)
