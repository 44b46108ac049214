"""What the back end's CUDA regions cost the host: direct calls, and optimisers in few launches."""

import sys

import pytest
import torch

from te_ops.torch._backend.regions.fusion import watching
from te_ops.torch._backend.regions.region import Region

pytestmark = pytest.mark.filterwarnings("error:a region runs in PyTorch", "error:.*a launch each")


def count_calls(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(1) or function(*a, **k))
    return calls


def test_warm_calls_are_direct_with_gaps_rulers_and_writes(cuda_backend, monkeypatch):
    def function(total, x, n):
        total.add_(x)
        return torch.arange(n, dtype=x.dtype, device=x.device) * 2

    ours = torch.compile(function, backend="te_ops", dynamic=True)
    checked, counts = count_calls(monkeypatch, Region, "_run_kernel"), []
    for rows, n in [(3, 7), (5, 9)] * 3:
        total, x = torch.randn(rows, 4).cuda(), torch.randn(rows, 8).cuda()[:, ::2]
        expected = total + x
        assert torch.equal(ours(total, x, n).cpu(), torch.arange(n) * 2.0)
        assert torch.equal(total, expected)
        counts.append(len(checked))
    assert counts[0] == 2 and counts[-1] == counts[-3]


def test_a_region_without_tensors_is_not_launched_on_another_gpu(cuda_backend, monkeypatch):
    function = torch.compile(lambda x: torch.arange(5, device=x.device) * 3, backend="te_ops")
    with watching() as graphs:
        for _ in range(2):  # AOTAutograd makes the first call under a dispatch mode.
            function(torch.ones(1).cuda())
    ((region, _),) = graphs[0].regions
    monkeypatch.setattr(Region, "_run_kernel", lambda *_: "not direct")
    assert region(1)[0].tolist() == [0, 3, 6, 9, 12]
    assert Region(region.program, torch.device("cuda", 1), 1)(1) == "not direct"


def test_an_optimisers_step_is_eagers_with_no_launch_for_each_parameter(cuda_backend, monkeypatch):
    adam = sys.modules[torch.optim.Adam.__module__]
    monkeypatch.setattr(adam, "_get_capturable_supported_devices", lambda **_: ["cpu", "cuda"])
    shapes = [(1,), (3, 5), (2048,), (2049,), (2, 3, 4), (5000,), (7,), (64, 2)]
    starts, sides = [torch.randn(shape).cuda() for shape in shapes], []
    for _ in range(2):
        parameters = [x.clone().requires_grad_() for x in starts]
        sides.append((parameters, torch.optim.AdamW(parameters, foreach=True, capturable=True)))
    (ours, optimiser), (theirs, eager) = sides
    compiled = torch.compile(optimiser.step, backend="te_ops")
    alone = count_calls(monkeypatch, Region, "__call__")
    for step in range(4):
        for x, y in zip(ours, theirs, strict=True):
            x.grad = y.grad = torch.randn_like(x)
        if step == 1:  # Each parameter has a count of its own.
            ours[2].grad = theirs[2].grad = None
        optimiser.step() if step < 2 else compiled()
        eager.step()
    torch.testing.assert_close(
        (ours, optimiser.state_dict()["state"]), (theirs, eager.state_dict()["state"])
    )
    assert not alone


def test_like_regions_keep_their_order_and_run_alone_on_inputs_that_overlap(
    cuda_backend, monkeypatch
):
    def function(xs, ys):
        sums = [x - y for x, y in zip(xs, ys, strict=True)]
        for x, y in zip(xs, ys, strict=True):
            old = x * 2
            x.copy_(y + 1)
            y.copy_(old)
        return sums

    ours = torch.compile(function, backend="te_ops")
    alone = count_calls(monkeypatch, Region, "__call__")
    xs, ys = ([torch.randn(4100 + n).cuda() for n in range(8)] for _ in range(2))
    copies = [[x.clone() for x in some] for some in (xs, ys)]
    torch.testing.assert_close((ours(xs, ys), xs, ys), (function(*copies), *copies))
    assert not alone
    xs[0] = xs[1][:4100]
    ours(xs, ys)
    assert alone


def test_a_lone_number_on_the_cpu_does_not_end_a_region(cuda_backend_for_inference):
    dtype = torch.bfloat16

    def function(x, s):
        return x * s + 1, s - x, x / s

    x, ours = torch.randn(64).to(dtype).cuda(), torch.compile(function, backend="te_ops")
    for value in (1.7003, 0.1):
        s = torch.tensor(value)
        s.stays_on_cpu = True
        wide = x.float()  # CUDA does not round it to 16 bits, and multiplies by its reciprocal.
        expected = (wide * s).to(dtype) + 1, s - wide, wide * (1 / s.double()).float()
        with watching() as graphs:
            torch.testing.assert_close(ours(x, s), [y.to(dtype) for y in expected], rtol=0, atol=0)
        for graph in graphs:
            assert len(graph.left) == 2
