import copy
import pickle

import pytest
import torch
from torch.testing import assert_close

import te_ops
from te_ops.torch import Momentum


def parameter():
    return torch.nn.Parameter(torch.linspace(-1, 2, 12).view(3, 4))


def take_step(optimiser, seed, scale=1.0):
    (p, *_) = optimiser.param_groups[0]["params"]
    p.grad = scale * torch.randn(3, 4, generator=torch.Generator().manual_seed(seed))
    optimiser.step()
    return p


@pytest.mark.parametrize("options", [{}, {"nesterov": True, "weight_decay": 0.1}])
def test_it_equals_sgd_under_a_schedule_with_one_kernel(options, builds):
    unused = parameter()
    ours = Momentum([parameter(), unused], 0.5, gradient_scale=1 / 1024, **options)
    theirs = torch.optim.SGD([parameter()], 0.5, 0.9, **options)
    schedules = [torch.optim.lr_scheduler.ExponentialLR(o, 0.5) for o in (ours, theirs)]
    for step in range(4):
        assert_close(take_step(ours, step, 1024), take_step(theirs, step))
        for schedule in schedules:
            schedule.step()
    assert len(builds) <= 1 and torch.equal(unused, parameter())


def test_checkpoints_and_copies():
    sgd = torch.optim.SGD([parameter()], 0.5, 0.8)
    ours = Momentum([copy.deepcopy(take_step(sgd, 0))], 0.1)
    ours.load_state_dict(copy.deepcopy(sgd.state_dict()))
    expected = take_step(sgd, 1)
    for optimiser in copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), ours:
        assert_close(take_step(optimiser, 1), expected)


def test_sgds_checkpoint_leaves_the_gradient_scale_and_sgd_takes_ours():
    sgd = torch.optim.SGD([parameter()], 0.5, 0.8)
    ours = Momentum([parameter()], 0.1, gradient_scale=1 / 128)
    ours.load_state_dict(sgd.state_dict())
    assert_close(take_step(ours, 0, scale=128), take_step(sgd, 0))
    sgd.load_state_dict(copy.deepcopy(ours.state_dict()))
    assert_close(take_step(ours, 1, scale=128), take_step(sgd, 1))


def test_a_compiled_step():
    ours, sgd = Momentum([parameter()], 0.5), torch.optim.SGD([parameter()], 0.5, 0.9)
    ours.step = torch.compile(ours.step, backend="eager")
    for seed in range(2):
        assert_close(take_step(ours, seed), take_step(sgd, seed))


def test_a_closure_and_autograd_sees_the_update():
    p = parameter()
    stale = (p * p).sum()

    def closure():
        loss = p.sum()
        loss.backward()
        return loss

    assert_close(Momentum([p], 0.5).step(closure), parameter().sum())
    assert_close(p, parameter() - 0.5)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_bad_settings():
    with pytest.raises(te_ops.Error, match="Momentum: lr must be at least 0"):
        Momentum([parameter()], -1.0)
    damped = torch.optim.SGD([parameter()], 0.5, 0.9, dampening=0.5)
    with pytest.raises(te_ops.Error, match="dampening"):
        Momentum([parameter()], 0.5).load_state_dict(damped.state_dict())
