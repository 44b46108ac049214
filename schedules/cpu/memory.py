"""Loads and stores a vector in the cheapest way that its lanes' offsets allow."""

from collections.abc import Sequence
from typing import Any

from tvm import tirx

from te_ops._dtypes import storage_dtype
from te_ops._ir.expr import Buffer
from te_ops._ir.index import Index
from te_ops._symbolic.size import are_constant
from te_ops.schedules.builder import constant, integer, integers, shuffle, typed
from te_ops.schedules.cpu.builder import Builder

#: For each lane, its distance in elements from a common start; None for an idle lane.
Offsets = Sequence[int | None]

# Lanes that lie within this many vectors of each other are loaded together and shuffled.
SHUFFLE_REACH = 4


def _first(offsets: Offsets) -> int | None:
    """The offset that lane 0 would have, if the live lanes are consecutive."""
    firsts = {offset - lane for lane, offset in enumerate(offsets) if offset is not None}
    return firsts.pop() if len(firsts) == 1 else None


def is_consecutive(offsets: Offsets) -> bool:
    return len(offsets) > 1 and _first(offsets) is not None


def span(offsets: Offsets) -> range | None:
    """The offsets from the least to the greatest, if the lanes are near enough for a shuffle."""
    used = [offset for offset in offsets if offset is not None]
    if not are_constant(*used) or max(used) - min(used) >= SHUFFLE_REACH * len(offsets):
        return None
    return range(min(used), max(used) + 1)


def can_mask(builder: Builder, buffer: Buffer) -> bool:
    """Without mask registers, only wide elements have a masked load."""
    return builder.machine.masks or buffer.itemsize >= 4


def _ramp(builder: Builder, start: Index, width: int) -> Any:
    return tirx.Ramp(builder.index(start), integer(1), width) if width > 1 else builder.index(start)


def _pieces(builder: Builder, buffer: Buffer, offsets: Offsets, *, masked: bool) -> list[range]:
    """Split the lanes into registers, since LLVM can abort when it splits a masked access.

    Unless `masked`, registers are halved until each piece is all live or all idle.
    """

    def halved(piece: range) -> list[range]:
        if masked or len({offsets[lane] is None for lane in piece}) == 1:
            return [piece]
        return halved(piece[: len(piece) // 2]) + halved(piece[len(piece) // 2 :])

    lanes, step = range(len(offsets)), 4 * builder.machine.lanes // buffer.itemsize
    return [part for lane in lanes[::step] for part in halved(lanes[lane : lane + step])]


def _live(offsets: Offsets) -> Any:
    return integers(tuple(int(offset is not None) for offset in offsets), "bool")


def load(
    builder: Builder, buffer: Buffer, start: Index, offsets: Offsets, mask: Any = None
) -> tuple[Any, int]:
    """Load a vector, and return it with its width. Only consecutive lanes can take a mask."""
    array, width = builder.buffers[buffer], len(offsets)
    used = [offset for offset in dict.fromkeys(offsets) if offset is not None]

    def element(offset: int) -> Any:
        return tirx.BufferLoad(array, [builder.index(start + offset)])

    # One live lane of many is a tail, which is cheaper in a vector than in scalar code.
    is_tail = width > 1 and offsets.count(None) == width - 1
    if len(used) == 1 and mask is None and not is_tail:
        return element(used[0]), 1
    if (first := _first(offsets)) is not None:
        masked = can_mask(builder, buffer) or mask is not None
        pieces = [
            _load_piece(builder, buffer, start + first, piece, offsets, mask)
            for piece in _pieces(builder, buffer, offsets, masked=masked)
        ]
        return shuffle(pieces, range(width)), width

    if are_constant(*used):
        used.sort()
    if near := span(offsets):
        padded = [*near, *[None] * (-len(near) % width)]
        sources, places = [load(builder, buffer, start, padded)[0]], list(near)
    else:
        sources, places = [element(offset) for offset in used], used
    return shuffle(sources, [0 if o is None else places.index(o) for o in offsets]), width


def _load_piece(
    builder: Builder, buffer: Buffer, first: Index, piece: range, offsets: Offsets, mask: Any
) -> Any:
    array, dtype = builder.buffers[buffer], storage_dtype(buffer.dtype)
    live, at = [offsets[lane] for lane in piece], _ramp(builder, first + piece.start, len(piece))
    zeros = shuffle([constant(0, dtype)], [0] * len(piece))
    if live.count(None) == len(live):
        return zeros
    if mask is None and None not in live:
        return tirx.BufferLoad(array, [at])
    mask = _live(live) if mask is None else tirx.BitwiseAnd(shuffle([mask], piece), _live(live))
    # TVM leaves the other lanes poison, and an index made from them would escape its clamp.
    return tirx.Select(mask, tirx.op.masked_load(typed(dtype, len(piece)), array, at, mask), zeros)


def store(builder: Builder, buffer: Buffer, start: Index, offsets: Offsets, value: Any) -> None:
    array, width, first = builder.buffers[buffer], len(offsets), _first(offsets)
    if width > 1 and first is not None:
        # Without mask registers, a masked store takes as long as a dozen plain ones.
        for piece in _pieces(builder, buffer, offsets, masked=builder.machine.masks):
            live, part = [offsets[lane] for lane in piece], shuffle([value], piece)
            at = _ramp(builder, start + first + piece.start, len(piece))
            if None not in live:
                builder.emit(tirx.BufferStore(array, part, [at]))
            elif live.count(None) < len(live):
                builder.emit(tirx.Evaluate(tirx.op.masked_store(array, part, at, _live(live))))
        return
    for lane, offset in enumerate(offsets):
        if offset is not None:
            scalar = shuffle([value], [lane]) if width > 1 else value
            builder.emit(tirx.BufferStore(array, scalar, [builder.index(start + offset)]))


def store_before(
    builder: Builder,
    buffer: Buffer,
    start: Index,
    offsets: Offsets,
    value: Any,
    end: Index,
    mask: Any,
) -> None:
    """Store the lanes before `end`, which `mask` has. Those that are always idle must be last."""
    array, live = builder.buffers[buffer], [offset for offset in offsets if offset is not None]
    if not is_consecutive(live):
        for lane, offset in enumerate(live):
            with builder.when(end - (lane + 1)):
                store(builder, buffer, start, [offset], shuffle([value], [lane]))
    elif builder.machine.masks:
        for piece in _pieces(builder, buffer, offsets, masked=True):
            at = _ramp(builder, start + live[0] + piece.start, len(piece))
            if len(piece) == 1:
                with builder.when(end - (piece.start + 1)):
                    lone = offsets[piece.start : piece.stop]
                    store(builder, buffer, start, lone, shuffle([value], piece))
            else:
                part, its_mask = shuffle([value], piece), shuffle([mask], piece)
                builder.emit(tirx.Evaluate(tirx.op.masked_store(array, part, at, its_mask)))
    else:
        count = tirx.Max(tirx.Min(builder.index(end), integer(len(live))), integer(0))
        _store_by_bits(builder, buffer, start + live[0], value, count)


def _store_by_bits(builder: Builder, buffer: Buffer, start: Index, value: Any, count: Any) -> None:
    """Store `count` lanes with a plain store for each bit of it: 7 lanes are 4, then 2, then 1."""
    count, width = builder.bind(count), value.ty.dtype.lanes
    for size in (1 << bit for bit in reversed(range(width.bit_length()))):
        is_set = tirx.NE(tirx.BitwiseAnd(count, integer(size)), integer(0))
        at = tirx.Add(builder.index(start), tirx.BitwiseAnd(count, integer(-2 * size)))
        at = tirx.Ramp(at, integer(1), size) if size > 1 else at
        low = shuffle([value], range(size))
        builder.emit(
            tirx.IfThenElse(is_set, tirx.BufferStore(builder.buffers[buffer], low, [at]), None)
        )
        if 1 < size < width:
            high = shuffle([value], [lane % width for lane in range(size, 2 * size)])
            value, width = builder.bind(tirx.Select(is_set, high, low)), size


def prefetch(builder: Builder, buffer: Buffer, offset: Index, *, soon: bool) -> None:
    """Start fetching a line, into the first-level cache if `soon`. The address need not exist."""
    read, locality, data = (integer(flag, "int32") for flag in (0, 3 if soon else 2, 1))
    address = builder.address(buffer, offset)
    call = tirx.call_llvm_intrin("void", "llvm.prefetch", address, read, locality, data)
    builder.emit(tirx.Evaluate(call))
