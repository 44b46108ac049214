"""Compiled models on two ranks over gloo, against one eager process that sees both batches."""

import contextlib

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from te_ops.torch._backend.regions.fusion import watching
from tests.torch import ranks

WIDTH = 520


class Block(nn.Linear):
    def forward(self, x):
        return x + nn.functional.silu(super().forward(x))


def network():
    torch.manual_seed(0)
    return nn.Sequential(Block(WIDTH, WIDTH), Block(WIDTH, WIDTH))


def train(model, batch_of):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in range(3):
        optimiser.zero_grad()
        model(batch_of(step)).square().mean().backward()
        optimiser.step()
    return [getattr(p, "full_tensor", p.detach)().detach() for p in model.parameters()]


def batch(step):
    return torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(step))


def with_ddp(model):
    # Each layer fills a bucket, and Dynamo splits the graph between buckets.
    ddp = nn.parallel.DistributedDataParallel(model, process_group=ranks.groups[2], bucket_cap_mb=1)
    return torch.compile(ddp, backend="te_ops")


def with_fsdp2(model):
    mesh = DeviceMesh.from_group(ranks.groups[2], "cpu")
    for block in model:
        block.compile(backend="te_ops")
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def train_a_half(rank, distribute):
    torch.compiler.reset()
    with watching() as graphs:
        weights = train(distribute(network()), lambda step: batch(step).chunk(2)[rank])
    return weights, sum(len(graph.regions) for graph in graphs)


def test_ddp_and_fsdp2(tmp_path):
    expected = train(network(), batch)
    with contextlib.closing(ranks.Ranks(tmp_path / "store")) as processes:
        for distribute in (with_ddp, with_fsdp2):
            for weights, regions in processes.run(train_a_half, distribute, count=2):
                torch.testing.assert_close(weights, expected)
                assert regions >= 2, distribute
