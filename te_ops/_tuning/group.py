"""A fused group that is being tuned inside a kernel, and its records."""

from dataclasses import dataclass

from te_ops._jit import disk_cache
from te_ops._runtime import records
from te_ops._runtime.records import Record
from te_ops._tuning.measure import Comparison, Measurer
from te_ops._tuning.space import Point, Space

# The cost model learns from this many other groups, the latest tuned.
_REMEMBERED_GROUPS = 32


def release() -> str:
    """A digest of this te-ops. The trials of another release timed other code."""
    return disk_cache.source_digest()[:16]


@dataclass(frozen=True)
class Group:
    key: str
    #: The kernel's signature.
    kernel: str
    space: Space
    measurer: Measurer

    def stored(self) -> list[Record]:
        return records.read(self.key, self.measurer.pool.device)

    def trials_of_others(self) -> list[list[Record]]:
        """Those of each other group that was tuned lately on this device."""
        groups = records.latest(self.measurer.pool.device, _REMEMBERED_GROUPS)
        return [
            [r for r in stored if r.kind == records.TRIAL and r.group != self.key]
            for stored in groups
        ]

    def store(
        self, kind: str, point: Point, timing: Comparison | None, time: float, code: str = ""
    ) -> Record:
        failure = timing.failure if timing else ""
        default_seconds, seconds = timing.seconds if timing and not failure else (None, None)
        record = Record(
            kind=kind,
            group=self.key,
            device=self.measurer.pool.device,
            config=self.space.changes(point),
            time=time,
            kernel=self.kernel,
            seconds=seconds,
            default_seconds=default_seconds,
            failure=failure,
            release=release(),
            code=code,
        )
        records.append(record)
        return record
