"""The back end in the ways that people train."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import te_ops
from te_ops.torch._backend.regions.fusion import watching
from tests.backend.harness import PRODUCTS


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(11, 16), nn.LayerNorm(16)
        self.hidden, self.head = nn.Linear(16, 16), nn.Linear(16, 11)

    def forward(self, tokens):
        x = self.embedding(tokens)
        logits = self.head(self.norm(x + functional.gelu(self.hidden(x))))
        return functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


class Classifier(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU())

    def forward(self, images):
        features = self[2](self[1](self[0](images)))
        torch._dynamo.graph_break()
        return features.square().mean()


@pytest.fixture
def graphs():
    """Those that the test compiles. It fails if one leaves more than products to PyTorch."""
    torch.manual_seed(0)
    torch.compiler.reset()
    with watching() as seen:
        yield seen
    assert seen
    assert not {op for graph in seen for op, why in graph.left if why != PRODUCTS}


def twins(model, **options):
    return model, torch.compile(copy.deepcopy(model), backend="te_ops", **options)


def assert_alike(eager, compiled, tolerance=1e-5):
    states = (
        [*model.buffers(), *model.parameters(), *(p.grad for p in model.parameters())]
        for model in (compiled, eager)
    )
    torch.testing.assert_close(*states, rtol=tolerance, atol=tolerance)


def test_accumulated_batches_of_any_shape_compile_once(graphs, builds):
    models = twins(Tagger(), dynamic=True)
    for step, shape in enumerate([(3, 7), (5, 20), (2, 33), (9, 4)]):
        tokens = torch.randint(11, shape)
        for model in models:
            model(tokens).backward()
        if step == 0:
            builds.clear()
    assert_alike(*models)
    assert len(graphs) == 2 and not builds


def test_autocast(graphs):
    models, tokens = twins(Tagger()), torch.randint(11, (3, 7))
    with torch.autocast("cpu", torch.bfloat16):
        losses = [model(tokens) for model in models]
    for loss in losses:
        loss.backward()
    torch.testing.assert_close(*losses, rtol=1e-2, atol=0)
    assert_alike(*models, tolerance=4e-3)


def test_two_forward_passes_in_channels_last_across_a_graph_break(graphs):
    models = twins(Classifier().to(memory_format=torch.channels_last))
    batches = [torch.randn(2, 3, 6, 6).to(memory_format=torch.channels_last) for _ in range(2)]
    for model in models:
        sum(map(model, batches)).backward()
    assert_alike(*models)
    assert len(graphs) == 4


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_statistics_are_updated_without_autograd(graphs, context):
    models, images = twins(Classifier()), torch.randn(2, 3, 6, 6)
    with context():
        torch.testing.assert_close(*(model(images) for model in models))
    assert_alike(*models)


@pytest.mark.parametrize("foreach", [False, True])
def test_an_optimiser_step_is_at_most_a_kernel_for_each_parameter(graphs, foreach):
    eager = nn.ParameterList([torch.randn(5, 3), torch.randn(5, 3), torch.randn(7)])
    ours = copy.deepcopy(eager)
    rates = 0.1, 0.1 if foreach else torch.tensor(0.1)
    optimisers = [
        torch.optim.AdamW(model.parameters(), lr=rate, foreach=foreach)
        for model, rate in zip((eager, ours), rates, strict=True)
    ]
    steps = optimisers[0].step, torch.compile(optimisers[1].step, backend="te_ops")
    for _ in range(3):
        for p, q in zip(eager, ours, strict=True):
            p.grad = q.grad = torch.randn_like(p)
        for optimiser, step in zip(optimisers, steps, strict=True):
            optimiser.param_groups[0]["lr"] *= 0.5
            step()
    assert_alike(eager, ours)
    # A float is a constant until it first changes.
    assert len(graphs) == 1 + foreach and len(graphs[0].regions) <= len(ours)


def test_a_compiled_step_is_tuned(graphs, tmp_path, monkeypatch):
    monkeypatch.setenv("TE_OPS_TUNING_DIR", str(tmp_path))
    compiled = torch.compile(lambda x: (x * x).sum(0), backend="te_ops")
    x = torch.randn(64, 48, requires_grad=True)
    compiled(x).sum().backward()
    report = te_ops.tune(lambda: compiled(x).sum().backward(), trials=2, progress=False)
    tuned = {kernel.kernel.partition("(")[0] for kernel in report.kernels}
    assert tuned == {region.program.name for graph in graphs for region, _ in graph.regions}
    assert report.trials and not report.failures
    torch.testing.assert_close(compiled(x), x.square().sum(0))
