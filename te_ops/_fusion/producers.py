"""The walk that fuses a stage into its only reader. The passes that use it say which, and how."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

from te_ops._fusion.reasons import is_worth_a_remark
from te_ops._ir.expr import Buffer
from te_ops._ir.nest import Stage
from te_ops._ir.remarks import decline


def fuse_producers(
    name: str,
    stages: Sequence[Stage],
    visible: Collection[Buffer],
    *,
    offers: Callable[[Stage], Buffer | None],
    join: Callable[[Any, Any], Stage | str],
    pairs: Callable[[Any, Stage], bool] = lambda producer, reader: True,
) -> list[Stage]:
    """`offers` gives a producer's result. The first reader that it `pairs` with gets to `join` it.

    `join` returns one stage for both, or why there is none, for a remark under `name`. Buffers in
    `visible` stay written.
    """
    readers = Counter(buffer for stage in stages for buffer in stage.reads)
    producers: dict[Buffer, Stage] = {}
    result: dict[Stage, None] = {}
    for stage in stages:
        for source in [b for b in stage.reads if b in producers and pairs(producers[b], stage)]:
            producer = producers.pop(source)
            is_private = readers[source] == 1 and source not in visible
            joined = join(producer, stage) if is_private else "its result is also used elsewhere"
            if not isinstance(joined, str):
                del result[producer]
                stage = joined
            elif is_worth_a_remark(producer):
                decline(name, producer, joined)
        if offered := offers(stage):
            producers[offered] = stage
        result[stage] = None
    return list(result)
