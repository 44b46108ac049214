"""A step: what a schedule rule makes of some stages, one parallel loop or one launch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from te_ops._ir.expr import Buffer
from te_ops._ir.nest import Stage
from te_ops._symbolic.size import hint


class Schedule(Protocol):
    """A rule applied to some stages, with all its parameters chosen."""

    @property
    def tasks(self) -> int:
        """How many tasks (on CUDA, thread blocks) can run in parallel."""

    def describe(self) -> str: ...

    def emit(self, builder: Any, /) -> None:
        """Write the code, with the builder of the rule's target."""


@dataclass(frozen=True)
class Step:
    """`stages` say what is read and written; `schedule` says how."""

    stages: tuple[Stage, ...]
    schedule: Schedule
    #: The key of the fused group whose configuration it has.
    group: str | None = None
    #: The fields of that configuration that tuning has changed, with their values.
    tuned: Mapping[str, Any] = field(default_factory=dict)
    #: Parts of the workspace that only the schedule uses.
    scratch: tuple[Buffer, ...] = ()
    #: If the stages run in turn on each slice, the arrays in which a slice has so many elements
    #: to itself.
    slice_strides: Mapping[Buffer, int] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return max((stage.size for stage in self.stages), key=hint)

    @property
    def size_hint(self) -> int:
        return hint(self.size)

    @property
    def written(self) -> list[Buffer]:
        return [*(buffer for stage in self.stages for buffer in stage.written), *self.scratch]
