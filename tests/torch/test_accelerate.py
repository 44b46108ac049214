"""`accelerate`, `restore` and `report`, and what users go on to do with the model."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import te_ops
from te_ops.torch import FoldedConv2d, SyncBatchNorm, accelerate, report, restore
from tests import torchscript


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4), nn.ReLU(inplace=True))


def batch(seed=0):
    return torch.randn(3, 2, 5, 2, generator=torch.Generator().manual_seed(seed))


def train(model, run=None):
    """The model's state after two steps of `run`, which is some form of it."""
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    for seed in range(2):
        optimiser.zero_grad()
        (run or model)(batch(seed)).float().square().mean().backward()
        optimiser.step()
    return model.state_dict()


def test_the_model_keeps_its_tensors_and_hooks():
    model, seen = network(), []
    model[1].register_forward_pre_hook(lambda *_: seen.append("before"))
    model[1].register_forward_hook(lambda *_: seen.append("after"))
    tensors = [*model.parameters(), *model.buffers()]
    assert accelerate(model) is model
    torch.testing.assert_close(train(model), train(network()))
    assert [*map(id, tensors)] == [*map(id, [*model.parameters(), *model.buffers()])]
    assert seen == ["before", "after"] * 2
    assert isinstance(model[1], nn.BatchNorm2d)


def test_restore_leaves_no_trace_of_accelerating_twice():
    model = accelerate(accelerate(network(), skip_nonfinite=True))
    assert not model[1].skip_nonfinite
    train(model)
    assert restore(restore(model)) is model
    assert type(model[1]) is nn.BatchNorm2d
    assert vars(model[1]).keys() == vars(network()[1]).keys()
    assert b"te_ops" not in pickle.dumps(model)


@pytest.mark.parametrize("before", [False, True])
def test_a_layer_parametrized_before_or_after(before):
    def positive(model):
        parametrize.register_parametrization(model[1], "weight", nn.Softplus())
        return model

    model = accelerate(positive(network())) if before else positive(accelerate(network()))
    twin = copy.deepcopy(model)
    torch.testing.assert_close(train(model), train(positive(network())))
    assert list(report(accelerate(model)).replaced) == ["1"]
    assert not report(restore(model)).replaced and report(twin).replaced
    parametrize.remove_parametrizations(model[1], "weight")
    assert type(model[1]) is nn.BatchNorm2d
    assert b"te_ops" not in pickle.dumps(model)


def test_the_report_counts_our_own_modules():
    found = report(FoldedConv2d(2, 2, 1))
    assert list(found.replaced) == ["", "weight_quantizer"] and not found.left_alone


def test_a_shared_layer_and_a_root():
    shared = nn.BatchNorm1d(4)
    model = accelerate(nn.Sequential(nn.Sequential(shared), shared))
    assert model[0][0] is model[1] is shared
    assert report(model).replaced == {"0.0": "BatchNorm1d"}
    assert report(accelerate(nn.BatchNorm3d(4))).replaced == {"": "BatchNorm3d"}


def test_the_report_gives_reasons():
    class Doubled(nn.BatchNorm2d):
        def forward(self, x):
            return 2 * super().forward(x)

    class AnyRank(nn.BatchNorm2d):
        def _check_input_dim(self, x):
            pass

    patched = nn.BatchNorm2d(4)
    patched.forward = torch.relu
    model = nn.Sequential(*network(), Doubled(4), AnyRank(4), patched, nn.LazyBatchNorm2d())
    assert report(model).left_alone["1"] == "BatchNorm2d: accelerate has not been called on it"
    found = report(accelerate(model))
    assert found.replaced == {"1": "BatchNorm2d"}
    assert found.left_alone == {
        "0": "Conv2d: te-ops has no faster version",
        "2": "ReLU: te-ops has no faster version",
        "3": "Doubled: it has its own forward",
        "4": "AnyRank: it is a subclass of BatchNorm2d, and would lose what it adds",
        "5": "BatchNorm2d: it has its own forward",
        "6": "LazyBatchNorm2d: it is lazy: run the model once, then accelerate it",
    }
    assert str(found).splitlines()[:3] == ["Replaced: 1", "    1 BatchNorm2d (1)", "Left alone: 6"]
    model(batch())
    assert list(report(accelerate(model)).replaced) == ["1", "6"]


@pytest.mark.parametrize("function", [accelerate, restore, report])
def test_only_a_module_will_do(function):
    with pytest.raises(te_ops.Error, match=r"`model` must be a torch\.nn\.Module, got dict"):
        function({})


def test_skip_nonfinite_is_a_flag():
    with pytest.raises(te_ops.Error, match="must be True or False, got 'no'"):
        accelerate(network(), skip_nonfinite="no")


def test_checkpoints_load_in_both_directions():
    for source, target in [(accelerate(network()), network()), (network(), accelerate(network()))]:
        target.load_state_dict(train(source))
        torch.testing.assert_close(target.eval()(batch()), source.eval()(batch()))


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_is_accelerated_and_apart(duplicate):
    model = accelerate(network(), skip_nonfinite=True)
    train(model)
    twin = duplicate(model)
    assert twin[1].skip_nonfinite and report(twin) == report(model)
    trained = train(twin)
    assert model[1].num_batches_tracked == 2
    torch.testing.assert_close(trained, train(model))


def test_autocast():
    def train_in_bfloat16(model):
        return train(model, torch.autocast("cpu", torch.bfloat16)(model.forward))

    found = train_in_bfloat16(accelerate(network()))
    torch.testing.assert_close(found, train_in_bfloat16(network()), rtol=0, atol=2e-3)


def test_torch_compile_takes_the_whole_graph():
    model, stock = accelerate(network(), skip_nonfinite=True), network()
    model[1].momentum = stock[1].momentum = None
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    compiled(batch() * torch.inf)
    torch.testing.assert_close(train(model, compiled), train(stock))


def test_fx_keeps_the_layer_whole():
    model = accelerate(network())
    traced = torch.fx.symbolic_trace(model)
    assert [node.target for node in traced.graph.nodes if node.op == "call_module"] == [*"012"]
    torch.testing.assert_close(train(model, traced), train(network()))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_tracers_record_pytorchs_ops():
    model = accelerate(network()).eval()
    for traced in (
        torch.export.export(model, (batch(),)).module(),
        torchscript.trace(model, batch()),
    ):
        torch.testing.assert_close(traced(batch(1)), model(batch(1)))
    assert model.to("meta").train()(batch().to("meta")).shape == (3, 4, 5, 2)


def test_an_exported_training_graph_is_pytorchs_own():
    """torchao switches such a graph to eval mode by rewriting its batch norm calls."""
    ours, stock = (torch.export.export(m, (batch(),)) for m in (accelerate(network()), network()))
    assert str(ours.graph) == str(stock.graph)


def test_an_exported_graph_that_is_switched_to_eval_reads_the_running_statistics():
    model = accelerate(network(), skip_nonfinite=True)
    model(batch())
    graph = torch.export.export(model, (batch(),)).module()
    for node in graph.graph.find_nodes(
        op="call_function", target=torch.ops.aten.batch_norm.default
    ):
        node.update_arg(5, False)
    graph.recompile()
    torch.testing.assert_close(graph(batch()), model.eval()(batch()))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_and_fuse_modules_work_after_restore():
    model = accelerate(network()).eval()
    expected = model(batch())
    with pytest.raises(te_ops.Error, match=r"BatchNorm2d '1'; call te_ops\.torch\.restore"):
        torchscript.script(model)
    torch.testing.assert_close(torchscript.script(restore(model))(batch()), expected)
    fused = torch.ao.quantization.fuse_modules(model, [["0", "1", "2"]])
    torch.testing.assert_close(fused(batch()), expected)


def test_convert_sync_batchnorm():
    by_pytorch = accelerate(nn.SyncBatchNorm.convert_sync_batchnorm(accelerate(network())))
    by_us = SyncBatchNorm.convert_sync_batchnorm(accelerate(network(), skip_nonfinite=True))
    assert by_us[1].skip_nonfinite
    for model in (by_pytorch, by_us):
        assert type(model[1]) is SyncBatchNorm
        torch.testing.assert_close(train(model), train(network()))
        assert type(restore(model)[1]) is nn.SyncBatchNorm


@pytest.mark.filterwarnings("ignore")
def test_a_layer_that_convert_passed_over_says_what_to_do():
    x = torch.quantize_per_tensor(batch(), 0.1, 0, torch.quint8)
    with pytest.raises(te_ops.Error, match=r"call te_ops\.torch\.restore\(model\) before"):
        accelerate(nn.BatchNorm2d(2)).eval()(x)


def test_a_model_with_nothing_to_replace_is_pointed_to_the_back_end(caplog):
    accelerate(nn.BatchNorm1d(2))
    assert not caplog.messages
    model = accelerate(nn.Sequential(nn.Linear(2, 2), nn.Identity()))
    (warning,) = caplog.records
    assert warning.levelname == "WARNING" and "replaced nothing" in warning.message
    assert all('backend="te_ops"' in text for text in (warning.message, str(report(model))))
    assert "Identity" not in str(report(model)) and "1" in report(model).left_alone
