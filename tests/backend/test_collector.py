"""The garbage collector, while Dynamo traces."""

import gc

import pytest
import torch

from te_ops.torch._backend import collector
from te_ops.torch._backend.entry import compile_graph


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@torch.compiler.assume_constant_result
def collects_while_traced():
    return gc.isenabled()


def test_the_collector_is_paused_for_this_back_end_alone():
    collector.pause_while_tracing_for(compile_graph)
    for backend, collects in (("te_ops", False), ("eager", True)):
        function = torch.compile(lambda x: (x.t(), collects_while_traced()), backend=backend)
        assert function(torch.ones(2, 3))[1] is collects
        assert gc.isenabled()
