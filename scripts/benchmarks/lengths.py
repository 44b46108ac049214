"""One process of `bench_lengths.py`: layer norm, forward and backward, at every length in turn.

It prints the seconds on the clock and of CPU, its compilers' included. The clock starts once
PyTorch is imported and the inputs are made, so each contender pays for importing its own compiler.
"""

import json
import os
import runpy
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

BATCH, WIDTH = 8, 512
_EXAMPLE = Path(__file__).parents[2] / "examples" / "layer_norm.py"


def _eager(x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    return torch.nn.functional.layer_norm(x, gamma.shape, gamma, beta)


def _te_ops() -> Callable[..., Tensor]:
    from te_ops.torch import wrap

    return wrap(runpy.run_path(str(_EXAMPLE))["layer_norm"])


CONTENDERS = {"te_ops": _te_ops, "compile": lambda: torch.compile(_eager), "eager": lambda: _eager}


def _step(function: Callable[..., Tensor], dy: Tensor, *inputs: Tensor) -> list[Tensor]:
    y = function(*inputs)
    return [y, *torch.autograd.grad(y, inputs, dy)]


def _clocks() -> tuple[float, float]:
    return time.perf_counter(), sum(os.times()[:4])


def main(contender: str, longest: int) -> None:
    values = torch.randn(2, BATCH * longest, WIDTH)
    vectors = [torch.randn(WIDTH).requires_grad_() for _ in range(2)]

    def arguments(length: int) -> list[Tensor]:
        dy, x = (v[: BATCH * length].view(BATCH, length, WIDTH).detach() for v in values)
        return [dy, x.requires_grad_(), *vectors]

    _step(_eager, *arguments(1))  # The first backward pass imports a part of PyTorch.
    start = _clocks()
    function = CONTENDERS[contender]()
    for length in range(1, longest + 1):
        _step(function, *arguments(length))
    seconds, cpu_seconds = (end - begin for begin, end in zip(start, _clocks(), strict=True))

    for length in {1, 2, longest // 2 + 1, longest}:
        found, expected = (_step(f, *arguments(length)) for f in (function, _eager))
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
    print(json.dumps({"seconds": seconds, "cpu_seconds": cpu_seconds}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
