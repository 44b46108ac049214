"""Evaluates expressions on the lanes of a vector."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tvm import tirx

from te_ops._dtypes import storage_dtype
from te_ops._ir import expr
from te_ops._ir.expr import NO_SHIFT, Buffer, Node
from te_ops._ir.index import Index, Quotient
from te_ops._symbolic.size import are_constant
from te_ops.schedules.builder import (
    constant,
    floor_divide,
    integer,
    integers,
    shuffle,
    typed,
)
from te_ops.schedules.cpu import bfloat16, branches, memory, philox
from te_ops.schedules.cpu.builder import Builder
from te_ops.schedules.cpu.operations import intrinsic, operation
from te_ops.schedules.cpu.tiles import Lanes, consecutive
from te_ops.schedules.philox import to_float, uniform

_INT32_REACH = 2**29
# No array is this long, and so a shift beyond it is masked.
_SHIFT_REACH = 2**48


@dataclass(frozen=True, eq=False)
class Register:
    """A value that has been computed. It is a scalar if it is the same in every lane."""

    tir: Any
    width: int

    def spread(self, width: int) -> Any:
        return self.tir if self.width == width else tirx.Broadcast(self.tir, width)

    def node(self, dtype: str) -> Node:
        return expr.node("register", dtype, attr=self)


class Vector:
    """Emits code for one vector's lanes. Each value is computed once."""

    def __init__(
        self, builder: Builder, lanes: Lanes, branching: Mapping[Node, list[Node]] | None = None
    ) -> None:
        """`branching` is what `branches.find` gives."""
        self._builder = builder
        self._lanes = lanes
        self._registers: dict[Node, Register] = {}
        self._branching = branching or {}
        #: The conditions that hold in every lane, within a branch.
        self._known: frozenset[Node] = frozenset()

    def moved_to(self, lanes: Lanes) -> "Vector":
        """A vector for other lanes, which reuses all that this one has computed."""
        moved = Vector(self._builder, lanes, self._branching)
        moved._registers.update(self._registers)
        moved._known = self._known
        return moved

    def give(self, lowered: Node, register: Register) -> None:
        """Take a value that was computed for the whole tile."""
        self._registers[lowered] = register

    def compute(self, values: Sequence[Node]) -> list[Node]:
        """Evaluate now, giving nodes that stand for the results."""
        lowered = map(self._builder.arithmetic.value, values)
        return [self._register(node).node(node.dtype) for node in lowered]

    def assign(self, targets: Sequence[tuple[Buffer, Index, Node]]) -> None:
        """Store values. All are computed first, so a target may be an array that they read."""
        stored = [self._builder.arithmetic.stored(expr.cast(v, b.dtype)) for b, _, v in targets]
        registers = [self._register(node) for node in stored]
        lanes = self._lanes
        for (buffer, offset, _), register in zip(targets, registers, strict=True):
            start, offsets = offset.substitute(lanes.origin), lanes.offsets(offset)
            value = register.spread(lanes.width)
            if lanes.left:
                end, mask = lanes.left - lanes.place, self.tir(self.live())
                memory.store_before(self._builder, buffer, start, offsets, value, end, mask)
            else:
                memory.store(self._builder, buffer, start, offsets, value)

    def tir(self, value: Node) -> Any:
        """The value in every lane, as TIR."""
        return self._register(self._builder.arithmetic.value(value)).spread(self._lanes.width)

    def tir_to_store(self, value: Node) -> Any:
        return self._register(self._builder.arithmetic.stored(value)).spread(self._lanes.width)

    def live(self) -> Node:
        """True in the lanes that are not idle."""
        flags = tuple(int(point is not None) for point in self._lanes.points)
        if all(flags):
            return self._before_end
        return Register(integers(flags, "bool"), len(flags)).node("bool") & self._before_end

    @cached_property
    def _before_end(self) -> Node:
        """True in the lanes of a run-time tail that lie inside the axis."""
        lanes = self._lanes
        if not lanes.left:
            return expr.TRUE
        left = tirx.Cast("int32", tirx.Min(self._builder.index(lanes.left), integer(_INT32_REACH)))
        places = integers(tuple(range(lanes.place, lanes.place + lanes.width)), "int32")
        mask = tirx.LT(places, tirx.Broadcast(left, lanes.width))
        return Register(mask, lanes.width).node("bool")

    @staticmethod
    def compute_interleaved(vectors: Sequence["Vector"], lowered: Sequence[Node]) -> None:
        """Emit each operation for all the vectors before the next, so that latencies overlap."""
        for node in expr.walk(lowered, enter=vectors[0]._needs_operands):
            if node in vectors[0]._branching and node not in vectors[0]._registers:
                Vector.compute_interleaved(vectors, vectors[0]._branching[node])
            if node.op == "random" and node not in vectors[0]._registers:
                Vector._draw(vectors, node)
            if node.op == "narrow":
                Vector._narrow([v for v in vectors if node not in v._registers], node)
            for vector in vectors:
                vector._register(node)

    @staticmethod
    def _draw(vectors: Sequence["Vector"], random: Node) -> None:
        """Evaluate a `random` node for some vectors of one tile, whose operands they have."""
        first, tile = vectors[0], [vector._lanes for vector in vectors]
        seed, stream = (first._registers[arg] for arg in random.args[:2])
        if seed.width == stream.width == 1 and philox.suits(random, tile):
            words = philox.draw(first._builder, seed.tir, stream.tir, random.args[2].index, tile)
            values = [to_float(Register(w, tile[0].width).node("uint32")) for w in words]
        else:
            values = [uniform(*random.args)] * len(vectors)
        for vector, value in zip(vectors, values, strict=True):
            vector._registers[random] = vector._register(value)

    @staticmethod
    def _narrow(vectors: Sequence["Vector"], node: Node) -> None:
        """Evaluate a `narrow` node for those of the vectors whose operand is a whole register."""
        whole = [v for v in vectors if v._registers[node.args[0]].width == bfloat16.LANES]
        if not whole:
            return
        results = bfloat16.narrow(
            whole[0]._builder,
            [vector._registers[node.args[0]].tir for vector in whole],
            lambda: [v.moved_to(v._lanes)._register(node.attr).tir for v in whole],
        )
        for vector, bits in zip(whole, results, strict=True):
            vector._registers[node] = Register(bits, bfloat16.LANES)

    def _needs_operands(self, node: Node) -> bool:
        return node not in self._registers and node not in self._branching

    def _register(self, root: Node) -> Register:
        registers = self._registers
        is_ready = root in registers or all(map(registers.__contains__, root.args))
        for node in [root] if is_ready else expr.walk([root], enter=self._needs_operands):
            if node not in registers:
                registers[node] = self._evaluate(node)
        return registers[root]

    def _evaluate(self, node: Node) -> Register:
        match node.op:
            case "register":
                return node.attr
            case "const":
                return Register(constant(node.attr, node.dtype), 1)
            case "random":
                Vector._draw([self], node)
                return self._registers[node]
            case "narrow" | "widen" if self._registers[node.args[0]].width != bfloat16.LANES:
                return self._register(node.attr)
            case "narrow":
                Vector._narrow([self], node)
                return self._registers[node]
            case "widen":
                value = bfloat16.widen(self._builder, self._registers[node.args[0]].tir)
                width = bfloat16.LANES
            case "rarely":
                return self._rarely(node)
            case "select" if node in self._branching:
                value, width = self._branch(node), self._lanes.width
            case "spread":
                source = self._registers[node.args[0]]
                width = self._lanes.width if source.width == 1 else source.width
                value = source.spread(width)
            case "load":
                value, width = self._load(node)
            case "index":
                index, width = self._index(node.index, _narrowest(node.index))
                value = tirx.Cast(typed("int64", width), index)
            case "nonneg":
                value, width = self._is_nonnegative(node.index)
            case "bitcast" if node.args[0].op == "const":
                # TVM takes a reinterpreted literal 0 for a null pointer.
                literal = self._builder.bind(self._registers[node.args[0]].tir)
                value, width = operation(node, [literal], 1), 1
            case _:
                args = [self._registers[arg] for arg in node.args]
                width = max(arg.width for arg in args)
                value = operation(node, [arg.spread(width) for arg in args], width)
        return Register(self._builder.bind(value), width)

    def _rarely(self, node: Node) -> Register:
        """`args[1]`, but `attr` where `args[0]` holds. That is computed behind a branch."""
        builder, (condition, usual) = self._builder, node.args
        test, width = self._registers[condition], self._registers[usual].width
        result = builder.bind(self._registers[usual].tir)
        with builder.block() as body:
            chosen = self.moved_to(self._lanes)._register(expr.select(condition, node.attr, usual))
            builder.rebind(result, chosen.tir)
        anywhere = test.tir
        if test.width > 1:
            anywhere = intrinsic("any", [anywhere], "bool")
        builder.rarely(anywhere, body[0])
        return Register(result, width)

    def _branch(self, select: Node) -> Any:
        """A select, of which each side is computed only if some lane may take it."""
        builder, width, (condition, then, otherwise) = self._builder, self._lanes.width, select.args
        for shared in self._branching[select]:
            self._register(shared)
        may_hold, may_fail, is_uniform = branches.outcomes(condition, self._lanes)

        def side(value: Node, needed: Node, known: Node) -> Any:
            result = builder.bind(Register(constant(0, value.dtype), 1).spread(width))
            if needed is not expr.FALSE:
                inside = self.moved_to(self._lanes)
                inside._known |= set(expr.conjuncts(known) if is_uniform else ())
                with builder.block() as body:
                    builder.rebind(result, inside._register(value).spread(width))
                builder.emit(tirx.IfThenElse(scalars(builder).tir(needed), body[0], None))
            return result

        sides = side(then, may_hold, condition), side(otherwise, may_fail, ~condition)
        if is_uniform:
            return tirx.Select(scalars(builder).tir(may_hold), *sides)
        return tirx.Select(self._register(condition).spread(width), *sides)

    def _is_nonnegative(self, index: Index) -> tuple[Any, int]:
        lanes, dtype = self._lanes, _narrowest(index)
        offsets = (
            [offset or 0 for offset in lanes.offsets(index)] if _is_regular(lanes, index) else []
        )
        if not are_constant(*index.bounds) and 0 < max(map(abs, offsets), default=0) < _INT32_REACH:
            # Far from 0 all lanes have the first one's sign, so it can be clamped into 32 bits.
            start, dtype = self._builder.index(index.substitute(lanes.origin)), "int32"
            start = tirx.Max(tirx.Min(start, integer(_INT32_REACH)), integer(-_INT32_REACH))
            first, width = tirx.Broadcast(tirx.Cast(dtype, start), lanes.width), lanes.width
            value = tirx.Add(first, integers(tuple(offsets), dtype))
        else:
            value, width = self._index(index, dtype)
        return tirx.GE(value, Register(integer(0, dtype), 1).spread(width)), width

    def _index(self, index: Index, dtype: str) -> tuple[Any, int]:
        lanes, size = self._lanes, self._builder.size
        if not index.axes.intersection(lanes.axes) or lanes.width == 1:
            return tirx.Cast(dtype, self._builder.index(index.substitute(lanes.origin))), 1
        quotients = [(a, c) for a, c in index.terms if isinstance(a, Quotient)]
        quotients = quotients if lanes.divides(index) else []
        linear = index - Index(tuple(quotients))
        start = tirx.Cast(dtype, self._builder.index(linear.substitute(lanes.origin)))
        offsets = [size(0 if offset is None else offset, dtype) for offset in lanes.offsets(linear)]
        total = tirx.Add(tirx.Broadcast(start, lanes.width), shuffle(offsets, range(lanes.width)))
        for (dividend, divisor), coefficient in quotients:
            value, width = self._index(dividend, dtype)
            quotient = Register(floor_divide(value, dividend, divisor, width, size), width)
            factor = tirx.Broadcast(size(coefficient, dtype), lanes.width)
            total = tirx.Add(total, tirx.Mul(quotient.spread(lanes.width), factor))
        return total, lanes.width

    def _load(self, node: Node) -> tuple[Any, int]:
        mask, shift = node.args
        lanes, unknown = self._lanes, expr.TRUE
        for condition in (part for part in expr.conjuncts(mask) if part not in self._known):
            start = condition.index.substitute(lanes.origin)
            if (
                condition.op == "nonneg"
                and start.is_constant
                and _is_regular(lanes, condition.index)
            ):
                offsets = lanes.offsets(condition.index)
                lanes = lanes.only([start.constant + (offset or 0) >= 0 for offset in offsets])
            else:
                unknown &= condition
        if all(point is None for point in lanes.points):
            return constant(0, node.dtype), 1

        is_row = shift is not NO_SHIFT and self._is_shifted_row(node, lanes)
        if (shift is NO_SHIFT or is_row) and not lanes.divides(node.index):
            start, offsets = node.index.substitute(lanes.origin), lanes.offsets(node.index)
            if is_row:
                start += self._as_index(shift)
            if lanes.axes[0] in node.axes:
                unknown &= self._before_end
            if unknown is expr.TRUE:
                return memory.load(self._builder, node.attr, start, offsets)
            if memory.is_consecutive(offsets):
                loaded = self._masked_load(node.attr, start, offsets, unknown, lanes, is_row)
                return loaded, lanes.width
            if (span := memory.span(offsets)) and len(span) > 1:
                return self._shuffled_load(node.attr, start, offsets, span), lanes.width
        # The general case: each lane has an address of its own, clamped in case it is masked.
        at = expr.index_value(node.index) + shift
        last = expr.index_value(Index((), node.attr.size - 1))
        address = self._register(expr.select(at > 0, expr.select(at < last, at, last), 0))
        return tirx.BufferLoad(self._builder.buffers[node.attr], [address.tir]), address.width

    def _shuffled_load(
        self, buffer: Buffer, start: Index, offsets: memory.Offsets, span: range
    ) -> Any:
        """Near lanes under a mask. A masked lane may hold anything, so only the bounds matter."""
        axis = self._builder.new_axis(len(span))
        points = (*((i,) for i in range(len(span))), *[None] * (-len(span) % len(offsets)))
        at = start + span.start + Index.of(axis)
        inside = expr.nonneg(at) & ~expr.nonneg(at - buffer.size)
        load = expr.node("load", storage_dtype(buffer.dtype), (inside, NO_SHIFT), buffer, at)
        whole = Vector(self._builder, Lanes({axis: Index()}, (axis,), points))._register(load)
        return shuffle(
            [whole.spread(len(points))], [span.index(o) if o is not None else 0 for o in offsets]
        )

    def _is_shifted_row(self, load: Node, lanes: Lanes) -> bool:
        """Whether the lanes are neighbours that one shift moves, as in `table[ids[i], j]`."""
        is_uniform = self._registers[load.args[1]].width == 1
        return is_uniform and memory.is_consecutive(lanes.offsets(load.index))

    def _as_index(self, shift: Node) -> Index:
        reach, builder = integer(_SHIFT_REACH), self._builder
        near = tirx.Max(tirx.Min(self._registers[shift].tir, reach), integer(-_SHIFT_REACH))
        lifted = builder.define(builder.new_axis(2 * _SHIFT_REACH + 1), tirx.Add(near, reach))
        return lifted - _SHIFT_REACH

    def _masked_load(
        self,
        buffer: Buffer,
        start: Index,
        offsets: memory.Offsets,
        mask: Node,
        lanes: Lanes,
        is_shifted: bool,
    ) -> Any:
        """A masked load. Where masks are emulated, a vector wholly inside takes a plain load."""
        live = self._register(mask).spread(lanes.width)
        masked, _ = memory.load(self._builder, buffer, start, offsets, live)
        if memory.can_mask(self._builder, buffer):
            return masked
        if lanes.left or is_shifted:
            # Only the array's last row has no elements after it to read in vain.
            used = [start + offset for offset in offsets if offset is not None]
            inside = expr.nonneg(used[0]) & ~expr.nonneg(used[-1] - buffer.size)
        else:
            inside = _holds_in_every_lane(mask, lanes)
        if inside is expr.FALSE:
            return masked
        plain = Register(*memory.load(self._builder, buffer, start, offsets)).spread(lanes.width)
        condition = scalars(self._builder).tir(inside)
        return tirx.if_then_else(condition, plain, masked)


def _is_regular(lanes: Lanes, index: Index) -> bool:
    """Whether each lane's value is the first one's plus a known number."""
    return not lanes.divides(index) and are_constant(*map(index.coefficient, lanes.axes))


def _holds_in_every_lane(mask: Node, lanes: Lanes) -> Node:
    """A scalar condition that implies the mask."""
    everywhere = expr.TRUE
    for condition in expr.conjuncts(mask):
        if condition.op != "nonneg" or not _is_regular(lanes, condition.index):
            return expr.FALSE
        least = min(offset for offset in lanes.offsets(condition.index) if offset is not None)
        everywhere &= expr.nonneg(condition.index.substitute(lanes.origin) + least)
    return everywhere


def _narrowest(index: Index) -> str:
    """An index's dtype: int32, whose vectors are half the size, if every partial sum fits."""
    sums = [index, *(quotient.dividend for quotient in index.quotients())]
    divisors = [quotient.divisor for quotient in index.quotients()]
    parts = [Index((term,)) for s in sums for term in s.terms] + [
        Index((), s.constant) for s in sums
    ]
    if not are_constant(*(b for part in parts for b in part.bounds), *divisors):
        return "int64"
    reach = sum(max(map(abs, part.bounds)) for part in parts)
    return "int32" if reach < _INT32_REACH else "int64"


def scalars(builder: Builder) -> Vector:
    """A vector of one lane, which also computes on registers of any width."""
    return Vector(builder, consecutive(1)[0])


def read(builder: Builder, buffers: Sequence[Buffer], start: Index, width: int) -> list[Node]:
    """Load neighbouring elements from each buffer."""
    lanes, lane = consecutive(width)
    return Vector(builder, lanes).compute([expr.load(buffer, start + lane) for buffer in buffers])


def write(
    builder: Builder, buffers: Sequence[Buffer], start: Index, values: Sequence[Node], width: int
) -> None:
    """Store neighbouring elements in each buffer."""
    lanes, lane = consecutive(width)
    Vector(builder, lanes).assign(
        [(b, start + lane, v) for b, v in zip(buffers, values, strict=True)]
    )


def pick(sources: Sequence[Node], width: int, picks: Sequence[int]) -> Node:
    """Lanes chosen from computed vectors of the given width, numbered as if laid end to end."""
    vectors = [source.attr.spread(width) for source in sources]
    return Register(shuffle(vectors, picks), len(picks)).node(sources[0].dtype)
