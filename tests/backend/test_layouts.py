"""Convolutions run on channels last, and nothing outside the graph can tell."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from te_ops.torch._backend.explanation import Explanation
from te_ops.torch._backend.regions.fusion import watching
from tests.backend.harness import check

aten = torch.ops.aten

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@torch.library.custom_op("te_ops_tests::in_memory_order", mutates_args=())
def in_memory_order(x: torch.Tensor) -> torch.Tensor:
    return x.as_strided((x.numel(),), (1,)).clone()


in_memory_order.register_fake(lambda x: x.new_empty(x.numel()))


def leaf(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).requires_grad_()


def images_of_convolutions(graphs):
    """The fake tensors that each convolution, and each one's gradient, takes."""
    counts = {aten.convolution.default: 2, aten.convolution_backward.default: 3}
    calls = [node for g in graphs for node in g.module.graph.nodes if node.target in counts]
    assert calls
    return [x.meta["val"] for node in calls for x in node.args[: counts[node.target]]]


def is_channels_last(x):
    return x.movedim(1, -1).is_contiguous()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 3, padding=1)
        self.depthwise = nn.Conv2d(4, 4, 3, padding=1, groups=4, bias=False)
        self.pointwise = nn.Conv2d(4, 4, 1, bias=False)

    def forward(self, x):
        x = self.stem(x).relu()
        return x + self.pointwise(self.depthwise(x).relu())


def test_a_model_runs_on_channels_last_and_its_gradients_need_no_copy():
    model, x = Block(), leaf(2, 3, 6, 5)
    reference = copy.deepcopy(model)
    arrived = {}
    for parameter in model.parameters():
        parameter.register_hook(lambda dy, p=parameter: arrived.update({p: dy.data_ptr()}))
    torch.compiler.reset()
    with watching() as graphs:
        y = torch.compile(model, backend="te_ops", fullgraph=True)(x)
        y.square().sum().backward()
    (expected := reference(x)).square().sum().backward()

    assert all(map(is_channels_last, images_of_convolutions(graphs)))
    torch.testing.assert_close(y, expected, check_stride=True)
    for ours, eager in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, eager.grad, check_stride=True, **CLOSE)
        assert ours.grad.data_ptr() == arrived[ours]


def test_views_and_ops_that_read_memory_see_eagers_strides():
    def function(x, weight):
        y = functional.conv2d(x, weight)
        z = y * 2
        raw = y.detach()[1].as_strided((5, 3), (7, 2)), in_memory_order(z.detach())
        return *(r + 1 for r in raw), z.view(2, -1) + 1, z.flatten(2).mT + 1, z[:, 1], z[0]

    graphs = check(
        function,
        leaf(2, 3, 6, 5),
        leaf(4, 3, 3, 3),
        left=[
            "aten.as_strided.default",
            "te_ops_tests.in_memory_order.default",
        ],
        **CLOSE,
    )
    assert all(map(is_channels_last, images_of_convolutions(graphs)))


@pytest.mark.parametrize("rank", [2, 3])
def test_symbolic_sizes_compile_once(rank):
    convolve = getattr(functional, f"conv{rank}d")

    def function(x, weight):
        y = convolve(convolve(x, weight, padding=1) * 2, weight, padding=1)
        return y.flatten(1) + 1, y.flatten(2) + 1

    weight = nn.Parameter(leaf(4, 4, *[3] * rank).detach())
    torch.compiler.reset()
    compiled = torch.compile(function, backend="te_ops", dynamic=True, fullgraph=True)
    with watching() as graphs, torch.no_grad():
        for shape in ((2, 4, 6, 5, 7), (3, 4, 5, 8, 5)):
            x = leaf(*shape[: rank + 2])
            actual, expected = compiled(x, weight), function(x, weight)
            torch.testing.assert_close(actual, expected, check_stride=True, rtol=1e-3, atol=1e-3)
    assert len(graphs) == 1
    assert all(map(is_channels_last, images_of_convolutions(graphs)))


def test_a_large_weight_on_small_planes_is_not_converted():
    graphs = check(functional.conv2d, leaf(2, 16, 4, 4), leaf(16, 16, 3, 3), **CLOSE)
    assert not any(graph.regions for graph in graphs)


def fused_ops(graphs):
    return [i.name for g in graphs for region, _ in g.regions for i in region.program.instructions]


def test_pads_and_the_sums_of_gradients_leave_convolutions():
    def function(x, wide, weight, bias):
        x = functional.conv2d(functional.pad(x * 2, (1, 1, 2, 2)), wide, bias, (2, 1), 1, (1, 2), 4)
        uneven = functional.conv2d(functional.pad(x, (0, 1, 0, 1)), weight)
        return uneven, functional.conv2d(functional.pad(x, (1, 1, 1, 1), value=3), weight)

    inputs = leaf(2, 4, 9, 10), leaf(4, 1, 4, 5), leaf(2, 4, 3, 3), leaf(4)
    graphs = check(function, *inputs, rtol=1e-4, atol=1e-3)
    calls = [node for graph in graphs for node in graph.module.graph.nodes]
    paddings = [node.args[4] for node in calls if node.target is aten.convolution.default]
    assert paddings == [[3, 2], [0, 0], [0, 0]]
    masks = [node.args[-1] for node in calls if node.target is aten.convolution_backward.default]
    assert masks[-1] == [True, False, False]


def test_products_get_a_copy_only_of_an_operand_that_they_cannot_read_in_place():
    def transposed(a, b):
        return (a @ a.t()).t().contiguous() @ (a @ a.t() @ b)[:, 1:].contiguous()

    def scattered(a, b):
        return (a * 2)[:, ::2].t() @ b

    a, b = leaf(4, 6), leaf(4, 5)
    assert "aten.clone.default" not in fused_ops(check(transposed, a, b, **CLOSE))
    assert "te_ops.restride.default" in fused_ops(check(scattered, a.detach(), b.detach()))


def test_a_transposed_residual_stream_is_laid_out_in_rows_for_its_norms():
    def encoder(x, positions, weight):
        x = x.transpose(1, 2) + positions
        x = x + functional.layer_norm(x, (8,)) @ weight
        return functional.layer_norm(x, (8,)), x * 2

    forward, _ = check(encoder, leaf(2, 8, 5), leaf(5, 8), leaf(8, 8), **CLOSE)
    steps = [(r.program, step) for r, _ in forward.regions for step in r.program.instructions]
    normed = [program for program, step in steps if step.word == "norm_statistics"]
    assert normed[-1].inputs[0].spec.order == (0, 1, 2)


def test_an_axis_of_length_one_may_grow():
    def function(x):
        return x.t() * 2

    torch.compiler.reset()
    compiled = torch.compile(function, backend="te_ops", dynamic=True)
    with torch.fx.experimental._config.patch(backed_size_oblivious=True):
        for x in (torch.randn(5, 1), torch.randn(5, 3)):
            assert torch.equal(compiled(x), function(x))


def test_a_wide_depthwise_weight_gets_its_gradient_from_a_region():
    def block(x, weight):
        return functional.conv2d(x, weight, None, (1, 2), (1, 2), groups=3).sin()

    graphs = check(block, leaf(2, 3, 5, 8), leaf(3, 1, 2, 5), **CLOSE)
    names = [region.program.name for graph in graphs for region, _ in graph.regions]
    assert any("depthwise" in name for name in names)


def test_spelt_out_attention_transposes_nothing_in_a_region():
    def scores(q, k):
        q, k = ((x * 2).view(2, 24, 3, 16).transpose(1, 2) for x in (q, k))
        return q @ (k.transpose(2, 3) * 0.5)

    def block(x, weight):
        return scores(x, x @ weight)

    for graph in check(block, leaf(2, 24, 48), leaf(48, 48), rtol=1e-3, atol=1e-2):
        assert "slow:" not in "".join(r.schedule for r in Explanation.of([graph]).regions)
