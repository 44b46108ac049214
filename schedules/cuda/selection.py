"""The rule for `SelectLargest`: a block selects a row's top k, and sorts them if need be.

A few long rows are cut into pieces first. The largest of each piece, still in the order of their
positions, make a much shorter row with the same answer.
"""

import math
from dataclasses import dataclass, replace

from te_ops._ir import expr
from te_ops._ir.expr import Buffer
from te_ops._ir.index import Index
from te_ops._ir.nest import SelectLargest
from te_ops._symbolic.size import hint
from te_ops.schedules.cuda import radix, sorting
from te_ops.schedules.cuda.config import MULTIPROCESSORS, PACKET_BYTES, WARP, Config
from te_ops.schedules.cuda.points import ceil_power
from te_ops.schedules.cuda.sizes import ceil_div
from te_ops.schedules.cuda.thread import Store, Thread, below

_MAX_THREADS = 1024
_MAX_POINTS = 16
_SHARED_ENTRIES = 2048
# A piece is at least this long, and this many times as long as what is kept of it.
_MIN_PIECE = 8192
_MIN_THINNING = 8


@dataclass(frozen=True)
class Selection:
    #: A second input says where the entries of the first came from. Two more outputs hold keys and
    #: positions, if they are too many for shared memory.
    stage: SelectLargest
    threads: int
    #: The neighbouring entries that a thread takes at a time.
    points: int
    #: The entries of a row that one block selects from.
    piece: int

    @property
    def _pieces(self) -> int:
        return ceil_div(self.stage.width, self.piece)

    @property
    def tasks(self) -> int:
        return self.stage.outputs[0].size // max(self.stage.count, 1)

    def describe(self) -> str:
        return (
            f"selection of {self.stage.count} from {self.piece}, by radix,"
            f" {self.threads} threads of {self.points} points"
        )

    def emit(self, thread: Thread) -> None:
        stage, count = self.stage, self.stage.count
        (x, *origins), (values, indices, *scratch) = stage.inputs, stage.outputs
        with thread.blocks(self.tasks, self.threads) as task:
            row, piece = thread.divide(task, self._pieces)
            dtypes = {1: radix.key_dtype(x.dtype), 2: "int32"}
            keys, positions = scratch or [
                thread.arrays.shared(d, count, slot=i) for i, d in dtypes.items()
            ]
            start = task * count if scratch else Index()

            search = self._search(thread, row, piece)
            search.collect(search.find_threshold(count), keys, positions, start)
            if stage.by_rank:
                sorting.sort(thread, keys, positions, start, count)
            thread.barrier()

            with thread.loop(ceil_div(count, self.threads)) as iteration:
                slot = iteration * self.threads + thread.number
                with thread.when(below(slot, count)):
                    (at,) = thread.read([expr.load(positions, start + slot)])
                    value, *came = (
                        expr.load(b, row * stage.width, shift=at) for b in (x, *origins)
                    )
                    results = (values, value), (indices, came[0] if came else at)
                    thread.store([Store(b, task * count + slot, v) for b, v in results])

    def _search(self, thread: Thread, row: Index, piece: Index) -> radix.Search:
        x, width = self.stage.inputs[0], self.stage.width
        # So many neighbours are all inside the piece, or all outside.
        together = math.gcd(width, self.points)

        def entries_at(iteration: Index) -> list[radix.Entry]:
            entries = []
            for i in range(self.points):
                inside = (iteration * self.threads + thread.number) * self.points + i
                position, back = piece * self.piece + inside, i % together
                exists = below(position - back, width)
                if self._pieces > 1:
                    exists &= below(inside - back, self.piece)
                value = expr.load(x, row * width + position, exists)
                entries.append(radix.Entry(position, value, exists))
            return entries

        iterations = ceil_div(self.piece, self.threads * self.points)
        return radix.Search(thread, x.dtype, iterations, entries_at)


def selections(stage: SelectLargest, config: Config) -> list[Selection]:
    """One launch, or two if the rows are too few for the GPU."""
    (x,), width, count = stage.inputs, stage.width, stage.count
    rows = x.size // width
    pieces = min(
        MULTIPROCESSORS // max(hint(rows), 1), width // max(_MIN_PIECE, _MIN_THINNING * count)
    )
    if pieces < 2:
        return [_configure(stage, width, config)]
    # Rounding up leaves the last piece more than half as long as the others, so it has enough.
    piece = ceil_div(width, pieces * _MAX_POINTS) * _MAX_POINTS
    kept = ceil_div(width, piece) * count
    candidates = Buffer(x.dtype, rows * kept), Buffer("int32", rows * kept)
    return [
        _configure(replace(stage, outputs=candidates, by_rank=False), piece, config),
        _configure(replace(stage, inputs=candidates, width=kept), kept, config),
    ]


def _configure(stage: SelectLargest, piece: int, config: Config) -> Selection:
    x, size = stage.inputs[0], stage.outputs[0].size
    if stage.count > _SHARED_ENTRIES:
        scratch = Buffer(radix.key_dtype(x.dtype), size), Buffer("int32", size)
        stage = replace(stage, outputs=stage.outputs + scratch)
    points = min(_MAX_POINTS, min(config.in_flight, 4) * PACKET_BYTES // x.itemsize)
    threads = min(max(ceil_power(ceil_div(piece, points)), WARP), _MAX_THREADS)
    return Selection(stage, threads, min(points, ceil_power(ceil_div(piece, threads))), piece)
