"""A branch-free min-heap of integers, which keeps the largest ones offered to it."""

from typing import Any

from tvm import tirx

from te_ops.schedules.builder import integer, pointer
from te_ops.schedules.cpu.builder import Builder


class Heap:
    """Slots 1 to `count` hold entries. The rest of the tree is padded with the largest integer."""

    def __init__(self, builder: Builder, address: Any, count: int, bits: int) -> None:
        self._builder, self._count = builder, count
        self.dtype = f"int{bits}"
        size = integer(self.slots(count))
        self._tree = tirx.decl_buffer([size], self.dtype, "heap", data_alignment=8, layout=None)
        builder.emit(tirx.DeclBuffer(self._tree, data=pointer(address, self.dtype)))
        one, shift = (tirx.Cast(self.dtype, integer(n)) for n in (1, bits - 1))
        self._floor = tirx.Cast(
            self.dtype,
            tirx.LShift(tirx.Cast(f"u{self.dtype}", one), tirx.Cast(f"u{self.dtype}", shift)),
        )
        self._ceiling = tirx.BitwiseNot(self._floor)

    @staticmethod
    def slots(count: int) -> int:
        return 1 << count.bit_length()

    def clear(self) -> None:
        with self._builder.loop(self.slots(self._count)) as slot:
            at = self._builder.index(slot)
            self._put(
                at, tirx.Select(tirx.LE(at, integer(self._count)), self._floor, self._ceiling)
            )

    def least(self) -> Any:
        return self._get(integer(1))

    def pop(self) -> Any:
        least = self.least()
        self.replace_least(self._ceiling)
        return least

    def replace_least(self, entry: Any) -> None:
        """Sift an entry down from the root, along the path of the smaller children."""
        bind, entry = self._builder.bind, self._builder.bind(entry)
        at, sinking = integer(1), entry
        for _ in range(self._count.bit_length() - 1):
            first = tirx.Mul(at, integer(2))
            left, right = self._get(first), self._get(tirx.Add(first, integer(1)))
            child = bind(tirx.Min(left, right))
            self._put(at, tirx.Min(child, sinking))
            at = bind(tirx.Add(first, tirx.Cast("int64", tirx.LT(right, left))))
            sinking = bind(tirx.Max(child, entry))
        self._put(at, sinking)

    def _get(self, at: Any) -> Any:
        return self._builder.bind(tirx.BufferLoad(self._tree, [at]))

    def _put(self, at: Any, entry: Any) -> None:
        self._builder.emit(tirx.BufferStore(self._tree, entry, [at]))
