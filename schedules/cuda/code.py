"""Writes a kernel's statements, and the integer arithmetic of its addresses."""

import itertools
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tvm import ir, tirx

from te_ops._errors import Unsupported
from te_ops._ir.index import Axis, Index, Quotient
from te_ops.schedules.builder import integer, sequence
from te_ops.schedules.cuda.scalars import convert

# Clear of the positions of a nest's own axes.
_FIRST_AXIS = 1000
_ROLLED = {"disable_unroll": True}


class KernelBody:
    """The body of one kernel. Its thread, block and loop numbers are axes of an `Index`."""

    def __init__(self) -> None:
        #: The blocks in the grid, and the threads in each.
        self.grid = self.threads = 0
        #: This thread's number in its block.
        self.number = Index()
        #: The values that have been computed, in this C scope or one around it.
        self.known: ChainMap[Any, Any] = ChainMap()
        self._positions = itertools.count(_FIRST_AXIS)
        self._scopes: list[list[Any]] = [[]]

    def body(self) -> Any:
        return sequence(self._scopes[0])

    def emit(self, statement: Any) -> None:
        self._scopes[-1].append(statement)

    def bind(self, value: Any, name: str = "v") -> Any:
        """Evaluate once, here."""
        variable = tirx.Var(name, value.ty)
        self.emit(tirx.Bind(variable, value))
        return variable

    @contextmanager
    def scope(self, wrap: Callable[[Any], Any]) -> Iterator[None]:
        """Collect statements, and emit what `wrap` makes of them."""
        self._scopes.append([])
        self.known = self.known.new_child()
        yield
        self.known = self.known.parents
        self.emit(wrap(sequence(self._scopes.pop())))

    @contextmanager
    def blocks(self, count: int, threads: int) -> Iterator[Index]:
        """Give each of `count` tasks to a block. Nested in another such call, it is a loop."""
        if self.grid:
            assert threads == self.threads
            with self.loop(count) as task:
                yield task
            return
        self.grid, self.threads = count, threads
        with self._launch("blockIdx.x", count) as task, self._launch("threadIdx.x", threads) as n:
            self.number = n
            self.emit(tirx.Evaluate(tirx.call_extern("void", "await_earlier_launches")))
            yield task

    @contextmanager
    def _launch(self, tag: str, extent: int) -> Iterator[Index]:
        if extent >= 2**31:
            raise Unsupported(f"its arrays are too large to allocate or launch: {extent} blocks")
        axis, variable = self.axis(extent), tirx.Var(tag, "int32")
        binding = tirx.IterVar(ir.Range(0, extent), variable, tirx.IterVar.ThreadIndex, tag)
        size = integer(extent, "int32")
        with self.scope(lambda body: tirx.AttrStmt(binding, "thread_extent", size, body)):
            self.known[axis] = variable
            yield Index.of(axis)

    @contextmanager
    def loop(self, over: Axis | int) -> Iterator[Index]:
        """A loop that the compiler must not unroll: the rules do their own unrolling."""
        axis = over if isinstance(over, Axis) else self.axis(over)
        if axis.extent == 1:
            yield Index()
            return
        dtype = index_dtype(Index((), axis.extent))
        i, start, stop = tirx.Var("i", dtype), integer(0, dtype), integer(axis.extent, dtype)
        serial = tirx.ForKind.SERIAL
        with self.scope(lambda body: tirx.For(i, start, stop, serial, body, annotations=_ROLLED)):
            self.known[axis] = i
            yield Index.of(axis)

    def axis(self, extent: int) -> Axis:
        return Axis(next(self._positions), extent)

    def define(self, axis: Axis, value: Index) -> Index:
        """Give the axis a value, which the caller knows to be in its range."""
        if axis.extent > 1:
            dtype = index_dtype(Index.of(axis))
            self.known[axis] = self.bind(convert(self.index(value), dtype), "i")
        return Index.of(axis)

    def divide(self, number: Index, divisor: int) -> tuple[Index, Index]:
        """Quotient and remainder, as new axes so that their bounds stay known."""
        quotient, remainder = number // divisor, number % divisor
        if not any(remainder.quotients()):
            return quotient, remainder
        quotient = self.define(self.axis(quotient.bounds[1] + 1), quotient)
        return quotient, self.define(self.axis(divisor), number - quotient * divisor)

    def index(self, index: Index) -> Any:
        dtype = index_dtype(index)
        if not index.terms:
            return integer(index.constant, dtype)
        if (index.terms, dtype) not in self.known:
            total = None
            for atom, coefficient in index.terms:
                term = self.known[atom] if isinstance(atom, Axis) else self._quotient(atom)
                term = convert(term, dtype)
                if coefficient != 1:
                    term = tirx.Mul(term, integer(coefficient, dtype))
                total = term if total is None else tirx.Add(total, term)
            self.known[index.terms, dtype] = self.bind(total, "i") if index.terms[1:] else total
        total = self.known[index.terms, dtype]
        return tirx.Add(total, integer(index.constant, dtype)) if index.constant else total

    def _quotient(self, quotient: Quotient) -> Any:
        """Floor division, as a cheaper unsigned division of a dividend shifted above zero."""
        if quotient not in self.known:
            dividend, divisor = quotient
            lift = max(0, -(dividend.bounds[0] // divisor))
            lifted = dividend + lift * divisor
            dtype = max(index_dtype(lifted), index_dtype(Index((), divisor)))
            value = tirx.Div(
                tirx.Cast(f"u{dtype}", self.index(lifted)), integer(divisor, f"u{dtype}")
            )
            value = tirx.Cast(dtype, value)
            self.known[quotient] = self.bind(
                tirx.Sub(value, integer(lift, dtype)) if lift else value, "i"
            )
        return self.known[quotient]


def index_dtype(index: Index) -> str:
    """32 bits wherever every partial sum fits."""
    reach = sum(abs(c) * max(1, *map(abs, Index(((atom, 1),)).bounds)) for atom, c in index.terms)
    return "int32" if reach + abs(index.constant) < 2**31 else "int64"
