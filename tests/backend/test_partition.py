"""What forward saves for backward, and that the gradients are eager's whatever happens between."""

import copy
import itertools
import random

import pytest
import torch
from torch import nn
from torch._functorch import config
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from te_ops.torch._backend.partition.cut import source_side
from tests.backend.harness import check


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="te_ops", fullgraph=True, **options)


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def saved_by(function, *inputs, at_least=1):
    """The tensors that autograd holds for a call, besides the inputs."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        function(*inputs)
    given = {x.untyped_storage().data_ptr() for x in inputs}
    return [
        x for x in saved if x.untyped_storage().data_ptr() not in given and x.numel() >= at_least
    ]


class Counting(nn.Module):
    """Its gradient depends on what its buffer held before and after the call."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8))
        self.register_buffer("count", torch.ones(8))

    def forward(self, x):
        before = self.count * 2
        self.count.add_(x.detach().abs())
        return (self.weight * before).sin() * self.count.sqrt() * x


@pytest.mark.parametrize("budget", [1.0, 0.0])
def test_two_forward_passes_before_backward_see_their_own_buffers(budget):
    eager = Counting()
    ours = copy.deepcopy(eager)
    a, b = torch.randn(2, 8)
    with config.patch(activation_memory_budget=budget):
        for model in (eager, compiled(ours)):
            (model(a) + model(b)).sum().backward()
    torch.testing.assert_close((ours.weight.grad, ours.count), (eager.weight.grad, eager.count))


def test_the_caller_may_overwrite_what_eager_does_not_save():
    def function(x, mask, w):
        y = x @ w
        return y, ((y + 1).sin() * (mask + 1)).sum()

    x, mask, w = torch.randn(4, 8), torch.randn(4, 8), leaf(8, 8)
    gradients = []
    for run in (function, compiled(function)):
        y, loss = run(x, reused := mask.clone(), w)
        reused.zero_()
        y.mul_(3)
        gradients += torch.autograd.grad(loss + y.sum(), w)
    torch.testing.assert_close(*gradients)


def test_the_caller_may_overwrite_a_large_output_that_is_a_view():
    def function(x, w):
        logits = functional.linear(x, w)
        return logits, logits.log_softmax(-1)[..., 0].sum()

    x, w = torch.randn(2, 128, 8), leaf(512, 8)
    gradients = []
    for run in (function, compiled(function)):
        logits, loss = run(x, w)
        logits.mul_(3)
        gradients += torch.autograd.grad(loss, w)
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_an_input_that_needs_a_gradient_may_be_overwritten_by_the_graph():
    def function(x):
        y = (x + 1).sin()
        x.mul_(2)
        return y

    x = leaf(300, 300)
    gradients = [torch.autograd.grad(run(x * 1).sum(), x) for run in (function, compiled(function))]
    torch.testing.assert_close(*gradients)


def test_checkpoints_recompute_products_and_draw_the_same_numbers():
    def block(x, w):
        return functional.dropout((x @ w).exp(), 0.5)

    def function(x, w):
        return checkpoint(block, x, w, use_reentrant=False)

    x, w = leaf(32, 32), torch.eye(32)
    run = compiled(function)
    assert not [saved for saved in saved_by(run, x, w, at_least=1024) if saved.is_floating_point()]
    y = run(x, w)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_gated_layer_saves_only_what_products_write_and_read(dynamic):
    def function(x, gate, up, down):
        return (functional.silu(x @ gate) * (x @ up).tanh()) @ down

    inputs = leaf(64, 16), leaf(16, 128), leaf(16, 128), leaf(128, 16)
    check(function, *inputs, dynamic=dynamic, rtol=1e-4, atol=1e-3)
    assert len(saved_by(compiled(function, dynamic=dynamic), *inputs)) == 3


def test_each_reader_has_its_own_choice():
    """The product reads what `relu` wrote, and the norm's gradient finds the signs by itself."""

    def function(x, scale, w):
        return functional.batch_norm(x, None, None, scale, training=True).relu() @ w

    inputs = leaf(1024, 16), leaf(16), leaf(16, 4)
    _, backward = check(function, *inputs, rtol=1e-4, atol=1e-3)
    assert len(saved_by(compiled(function), *inputs, at_least=1024)) == 1
    ((region, _),) = backward.regions
    assert sum(1024 in x.spec.shape for x in region.program.inputs) == 2  # x and dy


def test_the_cut_is_the_cheapest():
    draw = random.Random(0)
    pairs = list(itertools.permutations(range(6), 2))
    sides = [{0, *some} for n in range(5) for some in itertools.combinations(range(1, 5), n)]
    for _ in range(50):
        edges = [(tail, head, draw.randrange(4)) for tail, head in draw.sample(pairs, 14)]
        costs = [sum(c for a, b, c in edges if a in side and b not in side) for side in sides]
        assert source_side(edges, 0, 5) == sides[costs.index(min(costs))]
