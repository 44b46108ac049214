"""What the remarks of fusion and of the schedule rules have in common."""

from te_ops._ir.nest import Stage

# Work on fewer points takes less time than the call does.
_MIN_POINTS = 4096


def is_worth_a_remark(stage: Stage) -> bool:
    return stage.size_hint >= _MIN_POINTS


def in_bytes(count: int) -> str:
    """A size for a reader: `96 bytes`, `256 KiB`, `3.2 MiB`."""
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= size:
            return f"{round(count / size, 1):g} {unit}"
    return f"{count} byte{'s' * (count != 1)}"
