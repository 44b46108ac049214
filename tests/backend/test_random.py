"""Dropout and other draws under the back end."""

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from te_ops.torch._backend.regions.fusion import watching
from tests.backend.harness import strides

SEEDS = "te_ops.draw_seeds.default"


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="te_ops", fullgraph=True, **options)


def left(graphs):
    return [op for graph in graphs for op, _ in graph.left]


def draws(x, half):
    return (
        functional.dropout(x, 0.15),
        functional.dropout(x, 0.15),
        functional.dropout(half, 0.15),
        torch.native_dropout(half, 0.15, True)[0],
        functional.dropout2d(x, 0.15),
    )


def test_dropout_keeps_eagers_bits_and_backward_has_its_mask():
    x = (torch.rand(40, 50, 3, 2) + 1).to(memory_format=torch.channels_last).requires_grad_()
    half = x.detach().bfloat16().requires_grad_()
    run = compiled(draws, dynamic=True)
    with watching() as graphs:
        for position, leaf in enumerate((x, x, half, half, x)):
            results, eager = run(x, half), draws(x, half)[position]
            y, dy = results[position], torch.rand_like(leaf) + 1
            dx, due = (torch.autograd.grad(z, leaf, dy)[0] for z in (y, eager))
            both = (y != 0) & (eager != 0)
            assert torch.equal(y[both], eager[both]) and torch.equal(dx[both], due[both])
            assert torch.equal(dx != 0, y != 0) and strides(y) == strides(eager)
            assert (y == 0).float().mean().item() == pytest.approx(0.15, abs=0.04)
    assert left(graphs) == [SEEDS]
    assert not torch.equal(results[0], results[1])

    torch.manual_seed(1)
    first, second = run(x, half)[0], run(x, half)[0]
    torch.manual_seed(1)
    assert torch.equal(run(x, half)[0], first) and not torch.equal(first, second)


@pytest.mark.parametrize("place", ["inside", "around", "reentrant"])
def test_a_checkpoint_recomputes_the_same_mask(place):
    def block(x):
        return functional.dropout(functional.dropout(x, 0.3), 0.3) * x

    x = (torch.rand(999) + 1).requires_grad_()
    if place == "inside":
        y = compiled(lambda x: checkpoint(block, x, use_reentrant=False))(x)
    else:
        y = checkpoint(compiled(block), x, use_reentrant=place == "reentrant")
    y.sum().backward()
    assert 400 < (y != 0).sum() < 600
    torch.testing.assert_close(x.grad, 2 * y / x)


def test_layers_share_a_kernel_and_not_a_mask():
    def layers(x, w):
        return [functional.dropout(x @ v, 0.5) for v in (w, w.clone().t())]

    with watching() as graphs:
        first, second = compiled(layers)(torch.ones(16, 16), torch.ones(16, 16))
    programs = [r.program for r, _ in graphs[0].regions if "uniform" in repr(r.program)]
    assert len(programs) == 2 and programs[0].digest == programs[1].digest
    assert not torch.equal(first, second)


def test_fractions_and_trials():
    def function(p):
        return torch.rand(p.shape), torch.rand_like(p, dtype=torch.bfloat16), torch.bernoulli(p)

    run, p = compiled(function), torch.tensor([0, 0.25, 1]).repeat(3000, 1)
    with watching() as graphs:
        single, half, trials = run(p)
    assert left(graphs) == [SEEDS]
    for x in (single, half.float()):
        assert x.min() >= 0 and x.max() < 1 and x.mean().item() == pytest.approx(0.5, abs=0.02)
    assert trials.mean(0).tolist() == [0, pytest.approx(0.25, abs=0.04), 1]
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        run(p * 2)


def test_a_region_that_runs_in_pytorch_draws_the_same_numbers():
    seed = torch.tensor(-(2**62) - 12345)
    fused = compiled(lambda seed: torch.ops.te_ops.uniform(seed, [7, 5]))(seed)
    assert torch.equal(fused, torch.ops.te_ops.uniform(seed, [7, 5]))
