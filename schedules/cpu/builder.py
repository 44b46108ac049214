"""Builds a CPU function's TIR. Loop variables are axes, so addresses stay exact `Index`es."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from tvm import ir, tirx

from te_ops._ir.expr import Buffer
from te_ops._ir.index import Axis, Index
from te_ops.schedules.arithmetic import Arithmetic, storage_dtype
from te_ops.schedules.builder import floor_divide, integer, pointer, sequence
from te_ops.schedules.cpu.machine import Machine
from te_ops.schedules.cpu.masks import MaskArithmetic

# Clear of the positions of a nest's own axes.
_FIRST_LOOP = 1000


class Builder:
    """Collects the body of one function."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.arithmetic = Arithmetic() if machine.masks else MaskArithmetic()
        self.buffers: dict[Buffer, Any] = {}
        #: Further functions that the body calls, by name.
        self.callees: dict[str, Any] = {}
        #: What those calls returned, and why each was made.
        self.statuses: list[tuple[Any, str]] = []
        #: The LLVM modules that define functions which the body calls.
        self.imports: set[str] = set()
        self._variables: dict[Axis, Any] = {}
        self._positions = itertools.count(_FIRST_LOOP)
        self._blocks: list[list[Any]] = [[]]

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

    def call(self, function: Any, pointers: Iterable[Any]) -> Any:
        """Call a further function, which takes the addresses as integers. Returns its status."""
        name = f"te_ops_stage{len(self.callees)}"
        self.callees[name] = function
        addresses = (ir.Call("tirx.reinterpret", [p], ret_ty="int64") for p in pointers)
        return self.bind(tirx.call_extern("int32", name, *addresses))

    def declare(self, buffer: Buffer, address: Any, name: str) -> None:
        """Place a buffer at an address, which is aligned only to its element."""
        dtype = storage_dtype(buffer.dtype)
        self.buffers[buffer] = tirx.decl_buffer(
            [integer(buffer.size)], dtype, name, data_alignment=buffer.itemsize, layout=None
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

    def index(self, index: Index) -> Any:
        result = integer(index.constant)
        for atom, coefficient in index.terms:
            if isinstance(atom, Axis):
                value = self._variables[atom]
            else:
                value = floor_divide(self.index(atom.dividend), atom.dividend, atom.divisor)
            result = tirx.Add(result, tirx.Mul(value, integer(coefficient)))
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
        axis = axis or Axis(next(self._positions), extent)
        stop = integer(extent)
        if limit is not None and limit.bounds[0] < extent:
            stop = tirx.Min(stop, self.index(limit))
        elif extent == 1:
            yield Index()
            return
        variable = self._variables[axis] = tirx.Var("i", "int64")
        with self.block() as body:
            yield Index.of(axis)
        kind = tirx.ForKind.PARALLEL if parallel else tirx.ForKind.SERIAL
        self.emit(tirx.For(variable, integer(0), stop, kind, body[0]))

    @contextmanager
    def when(self, index: Index) -> Iterator[None]:
        """Run the body only if the index is at least 0."""
        with self.block() as body:
            yield
        if index.bounds[0] >= 0:
            self.emit(body[0])
        else:
            self.emit(tirx.IfThenElse(tirx.GE(self.index(index), integer(0)), body[0], None))


@cache
def _slot_type(dtype: str) -> Any:
    return tirx.decl_buffer([integer(1)], dtype, scope="local", layout=None).ty
