"""Emits one thread's code from expression nodes."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

from tvm import tirx

from te_ops._ir import expr
from te_ops._ir.expr import FALSE, NO_SHIFT, TRUE, Buffer, Node
from te_ops._ir.index import Index
from te_ops._spec import ITEMSIZE
from te_ops.schedules.builder import integer
from te_ops.schedules.cuda import memory, scalars
from te_ops.schedules.cuda.checks import Trap
from te_ops.schedules.cuda.code import KernelBody
from te_ops.schedules.cuda.index_width import IndexWidth
from te_ops.schedules.cuda.versions import Version

_WHOLE_WARP = 0xFFFFFFFF


class Store(NamedTuple):
    """`buffer[offset + shift] = value`, where the mask holds."""

    buffer: Buffer
    offset: Index
    value: Node
    mask: Node = TRUE
    shift: Node = NO_SHIFT


@dataclass(frozen=True, eq=False)
class _Register:
    tir: Any


def register(value: Any) -> Node:
    return expr.node("register", str(value.ty.dtype), attr=_Register(value))


def below(number: Index, limit: int) -> Node:
    return expr.nonneg(number * -1 + (limit - 1))


class Thread(KernelBody):
    """A kernel's builder. It caches values, so memory that changes must be loaded with `read`."""

    def __init__(
        self,
        names: Mapping[Buffer, str],
        numbers: Collection[Buffer] = (),
        width: IndexWidth | None = None,
        version: Version | None = None,
    ) -> None:
        super().__init__(width)
        self.version = version or Version()
        self.arrays = memory.Arrays(names, numbers)
        self._arithmetic = scalars.CudaArithmetic()

    def compute(self, values: Sequence[Node]) -> list[Node]:
        """Evaluate now, loads first, and give nodes that stand for the results."""
        return [register(v) for v in self._evaluate([self._arithmetic.value(v) for v in values])]

    def tir(self, value: Node) -> Any:
        return self._evaluate([self._arithmetic.value(value)])[0]

    def read(self, loads: Sequence[Node]) -> list[Node]:
        """Do these loads afresh, for memory that the block also writes."""
        self.compute([arg for load in loads for arg in load.args])
        self.known = self.known.new_child()
        results = self.compute(loads)
        self.known = self.known.parents
        return results

    def store(self, stores: Sequence[Store]) -> None:
        """All values are computed first, so a target may be an array that they read."""
        traps = [store.mask & store.value for store in stores if isinstance(store.buffer, Trap)]
        stores = [s for s in stores if s.mask is not FALSE and not isinstance(s.buffer, Trap)]
        stored = [self._arithmetic.stored(expr.cast(s.value, s.buffer.dtype)) for s in stores]
        pairs = list(zip(stores, self._evaluate(stored), strict=True))
        if traps:
            with self.when(reduce(Node.__or__, traps)):
                self.emit(tirx.Evaluate(tirx.call_extern("void", "__trap")))
        for mask in dict.fromkeys(store.mask for store in stores):
            chosen = [(s.buffer, s.offset, s.shift, (s, v)) for s, v in pairs if s.mask is mask]
            with self.when(mask):
                for offset, packet in memory.packets(chosen):
                    buffer, _, _, _, shift = packet[0][0]
                    if shift is NO_SHIFT:
                        self._put(buffer, offset, shift, [value for _, value in packet])
                    else:
                        for store, value in packet:
                            self._put(buffer, store.offset, shift, [value])

    @contextmanager
    def when(self, condition: Node) -> Iterator[None]:
        if condition is TRUE:
            yield
            return
        test = self.tir(condition)
        with self.scope(lambda body: tirx.IfThenElse(test, body, None)):
            yield

    @contextmanager
    def repeat(self, again: "Variable") -> Iterator[None]:
        """Loop while the variable is true."""
        with self.scope(lambda body: tirx.While(again.place, body)):
            yield

    def barrier(self) -> None:
        self.emit(tirx.Evaluate(tirx.call_extern("void", "__syncthreads")))

    def any_in_block(self, condition: Node) -> Node:
        """A barrier that also tells whether the condition holds in some thread."""
        return self._call("int32", "__syncthreads_or", self.tir(expr.cast(condition, "int32"))) > 0

    def shuffle(self, kind: str, value: Node, distance: int) -> Node:
        """The value in another lane, by an `xor` or `up` shuffle. The whole warp must call it."""
        wide = expr.cast(value, "int32") if ITEMSIZE[value.dtype] < 4 else value
        args = integer(_WHOLE_WARP, "uint32"), self.tir(wide), integer(distance, "int32")
        return expr.cast(self._call(wide.dtype, f"__shfl_{kind}_sync", *args), value.dtype)

    def address(self, buffer: Buffer) -> Any:
        """A buffer's address, for a fallback. A 0-d input is copied, as it may come by value."""
        address = self.arrays.pointer(buffer)
        if buffer not in self.arrays.numbers:
            return address
        value = register(self.arrays.load(buffer, 1, integer(0, "int32")))
        return tirx.address_of(Variable(self, value).place)

    def atomic(self, function: str, buffer: Buffer, at: Node, value: Node) -> None:
        address = tirx.address_of(tirx.BufferLoad(self.arrays.view(buffer), [self.tir(at)]))
        self.emit(tirx.Evaluate(tirx.call_extern(buffer.dtype, function, address, self.tir(value))))

    def _call(self, dtype: str, function: str, *args: Any) -> Node:
        return register(self.bind(tirx.call_extern(dtype, function, *args)))

    def _evaluate(self, roots: Sequence[Node]) -> list[Any]:
        nodes = [n for n in expr.walk(roots, lambda n: n not in self.known) if n not in self.known]
        direct = [n for n in nodes if n.op == "load" and n.args[1] is NO_SHIFT]
        gathered = [n for n in nodes if n.op == "load" and memory.is_shifted_by_packets(n)]
        packets = list(memory.packets([(n.attr, n.index, n.args[0], n) for n in direct]))
        rows = memory.packets([(n.attr, n.index, n.args, n) for n in gathered])
        for offset, loads in packets + [row for row in rows if len(row[1]) > 1]:
            packet = self._fetch(loads[0], offset, len(loads))
            self.known.update(
                zip(loads, memory.unpack(loads[0].attr, packet, len(loads)), strict=True)
            )
        for node in nodes:
            if node not in self.known:
                self.known[node] = self._value(node)
        return [self.known[root] for root in roots]

    def _value(self, node: Node) -> Any:
        match node.op:
            case "register":
                return node.attr.tir
            case "const":
                return scalars.constant(node.attr, node.dtype)
            case "fence":
                # Every float operation is an intrinsic that cannot fuse.
                return self.known[node.args[0]]
            case "load":
                return self._fetch(node, node.index, 1)
            case "index":
                return scalars.convert(self.index(node.index), "int64")
            case "nonneg":
                index = self.index(node.index)
                return self.bind(tirx.GE(index, integer(0, str(index.ty.dtype))))
        return self.bind(scalars.operation(node, [self.known[arg] for arg in node.args]))

    def _fetch(self, load: Node, offset: Index, width: int) -> Any:
        buffer, (mask, shift) = load.attr, load.args
        if width > 1 and shift is not NO_SHIFT:
            elements = register(*self._evaluate([shift]))
            shift = self._arithmetic.value(elements >> (width.bit_length() - 1))
        value = self.arrays.load(buffer, width, self._at(buffer, offset // width, shift))
        if mask is not TRUE:
            value = tirx.if_then_else(*self._evaluate([mask]), value, memory.zeros(buffer, width))
        return self.bind(value)

    def _put(self, buffer: Buffer, offset: Index, shift: Node, elements: Sequence[Any]) -> None:
        at = self._at(buffer, offset // len(elements), self._arithmetic.value(shift))
        view = self.arrays.view(buffer, len(elements))
        self.emit(tirx.BufferStore(view, memory.pack(buffer, elements), [at]))

    def _at(self, buffer: Buffer, offset: Index, shift: Node) -> Any:
        if shift is NO_SHIFT:
            return self.index_below(offset, buffer.size)
        (at,) = self._evaluate([shift])
        if offset == Index():
            return at
        return tirx.Add(scalars.convert(self.index(offset), "int64"), scalars.convert(at, "int64"))


class Variable:
    """A register that can be assigned again."""

    def __init__(self, thread: Thread, initial: Node) -> None:
        self._thread = thread
        self._slot = tirx.decl_buffer(
            [integer(1)], initial.dtype, "held", scope="local", data_alignment=8, layout=None
        )
        self.place = tirx.BufferLoad(self._slot, [integer(0, "int32")])
        thread.emit(tirx.AllocBuffer(self._slot))
        self.set(initial)

    def get(self) -> Node:
        return register(self._thread.bind(self.place))

    def set(self, value: Node) -> None:
        self._thread.emit(tirx.BufferStore(self._slot, self._thread.tir(value), self.place.indices))
