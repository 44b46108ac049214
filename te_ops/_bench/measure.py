"""Measure one case: check each contender's result, then time them all beside the roofline."""

import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from te_ops._bench import machine, peers
from te_ops._bench.accuracy import Outputs, judge_peer
from te_ops._bench.figures import OURS, PLAIN_LOOP, ROOFLINE, Result, right_peers
from te_ops._bench.op_cases import OpCase, count_passes
from te_ops._bench.roofline import Roofline, stream_mix
from te_ops._bench.timing import ROUNDS, interleave
from te_ops.ops._core.record import Record, as_arrays
from te_ops.ops._core.samples import Case


def measure(
    op_case: OpCase,
    roofline: Roofline,
    rivals: Sequence[peers.Peer] = (),
    rounds: int = ROUNDS,
    check: bool = True,
) -> Result:
    """The case's result. A contender's `status` is "ok", "unchecked", "wrong" or "failed"."""
    result, calls = _check_all(op_case, rivals, check)
    contenders = result["contenders"]
    streams = {}
    if result["bandwidth_bound"]:
        mix = result["streams"]
        streams = {ROOFLINE: roofline.fastest(*mix), PLAIN_LOOP: roofline.stream(*mix)}
    calls |= {name: stream.run for name, stream in streams.items()}
    start, others = time.monotonic(), machine.others_cpu_seconds()
    timings = interleave(calls, rounds, right_peers(result))
    others = max(machine.others_cpu_seconds() - others, 0)
    result["other_load"] = others / (time.monotonic() - start)
    for name, stream in streams.items():
        loop = stream.loop._asdict()
        result[name] = {"bytes": stream.bytes, **loop, **timings.pop(name).as_json()}
    for name, timing in timings.items():
        contenders[name] |= timing.as_json()
    return result


def _check_all(
    op_case: OpCase, rivals: Sequence[peers.Peer], check: bool
) -> tuple[Result, dict[str, Callable[[], object]]]:
    """Check each contender. Returns the result without times, and the calls to be timed."""
    case, record = op_case.make(False), op_case.record
    # The reference and the comparisons run beside the compilers, and end before any timing.
    with ThreadPoolExecutor(2) as background:
        expected = background.submit(record.expected, case) if record and check else None

        def verdict(name: str, outputs: Outputs) -> dict[str, Any]:
            if not (record and expected):
                return {"status": "unchecked"}
            if name == OURS:
                return judge(record, outputs, expected.result())
            return judge_peer(record, case, outputs, expected.result())

        kernel = op_case.compile()
        calls: dict[str, Callable[[], object]] = {
            OURS: lambda: op_case.op(*case.inputs, **case.attributes)
        }
        if op_case.target:  # A direct call would take this machine's own CPU.
            calls[OURS] = lambda: kernel(*case.inputs)
        if op_case.prepare:
            calls[OURS] = op_case.prepare(case)
        ours, passes = as_arrays(calls[OURS]()), count_passes(kernel)
        verdicts = {OURS: background.submit(verdict, OURS, ours)}
        for peer in rivals:
            if record and peer.covers(record):
                try:
                    call = peer.prepare(record, case)
                    outputs = peer.to_numpy(call())
                except Exception as error:
                    verdicts[peer.name] = background.submit(failed, error)
                    continue
                calls[peer.name] = call
                verdicts[peer.name] = background.submit(verdict, peer.name, outputs)
    result = describe(op_case) | traffic(op_case, case, ours, passes, machine.cache_bytes())
    return result | {"contenders": {name: v.result() for name, v in verdicts.items()}}, calls


def compile_ahead(op_case: OpCase, rivals: Sequence[peers.Peer]) -> Result:
    """Fill the on-disk caches of te-ops and the peers, which compile at their first call."""
    return _check_all(op_case, [peer for peer in rivals if peer.compiles], check=False)[0]


def judge(record: Record | None, outputs: Outputs, expected: Outputs) -> dict[str, Any]:
    """The verdict on te-ops' own outputs, which must meet the tolerance of the tests."""
    if not record:
        return {"status": "unchecked"}
    difference = record.mismatch(outputs, expected)
    return {"status": "wrong", "detail": difference} if difference else {"status": "ok"}


def failed(error: Exception) -> dict[str, Any]:
    # The first line, and the next too if it only leads up to that.
    reason = re.sub(r":\s*\n\s*", ": ", str(error).strip()).partition("\n")[0]
    return {"status": "failed", "detail": f"{type(error).__name__}: {reason}"}


def failure(op_case: OpCase, error: Exception) -> Result:
    return describe(op_case) | {"contenders": {OURS: {"status": "failed", "detail": str(error)}}}


def describe(op_case: OpCase) -> Result:
    record, workload = op_case.record, op_case.workload
    result: Result = {"op": op_case.name, "case": op_case.label}
    if workload:
        result |= {"shape": workload.shape, "layout": workload.layout, "dtype": workload.dtype}
    if record:
        result |= {"reduces": record.reduces}
    return result


def traffic(op_case: OpCase, case: Case, outputs: Outputs, passes: int, cache_bytes: int) -> Result:
    """The bytes that the op must move. Unless its record says more, each array counts once."""
    record = op_case.record
    ins, outs = (
        [a.nbytes for a in side if a is not None] for side in (as_arrays(case.inputs), outputs)
    )
    read, written = sum(ins), sum(outs)
    if record and _passes_hold(op_case, record, passes):
        read, written = record.fewest_bytes(case, outputs)
    return {
        "bytes_read": read,
        "bytes_written": written,
        "streams": stream_mix(read, written, max(ins + outs, default=0)),
        "exceeds_cache": sum(ins + outs) > cache_bytes,
        "bandwidth_bound": read + written > 0 and (not record or record.bandwidth_bound),
    }


def _passes_hold(op_case: OpCase, record: Record, compiled_passes: int) -> bool:
    """Whether this case needs the record's passes. Counting more would flatter te-ops.

    Other attributes may need fewer, and a kernel that keeps its blocks in the cache shows that
    fewer will do.
    """
    listed = [workload.attributes for workload in record.workloads]
    if not op_case.workload or op_case.workload.attributes not in listed:
        return False
    return compiled_passes >= record.passes
