"""Limits on the size of a graph. docs/writing-ops.md states them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from te_ops._errors import Unsupported

MAX_STAGES = 50_000
#: TVM frees a chain of stages by recursion, and overflows an 8 MB stack at a few times this.
MAX_DEPTH = 10_000
#: The depth of one stage's expression.
MAX_NESTING = 2_000

_ANCHOR_SPACING = 1_000
#: Stages of refused graphs, producers first. While they live, no long chain is freed at once, and
#: a list lets go of its last item first.
_anchors: list[Any] = []


def check_graph(outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
    """Refuse too many or too deep stages between these tensors."""
    depths = depths_of(producers_first([t.op for t in outputs], [t.op for t in inputs]))
    depth = max(depths.values(), default=0)
    if depth > MAX_DEPTH:
        _anchors.extend(op for op, n in depths.items() if n % _ANCHOR_SPACING == 0)
        raise too_large(f"a chain of {depth:,} stages", MAX_DEPTH)
    if len(depths) > MAX_STAGES:
        raise too_large(f"{len(depths):,} stages", MAX_STAGES)


def too_large(found: str, limit: int) -> Unsupported:
    return Unsupported(
        f"it has {found}, and the limit is {limit:,}; split it into several ops, or write a "
        "loop over data as a reduction"
    )


def depths_of(ops: Mapping[Any, Sequence[Any]]) -> dict[Any, int]:
    """The length of the longest chain that ends at each of `producers_first`."""
    depths: dict[Any, int] = {}
    for op, sources in ops.items():
        depths[op] = 1 + max((depths.get(tensor.op, 0) for tensor in sources), default=0)
    return depths


def producers_first(roots: Sequence[Any], ends: Iterable[Any] = ()) -> dict[Any, list[Any]]:
    """The TE operations behind the roots, short of the ends, each with its input tensors."""
    order, seen = {}, set(ends)
    stack: list[tuple[Any, list[Any] | None]] = [(op, None) for op in reversed(roots)]
    while stack:
        op, sources = stack.pop()
        if sources is not None:
            order[op] = sources
        elif op not in seen:
            seen.add(op)
            sources = list(op.input_tensors)
            stack += [(op, sources), *((tensor.op, None) for tensor in sources)]
    return order
