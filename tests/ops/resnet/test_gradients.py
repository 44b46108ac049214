"""The derived gradients of the ResNet-50 kernels, against PyTorch to second order."""

import pytest
import torch

from te_ops.ops._core.record import RECORDS
from te_ops.ops._core.samples import Workload
from tests.ops.autograd import assert_matches_autograd

SIZE = (2, 3, 4, 5)
M = 24


# The formulas are written for NHWC, where a vector broadcasts as it stands.
def total(t):
    return t.sum((0, 1, 2))


def bn(beta, gamma, rstd, sum_x, x):
    return (x - sum_x / M) * rstd * gamma + beta


def dot(g, x, sum_x):
    return total(g * (x - sum_x / M))


def dx(var_eps, dot, sum_dy, g, gamma, rstd, sum_x, x):
    return gamma * rstd / M * (M * g - sum_dy - dot * (x - sum_x / M) / var_eps)


def gate(dy, y):
    return torch.where(y > 0, dy, 0)


def update(sum_x, sum_sq, running_var, running_mean):
    variance = sum_sq / M - (sum_x / M) ** 2
    deltas = running_var - variance * M / (M - 1), running_mean - sum_x / M
    return (variance + 1.001e-5).rsqrt(), 0.1 * deltas[0], 0.1 * deltas[1]


def gamma_gradient(dot, rstd):
    return (dot * rstd).isfinite().all(), dot * rstd.abs(), rstd.abs(), rstd**-2


def double_sums(sum_xa, xa, sum_xb, xb, dy1, dy2, y):
    g = gate(dy1 + dy2, y)
    return total(g), dot(g, xa, sum_xa), dot(g, xb, sum_xb)


def double_dx(*inputs):
    var_eps_a, dot_a, *forward_a, sum_dy = inputs[:7]
    var_eps_b, sum_xb, xb, dot_b, gamma_b, rstd_b, dy1, dy2, y = inputs[7:]
    g = gate(dy1 + dy2, y)
    dxb = dx(var_eps_b, dot_b, sum_dy, g, gamma_b, rstd_b, sum_xb, xb)
    return dx(var_eps_a, dot_a, sum_dy, g, *forward_a), dxb


FORMULAS = {
    "fused_bn_reduce": lambda x: (total(x), total(x * x)),
    "fused_bn_update": update,
    "fused_mul_div_rsqrt_mul_isfinite_red": gamma_gradient,
    "fused_bn_follow": bn,
    "fused_bn_follow_relu": lambda *branch: bn(*branch).relu(),
    "fused_bn_double_follow_relu": lambda *t: (bn(*t[:5]) + bn(*t[5:])).relu(),
    "fused_bn_follow_relu_avgpool": lambda skip, *t: (skip + bn(*t)).relu().mean((1, 2)),
    "fused_relu_grad": lambda dy1, dy2, y: gate(dy1 + dy2, y),
    "bn_beta_grad": total,
    "bn_gamma_grad": dot,
    "fused_bn_update_grad": lambda dy, sum_x, x: (total(dy), dot(dy, x, sum_x)),
    "fused_relu_grad_bn_update_grad": lambda sum_x, x, *t: (
        dot(gate(*t), x, sum_x),
        total(gate(*t)),
    ),
    "fused_relu_grad_bn_double_update_grad": double_sums,
    "fused_bn_reduce_grad": dx,
    "fused_relu_grad_bn_reduce_grad": lambda *t: dx(*t[:3], gate(*t[7:]), *t[3:7]),
    "fused_relu_grad_bn_double_reduce_grad": double_dx,
}


def in_nchw(formula):
    def move(t, source, destination):
        return t.movedim(source, destination) if t.ndim == 4 else t

    def transposed(*inputs):
        outputs = formula(*(move(t, 1, 3) for t in inputs))
        return tuple(move(t, 3, 1) for t in (outputs if isinstance(outputs, tuple) else [outputs]))

    return transposed


@pytest.mark.parametrize("name", FORMULAS)
def test_agrees_with_autograd(name):
    # The ops share their handling of layouts, so they take turns.
    layout = ("NHWC", "NCHW")[list(FORMULAS).index(name) % 2]
    formula = in_nchw(FORMULAS[name]) if layout == "NCHW" else FORMULAS[name]
    case = RECORDS[name].case(Workload(SIZE, layout, "float64"))
    assert_matches_autograd(RECORDS[name].op, formula, *case.inputs, **case.attributes)
