"""What follows from one case's result: its bandwidth, its share of the roof, its speedup."""

from collections.abc import Sequence
from typing import Any

OURS = "te-ops"
#: The fastest loop that moves a case's mix of reads and writes, and the plainest.
ROOF, PLAIN_LOOP = "roof", "plain_loop"
#: Set where a peer sat out for lack of time. A lead over the others would flatter te-ops.
LACKS_A_PEER = "lacks_a_peer"
#: In CPUs.
_QUIET_LOAD = 0.25
_COUNTED = ("ok", "unchecked")

#: A case's figures, as they go into the JSON.
Result = dict[str, Any]


def counts(result: Result) -> bool:
    """A wrong answer earns no figure, however fast it came."""
    return result["contenders"][OURS]["status"] in _COUNTED


def disturbed(result: Result) -> bool:
    """Whether other processes took enough of a CPU to hold up a team of threads."""
    return result.get("other_load", 0) > _QUIET_LOAD


def bytes_per_second(result: Result) -> float:
    return (result["bytes_read"] + result["bytes_written"]) / result["contenders"][OURS]["seconds"]


def roof_bytes_per_second(result: Result, loops: Sequence[str] = (ROOF, PLAIN_LOOP)) -> float:
    """The plain loop is the roof where it beat the winner of the race."""
    return max(result[name]["bytes"] / result[name]["seconds"] for name in loops if name in result)


def share_of_roof(result: Result) -> float | None:
    return bytes_per_second(result) / roof_bytes_per_second(result) if ROOF in result else None


def share_of_plain_loop(result: Result) -> float | None:
    if PLAIN_LOOP not in result:
        return None
    return bytes_per_second(result) / roof_bytes_per_second(result, [PLAIN_LOOP])


def right_peers(result: Result) -> list[str]:
    """Those that ran, and were not found wrong."""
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
