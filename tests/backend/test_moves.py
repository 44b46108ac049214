"""Views, joins, pads, indexing and pooling."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.backend.harness import check, observe

pytestmark = pytest.mark.filterwarnings("error:a region runs in PyTorch")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def leaf(*shape, dtype=torch.float32, memory_format=torch.contiguous_format):
    return torch.randn(shape, dtype=dtype).contiguous(memory_format=memory_format).requires_grad_()


def test_views_and_writes_to_them():
    def function(x):
        left, right = x.split([2, 4], 1)
        y = x.clone()
        y[:, 1::2] = left[:, :1] * 2
        y[-1] = x[0] * 3
        y.diagonal(-1).mul_(2)
        return y, right.unbind(1)[1] * 2, x.unfold(1, 3, 2) * 2, x.narrow(0, -3, 2) * 2

    check(function, leaf(5, 6), dynamic=True)


def test_joins_and_rearrangements():
    def function(x, half):
        return (
            torch.cat([torch.empty(0), -x[..., 3:], half, x[..., :3]], -1),
            torch.stack([x, x * 2], 2),
            x.flip(1, -1).roll((2, -8), (2, 3)).roll(50),
            F.pixel_shuffle(x, 2).repeat(2, 1, 1, 1, 2),
        )

    check(function, leaf(2, 4, 5, 6), leaf(2, 4, 5, 2, dtype=torch.bfloat16))


@pytest.mark.xfail(torch.__version__ < "2.12", reason="its fake pads lose channels_last")
def test_pads():
    def function(x):
        return (
            F.pad(x, (1, -2, -1, 3), value=2.5),
            F.pad(x, (2, 4, 0, 1), "reflect"),
            F.pad(x, (2, 1, 3, 0), "replicate"),
        )

    check(function, leaf(2, 3, 4, 5, memory_format=torch.channels_last))


def test_gathers():
    def function(x, table, i, j):
        return x[i, :, j], x[:, i, j], F.embedding(i.abs(), table, padding_idx=1)

    i, j = torch.randint(-3, 3, (7, 1)), torch.randint(-3, 3, (9,), dtype=torch.int32)
    check(function, leaf(4, 5, 6), leaf(8, 3), i, j)


def test_scatters():
    def function(x, rows, columns, new):
        return (
            x.index_add(0, rows % 3, new, alpha=2),
            x.index_put((rows - 12,), new),
            x.scatter(1, columns[:, :4], new[:3, :4]),
            x.scatter(1, columns[:, :1], 2.5),
            x.scatter_add(1, columns // 2, new[:3, :6]),
        )

    columns = torch.rand(3, 16).argsort(1)[:, :6]
    check(function, leaf(12, 16), torch.randperm(12)[:9], columns, leaf(9, 16))


@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (lambda x, i: F.embedding(i, x)[:1] * 2, (4, -1)),
        (lambda x, i: x.gather(0, i[:, None]).sum() * 0, (4, -1)),
        (lambda x, i: x[i, i % 2][0] + 1, (4, -5)),
        (lambda x, i: x.index_add(0, i, x[:1].expand(6, 3))[0] + 1, (4, -1)),
    ],
    ids=["embedding", "gather", "index", "index_add"],
)
def test_a_bad_index_raises_eagers_error_even_where_its_value_is_not_used(function, bad):
    x, i = torch.randn(4, 3), torch.tensor([0, 1, 2, 3, 2, 1])
    torch.compiler.reset()
    compiled = torch.compile(function, backend="te_ops", fullgraph=True)
    torch.testing.assert_close(compiled(x, i), function(x, i))
    for i[-1] in bad:
        with pytest.raises((IndexError, RuntimeError)) as eager:
            function(x, i)
        with pytest.raises(eager.type) as ours:
            compiled(x, i)
        assert str(ours.value) == str(eager.value)


def ties_and_nans(*shape):
    values = torch.tensor([0.0, -0.0, 1, 1, 2, math.nan, *[-math.inf] * 6])
    return values[torch.randint(len(values), shape)]


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_max_pooling_picks_eagers_element(memory_format):
    def function(x):
        return (
            *F.max_pool2d(x, 3, 2, 1, return_indices=True),
            *F.max_pool2d(x, (3, 2), (1, 3), 1, 2, ceil_mode=True, return_indices=True),
        )

    check(
        function, ties_and_nans(2, 5, 9, 8).contiguous(memory_format=memory_format).requires_grad_()
    )


def test_pools_save_a_byte_for_each_window_and_nothing_else():
    def function(x):
        return F.avg_pool2d(F.max_pool2d(x, 2), 2)

    saved = []
    torch.compiler.reset()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        observe(torch.compile(function, backend="te_ops"), [leaf(2, 3, 8, 8)])
    assert [(x.dtype, x.numel()) for x in saved] == [(torch.uint8, 2 * 3 * 4 * 4)]


def test_average_pooling():
    def function(x):
        return (
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
            F.avg_pool2d(x, (3, 2), (2, 3), 1, ceil_mode=True),
            F.adaptive_avg_pool2d(x, (3, 14)),
            F.adaptive_avg_pool2d(x, 1),
        )

    check(function, leaf(2, 5, 8, 11, memory_format=torch.channels_last))


def test_what_is_left_to_pytorch_has_a_reason():
    def function(x):
        return F.max_pool2d(x, 7), x.as_strided((2, 2), (1, 3)) * 2

    left = ["aten.max_pool2d_with_indices.default", "aten.as_strided.default"]
    (graph,) = check(function, torch.randn(1, 2, 7, 7), left=left)
    reasons = dict(graph.left)
    assert "windows are large" in reasons[left[0]]
    assert "as memory" in reasons[left[1]]


def test_an_amount_that_varies_may_be_negative():
    def function(x, amount):
        return F.pad(x * 2, (amount, 1))

    x = torch.randn(3, 8)
    torch.compiler.reset()
    compiled = torch.compile(function, backend="te_ops", dynamic=True)
    with pytest.warns(RuntimeWarning, match="negative number"):
        for amount in (-2, 3, -3, 0):
            torch.testing.assert_close(compiled(x, amount), function(x, amount))


def test_a_number_that_varies_may_be_huge():
    x = torch.arange(4)
    torch.compiler.reset()
    compiled = torch.compile(lambda x, n: x + n, backend="te_ops", dynamic=True)
    with pytest.warns(RuntimeWarning, match="huge number"):
        for n in (5, 2**62):
            assert torch.equal(compiled(x, n), x + n)


def test_max_pooling_is_right_in_a_region_that_runs_in_pytorch():
    def function(x, amount):
        return F.pad(F.max_pool2d(F.pad(x, (amount, 0)), 3, 2, 1), (amount, 0))

    x = leaf(2, 3, 9, 12, memory_format=torch.channels_last)
    torch.compiler.reset()
    compiled = torch.compile(function, backend="te_ops", dynamic=True)
    with pytest.warns(RuntimeWarning, match="negative number"):
        actual = observe(compiled, [x, -2])
    torch.testing.assert_close(actual, observe(function, [x, -2]))
