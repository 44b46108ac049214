"""Builds a CPU function's TIR. Loop variables are axes, so addresses stay exact `Index`es."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, reduce
from pathlib import Path
from typing import Any

from tvm import ir, tirx

from te_ops._dtypes import storage_dtype
from te_ops._ir.expr import Buffer
from te_ops._ir.index import Axis, Index
from te_ops._symbolic.size import Count, Max, Monomial, Size, are_constant, is_nonnegative
from te_ops.schedules.arithmetic import Arithmetic
from te_ops.schedules.builder import as_integer, digits, floor_divide, integer, pointer, sequence
from te_ops.schedules.cpu.bfloat16 import Bfloat16Arithmetic
from te_ops.schedules.cpu.machine import PARALLEL_BYTES, Machine
from te_ops.schedules.cpu.masks import ArmArithmetic, MaskArithmetic

# Clear of the positions of a nest's own axes.
_FIRST_LOOP = 1000
# Loops over a tile's accumulators must be unrolled, for those to stay in registers.
_MAX_UNROLLED = 12
_LOOPS = Path(__file__).with_name("loops.ll").read_text()


class Builder:
    """Collects the body of one function."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.arithmetic = _arithmetic_for(machine)
        self.buffers: dict[Buffer, Any] = {}
        #: The (output, input) pairs that a call may pass as one array.
        self.in_place: Sequence[tuple[Buffer, Buffer]] = ()
        #: Further functions that the body calls, by name.
        self.callees: dict[str, Any] = {}
        #: What those calls returned, and why each was made.
        self.statuses: list[tuple[Any, str]] = []
        #: The LLVM modules that define functions which the body calls.
        self.imports: set[str] = set()
        self._variables: dict[Axis, Any] = {}
        self._positions = itertools.count(_FIRST_LOOP)
        self._blocks: list[list[Any]] = [[]]
        #: The variables that hold the terms of sizes, and the block in which new ones are set.
        self._products: dict[Monomial, Any] = {}
        self._prologue = self._blocks[0]

    def body(self) -> Any:
        body = sequence(self._blocks[0])
        for module in sorted(self.imports):
            body = tirx.AttrStmt(integer(0), "pragma_import_llvm", ir.StringImm(module), body)
        return body

    def emit(self, statement: Any) -> None:
        self._blocks[-1].append(statement)

    def bind(self, value: Any) -> Any:
        """Evaluate a value here, once, and return an expression that reads it.

        The value goes through a stack slot, which LLVM removes. A `tirx.Bind` would feed it to
        TVM's analyser, which is slow on long chains and fails on vectors of booleans.
        """
        dtype = str(value.ty.dtype)
        if dtype.startswith("bool"):
            # TVM stores such a vector in one format and loads it in another.
            as_bytes = self.bind(tirx.Cast(dtype.replace("bool", "uint8"), value))
            return tirx.Cast(dtype, as_bytes)
        slot = tirx.Var("v", _slot_type(dtype))
        self.emit(tirx.AllocBuffer(slot))
        self.emit(tirx.BufferStore(slot, value, [integer(0)]))
        return tirx.BufferLoad(slot, [integer(0)])

    def rebind(self, bound: Any, value: Any) -> None:
        """Give a number that `bind` returned another value, from here on."""
        self.emit(tirx.BufferStore(bound.source, value, [integer(0)]))

    def call(self, function: Any, pointers: Iterable[Any]) -> Any:
        """Call a further function, which takes the addresses as integers. Returns its status."""
        name = f"te_ops_stage{len(self.callees)}"
        self.callees[name] = function
        return self.bind(tirx.call_extern("int32", name, *map(as_integer, pointers)))

    def declare(self, buffer: Buffer, address: Any, name: str) -> None:
        """Place a buffer at an address, which is aligned only to its element."""
        dtype = storage_dtype(buffer.dtype)
        self.buffers[buffer] = tirx.decl_buffer(
            [self.size(buffer.size)], dtype, name, data_alignment=buffer.itemsize, layout=None
        )
        self.emit(tirx.DeclBuffer(self.buffers[buffer], data=pointer(address, dtype)))

    def local(self, dtype: str, size: int) -> Buffer:
        """An array on the stack. LLVM keeps it in registers if it is indexed only by constants."""
        buffer = Buffer(dtype, size)
        self.buffers[buffer] = tirx.decl_buffer(
            [integer(size)], storage_dtype(dtype), "local", scope="local", layout=None
        )
        self.emit(tirx.AllocBuffer(self.buffers[buffer]))
        return buffer

    def address(self, buffer: Buffer, offset: Index) -> Any:
        return tirx.address_of(tirx.BufferLoad(self.buffers[buffer], [self.index(offset)]))

    def size(self, size: int, dtype: str = "int64") -> Any:
        """What depends on run-time extents is computed once, ahead of all loops."""
        if not isinstance(size, Size):
            return integer(size, dtype)
        terms = (
            tirx.Mul(self._product(monomial), integer(factor)) if monomial else integer(factor)
            for monomial, factor in size.terms
        )
        total = reduce(tirx.Add, terms)
        return total if dtype == "int64" else tirx.Cast(dtype, total)

    def set_extent(self, extent: Size, value: Any) -> None:
        """Give a run-time extent its value."""
        ((monomial, _),) = extent.terms
        self._set(monomial, value)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """A place to set a varying count. What follows from it is computed here too."""
        outer = self._products, self._prologue
        self._products, self._prologue = dict(self._products), self._blocks[-1]
        yield
        self._products, self._prologue = outer

    def _product(self, monomial: Monomial) -> Any:
        if monomial not in self._products:
            factors = (self._product((atom,)) for atom in monomial)
            is_atom = len(monomial) == 1
            self._set(monomial, self._atom(*monomial) if is_atom else reduce(tirx.Mul, factors))
        return self._products[monomial]

    def _atom(self, atom: Any) -> Any:
        assert not getattr(atom, "name", ""), f"{atom} has no value here"
        left, right = self.size(atom.left), self.size(atom.right)
        if isinstance(atom, Count):
            left = tirx.Max(left, integer(1))
            return tirx.Min(left, right) if atom.right != 0 else left
        if isinstance(atom, Max):
            return tirx.Max(left, right)
        if isinstance(atom.right, int) and atom.right.bit_count() == 1:
            return tirx.RShift(left, integer(atom.right.bit_length() - 1))
        # TIR's division rounds towards zero, but the complement of a negative number is not one.
        sign = tirx.RShift(left, integer(63))
        return tirx.BitwiseXor(tirx.Div(tirx.BitwiseXor(left, sign), right), sign)

    def _set(self, monomial: Monomial, value: Any) -> None:
        # A parallel loop's closure would take a slot by its address, and a variable by its value.
        self._products[monomial] = tirx.Var("n", "int64")
        self._blocks.append(self._prologue)
        self.emit(tirx.Bind(self._products[monomial], self.bind(value)))
        self._blocks.pop()

    def define(self, axis: Axis, value: Any) -> Index:
        """Let an axis that no loop counts have this value."""
        self._variables[axis] = self.bind(value)
        return Index.of(axis)

    def new_axis(self, extent: int) -> Axis:
        return Axis(next(self._positions), extent)

    def index(self, index: Index) -> Any:
        result = self.size(index.constant)
        for atom, coefficient in index.terms:
            if isinstance(atom, Axis):
                value = self._variables[atom]
            else:
                value = floor_divide(self.index(atom.dividend), *atom, size=self.size)
            result = tirx.Add(result, tirx.Mul(value, self.size(coefficient)))
        return result

    @contextmanager
    def block(self) -> Iterator[list[Any]]:
        """Collect statements aside. On exit the list holds them as one statement."""
        statements: list[Any] = []
        self._blocks.append(statements)
        yield statements
        statements[:] = [sequence(self._blocks.pop())]

    @contextmanager
    def loop(
        self,
        extent: int,
        *,
        limit: Index | None = None,
        parallel: bool = False,
        axis: Axis | None = None,
    ) -> Iterator[Index]:
        """Count from 0 to `extent`, or to `limit` if that is lower."""
        axis = axis or self.new_axis(extent)
        stop = self.size(extent)
        if limit is not None and not is_nonnegative(limit.bounds[0] - extent):
            stop = tirx.Min(stop, self.index(limit))
        elif extent == 1:
            yield Index()
            return
        variable = self._variables[axis] = tirx.Var("i", "int64")
        has_run_time_extents = bool(self._products)
        is_short = isinstance(stop, tirx.IntImm) and extent <= _MAX_UNROLLED
        with self.block() as body:
            if has_run_time_extents and not is_short:
                self._tell_llvm("keep_rolled")
            yield Index.of(axis)
        kind = tirx.ForKind.PARALLEL if parallel else tirx.ForKind.SERIAL
        self.emit(tirx.For(variable, integer(0), stop, kind, body[0]))

    @contextmanager
    def walk(self, first: Index, count: int, extents: Sequence[int]) -> Iterator[list[Index]]:
        """Loop over up to `count` positions in a grid, from the one numbered `first`."""
        limit = Index((), math.prod(extents)) - first
        moving = [i for i, extent in enumerate(extents) if extent != 1]
        if count == 1 or are_constant(*(extents[i] for i in moving[1:])):
            with self.loop(count, limit=limit) as step:
                yield digits(first + step, extents)
            return
        # A carry costs less than a division by a run-time extent.
        position = digits(first, extents)
        counters = {i: self.bind(self.index(position[i])) for i in moving}
        with self.loop(count, limit=limit):
            for i in moving:
                position[i] = self.define(self.new_axis(extents[i]), counters[i])
            yield position
            carry = integer(1)
            for i in reversed(moving):
                value = self.bind(tirx.Add(counters[i], carry))
                wraps = tirx.EQ(value, self.size(extents[i]))
                value, carry = tirx.Select(wraps, integer(0), value), tirx.Cast("int64", wraps)
                self.rebind(counters[i], value)

    @contextmanager
    def tasks(self, count: int, work: int, *, parallel: bool = True) -> Iterator[Index]:
        """A loop that threads share, except in a call where its `work`, in bytes, is small."""
        if parallel and isinstance(work, Size) and count != 1:
            is_small = tirx.LT(self.size(work), integer(PARALLEL_BYTES))
            if isinstance(count, Size):
                is_small = tirx.Or(is_small, tirx.EQ(self.size(count), integer(1)))
            self._tell_llvm("announce_loop", tirx.Cast("int8", is_small))
        with self.loop(count, parallel=parallel) as task:
            yield task

    def rarely(self, condition: Any, statement: Any) -> None:
        """Run a statement if a condition holds. TVM tells LLVM to expect a branch's first side."""
        self.emit(tirx.IfThenElse(tirx.Not(condition), sequence([]), statement))

    def _tell_llvm(self, name: str, *arguments: Any) -> None:
        self.imports.add(_LOOPS)
        self.emit(tirx.Evaluate(tirx.call_extern("void", f"te_ops_{name}", *arguments)))

    @contextmanager
    def when(self, index: Index) -> Iterator[None]:
        """Run the body only if the index is at least 0."""
        with self.block() as body:
            yield
        if is_nonnegative(index.bounds[0]):
            self.emit(body[0])
        else:
            self.emit(tirx.IfThenElse(tirx.GE(self.index(index), integer(0)), body[0], None))


def _arithmetic_for(machine: Machine) -> Arithmetic:
    if not machine.masks:
        return ArmArithmetic() if machine.is_arm else MaskArithmetic()
    return Bfloat16Arithmetic() if machine.bfloat16 else Arithmetic()


@cache
def _slot_type(dtype: str) -> Any:
    return tirx.decl_buffer([integer(1)], dtype, scope="local", layout=None).ty
