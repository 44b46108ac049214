"""Observers and fake quantisers under the back end. They have eager's bits."""

import copy
import math

import pytest
import torch
from torch import nn

from te_ops.torch._backend.regions.fusion import watching
from tests.backend.harness import PRODUCTS, check

pt2e = pytest.importorskip("torchao.quantization.pt2e")


def spread(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).requires_grad_()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_affine_quantisers(dtype):
    def function(x, edges, scale, zero_point):
        return (
            torch.fake_quantize_per_tensor_affine(edges, 0.01, 3, 0, 255),
            torch.fake_quantize_per_tensor_affine(edges, scale[0], zero_point[0], -8, 7),
            torch.fake_quantize_per_channel_affine(x, scale, zero_point, 1, -128, 127),
        )

    edges = torch.tensor([math.nan, math.inf, -math.inf, 1e30, -0.001, 0.025, 0.035, 2.52])
    grid = torch.rand(8) / 50, torch.arange(8, dtype=torch.int32)
    x, edges = spread(4, 8, 5, dtype=dtype), edges.to(dtype).requires_grad_()
    check(function, x, edges, *grid, exact=True)


def test_a_zero_point_that_is_no_code_is_refused():
    run = torch.compile(torch.fake_quantize_per_channel_affine, backend="te_ops")
    with pytest.raises(RuntimeError, match="`zero_point` must be between"):
        run(torch.ones(2, 3), torch.ones(2), torch.tensor([0, 256], dtype=torch.int32), 0, 0, 255)


def test_learnable_quantisers():
    def function(x, y, scale, zero_point):
        return (
            torch._fake_quantize_learnable_per_tensor_affine(
                x, scale[:1], zero_point[:1], -8, 7, 2
            ),
            torch._fake_quantize_learnable_per_channel_affine(y, scale, zero_point, 1, -8, 7, 0.5),
        )

    grid = torch.tensor([[0.1, 0.2, 0.05], [-2.2, 0.5, 9.0]])
    inputs = spread(40, 3), spread(40, 3), *(row.clone().requires_grad_() for row in grid)
    check(function, *inputs, rtol=1e-5, atol=1e-4)


def test_the_ops_of_a_converted_model():
    import torch.ao.quantization.fx._decomposed

    ops, codes = torch.ops.quantized_decomposed, (-128, 127, torch.int8)

    def function(x, scale, zero_point):
        results = []
        for name, overload, grid in (
            ("tensor", "default", (0.013, 3)),
            ("tensor", "tensor", (scale[:1], zero_point[:1])),
            ("channel", "default", (scale, zero_point, 1)),
        ):
            q = getattr(getattr(ops, f"quantize_per_{name}"), overload)(x, *grid, *codes)
            results += (
                q,
                getattr(getattr(ops, f"dequantize_per_{name}"), overload)(q, *grid, *codes),
            )
        return results

    check(function, torch.randn(50, 8), torch.rand(8) / 50, torch.arange(8), exact=True)


class Observed(nn.Module):
    def __init__(self):
        super().__init__()
        self.activation = pt2e.fake_quantize.default_fused_act_fake_quant()
        self.weight = pt2e.fake_quantize.default_fused_per_channel_wt_fake_quant()

    def forward(self, x, w):
        return self.activation(x.relu()), self.weight(w)


@pytest.mark.parametrize("dynamic", [False, True])
def test_observers_compile_once_and_read_their_flags_as_they_run(dynamic):
    torch.compiler.reset()
    eager = Observed()
    model = copy.deepcopy(eager)
    run = torch.compile(model, backend="te_ops", fullgraph=True, dynamic=dynamic)
    switches = (pt2e.fake_quantize.enable_observer,) * 2 + (
        pt2e.fake_quantize.disable_observer,
        pt2e.fake_quantize.disable_fake_quant,
        pt2e.fake_quantize.enable_observer,
    )
    with watching() as graphs:
        for step, switch in enumerate(switches, 1):
            inputs = [
                (x * step).requires_grad_() for x in (torch.randn(4, 9), torch.randn(6, 5, 3))
            ]
            seen = []
            for module, call in ((eager, eager), (model, run)):
                module.apply(switch)
                outputs = call(*inputs)
                seen += [
                    (outputs, torch.autograd.grad(outputs, inputs, inputs), module.state_dict())
                ]
            torch.testing.assert_close(*seen, rtol=0, atol=0)
    assert len(graphs) == 2 and not any(graph.left for graph in graphs)


def instructions(graphs):
    programs = (region.program for graph in graphs for region, _ in graph.regions)
    return [step.name.split(".")[1] for program in programs for step in program.instructions]


def test_a_folded_batch_norm_is_observed_exactly():
    def block(x, factor, bias, weight, *state):
        y = nn.functional.batch_norm(x / factor + bias, None, None, weight, None, True, eps=0.5)
        y, on = nn.functional.hardtanh(y, -1, 99), torch.ones(1, dtype=torch.int64)
        return y, torch.fused_moving_avg_obs_fake_quant(y, on, on * 0, *state, 0.01, 0, 255, -1)

    # The last channel is dead: its factor has no reciprocal.
    x = (torch.randn(6, 4, 5) * torch.tensor([[1], [1], [1], [0]])).requires_grad_()
    factor = torch.tensor([[[0.5], [-3], [2], [1e-40]]]).requires_grad_()
    weight = torch.tensor([1.0, -9, 2, 0]).requires_grad_()
    ends = torch.tensor(math.inf), torch.tensor(-math.inf)
    inputs = x, factor, torch.randn(1, 4, 1), weight, *ends, torch.ones(1), torch.zeros(1).int()
    graphs = check(block, *inputs, rtol=1e-4, atol=1e-4)
    assert {"unscale", "amax"} <= set(instructions(graphs)) and "sum" not in instructions(graphs)
    y, _ = torch.compile(block, backend="te_ops", dynamic=False)(*inputs)
    assert ends == (y.min(), y.max())


def test_a_pad_between_two_observers_adds_no_pass():
    def block(x, weight, kernel, *state):
        def rounded(y, buffers):
            return torch.fused_moving_avg_obs_fake_quant(y, on, on, *buffers, 0.5, 0, 15, -1)

        on = torch.ones(1, dtype=torch.int64)
        y = nn.functional.batch_norm(x, None, None, weight, None, True)
        y = rounded(nn.functional.hardtanh(y, 0.4, 99), state[:4])
        return torch.conv2d(rounded(nn.functional.pad(y, [1] * 4), state[4:]), kernel)

    torch.manual_seed(0)
    x, kernel = (torch.randn(4, 4, n, n, requires_grad=True) for n in (6, 3))
    # The ranges lag behind the data, so both grids clamp. Only the pad pulls the second towards 0.
    grids = [[*torch.tensor([1.0, high]), torch.ones(1), torch.zeros(1).int()] for high in (3, 1)]
    weight = torch.tensor([1.0, -3, 2, 0.5])
    graphs = check(block, x, weight, kernel, *grids[0], *grids[1], rtol=1e-4, atol=1e-4)
    shapes = {
        step.results.shape
        for graph in graphs
        for region, _ in graph.regions
        for step in region.program.instructions
        if step.word == "constant_pad_nd"
    }
    assert shapes == {(2, 4, 1, 2)}


@pytest.mark.filterwarnings("ignore")
def test_a_pt2e_model_trains_from_its_first_call():
    from torchao.quantization.pt2e.quantize_pt2e import prepare_qat_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    torch.manual_seed(0)
    x = torch.randn(4, 3, 6, 6)
    network = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU())
    config = x86.get_default_x86_inductor_quantization_config(is_qat=True)
    exported = torch.export.export(network, (x,)).module()
    eager = prepare_qat_pt2e(exported, x86.X86InductorQuantizer().set_global(config))
    model, seen = copy.deepcopy(eager), []
    torch.compiler.reset()
    with watching() as graphs:
        for module, call in ((eager, eager), (model, torch.compile(model, backend="te_ops"))):
            losses = [call(x * step).square().mean() for step in (1, 2)]
            sum(losses).backward()
            gradients, state = [p.grad for p in module.parameters()], module.state_dict()
            pt2e.move_exported_model_to_eval(module)
            with torch.no_grad():
                seen.append((losses, gradients, state, call(x)))
    torch.testing.assert_close(*seen, rtol=1e-4, atol=1e-4)
    assert {why for graph in graphs for _, why in graph.left} == {PRODUCTS}


@pytest.mark.skipif(torch.__version__ < "2.12", reason="its Dynamo cannot trace them whole")
def test_torchaos_fake_quantisers_have_eagers_bits_in_bfloat16():
    from torchao.quantization.qat import FakeQuantizerBase
    from torchao.quantization.qat import fake_quantize_config as configs

    quantizers = [
        FakeQuantizerBase.from_config(config)
        for config in (
            configs.IntxFakeQuantizeConfig(torch.int8, "per_token", is_symmetric=False),
            configs.IntxFakeQuantizeConfig(torch.int4, group_size=32),
            configs.Int4WeightFakeQuantizeConfig(32, torch.bfloat16),
            configs.Float8FakeQuantizeConfig(),
        )
    ]
    inputs = [torch.randn(48, 128).bfloat16() for _ in quantizers]
    for x in inputs:
        x[0], x[1, 5], x[2, 40], x[3, 70] = 0, math.nan, -math.nan, -math.inf
    graphs = check(
        lambda *xs: [f(x) for f, x in zip(quantizers, xs, strict=True)], *inputs, exact=True
    )
    assert {"largest", "extremes"} <= set(instructions(graphs))


def test_a_number_is_assigned_under_a_mask():
    def function(x, rows):
        y = x * 2
        y[x < 0], y[rows] = 5, -1
        return y

    check(function, spread(4, 6).t(), torch.arange(6) == 2, exact=True)
