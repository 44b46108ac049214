import numpy as np
import pytest
import torch

import te_ops
from te_ops import ops


def state(dtype="float32"):
    return np.full(3, 10, dtype), np.full(3, 2, dtype), np.full(3, 1024, dtype)


@pytest.mark.parametrize(("use_nesterov", "new_var"), [(False, 9.375), (True, 9.28125)])
def test_the_gradient_scale_multiplies(use_nesterov, new_var):
    var, accum, grad = state()
    # g = 1, and the new accum is 2·0.75 + 1 = 2.5.
    result = ops.apply_momentum(
        var, accum, 0.25, grad, 0.75, gradient_scale=1 / 1024, use_nesterov=use_nesterov
    )
    assert result.new_accum.tolist() == [2.5] * 3
    assert result.new_var.tolist() == [new_var] * 3
    assert (var.tolist(), accum.tolist()) == ([10] * 3, [2] * 3)


@pytest.mark.parametrize("use_nesterov", [False, True])
def test_steps_in_place_follow_pytorchs_optimiser(use_nesterov):
    random = np.random.default_rng(0)
    var, accum = random.standard_normal((37, 301), "float32"), np.zeros((37, 301), "float32")
    parameter = torch.tensor(var)
    optimiser = torch.optim.SGD([parameter], momentum=0.9, nesterov=use_nesterov)
    for lr in (0.1, 0.05, 0.2):
        grad = random.standard_normal(var.shape, "float32")
        result = ops.apply_momentum(
            var, accum, lr, grad, 0.9, use_nesterov=use_nesterov, out=(var, accum)
        )
        assert result.new_var is var and result.new_accum is accum
        parameter.grad, optimiser.param_groups[0]["lr"] = torch.tensor(grad), lr
        optimiser.step()
    np.testing.assert_allclose(var, parameter.numpy(), atol=2e-6)
    np.testing.assert_allclose(accum, optimiser.state[parameter]["momentum_buffer"], atol=2e-6)


def test_float16_is_rounded_only_on_output():
    """Neither the learning rate nor the scaled gradient fits in float16."""
    var, accum, grad = np.float16([0]), np.float16([0]), np.float16([2**15])
    result = ops.apply_momentum(var, accum, 2.0**-28, grad, 0.9, gradient_scale=4)
    assert (result.new_var.item(), result.new_accum.item()) == (-(2.0**-11), np.inf)


def test_a_step_is_not_differentiated():
    var, accum, grad = state()
    with pytest.raises(te_ops.Error, match=r"apply_momentum.*no gradient"):
        te_ops.vjp(ops.apply_momentum)(var, accum, 0.1, grad, 0.9, var, None)


def test_an_op_that_also_takes_a_step_is_still_differentiable():
    @te_ops.op
    def square_and_step(var, accum, grad):
        return var * var, *ops.apply_momentum(var, accum, 0.1, grad, 0.9)

    (dvar,) = te_ops.vjp(square_and_step, wrt=[0])(*state(), np.ones(3, "float32"), None, None)
    assert dvar.tolist() == [20] * 3
