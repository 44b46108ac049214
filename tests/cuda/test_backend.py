"""The torch.compile back end's CUDA regions compile for sm_80, and give the CPU's results.

TE_OPS_TEST_BACKEND=full adds the blocks that take long, bfloat16 and dynamic shapes. On a GPU all
of them run, and so do random programs and OpInfo's samples, against eager there.
"""

import copy
import dataclasses
import os
import subprocess
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import _pytree as pytree

from te_ops import Error
from te_ops._runtime.cuda import compiler
from te_ops._spec import specs_at
from te_ops.torch._backend.regions.fusion import watching
from tests.backend.opinfo import campaign
from tests.backend.programs.compare import check
from tests.backend.programs.draw import draw
from tests.conftest import ROOT
from tests.cuda import gpus
from tests.cuda.traced_as_cuda import traced_as_cuda

IS_FULL = os.environ.get("TE_OPS_TEST_BACKEND") == "full"
needs_gpu = pytest.mark.skipif("torch" not in gpus.real_libraries(), reason="it needs a GPU")


class Transformer(nn.Module):
    """Its int4 groups are not symmetric: those have a tie, which CUDA's division moves."""

    def __init__(self):
        from torchao.quantization import qat

        super().__init__()
        tokens = qat.IntxFakeQuantizeConfig(torch.int8, "per_token", is_symmetric=False)
        groups = qat.IntxFakeQuantizeConfig(torch.int4, group_size=16, is_symmetric=False)
        self.first, self.second = nn.LayerNorm(32), nn.RMSNorm(32)
        self.qkv, self.up, self.down = (
            qat.FakeQuantizedLinear(*features, True, tokens, groups)
            for features in ((32, 96), (32, 64), (64, 32))
        )
        self.inputs, self.dropout = [torch.randn(3, 7, 32)], 0.5

    def forward(self, x):
        q, k, v = self.qkv(self.first(x)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        weights = F.dropout((q @ k.mT / 4).softmax(-1), self.dropout)
        x = x + (weights @ v).transpose(1, 2).flatten(2)
        return x + F.dropout(self.down(F.gelu(self.up(self.second(x)))), self.dropout)


class Convolution(nn.Module):
    def __init__(self):
        from torchao.quantization.pt2e.fake_quantize import default_fused_act_fake_quant

        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU())
        self.observer = default_fused_act_fake_quant()
        self.inputs = [torch.randn(4, 3, 9, 9)]

    def forward(self, x):
        return F.max_pool2d(self.observer(self.layers(x).float()), 3, 2, 1)


class CrossEntropy(nn.CrossEntropyLoss):
    def __init__(self):
        super().__init__(ignore_index=3)
        self.inputs = [torch.randn(6, 37), torch.tensor([0, 3, 36, 5, 5, 9])]


class Embedding(nn.Embedding):
    def __init__(self):
        super().__init__(11, 24, padding_idx=2)
        self.inputs = [torch.randint(11, (3, 7))]


def run(model, trains, dynamic):
    """All that two steps give and leave, and the fused graphs."""
    torch.compiler.reset()
    torch.manual_seed(0)
    model, outputs = copy.deepcopy(model), []
    inputs = [x.requires_grad_(x.is_floating_point()) for x in model.inputs]
    compiled = torch.compile(model, backend="te_ops", fullgraph=True, dynamic=dynamic)
    with watching() as graphs, warnings.catch_warnings(), torch.set_grad_enabled(trains):
        warnings.filterwarnings("error", "a region runs in PyTorch")
        for _ in range(2):
            outputs.append(y := compiled(*inputs))
            if trains:
                y.backward(torch.randn_like(y))
    return (outputs, model.state_dict(), [x.grad for x in (*inputs, *model.parameters())]), graphs


def cases():
    yield from ((CrossEntropy, True), (Embedding, False))
    if IS_FULL:
        yield from ((CrossEntropy, False), (Embedding, True))
        yield from ((block, trains) for block in (Transformer, Convolution) for trains in (0, 1))


@pytest.mark.parametrize("variant", ["plain", *["bfloat16", "dynamic"] * IS_FULL])
@pytest.mark.parametrize(("block", "trains"), [*cases()])
def test_blocks(needs_emulator, block, trains, variant):
    torch.manual_seed(0)
    model, options = block(), (bool(trains), variant == "dynamic")
    if variant == "bfloat16":
        for layer in model.modules():  # An observer's buffers stay in float32.
            if [*layer.parameters(recurse=False)]:
                layer.bfloat16()
        model.inputs = [x.bfloat16() if x.is_floating_point() else x for x in model.inputs]
    expected, on_cpu = run(model, *options)
    with traced_as_cuda(by_pytorch_too=not trains):
        actual, graphs = run(model, *options)
    for ours, theirs in zip(*map(pytree.tree_leaves, (actual, expected)), strict=True):
        if theirs is not None:  # A rounding in bfloat16 can move a value to the next code.
            error = (ours.double() - theirs.double()).norm() / (theirs.double().norm() + 1e-3)
            assert ours.dtype == theirs.dtype and error < (0.1 if variant == "bfloat16" else 1e-4)
    assert {why for g in graphs for _, why in g.left} <= {why for g in on_cpu for _, why in g.left}
    regions = [pair for graph in graphs for pair in graph.regions]
    assert regions
    for region, extents in regions:
        assert region.device.type == "cuda"
        specs = specs_at(tuple(x.argument for x in region.program.inputs), extents)
        source = region.op.compile(*specs, target="cuda:sm_80").source()
        assert compiler.find().compile(source, "sm_80").startswith(b"\x7fELF")


@needs_gpu
@pytest.mark.filterwarnings("error:a region runs in PyTorch")
@pytest.mark.parametrize("options", [{}, {"dynamic": True}, {"mode": "reduce-overhead"}], ids=str)
@pytest.mark.parametrize("block", [CrossEntropy, Embedding, Transformer, Convolution])
def test_blocks_on_a_gpu(block, options):
    torch.compiler.reset()
    torch.manual_seed(0)
    eager, seen = block().cuda(), []
    eager.dropout = 0.0  # Eager's masks are others.
    ours = copy.deepcopy(eager)
    for model, call in ((eager, eager), (ours, torch.compile(ours, backend="te_ops", **options))):
        torch.manual_seed(0)
        inputs, outputs = [x.cuda().requires_grad_(x.is_floating_point()) for x in model.inputs], []
        for _ in range(4):
            outputs.append(y := call(*inputs))
            y.backward(torch.randn(y.shape).to(y.device))
        leaves = (x for x in (*inputs, *model.parameters()) if x.requires_grad)
        seen.append([*outputs, *model.state_dict().values(), *(x.grad for x in leaves)])
    for theirs, ours in zip(*seen, strict=True):  # A last bit can move a value to the next code.
        assert (ours.double() - theirs.double()).norm() < 0.02 * (theirs.double().norm() + 1e-3)


@needs_gpu
@pytest.mark.parametrize("first", range(0, 120, 10))
def test_random_programs_on_a_gpu(first):
    for seed in range(first, first + 10):
        print(program := dataclasses.replace(draw(seed), mode=[None, "reduce-overhead"][seed % 2]))
        with torch.device("cuda"):
            check(program)


@needs_gpu
@pytest.mark.parametrize("seed", range(12))
def test_opinfo_on_a_gpu(seed, tmp_path):
    command = [
        sys.executable,
        "-m",
        campaign.__name__,
        "1",
        tmp_path,
        "--pick=16",
        f"--seed={seed}",
    ]
    environment = os.environ | {"TE_OPS_TEST_DEVICE": "gpu"}
    finished = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr


def test_a_region_that_nvidias_compiler_refuses_is_not_compiled_again(needs_emulator, monkeypatch):
    tries = []

    def refuse(*arguments):
        tries.append(arguments)
        raise Error("it is refused")

    monkeypatch.setattr(compiler, "compile_cubin", refuse)
    x, compiled = torch.arange(5.0), torch.compile(lambda x: x * 37 + 2, backend="te_ops")
    with traced_as_cuda(by_pytorch_too=True):
        with pytest.warns(RuntimeWarning, match="a region runs in PyTorch.*it is refused"):
            assert torch.equal(compiled(x), x * 37 + 2)
        tries.clear()
        assert torch.equal(compiled(x), x * 37 + 2) and not tries
