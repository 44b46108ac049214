"""Cases for the quantisers that follow torchao: forward and backward, under PyTorch's autograd."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.torchao_quantizers import Quantizer, quantizer
from te_ops._bench.accuracy import relative_error
from te_ops._bench.peers import from_torch
from te_ops._bench.timing import interleave
from te_ops._errors import Error
from te_ops.ops._core.record import RECORDS
from te_ops.torch import wrap

#: Each quantiser's op and attributes.
QUANTIZERS: dict[str, tuple[str, dict[str, Any]]] = {
    "int4_group32": ("fake_quantize_int", {}),
    "int8_token": ("fake_quantize_int", {"bits": 8, "group_size": None, "scheme": "asymmetric"}),
    "int4_weight_bf16": ("fake_quantize_int4_weight", {"activation_dtype": "bfloat16"}),
    "int4_weight_fp8": ("fake_quantize_int4_weight", {}),
    "float8_row": ("fake_quantize_float8", {}),
    "mxfp4": ("fake_quantize_block", {}),
    "mxfp8": ("fake_quantize_block", {"format": "mxfp8_e4m3"}),
    "nvfp4": ("fake_quantize_block", {"format": "nvfp4"}),
}
DTYPES = ("float32", "bfloat16")
PEERS = ("eager", "compile")
#: How far dx may be from eager's, relative to its size. A group's extremes get a sum.
_AGREEMENT = 1e-2

Step = Callable[[], tuple[torch.Tensor, ...]]


def _step(quantize: Quantizer, x: torch.Tensor, dy: torch.Tensor) -> tuple[torch.Tensor, ...]:
    y = quantize(x)
    return y.detach(), *torch.autograd.grad(y, x, dy)


def steps(name: str, shape: tuple[int, ...], dtype: str) -> dict[str, Step]:
    """For te-ops and each peer, a call that gives y and dx."""
    op, attributes = QUANTIZERS[name]
    random = torch.Generator().manual_seed(0)
    x, dy = torch.randn(2, *shape, generator=random).to(getattr(torch, dtype)).unbind()
    x = x.clone().requires_grad_()
    # `fullgraph` makes a graph break, or the limit on recompiles, an error.
    torch.compiler.reset()
    contenders = {
        "te_ops": wrap(RECORDS[op].op.bind(**attributes)),
        "eager": quantizer(op, **attributes),
        "compile": torch.compile(quantizer(op, **attributes), fullgraph=True, dynamic=False),
    }
    return {who: functools.partial(_step, f, x, dy) for who, f in contenders.items()}


def check(calls: dict[str, Step]) -> dict[str, dict[str, float]]:
    """Each contender's errors against eager mode. te-ops must have its y, bit for bit."""
    y, dx = map(from_torch, calls["eager"]())
    errors = {}
    for who in calls.keys() - {"eager"}:
        its_y, its_dx = map(from_torch, calls[who]())
        errors[who] = {"y_error": relative_error(its_y, y), "dx_error": relative_error(its_dx, dx)}
        if who == "te_ops" and its_y.tobytes() != y.tobytes():
            raise Error("y does not have the bits of torchao's")
    if not (error := errors["te_ops"]["dx_error"]) <= _AGREEMENT:
        raise Error(f"dx differs from torchao's by {error:.2g} of its size")
    return errors


def measure(calls: dict[str, Step], rounds: int) -> dict[str, Any]:
    errors = check(calls)
    timings = interleave(calls, rounds, rivals=PEERS)
    speedup = min(timings[peer].median for peer in PEERS) / timings["te_ops"].median
    return {"speedup": speedup} | {w: timings[w].as_json() | errors.get(w, {}) for w in calls}
