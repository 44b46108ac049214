import pytest
import torch

from tests.backend.harness import check


def draw(*shape, **options):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(len(shape)), **options)


def region_counts(graphs):
    return [len(graph.regions) for graph in graphs]


def test_all_between_two_products_is_one_region():
    def block(x, w, gain):
        h = x + x @ w
        h = h * torch.rsqrt((h * h).mean(-1, keepdim=True) + 1e-5) * gain
        return h @ w

    inputs = (draw(*shape, requires_grad=True) for shape in [(3, 5, 16), (16, 16), (16,)])
    forward, _ = check(block, *inputs, rtol=1e-4, atol=1e-4)
    assert len(forward.regions) == 1


def test_an_input_is_overwritten_after_its_last_reader():
    def step(state, other, w):
        before = state @ w
        total = other * 1
        other.copy_(state)
        state.mul_(2).add_(total)
        return before

    check(step, draw(4, 4), draw(4, 4).exp(), draw(4, 4))


def test_inputs_with_gaps_and_repeats_are_read_where_they_lie():
    x = draw(6, 10)
    check(lambda a, b: a * b, x[:, 1::3], x[0, :3].expand(6, 3), exact=True)


def test_run_time_extents():
    def centre(x, w):
        y = (x.flatten(0, 1) @ w).view(x.shape)
        return (y - y.sum(1, keepdim=True) / x.shape[1])[:, 1:]

    x, w = draw(3, 5, 8, requires_grad=True), draw(8, 8)
    check(centre, x, w, dynamic=True, rtol=1e-4, atol=1e-4)
    check(lambda a: a[1:] * 2, draw(6, 10)[:, 1::3], dynamic=True)


@pytest.mark.parametrize("trains", [False, True])
def test_a_float64_counter_is_written(trains):
    def count(steps, x):
        steps += 1
        return x * steps

    steps = torch.tensor(1.0, dtype=torch.float64)
    check(count, steps, draw(3, requires_grad=trains), exact=True)
