"""Measure one case on a GPU: check each contender's result, then time them beside a copy."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from te_ops._bench import measure as shared
from te_ops._bench.accuracy import Outputs, judge_peer
from te_ops._bench.figures import OURS, ROOFLINE, Result
from te_ops._bench.gpu import Gpu, TimedFunction
from te_ops._bench.op_cases import OpCase, count_passes
from te_ops._bench.peers import Peer
from te_ops._bench.timing import ROUNDS
from te_ops._errors import Error
from te_ops._frontend.results import flatten
from te_ops._jit.kernel import Kernel


def measure(
    op_case: OpCase,
    gpu: Gpu,
    rivals: Sequence[Peer] = (),
    rounds: int = ROUNDS,
    kernels: Mapping[str, Kernel] | None = None,
) -> Result:
    """The case's result. `kernels` are compiled already: the default under OURS, and others.

    What takes the host long is done outside `gpu.in_use`.
    """
    kernels = kernels or {OURS: op_case.compile()}
    for kernel in kernels.values():
        gpu.precompile(kernel)
    case, record = op_case.make(False), op_case.record
    expected = record.expected(case) if record else ()
    with gpu.in_use():
        inputs = [gpu.put(value) for value in case.inputs]

    calls: dict[str, TimedFunction] = {n: functools.partial(k, *inputs) for n, k in kernels.items()}
    ours = _run(gpu, OURS, kernels[OURS], inputs)
    passes = min(map(count_passes, kernels.values()))
    result = shared.describe(op_case) | shared.traffic(op_case, case, ours, passes, gpu.cache_bytes)
    result["explanation"] = kernels[OURS].explain()
    contenders = result["contenders"] = {OURS: shared.judge(record, ours, expected)}
    others = {}
    for name in [name for name in kernels if name != OURS]:
        outputs = _run(gpu, name, kernels[name], inputs)
        same = all(map(_same_bits, outputs, ours))
        others[name] = dict(contenders[OURS]) if same else shared.judge(record, outputs, expected)
    if others:
        result["configurations"] = others

    for peer in rivals:
        if record and peer.covers(record):
            try:
                with gpu.in_use():
                    call = peer.prepare(record, case)
                    outputs = peer.to_numpy(call())
            except Exception as error:
                contenders[peer.name] = shared.failed(error)
                continue
            calls[peer.name] = call
            contenders[peer.name] = judge_peer(record, case, outputs, expected)

    if result["bandwidth_bound"]:
        calls[ROOFLINE] = gpu.copy
    with gpu.in_use(alone=True):
        timings = gpu.interleave(calls, rounds)
    if ROOFLINE in timings:
        result["roof"] = {"bytes": gpu.copy_bytes, **timings.pop(ROOFLINE)}
    for name, timing in timings.items():
        (contenders | others)[name].update(timing)
    return result


def _run(gpu: Gpu, name: str, kernel: Kernel, inputs: Sequence[Any]) -> Outputs:
    """Run into outputs filled with wrong values: fresh ones may hold an earlier right answer."""
    try:
        with gpu.in_use():
            outputs = kernel(*inputs)
            for output in flatten(outputs):
                if output is not None:
                    _spoil(output)
            return gpu.get(kernel(*inputs, out=outputs))
    except RuntimeError as error:  # How PyTorch reports a kernel's fault, at its next wait.
        if isinstance(error, Error):
            raise
        raise Error(f"running {name} failed with {shared.failed(error)['detail']}") from error


def _spoil(tensor: Any) -> None:
    if tensor.is_floating_point():
        tensor.fill_(math.nan)
    elif tensor.is_signed():
        tensor.bitwise_not_()
    else:  # PyTorch computes little on its wider unsigned types.
        tensor.copy_(tensor == 0)


def _same_bits(first: np.ndarray | None, second: np.ndarray | None) -> bool:
    if first is None or second is None:
        return first is second
    bits = f"u{first.itemsize}"
    return np.array_equal(first.view(bits), second.view(bits))
