"""Cache blocking: finds passes over the same data that can run one block at a time.

Softmax takes a maximum, a sum and a quotient, each over all the data. But row i of each needs only
row i of the one before, so the three can run on a few rows, and then on the next few. Here a row
is a slice, the least that can be done independently, and a block is some neighbouring slices.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from te_ops._fusion.coalescing import coalesce, row_counts
from te_ops._fusion.reasons import is_worth_a_remark
from te_ops._ir import axes
from te_ops._ir.expr import NO_SHIFT, Buffer
from te_ops._ir.index import Axis, Index
from te_ops._ir.nest import LOOKAHEAD, Nest, Stage
from te_ops._ir.remarks import decline
from te_ops._spec import ITEMSIZE
from te_ops._symbolic.size import divides, hint, is_nonnegative

_NO_CHAIN = "no axis cuts it and a later pass over the same data into independent slices"


@dataclass(frozen=True)
class Chain:
    """Nests that can be cut into `slices` independent slices, each along one of its axes."""

    slices: int
    members: dict[Nest, Axis]
    #: Of the stages that the chain was picked from, those that run before it and after it.
    before: list[Stage]
    after: list[Stage]

    @property
    def passes(self) -> list[Nest]:
        """The members as large as the first; the others are small nests between them."""
        size = next(iter(self.members)).size
        return [nest for nest in self.members if nest.size == size]

    @property
    def exact_slice_bytes(self) -> int:
        """The bytes of one slice, summed over the arrays that the passes stream."""
        buffers = {buffer for nest in self.passes for buffer, _ in nest.streams}
        return sum(b.itemsize for b in buffers) * (self.passes[0].size // self.slices)

    @property
    def exact_run_bytes(self) -> int:
        """The contiguous bytes of a slice, in the array where they are fewest."""
        runs = (
            abs(_slice_stride(offset, self.members[nest], self.slices)) * buffer.itemsize
            for nest in self.passes
            for buffer, offset in nest.streams
        )
        return min(runs, key=hint)

    @property
    def slice_bytes(self) -> int:
        return hint(self.exact_slice_bytes)

    @property
    def run_bytes(self) -> int:
        return hint(self.exact_run_bytes)


def share_data(first: Stage, second: Stage) -> bool:
    """Whether two stages are nests of one size that stream an array in common."""
    if not (isinstance(first, Nest) and isinstance(second, Nest) and first.size == second.size):
        return False
    return bool({b for b, _ in first.streams} & {b for b, _ in second.streams})


def best_chain(
    rule: str,
    stages: Sequence[Stage],
    slices_per_block: Callable[[Chain], int | str],
    *,
    coalescing: bool = False,
) -> tuple[Chain, int] | None:
    """The chain with the most passes that a rule accepts, and the slices in one of its blocks.

    The rule refuses a chain by giving a reason in place of the number. With `coalescing`, a slice
    may span several axes of a nest.
    """
    chains = [*_chains(stages), *(_coalesced_chains(stages) if coalescing else ())]
    sized = [(chain, slices_per_block(chain)) for chain in chains]
    sized.sort(key=lambda option: -len(option[0].passes))
    for chain, slices in sized:
        if not isinstance(slices, str):
            return chain, slices
    decline_chain(rule, stages, str(sized[0][1]) if sized else _NO_CHAIN)
    return None


def decline_chain(rule: str, stages: Sequence[Stage], reason: str) -> None:
    """Remark on the first stage, if there is a later pass that it might have been chained with."""
    first = stages[0]
    if is_worth_a_remark(first) and any(share_data(first, s) for s in stages[1:LOOKAHEAD]):
        decline(rule, first, reason)


def _chains(stages: Sequence[Stage]) -> Iterator[Chain]:
    """Every chain of two or more passes that starts at the first stage."""
    first = stages[0]
    if not isinstance(first, Nest) or not first.streams:
        return
    near, far = stages[:LOOKAHEAD], stages[LOOKAHEAD:]
    extents = dict.fromkeys(
        a.extent for s in near if isinstance(s, Nest) and s.size == first.size for a in s.axes
    )
    for axis in first.axes:
        for slices in sorted(
            (n for n in extents if divides(n, axis.extent)), key=hint, reverse=True
        ):
            chain = _grow(first, axis, slices, near[1:])
            if len(chain.passes) > 1:
                chain.after.extend(far)
                yield chain


def _coalesced_chains(stages: Sequence[Stage]) -> Iterator[Chain]:
    first, near = stages[0], stages[1:LOOKAHEAD]
    later = [stage for stage in near if isinstance(stage, Nest) and share_data(first, stage)]
    if not isinstance(first, Nest) or not later:
        return
    for rows in sorted({n for nest in [first, *later] for n in row_counts(nest)}, reverse=True):
        if nests := [first] if divides(rows, first.axes[0].extent) else coalesce(first, rows):
            head, *finishes = nests
            chain = _grow(head, head.axes[0], rows, [*finishes, *near], coalescing=True)
            if len(chain.passes) > 1:
                chain.after.extend(stages[LOOKAHEAD:])
                yield chain


def _slice_stride(offset: Index, axis: Axis, slices: int) -> int:
    return offset.coefficient(axis) * (axis.extent // slices)


def own_stride(offset: Index, axis: Axis, slices: int) -> int | None:
    """The s for which slice i touches only elements `i·s` to `i·s + s − 1`, if there is one."""
    stride = _slice_stride(offset, axis, slices)
    if not is_nonnegative(stride - 1) or any(offset.quotients()):
        return None
    first_slice = offset.substitute({axis: Index.of(Axis(axis.position, axis.extent // slices))})
    return stride if first_slice.within(stride) else None


def own_strides(chain: Chain) -> dict[Buffer, int]:
    """The arrays for which all the chain's accesses have one `own_stride`, and that stride."""
    found: dict[Buffer, set[int | None]] = defaultdict(set)
    for nest, axis in chain.members.items():
        accesses = [(x.attr, x.index if x.args[1] is NO_SHIFT else None) for x in nest.loads]
        accesses += [(buffer, write.offset) for write in nest.writes for buffer in write.buffers]
        for buffer, offset in accesses:
            found[buffer].add(None if offset is None else own_stride(offset, axis, chain.slices))
    return {buffer: s for buffer, (s, *others) in found.items() if s is not None and not others}


def _grow(
    first: Nest, axis: Axis, slices: int, rest: Sequence[Stage], *, coalescing: bool = False
) -> Chain:
    chain = Chain(slices, {}, [], [])
    streams = {(buffer, _slice_stride(offset, axis, slices)) for buffer, offset in first.streams}
    # What the chain and the stages after it write; None where a slice's elements are not known.
    made: dict[Buffer, int | None] = {}

    def fits(nest: Nest, axis: Axis) -> bool:
        if not divides(slices, axis.extent) or nest.size_hint > first.size_hint:
            return False
        if nest.size == first.size:
            strides = {(b, _slice_stride(offset, axis, slices)) for b, offset in nest.streams}
            if not strides & streams:
                return False
        elif axis in nest.reduced:
            return False
        return all(
            load.args[1] is NO_SHIFT
            and made[load.attr] is not None
            and made[load.attr] == own_stride(load.index, axis, slices)
            for load in nest.loads
            if load.attr in made
        )

    def join(nest: Nest, axis: Axis) -> None:
        chain.members[nest] = axis
        made.update({b: own_stride(w.offset, axis, slices) for w in nest.writes for b in w.buffers})

    def put_after(stage: Stage) -> None:
        chain.after.append(stage)
        made.update(dict.fromkeys(stage.written))

    join(first, axis)
    for stage in rest:
        coalesced = coalesce(stage, slices) if coalescing and isinstance(stage, Nest) else []
        if stage.size_hint < first.size_hint and not made.keys() & stage.reads:
            chain.before.append(stage)
        elif isinstance(stage, Nest) and (along := [a for a in stage.axes if fits(stage, a)]):
            join(stage, along[0])
        elif coalesced and fits(coalesced[0], coalesced[0].axes[0]):
            join(coalesced[0], coalesced[0].axes[0])
            for finish in coalesced[1:]:
                put_after(finish)
        else:
            put_after(stage)
    _release_unneeded(chain)
    return chain


def _release_unneeded(chain: Chain) -> None:
    """Move the small nests that no pass waits for after the chain: they run faster whole."""
    passes = chain.passes
    wanted: set[Buffer] = set()
    for nest in reversed(list(chain.members)):
        if nest in passes or wanted & nest.written.keys():
            wanted.update(nest.reads)
        else:
            del chain.members[nest]
            chain.after.insert(0, nest)


def partial_bytes(chain: Chain) -> int:
    """The workspace that each block needs for the reductions that run across blocks."""
    return sum(
        hint(nest.points(frozenset(nest.kept))) * ITEMSIZE[dtype]
        for nest, axis in chain.members.items()
        for write in nest.writes
        if write.reducer and axis in nest.reduced
        for dtype in write.reducer.dtypes
    )


def restrict(nest: Nest, axis: Axis, start: Index, extent: int) -> Nest:
    """The part of a nest where `axis` runs over `extent` values from `start`."""
    part = Axis(axis.position, extent)
    mapping = {a: Index.of(a) for a in nest.axes} | {axis: start + Index.of(part)}
    block = nest.reindexed([part if a == axis else a for a in nest.axes], mapping)
    return axes.collapse(axes.split(block, {}))
