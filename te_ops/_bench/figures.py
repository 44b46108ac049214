"""The figures derived from one case's result: bandwidth, share of the roofline and speedup."""

from collections.abc import Sequence
from typing import Any

OURS = "te-ops"
#: The fastest loop that moves a case's mix of reads and writes, and the plainest.
ROOFLINE, PLAIN_LOOP = "roof", "plain_loop"
#: Set where a peer sat out for lack of time. A lead over the others would flatter te-ops.
LACKS_A_PEER = "lacks_a_peer"
#: In CPUs.
_QUIET_LOAD = 0.25
_COUNTED = ("ok", "unchecked")

#: A case's figures, as they go into the JSON.
Result = dict[str, Any]


def counts(result: Result) -> bool:
    """Whether the case counts in the figures: te-ops ran, and was not found wrong."""
    return result["contenders"][OURS]["status"] in _COUNTED


def disturbed(result: Result) -> bool:
    """Whether other processes took enough of a CPU to hold up a team of threads."""
    return result.get("other_load", 0) > _QUIET_LOAD


def bytes_per_second(result: Result) -> float:
    return (result["bytes_read"] + result["bytes_written"]) / result["contenders"][OURS]["seconds"]


def roofline_bytes_per_second(
    result: Result, loops: Sequence[str] = (ROOFLINE, PLAIN_LOOP)
) -> float:
    """The bandwidth of the fastest of these loops. The plain one sometimes beats the chosen one."""
    return max(result[name]["bytes"] / result[name]["seconds"] for name in loops if name in result)


def share_of_roofline(result: Result) -> float | None:
    return (
        bytes_per_second(result) / roofline_bytes_per_second(result) if ROOFLINE in result else None
    )


def right_peers(result: Result) -> list[str]:
    """The peers that ran, and were not found wrong."""
    contenders = result["contenders"]
    return [name for name in contenders if name != OURS and contenders[name]["status"] in _COUNTED]


def fastest_peer(result: Result) -> str | None:
    if result.get(LACKS_A_PEER):
        return None
    contenders = result["contenders"]
    timed = (name for name in right_peers(result) if "seconds" in contenders[name])
    return min(timed, key=lambda name: contenders[name]["seconds"], default=None)


def speedup(result: Result) -> float | None:
    """How many times faster than the fastest peer."""
    peer, contenders = fastest_peer(result), result["contenders"]
    return contenders[peer]["seconds"] / contenders[OURS]["seconds"] if peer else None
