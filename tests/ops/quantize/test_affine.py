"""PyTorch's affine quantisers, against PyTorch to the bit."""

import numpy as np
import pytest
import torch

import te_ops
from te_ops import ops
from te_ops.testing import assert_close
from tests.ops.ties import around

CODES = {"quant_min": -128, "quant_max": 127}
COLUMNS = 12


def near_ties():
    """A grid for each column, and values around each of its ties to beyond both ends."""
    random = np.random.default_rng(0)
    scale = random.uniform(1e-3, 0.3, COLUMNS).astype("float32")
    scale[:2] = 1, 0.25
    zero_point = random.integers(0, 100, COLUMNS).astype("int32")
    x = around((np.arange(-232, 132) + 0.5)[:, None] * scale)
    return x, scale, zero_point, random.standard_normal(x.shape).astype("float32")


def from_pytorch(function, dy, *inputs):
    """The function's value, and the gradients of its float inputs."""
    tensors = [torch.tensor(value, requires_grad=value.dtype.kind == "f") for value in inputs]
    y = function(*tensors)
    y.backward(torch.tensor(dy))
    # Adding 0 clears the sign that PyTorch's product with a mask leaves on a zero.
    grads = (None if t.grad is None else (t.grad + 0).numpy() for t in tensors)
    return y.detach().numpy(), *grads


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_per_channel_is_exact_on_near_ties(dtype):
    x, scale, zero_point, dy = near_ties()
    x, dy = x.astype(dtype), dy.astype(dtype)
    y, dx, *_ = from_pytorch(
        lambda x, s, z: torch.fake_quantize_per_channel_affine(x, s.detach(), z, 1, -128, 127),
        *(dy, x, scale, zero_point),
    )
    op = ops.fake_quantize_affine.bind(axis=1, **CODES)
    assert_close(op(x, scale, zero_point), y, exact=True)
    assert_close(te_ops.vjp(op, wrt=[0])(x, scale, zero_point, dy), (dx,), exact=True)


def test_per_tensor_is_exact_on_near_ties():
    for x, s, z, dy in zip(*(value.T.copy() for value in near_ties()), strict=True):
        grid = float(s), int(z)
        y, dx = from_pytorch(
            lambda x, grid=grid: torch.fake_quantize_per_tensor_affine(x, *grid, -128, 127), dy, x
        )
        assert_close(ops.fake_quantize_affine(x, *grid, **CODES), y, exact=True)
        assert_close(ops.fake_quantize_affine_grad(dy, x, *grid, **CODES), dx, exact=True)


def test_learnable_is_exact_on_near_ties():
    if torch.backends.cpu.get_cpu_capability() == "DEFAULT":
        pytest.skip("without fused multiply-add, PyTorch's gradient picks other codes")
    x, scale, zero_point, dy = near_ties()
    zero_point = zero_point.astype("float32") + np.float32(0.3)
    zero_point[-1] = 500
    y, dx, *learnt = from_pytorch(
        lambda *inputs: torch._fake_quantize_learnable_per_channel_affine(
            *inputs, 1, -128, 127, 0.5
        ),
        *(dy, x, scale, zero_point),
    )
    op = ops.fake_quantize_learnable.bind(axis=1, grad_factor=0.5, **CODES)
    assert_close(op(x, scale, zero_point), y, exact=True)
    found = te_ops.vjp(op)(x, scale, zero_point, dy)
    assert_close(found[0], dx, exact=True)
    assert_close(found[1:], tuple(learnt))


def test_a_negative_zero_point_is_rounded_in_the_gradient_as_in_the_forward_op():
    """PyTorch's per-tensor gradient takes −3 for −2, and gives 129."""
    dy, x = np.float32([1]), np.float32([1000])
    assert ops.fake_quantize_learnable_grad(dy, x, 1.0, -3.0, **CODES).dscale == 127 + 3


def test_ties_go_to_even_before_the_zero_point_is_added():
    assert ops.fake_quantize_affine(np.float32([0.5, 1.5]), 1.0, 1).tolist() == [0, 2]


@pytest.mark.parametrize("axis", [None, 0])
def test_huge_values_clamp_to_the_near_end_and_nan_stays(axis):
    x = np.float32([[3e9, -3e9, 3e30, -3e30, np.inf, -np.inf, np.nan]])
    grid = np.float32([0.5]), np.int32([1])
    y = ops.fake_quantize_affine(x, *grid, axis=axis)
    np.testing.assert_array_equal(y, [[127, -0.5] * 3 + [np.nan]])
    assert not ops.fake_quantize_affine_grad(np.ones_like(x), x, *grid, axis=axis).any()
