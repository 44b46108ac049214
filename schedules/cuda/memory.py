"""A kernel's arrays, and the packets in which a thread moves their elements.

Rules speak of single elements. Those that provably fill an aligned run of up to 16 bytes are
moved together, as one packet.
"""

import math
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from tvm import ir, tirx

from te_ops._dtypes import storage_dtype
from te_ops._ir import expr
from te_ops._ir.expr import NO_SHIFT, Buffer, Node
from te_ops._ir.index import Index
from te_ops._symbolic.size import are_constant
from te_ops.schedules.builder import integer, shuffle, typed
from te_ops.schedules.cuda import scalars
from te_ops.schedules.cuda.config import PACKET_BYTES
from te_ops.schedules.cuda.sizes import common_factor, split_constant

_WORD = 4
_Item = TypeVar("_Item")


def packets(
    accesses: Sequence[tuple[Buffer, Index, Hashable, _Item]],
) -> Iterator[tuple[Index, list[_Item]]]:
    """Group (buffer, offset, mask, item) accesses. Gives each packet's first offset and items."""
    runs: dict[tuple[Buffer, Index, Hashable], dict[int, _Item]] = {}
    for buffer, offset, mask, item in accesses:
        varying, constant = split_constant(offset.constant)
        runs.setdefault((buffer, Index(offset.terms, varying), mask), {})[constant] = item
    for (buffer, base, _), items in runs.items():
        strides = (c for _, c in base.terms)
        widest = common_factor(PACKET_BYTES // buffer.itemsize, base.constant, *strides)
        for first in sorted(items):
            if first not in items:
                continue
            width = math.gcd(widest, first)
            while not all(first + i in items for i in range(width)):
                width //= 2
            if width * buffer.itemsize < _WORD:
                width = 1
            yield base + first, [items.pop(first + i) for i in range(width)]


def is_shifted_by_packets(load: Node) -> bool:
    """Whether its shift is a whole number of packets, as in `table[ids[i], j]`."""
    shift, width = load.args[1], PACKET_BYTES // load.attr.itemsize
    factors: dict[Node, int] = {}
    for node in expr.walk([shift], enter=lambda node: node.op in ("add", "mul", "cast")):
        args = [factors.get(arg, 1) for arg in node.args]
        known = {"add": math.gcd(*args), "mul": math.prod(args), "cast": math.prod(args)}
        is_long = node.dtype in ("int64", "uint64")
        factor = node.attr if node.op == "const" else known.get(node.op, 1)
        factors[node] = math.gcd(factor, width) if is_long else 1
    return shift is not NO_SHIFT and factors[shift] == width


def _packet_type(buffer: Buffer, width: int) -> tuple[str, int]:
    """A packet's dtype and lanes. Narrow elements are packed into 32-bit words."""
    if width == 1 or buffer.itemsize >= _WORD:
        return storage_dtype(buffer.dtype), width
    return "uint32", width * buffer.itemsize // _WORD


def _vector(words: Sequence[Any]) -> Any:
    return shuffle(words, range(len(words))) if len(words) > 1 else words[0]


def zeros(buffer: Buffer, width: int) -> Any:
    dtype, lanes = _packet_type(buffer, width)
    return _vector([scalars.constant(0, dtype)] * lanes)


def pack(buffer: Buffer, elements: Sequence[Any]) -> Any:
    dtype, lanes = _packet_type(buffer, len(elements))
    per_lane, words = len(elements) // lanes, []
    if per_lane > 1:
        # A negative element must not spread its sign over its neighbours.
        elements = [scalars.convert(element, f"uint{8 * buffer.itemsize}") for element in elements]
    for first in range(0, len(elements), per_lane):
        word = scalars.convert(elements[first], dtype)
        for i in range(1, per_lane):
            shift = integer(8 * buffer.itemsize * i, dtype)
            word = tirx.BitwiseOr(word, tirx.LShift(tirx.Cast(dtype, elements[first + i]), shift))
        words.append(word)
    return _vector(words)


def unpack(buffer: Buffer, packet: Any, width: int) -> Iterator[Any]:
    dtype, lanes = _packet_type(buffer, width)
    for lane in range(lanes):
        word = shuffle([packet], [lane]) if lanes > 1 else packet
        for i in range(width // lanes):
            shifted = tirx.RShift(word, integer(8 * buffer.itemsize * i, dtype)) if i else word
            yield scalars.convert(shifted, storage_dtype(buffer.dtype))


class Arrays:
    """Keeps track of the arrays that a kernel uses."""

    def __init__(self, names: Mapping[Buffer, str], scalars: Collection[Buffer] = ()) -> None:
        #: The kernel's parameters. None is `__restrict__`, since an output may be an input.
        self.pointers: dict[Buffer, Any] = {}
        #: The widest packet in each of them, in bytes.
        self.alignments: dict[Buffer, int] = {}
        #: Further parameters: the value of each 0-d input, which counts if its pointer is null.
        self.numbers: dict[Buffer, Any] = {}
        self._names, self._scalars = names, scalars
        self._slots: dict[Buffer, int] = {}
        self._views: dict[tuple[Buffer, int], Any] = {}

    def shared(self, dtype: str, size: int, *, slot: int) -> Buffer:
        """An array in the block's shared memory. Those in the same slot share their storage."""
        buffer = Buffer(dtype, size)
        self._slots[buffer] = slot
        return buffer

    @property
    def shared_bytes(self) -> dict[int, int]:
        """The size of each slot."""
        sizes: dict[int, int] = {}
        for buffer, slot in self._slots.items():
            sizes[slot] = max(sizes.get(slot, 0), buffer.nbytes + -buffer.nbytes % PACKET_BYTES)
        return sizes

    def load(self, buffer: Buffer, width: int, at: Any) -> Any:
        """Load a packet. A 0-d input may have been passed by value instead."""
        value = tirx.BufferLoad(self.view(buffer, width), [at])
        if buffer not in self.numbers:
            return value
        is_number = tirx.isnullptr(self.pointers[buffer])
        return tirx.if_then_else(is_number, self.numbers[buffer], value)

    def view(self, buffer: Buffer, width: int = 1) -> Any:
        """The buffer as an array of packets of so many elements."""
        if (buffer, width) not in self._views:
            if buffer in self._slots:
                scope, name = "shared", f"slot{self._slots[buffer]}"
            else:
                scope, name = "global", self.pointer(buffer).name
                self.alignments[buffer] = max(self.alignments[buffer], width * buffer.itemsize)
            dtype, size = typed(*_packet_type(buffer, width)), buffer.size // width
            self._views[buffer, width] = _array(dtype, size, f"{name}_by{width}", scope)
        return self._views[buffer, width]

    def declarations(self) -> Iterator[Any]:
        """The statements that must come before any use of the views."""
        slots = {
            slot: _array("uint32", size // _WORD, f"slot{slot}", "shared")
            for slot, size in self.shared_bytes.items()
        }
        yield from map(tirx.AllocBuffer, slots.values())
        for (buffer, width), view in self._views.items():
            is_shared = buffer in self._slots
            address = slots[self._slots[buffer]].data if is_shared else self.pointers[buffer]
            if is_shared or width > 1:
                kind = ir.PointerType(ir.PrimType(str(view.ty.dtype)), view.scope())
                address = ir.Call("tirx.reinterpret", [address], ret_ty=kind)
            yield tirx.DeclBuffer(view, data=address)

    def pointer(self, buffer: Buffer) -> Any:
        if buffer not in self.pointers:
            kind = ir.PointerType(ir.PrimType(storage_dtype(buffer.dtype)), "global")
            self.pointers[buffer] = tirx.Var(self._names[buffer], kind)
            self.alignments[buffer] = buffer.itemsize
            if buffer in self._scalars:
                name = f"{self._names[buffer]}_value"
                self.numbers[buffer] = tirx.Var(name, storage_dtype(buffer.dtype))
        return self.pointers[buffer]


def _array(dtype: str, size: int, name: str, scope: str) -> Any:
    extent = integer(size) if are_constant(size) else tirx.Var("size", "int64")
    return tirx.decl_buffer(
        [extent], dtype, name, scope=scope, data_alignment=PACKET_BYTES, layout=None
    )
