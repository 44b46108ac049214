"""Compiled graphs come from the disk cache when they may, and only then."""

import pytest
import torch

from te_ops._runtime import cache
from te_ops.torch._backend import entry


@pytest.fixture
def fused(monkeypatch, tmp_path):
    """The graphs that were compiled, and not loaded."""
    monkeypatch.setenv("TE_OPS_CACHE_DIR", str(tmp_path / "cache"))
    if not hasattr(torch._functorch.config, "force_autograd_cache"):
        pytest.skip("this PyTorch caches only Inductor's graphs")
    graphs, fuse = [], entry.fuse
    monkeypatch.setattr(entry, "fuse", lambda module: graphs.append(module) or fuse(module))
    return graphs


def afresh(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="te_ops", fullgraph=True, **options)


def stored():
    return [*cache.directory().glob(f"*.{cache.GRAPH}")]


def rounding(slope):
    class Round(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.round()

        @staticmethod
        def backward(ctx, dy):
            return dy * slope

    return lambda x: Round.apply(x) @ x


def check_gradient(function):
    x = (torch.arange(9.0).view(3, 3) / 4).requires_grad_()
    results = (f(x) for f in (afresh(function), function))
    ours, eager = ((y, torch.autograd.grad(y.sum(), x, retain_graph=True)) for y in results)
    torch.testing.assert_close(ours, eager)


def test_a_training_graph_is_loaded_until_its_gradient_changes(fused):
    check_gradient(rounding(2))
    check_gradient(rounding(2))
    assert len(fused) == 2
    check_gradient(rounding(3))
    assert len(fused) == 4


def test_a_damaged_entry_is_a_miss_and_clearing_removes_entries(fused):
    x = torch.ones(2, 2)
    afresh(lambda x: x @ x)(x)
    (path,) = stored()
    path.write_bytes(path.read_bytes()[:-1])
    for _ in range(2):
        assert torch.equal(afresh(lambda x: x @ x)(x), 2 * x)
    assert len(fused) == 2
    cache.clear()
    assert not stored()


def test_settings_and_inputs_are_in_the_key(fused):
    x = torch.ones(2, 2)
    assert afresh(lambda x: x @ x)(x).dtype == torch.float32
    assert afresh(lambda x: x @ x)(x.double()).dtype == torch.float64
    with torch.autocast("cpu"):
        assert afresh(lambda x: x @ x)(x).dtype == torch.bfloat16


def test_guards_that_tracing_made_come_back(fused, monkeypatch):
    def branching(x):  # Dynamo does not see decompositions, so the guard is AOTAutograd's.
        return torch.ops.aten.mm(x, x) if x.shape[0] > 4 else torch.ops.aten.mm(x.t(), x)

    table = entry.decompositions.table() | {torch.ops.aten.tril.default: branching}
    monkeypatch.setattr(entry.decompositions, "table", lambda: table)
    small, large = torch.randn(3, 3), torch.randn(5, 5)
    afresh(lambda x: x.tril(), dynamic=True)(small)
    function = afresh(lambda x: x.tril(), dynamic=True)
    torch.testing.assert_close(function(small), branching(small))
    assert len(fused) == 1
    torch.testing.assert_close(function(large), branching(large))
    torch.testing.assert_close(afresh(lambda x: x.tril(), dynamic=True)(large), branching(large))


@torch.library.custom_op("test_graph_cache::copied", mutates_args=())
def copied(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


copied.register_fake(torch.empty_like)


def test_what_the_key_cannot_cover_is_not_stored(fused):
    x = torch.ones(2, 2)
    afresh(lambda x: copied(x))(x)
    afresh(lambda x, y: x @ y)(x, x.t())
    with torch.compiler.config.patch(force_disable_caches=True):
        afresh(lambda x: x @ x)(x)
    assert len(fused) == 3
    assert not stored()


def test_modes_and_options():
    x = torch.ones(2, 2)
    assert torch.equal(afresh(lambda x: x @ x, mode="reduce-overhead")(x), 2 * x)
    with pytest.warns(UserWarning, match="te_ops.tune"):
        afresh(lambda x: x @ x, mode="max-autotune")(x)
    with pytest.raises(Exception, match="`mode` must be one of"):
        afresh(lambda x: x @ x, mode="fast")(x)
    with pytest.raises(Exception, match="takes no `options`, got 'epilogue_fusion'"):
        afresh(lambda x: x @ x, options={"epilogue_fusion": True})(x)
