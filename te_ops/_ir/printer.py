"""Prints the IR as pseudo-code with Python's operators. docs/debugging.md explains the notation.

for i0 in range(1024) reduce, i1 in range(64):
    v0 = x[64*i0 + i1]
    t0[i1] += v0 * v0
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from enum import IntEnum, auto
from typing import Any, NamedTuple

import numpy as np

from te_ops._ir import expr
from te_ops._ir.expr import NO_SHIFT, TRUE, Buffer, Node
from te_ops._ir.graph import Graph
from te_ops._ir.index import Axis, Index, Quotient
from te_ops._ir.nest import Extern, Nest, Stage, Write
from te_ops._ir.reducer import Reducer
from te_ops._ir.scan import Scan
from te_ops._ir.scatter import ScatterReduce
from te_ops._spec import is_float
from te_ops._symbolic.size import Size, evaluate, symbols

# A longer operand gets a line of its own, which also keeps printing linear in a deep expression.
_MAX_OPERAND_LENGTH = 56
_UPDATES = {"add": "+=", "mul": "*="}


class _Precedence(IntEnum):
    OR = auto()
    AND = auto()
    NOT = auto()
    COMPARISON = auto()
    BIT_OR = auto()
    BIT_XOR = auto()
    BIT_AND = auto()
    SHIFT = auto()
    SUM = auto()
    PRODUCT = auto()
    UNARY = auto()
    ATOM = auto()


_INFIX = {
    "add": ("+", _Precedence.SUM),
    "sub": ("-", _Precedence.SUM),
    "mul": ("*", _Precedence.PRODUCT),
    "div": ("/", _Precedence.PRODUCT),
    "floordiv": ("//", _Precedence.PRODUCT),
    "floormod": ("%", _Precedence.PRODUCT),
    "shl": ("<<", _Precedence.SHIFT),
    "shr": (">>", _Precedence.SHIFT),
    "and": ("&", _Precedence.BIT_AND),
    "xor": ("^", _Precedence.BIT_XOR),
    "or": ("|", _Precedence.BIT_OR),
    "lt": ("<", _Precedence.COMPARISON),
    "le": ("<=", _Precedence.COMPARISON),
    "eq": ("==", _Precedence.COMPARISON),
    # Only TE has these three.
    "gt": (">", _Precedence.COMPARISON),
    "ge": (">=", _Precedence.COMPARISON),
    "ne": ("!=", _Precedence.COMPARISON),
}
_LOGICAL = {"and": ("and", _Precedence.AND), "or": ("or", _Precedence.OR)}


class _Text(NamedTuple):
    """An expression, and the precedence of its outermost operator."""

    text: str
    precedence: int = _Precedence.ATOM

    def operand(self, precedence: int) -> str:
        return self.text if self.precedence >= precedence else f"({self.text})"


class Printer:
    """Buffers that have no name are called t0, t1 and so on, as they appear."""

    def __init__(self, names: Mapping[Buffer, str] | None = None) -> None:
        self._names: dict[Buffer, str] = {}
        self._taken: set[str] = set()
        self._temporaries = 0
        for buffer, name in (names or {}).items():
            # An output is often called as the input that it updates.
            while name in self._taken:
                name += "'"
            self._names[buffer] = name
            self._taken.add(name)

    def name(self, buffer: Buffer) -> str:
        while buffer not in self._names:
            if (name := f"t{self._temporaries}") not in self._taken:
                self._names[buffer] = name
            self._temporaries += 1
        return self._names[buffer]

    def declaration(self, buffer: Buffer) -> str:
        return f"{self.name(buffer)}: {buffer}"

    def declarations(self, graph: Graph, stages: Sequence[Stage]) -> list[str]:
        """A line for each argument, and for each temporary that the stages write."""
        count = len(graph.inputs)
        lines = [f"input {self.declaration(buffer)}" for buffer in graph.arguments[:count]]
        lines += (f"output {self.declaration(buffer)}" for buffer in graph.arguments[count:])
        arguments = set(graph.arguments)
        for buffer in (b for stage in stages for b in stage.written if b not in arguments):
            fault = graph.faults.get(buffer)
            note = f"  # set if an index is out of bounds in {fault}" if fault else ""
            lines.append(f"temp {self.declaration(buffer)}{note}")
        return lines

    def stage(self, stage: Stage) -> list[str]:
        if isinstance(stage, ScatterReduce):
            return self._scatter(stage)
        if isinstance(stage, Scan):
            note = f"{'reversed ' * stage.reverse}scan along {stage.axis.name}"
            return [f"{loops(stage.nest)} {note}:", *indent(self.writes(stage.nest.writes))]
        if isinstance(stage, Extern):
            return [self._extern(stage)]
        body = self.writes(stage.writes)
        return [f"{loops(stage)}:", *indent(body)] if stage.axes else body

    def writes(self, writes: Sequence[Write]) -> list[str]:
        lines: list[str] = []
        custom: dict[Reducer, str] = {}
        for how in dict.fromkeys(write.reducer for write in writes):
            if how and how.kind == "custom":
                custom[how] = f"custom{len(custom)}"
                lines += self.reducer(how, custom[how])
        bindings, texts = self.expressions([value for write in writes for value in write.values])
        lines += bindings
        remaining = iter(texts)
        for write in writes:
            targets = ", ".join(f"{self.name(b)}[{write.offset}]" for b in write.buffers)
            how = write.reducer
            operator = update(custom.get(how, how.kind)) if how else "="
            lines.append(f"{targets} {operator} {', '.join(next(remaining) for _ in write.values)}")
        return lines

    def reducer(self, how: Reducer, name: str) -> list[str]:
        parameters = ", ".join(f"p{i}" for i in range(2 * len(how.identity)))
        lines, texts = self.expressions([*how.identity, *how.results])
        identity, results = texts[: len(how.identity)], texts[len(how.identity) :]
        head = f"def {name}({parameters}):  # identity {', '.join(identity)}"
        return [head, *indent([*lines, f"return {', '.join(results)}"])]

    def expressions(self, roots: Sequence[Node]) -> tuple[list[str], list[str]]:
        """Lines that bind the shared and the long subexpressions, and the text of each root."""
        nodes = expr.walk(roots)
        operands = Counter(arg for node in nodes for arg in node.args)
        uses = operands + Counter(roots)
        lines: list[str] = []
        texts: dict[Node, _Text] = {}
        for node in nodes:
            text = self._operation(node, [texts[arg] for arg in node.args])
            is_shared = uses[node] > 1 and bool(node.args)
            if is_shared or (node in operands and len(text.text) > _MAX_OPERAND_LENGTH):
                name = f"v{len(lines)}"
                lines.append(f"{name} = {text.text}")
                text = _Text(name)
            texts[node] = text
        return lines, [texts[root].text for root in roots]

    def _operation(self, node: Node, args: Sequence[_Text]) -> _Text:
        listed = ", ".join(arg.text for arg in args)
        match node.op:
            case "const":
                return _constant(node)
            case "param":
                return _Text(f"p{node.attr}")
            case "index":
                return _index(node.index)
            case "nonneg":
                return _Text(_inequality(node.index), _Precedence.COMPARISON)
            case "load":
                return _Text(self._load(node, *args))
            # These two are made only to print a TE graph.
            case "variable":
                return _Text(node.attr)
            case "element":
                return _Text(f"{node.attr}[{listed or '()'}]")
            case "prefix":
                return _Text(f"prefix_{node.attr}({listed})")
            case "cast":
                return _Text(f"{node.dtype}({listed})")
            case "bitcast":
                return _Text(f"bitcast({listed}, {node.dtype})")
            case "not" if node.dtype == "bool":
                return _Text(f"not {args[0].operand(_Precedence.BIT_OR)}", _Precedence.NOT)
            case "not":
                return _Text(f"~{args[0].operand(_Precedence.UNARY)}", _Precedence.UNARY)
            case "div" | "mod" if not is_float(node.dtype):
                return _Text(f"trunc{node.op}({listed})")
        if node.op not in _INFIX:
            return _Text(f"{node.op}({listed})")
        is_logical = node.dtype == "bool" and node.op in _LOGICAL
        symbol, precedence = (_LOGICAL if is_logical else _INFIX)[node.op]
        # Floats do not associate, so a + (b + c) keeps its parentheses. Python chains a < b == c.
        left = args[0].operand(precedence + (precedence == _Precedence.COMPARISON))
        return _Text(
            f"{left} {symbol} {args[1].operand(precedence + (not is_logical))}", precedence
        )

    def _load(self, node: Node, mask: _Text, shift: _Text) -> str:
        place = str(node.index)
        if node.args[1] is not NO_SHIFT:
            place = shift.text if place == "0" else f"{place} + {shift.operand(_Precedence.SUM)}"
        masked = "" if node.args[0] is TRUE else f", mask={mask.text}"
        return f"{self.name(node.attr)}[{place}{masked}]"

    def _scatter(self, stage: ScatterReduce) -> list[str]:
        def total(row: str) -> str:
            batch, column = ([a.name] * (a.extent != 1) for a in (stage.batch, stage.column))
            return f"total[{', '.join([*batch, row, *column])}]"

        def header(*axes: Axis) -> str:
            return loops(Nest(tuple(a for a in axes if a.extent != 1) or axes[1:2], ()))

        terms, (position, value) = self.expressions([stage.position, stage.value])
        terms.append(f"{total(position)} {update(stage.reducer.kind)} {value}")
        read = expr.node("variable", stage.value.dtype, attr=total(stage.row.name))
        results = self.writes([Write(stage.outputs, stage.offset, (stage.finished(read),))])
        return [
            f"{header(stage.batch, stage.term, stage.column)} scatter:",
            *indent(terms),
            f"then {header(stage.batch, stage.row, stage.column)}:",
            *indent(results),
        ]

    def _extern(self, stage: Extern) -> str:
        values = {field.name: getattr(stage, field.name) for field in fields(stage)}
        options = [f"{name}={v!r}" for name, v in values.items() if isinstance(v, int | Size | str)]
        arguments = ", ".join([*map(self.name, stage.inputs), *options])
        return f"{', '.join(map(self.name, stage.outputs))} = {type(stage).__name__}({arguments})"


def to_text(item: Any) -> str:
    """`str` of an Index, Node, Reducer, Write, stage or Graph."""
    if isinstance(item, Index):
        return _index(item).text
    if isinstance(item, Graph):
        names = [f"in{i}" for i in range(len(item.inputs))]
        names += (f"out{i}" for i in range(len(item.outputs)))
        printer = Printer(dict(zip(item.arguments, names, strict=True)))
        lines = printer.declarations(item, item.stages)
        lines += (line for stage in item.stages for line in printer.stage(stage))
    elif isinstance(item, Node):
        lines, texts = Printer().expressions([item])
        lines += texts
    elif isinstance(item, Reducer):
        lines = Printer().reducer(item, item.kind)
    else:
        lines = Printer().writes([item]) if isinstance(item, Write) else Printer().stage(item)
    return "\n".join(lines)


def indent(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def update(kind: str) -> str:
    """The assignment operator for a kind of reducer, such as `+=` or `max=`."""
    return _UPDATES.get(kind, f"{kind}=")


def loops(nest: Nest) -> str:
    def loop(axis: Axis) -> str:
        return f"{axis.name} in range({axis.extent}){' reduce' * (axis in nest.reduced)}"

    outside = {axis for write in nest.writes for axis in write.offset.axes if axis.position < 0}
    splits = "".join(f", split by {loop(axis)}" for axis in sorted(outside.difference(nest.axes)))
    return f"for {', '.join(map(loop, nest.axes))}{splits}"


def _constant(node: Node) -> _Text:
    value = bool(node.attr) if node.dtype == "bool" else node.attr
    if node.dtype in ("float16", "bfloat16", "float32"):
        # The fewest digits that identify it, in Python's notation.
        value = float(str((np.float16 if node.dtype == "float16" else np.float32)(value)))
    return _Text(str(value), _Precedence.UNARY if str(value)[0] == "-" else _Precedence.ATOM)


def _inequality(index: Index) -> str:
    """`index >= 0`, with the constant on the right."""
    left = index - index.constant
    if not left.terms:
        return f"{index.constant} >= 0"
    if all(_typical(coefficient) < 0 for _, coefficient in left.terms):
        return f"{left * -1} < {index.constant + 1}"
    return f"{left} >= {-index.constant}"


def _index(index: Index) -> _Text:
    terms, rest = _remainders(index)
    for atom, coefficient in rest.terms:
        text = _Text(atom.name) if isinstance(atom, Axis) else _division(atom, "//")
        terms.append((text, coefficient))
    terms.sort(key=lambda term: (_typical(term[1]) < 0, -abs(_typical(term[1]))))
    signed = [
        (_typical(factor) < 0, text if factor in (1, -1) else _times(_magnitude(factor), text))
        for text, factor in terms
    ]
    if rest.constant != 0 or not terms:
        is_first = _typical(rest.constant) > 0 and all(negative for negative, _ in signed)
        constant = _typical(rest.constant) < 0, _Text(_magnitude(rest.constant))
        signed.insert(0 if is_first else len(signed), constant)
    (is_negative, first), *others = signed
    if is_negative:
        # -(i0 // 2) is not -i0 // 2.
        is_division = bool(terms) and terms[0][1] == -1 and first.precedence < _Precedence.ATOM
        first = _Text(f"-({first.text})" if is_division else f"-{first.text}", _Precedence.PRODUCT)
    tail = "".join(f" {'-' if negative else '+'} {text.text}" for negative, text in others)
    return _Text(first.text + tail, _Precedence.SUM) if others else first


def _typical(number: int) -> int:
    """For the order and signs of terms. Printing must assume nothing of a run-time extent."""
    return evaluate(number, {symbol.name: symbol.least + 1000 for symbol in symbols(number)})


def _magnitude(number: int) -> str:
    number = -number if _typical(number) < 0 else number
    return f"({number})" if isinstance(number, Size) and len(number.terms) > 1 else str(number)


def _times(factor: str, text: _Text) -> _Text:
    return _Text(f"{factor}*{text.operand(_Precedence.ATOM)}", _Precedence.PRODUCT)


def _division(quotient: Quotient, symbol: str) -> _Text:
    dividend = _index(quotient.dividend).operand(_Precedence.PRODUCT)
    divisor = str(quotient.divisor)
    divisor = divisor if divisor.isidentifier() or divisor.isdecimal() else f"({divisor})"
    return _Text(f"{dividend} {symbol} {divisor}", _Precedence.PRODUCT)


def _remainders(index: Index) -> tuple[list[tuple[_Text, int]], Index]:
    """The terms that are remainders, each with its coefficient, and what is left of the index.

    `x % d` is stored as `x - d*(x // d)`, and `x // a % d` as `x // a - d*(x // (a*d))`.
    """
    quotients = sorted(
        (a for a, _ in index.terms if isinstance(a, Quotient)), key=lambda q: _typical(q.divisor)
    )
    found = []
    for quotient in quotients:
        for inner in dict.fromkeys([1, *(other.divisor for other in quotients)]):
            modulus, excess = divmod(quotient.divisor, inner)
            if excess != 0 or modulus == 1 or not (x := quotient.dividend // inner).terms:
                continue
            factor = index.coefficient(x.terms[0][0]) // x.terms[0][1]
            rest = index - (x - Index(((quotient, modulus),))) * factor
            is_smaller = abs(_typical(rest.coefficient(quotient))) < abs(
                _typical(index.coefficient(quotient))
            )
            if is_smaller and all(rest.coefficient(atom) == 0 for atom, _ in x.terms):
                found.append((_division(Quotient(x, modulus), "%"), factor))
                index = rest
                break
    return found, index
