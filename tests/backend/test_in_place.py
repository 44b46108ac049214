"""Small writes to a large input, such as a KV cache."""

import pytest
import torch

from tests.backend.harness import check

WRITES = ["aten.copy_.default", "aten.index_copy_.default", "aten.index_put_.default"]


def caches(count):
    return [torch.randn(4, 320, 16) for _ in range(count)]


def in_place(graphs):
    return sorted(op for graph in graphs for op, _ in graph.left)


@pytest.mark.parametrize("dynamic", [False, True])
def test_they_take_no_pass_over_the_input(dynamic):
    def step(a, b, c, d, at, new):
        before = a.amax(1)
        a.index_copy_(1, at, new * 2)
        b[:, at] = new
        c[:, 7:9] = new + 1
        d[1:3, 5] = new[0, 0]
        return before, a[:, 3:6] + 1, c.amax(1), d[1] * 2

    inputs = *caches(4), torch.tensor([5, 3]), torch.randn(4, 2, 16) + 9
    graphs = check(step, *inputs, exact=True, left=WRITES, dynamic=dynamic)
    assert in_place(graphs) == [WRITES[0], *WRITES]


def test_old_values_that_are_still_needed_stay():
    def step(a, b, c, d, at, new):
        old = a.clone()
        a.index_copy_(1, at, new)
        b[:, 1:4] = b[:, :3].clone()
        kept = c.index_copy(1, at, new)
        c.copy_(kept)
        later = d.index_copy(1, at, new)
        change = later - d
        d.copy_(later)
        return old - a, kept, change

    inputs = *caches(4), torch.tensor([5, 3]), torch.randn(4, 2, 16)
    check(step, *inputs, exact=True, left=WRITES)
