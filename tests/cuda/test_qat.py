"""The kernels of a quantisation-aware layer on the device, against the same on the CPU."""

import numpy as np
import pytest

from te_ops._jit.op import Op
from te_ops.ops._qat import activations, weights
from te_ops.testing import assert_close
from tests.ops.quantize import test_affine, test_observer

pytestmark = pytest.mark.usefixtures("on_gpu")

call_on_cpu = Op.__call__
C = 6
RANDOM = np.random.default_rng(0)

test_ties_go_to_even = test_affine.test_ties_go_to_even_before_the_zero_point_is_added
test_exact_on_near_ties = test_affine.test_per_tensor_is_exact_on_near_ties


def draw(*shape, low=-1.0):
    return RANDOM.uniform(low, 1.5, shape).astype("float32")


def state(*shape):
    on, grid = np.ones(1, "int64"), shape or (1,)
    ends = np.full(shape, -0.7, "float32"), np.full(shape, 0.9, "float32")
    return on, on, np.float32([1e-7]), *ends, np.ones(grid, "float32"), np.zeros(grid, "int32")


def on_both(op, *inputs, exact=False, **attributes):
    expected = call_on_cpu(op, *inputs, **attributes)
    assert_close(op(*inputs, **attributes), expected, exact=exact)
    return expected


def test_the_fused_observer_is_exact():
    test_observer.test_the_fused_flavour((-128, 127), True)


def test_the_weights_side():
    weight, codes = draw(C, 5, 3, 3), (-128, 127)
    fold = draw(C) * (np.arange(C) > 0), draw(C, low=0.5)
    settings = {"observer": (*codes, 0.01, True, True, 0), "axis": 0}
    seen = on_both(weights.weight_range, weight, exact=True)
    used = on_both(weights.observe_weight, *seen, *fold, *state(C), exact=True, **settings)[1:3]
    on_both(weights.round_weight, weight, *fold, *used, exact=True, codes=codes, dtype="float32")
    on_both(weights.round_weight_grad, weight, draw(*weight.shape), *fold, *used, codes=codes)


def test_the_outputs_side():
    x, dy = (draw(3, 5, 4, C).transpose(0, 3, 1, 2) for _ in range(2))
    gamma, beta, std, running = draw(C), draw(C), draw(C, low=0.5), (draw(C), draw(C, low=0.5))
    modes = {"training": True, "epsilon": 1e-5, "relu": True}
    shared = {"observer": (0, 15, 0.01, True, False, 0), "skip_nonfinite": True}
    inputs = x, gamma, beta, None, std, *running, np.array(3), np.array(0.1), *state()
    kept = on_both(activations.normalise_and_quantize, *inputs, **modes, **shared)[1:5]
    inputs = x, dy, gamma, beta, std, *kept
    on_both(
        activations.normalise_and_quantize_grad, *inputs, codes=(0, 15), with_bias=False, **modes
    )
    added = {"axis": None, "relu": True, "with_mask": True}
    on_both(activations.quantize_activation, x, dy, *state(), exact=True, **added, **shared)
