"""Writes a kernel's statements, and the integer arithmetic of its addresses."""

import itertools
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tvm import ir, tirx

from te_ops._errors import Unsupported
from te_ops._ir.index import Axis, Index, Quotient
from te_ops._symbolic.size import are_constant, floor_divide, maximum
from te_ops.schedules.builder import integer, sequence
from te_ops.schedules.cuda.index_width import IndexWidth, is_fixed
from te_ops.schedules.cuda.scalars import convert
from te_ops.schedules.cuda.sizes import ceil_div, split_constant

# Clear of the positions of a nest's own axes.
_FIRST_AXIS = 1000
#: CUDA's limit on a grid's first dimension.
MAX_BLOCKS = 2**31 - 1
_ROLLED = {"disable_unroll": True}


class KernelBody:
    """The body of one kernel. Its thread, block and loop numbers are axes of an `Index`."""

    def __init__(self, width: IndexWidth | None = None) -> None:
        #: The blocks along each dimension of the grid, and the threads in each block.
        self.grid: tuple[int, ...] = ()
        self.threads = 0
        #: The kernel's last parameters: the run-time sizes that it uses, which the host works out.
        self.sizes: dict[int, Any] = {}
        self._width = width or IndexWidth()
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
        self.threads = threads
        with self._grid(count) as task, self._launch("threadIdx.x", threads) as n:
            self.number = n
            self.emit(tirx.Evaluate(tirx.call_extern("void", "await_earlier_launches")))
            yield task

    @contextmanager
    def _grid(self, count: int) -> Iterator[Index]:
        """A run-time count that may pass CUDA's limit is spread over a second dimension."""
        if self._width.fits(count):
            self.grid = count, 1, 1
            with self._launch("blockIdx.x", count) as task:
                yield task
            return
        if are_constant(count):
            raise Unsupported(f"its arrays are too large to allocate or launch: {count} blocks")
        rows = ceil_div(count, MAX_BLOCKS)
        columns = ceil_div(count, rows)
        self.grid = columns, rows, 1
        with self._launch("blockIdx.y", rows) as row, self._launch("blockIdx.x", columns) as column:
            number = row * columns + column
            exists = tirx.LT(self.index(number, "int64"), self.size(count, "int64"))
            with self.scope(lambda body: tirx.IfThenElse(exists, body, None)):
                yield self.define(self.axis(count), number)

    @contextmanager
    def _launch(self, tag: str, extent: int) -> Iterator[Index]:
        axis, variable = self.axis(extent), tirx.Var(tag, "int32")
        size = self.size(extent, "int32")
        binding = tirx.IterVar(ir.Range(0, size), variable, tirx.IterVar.ThreadIndex, tag)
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
        dtype = "int32" if self._width.fits(axis.extent) else "int64"
        i, start, stop = tirx.Var("i", dtype), integer(0, dtype), self.size(axis.extent, dtype)
        serial = tirx.ForKind.SERIAL
        with self.scope(lambda body: tirx.For(i, start, stop, serial, body, annotations=_ROLLED)):
            self.known[axis] = i
            yield Index.of(axis)

    def axis(self, extent: int) -> Axis:
        return Axis(next(self._positions), extent)

    def define(self, axis: Axis, value: Index) -> Index:
        """Give the axis a value, which the caller knows to be in its range."""
        if axis.extent not in (0, 1):
            dtype = self._width.dtype(Index.of(axis))
            self.known[axis] = self.bind(convert(self.index_below(value, axis.extent), dtype), "i")
        return Index.of(axis)

    def divide(self, number: Index, divisor: int) -> tuple[Index, Index]:
        """Quotient and remainder, as new axes so that their bounds stay known."""
        quotient, remainder = number // divisor, number % divisor
        if not any(remainder.quotients()):
            return quotient, remainder
        quotient = self.define(self.axis(quotient.bounds[1] + 1), quotient)
        return quotient, self.define(self.axis(divisor), number - quotient * divisor)

    def size(self, size: int, dtype: str) -> Any:
        """In an unsigned dtype, it is taken modulo 2³²."""
        if are_constant(size):
            return integer(size % 2**32 if dtype == "uint32" else size, dtype)
        if size not in self.sizes:
            self.sizes[size] = tirx.Var(f"size{len(self.sizes)}", "int64")
        return convert(self.sizes[size], dtype)

    def index_below(self, index: Index, limit: int) -> Any:
        """An index that is used only where it lies in `range(limit)`, whatever its bounds."""
        is_narrow = not is_fixed(index) and self._width.is_narrow(index, limit)
        return self.index(index, "int32" if is_narrow else None)

    def index(self, index: Index, dtype: str | None = None) -> Any:
        dtype = dtype or self._width.dtype(index)
        varying, constant = split_constant(index.constant)
        if not index.terms:
            return self.size(index.constant, dtype)
        base = Index(index.terms, varying)
        if (base, dtype) not in self.known:
            # Signed overflow is undefined, and a term may overflow where the sum does not.
            working = "uint32" if dtype == "int32" and not is_fixed(index) else dtype
            total = self._sum(Index(index.terms), working)
            if varying != 0:
                total = self.bind(convert(tirx.Add(total, self.size(varying, working)), dtype), "i")
            self.known[base, dtype] = convert(total, dtype)
        total = self.known[base, dtype]
        return tirx.Add(total, integer(constant, dtype)) if constant else total

    def _sum(self, index: Index, dtype: str) -> Any:
        """An index with no constant, which those that differ only in theirs share."""
        if (index, dtype) in self.known:
            return self.known[index, dtype]
        total = None
        for atom, coefficient in index.terms:
            term = self.known[atom] if isinstance(atom, Axis) else self._quotient(atom)
            term = convert(term, dtype)
            if coefficient != 1:
                term = tirx.Mul(term, self.size(coefficient, dtype))
            total = term if total is None else tirx.Add(total, term)
        self.known[index, dtype] = self.bind(total, "i") if index.terms[1:] else total
        return self.known[index, dtype]

    def _quotient(self, quotient: Quotient) -> Any:
        """Floor division, as a cheaper unsigned division of a dividend shifted above zero."""
        if quotient not in self.known:
            dividend, divisor = quotient
            lift = maximum(0, -floor_divide(dividend.bounds[0], divisor))
            lifted = dividend + lift * divisor
            dtype = max(map(self._width.dtype, (lifted, Index((), divisor), Index((), lift))))
            value = self._divided(tirx.Cast(f"u{dtype}", self.index(lifted)), divisor)
            value = tirx.Cast(dtype, value)
            self.known[quotient] = self.bind(
                value if lift == 0 else tirx.Sub(value, self.size(lift, dtype)), "i"
            )
        return self.known[quotient]

    def _divided(self, value: Any, divisor: int) -> Any:
        """A GPU has no integer division, and its compiler avoids one only for a constant."""
        dtype = str(value.ty.dtype)
        if are_constant(divisor) or dtype == "uint64":
            return tirx.Div(value, self.size(divisor, dtype))
        # Below 2³¹, the product with this reciprocal is the quotient or one less.
        reciprocal = tirx.Cast("uint64", self.size(floor_divide(2**32 - 1, divisor), dtype))
        product = tirx.Mul(tirx.Cast("uint64", value), reciprocal)
        low = self.bind(tirx.Cast(dtype, tirx.RShift(product, integer(32, "uint64"))), "i")
        remainder = tirx.Sub(value, tirx.Mul(low, self.size(divisor, dtype)))
        return tirx.Add(low, tirx.Cast(dtype, tirx.GE(remainder, self.size(divisor, dtype))))
