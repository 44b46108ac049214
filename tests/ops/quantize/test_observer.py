"""The observer, against both of PyTorch's to the bit."""

import numpy as np
import pytest
import torch
from torch.ao.quantization import MovingAveragePerChannelMinMaxObserver

from te_ops import ops
from te_ops.testing import assert_close

ROWS = 4000


def batches():
    """Rows of every size from denormal up, with one sign or both, all zeros, or at a tie."""
    random = np.random.default_rng(0)
    sizes = 10.0 ** np.r_[random.uniform(-44, 30, ROWS // 2), random.uniform(-4, 1, ROWS // 2)]
    for _ in range(3):
        x = (random.standard_normal((ROWS, 2)) * sizes[:, None]).astype("float32")
        x[:10], x[10:1000:2, 1] = 0, -x[10:1000:2, 0]
        yield x


def observed(**attributes):
    state = np.full(ROWS, np.inf, "float32"), np.full(ROWS, -np.inf, "float32")
    for x in batches():
        found = ops.moving_average_observer(x, *state, axis=0, **attributes)
        state = found[:2]
        yield torch.tensor(x), found


@pytest.mark.parametrize(
    ("codes", "symmetric"), [((0, 127), False), ((-128, 127), False), ((-127, 127), True)]
)
def test_the_fused_flavour(codes, symmetric):
    on = torch.tensor([1])
    state = [torch.empty(0), torch.empty(0), torch.ones(1), torch.zeros(1, dtype=torch.int32)]
    grid = {"quant_min": codes[0], "quant_max": codes[1], "symmetric": symmetric}
    for x, found in observed(flavour="fused", **grid):
        torch.fused_moving_avg_obs_fake_quant(x, on, on, *state, 0.01, *codes, 0, True, symmetric)
        assert_close(tuple(found), tuple(value.numpy() for value in state), exact=True)


@pytest.mark.parametrize("qscheme", [torch.per_channel_affine, torch.per_channel_symmetric])
def test_the_python_flavour(qscheme):
    codes = {"quant_min": -128, "quant_max": 127}
    stock = MovingAveragePerChannelMinMaxObserver(0.3, dtype=torch.qint8, qscheme=qscheme, **codes)
    symmetric = qscheme == torch.per_channel_symmetric
    for x, found in observed(averaging_constant=0.3, symmetric=symmetric, **codes):
        stock(x)
        scale, zero_point = stock.calculate_qparams()
        expected = stock.min_val, stock.max_val, scale, zero_point.int()
        assert_close(tuple(found), tuple(value.numpy() for value in expected), exact=True)


def test_a_nan_shows_in_the_range_and_the_scale():
    found = ops.moving_average_observer(np.float32([1, np.nan]), -1.0, 1.0)
    assert np.isnan([found.min_val, found.max_val, *found.scale]).all()
    assert found.zero_point.tolist() == [0]
