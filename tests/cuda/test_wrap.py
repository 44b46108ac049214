from numpy import arange, array
from numpy.testing import assert_allclose, assert_array_equal

import te_ops
from te_ops.lang import topi


def test_a_wrapped_op_trains_on_the_gpu(torch_gpu):
    from te_ops.torch import wrap

    op = te_ops.op(lambda x, factor: x * topi.sum(x, axis=1, keepdims=True) * factor)
    values = arange(32, dtype="float32").reshape(2, 16)
    x, dy = torch_gpu.put(values).requires_grad_(), torch_gpu.put(values % 3)
    y = wrap(op)(x, 2.0)
    (dx,) = torch_gpu.torch.autograd.grad(y, x, dy)
    total, dot = values.sum(1, keepdims=True), (values * (values % 3)).sum(1, keepdims=True)
    assert y.is_cuda and dx.is_cuda
    assert_array_equal(torch_gpu.get(y.detach()), 2 * values * total)
    assert_array_equal(torch_gpu.get(dx), 2 * (values % 3 * total + dot))


def test_one_pair_of_kernels_serves_all_sizes_on_the_gpu(torch_gpu, builds):
    from te_ops.torch import wrap

    total = wrap(te_ops.op(lambda x: topi.sum(x, axis=1), dynamic=True))
    for i, (rows, columns) in enumerate([(2, 16), (5, 3)]):
        values = arange(rows * columns, dtype="float32").reshape(rows, columns)
        x = torch_gpu.put(values).requires_grad_()
        (dx,) = torch_gpu.torch.autograd.grad(y := total(x), x, y.detach())
        assert_array_equal(torch_gpu.get(dx), values.sum(1, keepdims=True).repeat(columns, 1))
        assert i == 0 or not builds
        builds.clear()


def test_a_quantiser_and_momentum_update_in_place_on_the_gpu(torch_gpu):
    from te_ops.torch import FakeQuantAbsMax, Momentum

    quantiser = FakeQuantAbsMax(bit_length=3)
    quantiser.scale = torch_gpu.put(quantiser.scale.numpy())
    weight = torch_gpu.put(array([-6, 1.5, 3.5], "float32")).requires_grad_()
    rounded = quantiser(weight)
    weight.grad = rounded.detach()
    optimiser = Momentum([weight], lr=torch_gpu.torch.tensor(0.5))
    optimiser.state[weight]["momentum_buffer"] = torch_gpu.put(array([2, 2, 2], "float32"))
    optimiser.param_groups[0]["momentum"] = 0.5
    optimiser.step()
    assert_allclose(torch_gpu.get(rounded), [-6, 2, 4])
    assert_allclose(torch_gpu.get(quantiser.scale), [6])
    assert_allclose(torch_gpu.get(weight), [-3.5, 0, 1])
