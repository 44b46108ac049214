"""Lowers expressions, with NumPy's semantics, to operations that every back end gets right.

Afterwards a narrow float is a float32 that holds its value, and in memory it is its bits. Nothing
is undefined: integers wrap, division by zero gives 0, NaN passes through maximum and minimum.
No multiply fuses with an add, so a value is the same in every pass that recomputes it.
"""

import math
import struct
from typing import NamedTuple

from te_ops._dtypes import FLOAT8, HALVES, SIGNED, storage_dtype
from te_ops._errors import BadType
from te_ops._ir import expr
from te_ops._ir.expr import Node, apply, bitcast, cast, const, select
from te_ops._spec import ITEMSIZE, is_float
from te_ops.schedules import float8, vector_math

# float32 does not hold all of their values.
_LONG_INTEGERS = ("int32", "uint32", "int64", "uint64")
# These give one of their operands back, but for its sign, so they need no rounding.
_PICKS = ("select", "max", "min", "fabs", "exact")
# The whole numbers on either side of a 16-bit float are 16-bit floats too.
_TO_WHOLE = ("floor", "ceil", "trunc", "round", "nearbyint")
_ON_BOOLS = {"add": "or", "max": "or", "mul": "and", "min": "and", "sub": "xor"}


class _Extreme(NamedTuple):
    """A maximum or minimum that is NaN if its `first` operand is, and should be if `lost` holds."""

    picked: Node
    first: Node
    lost: Node


class Arithmetic:
    """Lowers expressions, and remembers the result for each node."""

    def __init__(self) -> None:
        self._values: dict[Node, Node] = {}
        # For 16-bit values: a float32 that rounds to it, and its bits if they came from memory.
        # For 8-bit values: always their bits.
        self._unrounded: dict[Node, Node] = {}
        self._bits: dict[Node, Node] = {}
        # Those that only pick among bfloat16 inputs and constants, and so need no rounding.
        self._picked: set[Node] = set()
        # The 16-bit dtypes that hold every value of a node, so that a cast to them need not round.
        self._holders: dict[Node, frozenset[str]] = {}
        self._extremes: dict[Node, _Extreme] = {}

    def value(self, root: Node) -> Node:
        if root in self._values:
            return self._values[root]
        for node in expr.walk([root], enter=lambda node: node not in self._values):
            if node not in self._values:
                if self._picks_a_bfloat16(node):
                    self._picked.add(node)
                self._holders[node] = self._holders_of(node)
                self._values[node] = self._lower(node, [self._values[arg] for arg in node.args])
        return self._values[root]

    def stored(self, node: Node) -> Node:
        """The value as it is written to memory."""
        value = self.value(node)
        if node.dtype in HALVES + FLOAT8:
            return self._bits.get(node) or self._rounded_bits(node)
        return cast(value, storage_dtype(node.dtype))

    def operation(self, node: Node, dtype: str, args: list[Node]) -> Node:
        """The node's operation in `dtype`, on lowered operands. Targets override this."""
        if node.op in ("max", "min") and dtype != "bool":
            return self._extreme(node.op, *args)
        return _operation(node, dtype, args)

    def narrow(self, value: Node, dtype: str) -> Node:
        """The bits of the 16-bit float nearest to a float32."""
        if dtype == "float16":
            # Without the fence LLVM would redo the arithmetic before it in float16.
            return bitcast(cast(apply("fence", value), dtype), "uint16")
        bits = bitcast(value, "uint32")
        # The sum wraps for some NaNs.
        rounded = bitcast(_on_integers("add", bits, ((bits >> 16) & 1) + 0x7FFF), "float32")
        return _high_half(self.nan_where(expr.isnan(value), rounded))

    def widen(self, bits: Node, dtype: str) -> Node:
        """16 bits as a float32, fenced: LLVM would compare and select more slowly in 16 bits."""
        if dtype == "float16":
            return apply("fence", cast(bitcast(bits, dtype), "float32"))
        return apply("fence", bitcast(cast(bits, "uint32") << 16, "float32"))

    def nan_where(self, condition: Node, value: Node) -> Node:
        """A quiet NaN where the condition holds, and the value elsewhere."""
        return select(condition, const(math.nan, value.dtype), value)

    def _rounded_bits(self, node: Node) -> Node:
        if node.dtype == "bfloat16" and node in self._picked:
            return _high_half(self._unrounded[node])
        return self.narrow(self._unrounded[node], node.dtype)

    def _picks_a_bfloat16(self, node: Node) -> bool:
        if node.dtype not in ("bfloat16", "float32"):
            return False
        if node.op == "const":
            # By its bits, since the library that has bfloat16 takes half a second to load.
            return not math.isnan(node.attr) and struct.pack("<f", node.attr)[:2] == bytes(2)
        if node.op == "cast" or node.op in _PICKS:
            return self._picked.issuperset(_operands(node))
        return node.op in ("load", "bitcast") and node.dtype == "bfloat16"

    def _holders_of(self, node: Node) -> frozenset[str]:
        if node.dtype != "float32":
            return frozenset({node.dtype}.intersection(HALVES))
        if node.op == "const":
            is_small = abs(node.attr) <= 256 and node.attr.is_integer()
            return frozenset(HALVES if is_small else ())
        if node.op in ("cast", *_PICKS, *_TO_WHOLE):
            return frozenset.intersection(*map(self._holders.__getitem__, _operands(node)))
        return frozenset()

    def _extreme(self, op: str, a: Node, b: Node) -> Node:
        """A maximum or minimum. x86's keeps a NaN in `a`; a chain tests for other NaNs once."""
        if a.op == "const" or len(a.axes) < len(b.axes):
            a, b = b, a
        left, right = (self._extremes.get(x) or _Extreme(x, x, expr.FALSE) for x in (a, b))
        beats = right.picked > left.picked if op == "max" else right.picked < left.picked
        picked = select(beats, right.picked, left.picked)
        lost = left.lost | right.lost
        if b.op != "const" or math.isnan(b.attr):
            lost |= expr.isnan(right.first)
        if lost is expr.FALSE:
            return picked
        # Without the fence LLVM merges the selects, and no longer sees the instruction.
        extreme = _Extreme(apply("fence", picked), left.first, lost)
        result = self.nan_where(lost, extreme.picked)
        self._extremes[result] = extreme
        return result

    def _lower(self, node: Node, args: list[Node]) -> Node:
        if node.op in ("load", "bitcast"):
            dtype = storage_dtype(node.dtype)
            if node.op == "load":
                raw = expr.node("load", dtype, args, node.attr, node.index)
            else:
                raw = bitcast(self.stored(node.args[0]), dtype)
            if node.dtype in FLOAT8:
                self._bits[node] = raw
                return float8.widen(raw, node.dtype)
            if node.dtype not in HALVES:
                return _convert(raw, node.dtype)
            self._bits[node] = raw
            return self._unrounded.setdefault(node, self.widen(raw, node.dtype))
        if node.dtype in FLOAT8:
            value, self._bits[node] = self._lower_float8(node, args)
            return value
        if node.dtype not in HALVES:
            return self.operation(node, node.dtype, args)
        if node.op == "const":
            return self._unrounded.setdefault(node, const(node.attr, "float32"))
        if node.op in _PICKS:
            unrounded = [
                self._unrounded.get(a, value) for a, value in zip(node.args, args, strict=True)
            ]
            self._unrounded[node] = self.operation(node, "float32", unrounded)
            return self.operation(node, "float32", args)
        if source := _before_round_trip(node):
            self._unrounded[node] = self._unrounded[source]
            return self._values[source]
        if node.op in ("cast", *_TO_WHOLE) and node.dtype in self._holders[node.args[0]]:
            return self._unrounded.setdefault(node, self.operation(node, "float32", args))
        if node.op == "cast" and args[0].dtype == "float64":
            self._unrounded[node] = _round_to_odd(args[0])
        elif node.op == "cast" and node.dtype == "bfloat16" and args[0].dtype in _LONG_INTEGERS:
            self._unrounded[node] = _round_to_odd(_odd_float64(args[0]))
        else:
            self._unrounded[node] = self.operation(node, "float32", args)
        return self.widen(self._rounded_bits(node), node.dtype)

    def _lower_float8(self, node: Node, args: list[Node]) -> float8.Rounded:
        if node.op == "cast":
            # As in PyTorch, a float64 or a long integer is rounded twice.
            return float8.narrow(_convert(args[0], "float32"), node.dtype)
        if node.op != "select":
            raise BadType(f"cannot compute {node.op} in {node.dtype}; cast to float32 first")
        codes = [args[0], *(self._bits[arg] for arg in node.args[1:])]
        return float8.Rounded(
            self.operation(node, "float32", args), self.operation(node, "uint8", codes)
        )


def _operands(node: Node) -> tuple[Node, ...]:
    """Without a select's condition."""
    return node.args[node.op == "select" :]


def _before_round_trip(node: Node) -> Node | None:
    """The 16-bit value that this one is, if it was only widened and cast back."""
    if node.op == "cast" and (wide := node.args[0]).op == "cast" and wide.dtype == "float32":
        return wide.args[0] if wide.args[0].dtype == node.dtype else None
    return None


def _operation(node: Node, dtype: str, args: list[Node]) -> Node:
    if not args:
        return node
    if node.op == "cast":
        return _convert(args[0], dtype)
    if node.op == "select":
        return select(*args)
    if node.op == "random":
        return expr.with_args(node, args)
    if args[0].dtype == "bool" and node.op in ("lt", "le", "eq"):
        return apply(node.op, *(cast(arg, "uint8") for arg in args))
    if args[0].dtype == "bool" and node.op in ("div", "mod", "floordiv", "floormod"):
        return _convert(_on_integers(node.op, *(cast(arg, "uint8") for arg in args)), dtype)
    if args[0].dtype == "bool":
        return apply(_ON_BOOLS.get(node.op, node.op), *args)
    return _on_floats(node.op, *args) if is_float(args[0].dtype) else _on_integers(node.op, *args)


def is_small_exponent(exponent: Node) -> bool:
    """Whether a power is a few products."""
    return exponent.op == "const" and exponent.attr in (1, 2, 3, 4)


def _on_floats(op: str, x: Node, *rest: Node) -> Node:
    match op:
        case "exact":
            return x
        case "mul" | "div":
            # LLVM turns a division by a power of two into a product, which could then fuse.
            return apply("fence", apply(op, x, *rest))
        case "round":
            return apply("nearbyint", x)
        case "rsqrt":
            return const(1, x.dtype) / apply("sqrt", x)
        case "sigmoid" if x.dtype != "float32":
            return const(1, x.dtype) / (_on_floats("exp", x * -1) + 1)
        case "mod":
            return apply("fmod", x, *rest)
        case "floordiv":
            return _floor_quotient(x, rest[0])
        case "floormod":
            return apply("copysign", _floor_remainder(apply("fmod", x, *rest), rest[0]), rest[0])
        case "pow" if is_small_exponent(rest[0]):
            lower = const(rest[0].attr - 1, x.dtype)
            return _on_floats("mul", _on_floats("pow", x, lower), x) if lower.attr else x
    if x.dtype == "float32" and op in vector_math.FUNCTIONS:
        return apply("fence", vector_math.FUNCTIONS[op](x, *rest))
    return apply(op, x, *rest)


def _on_integers(op: str, a: Node, *rest: Node) -> Node:
    bits, signed = 8 * ITEMSIZE[a.dtype], a.dtype in SIGNED
    if op in ("add", "sub", "mul") and bits >= 32:
        # TVM tells LLVM that these never overflow. At twice the width they do not, and LLVM
        # narrows them again without the promise.
        wide = [cast(cast(x, f"int{bits}"), f"int{2 * bits}") for x in (a, *rest)]
        return cast(apply(op, *wide), a.dtype)
    if op in ("shl", "shr"):
        in_range = cast(rest[0], f"uint{bits}") < bits
        beyond = a >> (bits - 1) if signed and op == "shr" else const(0, a.dtype)
        shifted = apply(
            op, *(cast(x, f"uint{bits}" if op == "shl" else a.dtype) for x in (a, *rest))
        )
        return select(in_range, cast(shifted, a.dtype), beyond)
    if op in ("div", "mod", "floordiv", "floormod"):
        return _divide(op, a, rest[0], signed=signed)
    return apply(op, a, *rest)


def _divide(op: str, a: Node, b: Node, *, signed: bool) -> Node:
    zero = const(0, a.dtype)
    # The processor traps on a zero divisor, and on the lowest number divided by -1.
    negates = b.equals(-1) if signed else expr.FALSE
    divisor = select(b.equals(0) | negates, const(1, a.dtype), b)
    remainder = apply("mod", a, divisor)
    if op in ("mod", "floormod"):
        return _floor_remainder(remainder, divisor) if signed and op == "floormod" else remainder
    quotient = select(negates, _on_integers("sub", zero, a), a / divisor)
    if signed and op == "floordiv":
        quotient -= cast(_signs_differ(remainder, divisor), a.dtype)
    return select(b.equals(0), zero, quotient)


def _signs_differ(remainder: Node, divisor: Node) -> Node:
    return ~remainder.equals(0) & apply("xor", remainder < 0, divisor < 0)


def _floor_remainder(remainder: Node, divisor: Node) -> Node:
    return select(_signs_differ(remainder, divisor), remainder + divisor, remainder)


def _floor_quotient(a: Node, b: Node) -> Node:
    """The quotient that goes with the exact remainder. `floor(a/b)` is 10 for 1 and 0.1, not 9."""
    remainder, plain = apply("fmod", a, b), _on_floats("div", a, b)
    nearly = _on_floats("div", a - remainder, b) - cast(_signs_differ(remainder, b), a.dtype)
    whole = apply("floor", nearly)
    whole = select(nearly - whole > 0.5, whole + 1, whole)
    return select(b.equals(0), plain, apply("copysign", whole, plain))


def _convert(value: Node, dtype: str) -> Node:
    if value.dtype == dtype:
        return value
    if dtype == "bool":
        return ~value.equals(0)
    if not is_float(value.dtype) or is_float(dtype):
        return cast(value, dtype)
    # Out of range, LLVM's conversion is poison. Give what x86 and so NumPy give: the lowest
    # integer of 32 or 64 bits, wrapped to the type.
    bits = 64 if dtype in ("int64", "uint64", "uint32") else 32
    limit = 2.0 ** (bits - 1)
    whole = cast(select(apply("fabs", value) < limit, value, -limit), f"int{bits}")
    if dtype == "uint64":
        return select(
            (value >= limit) & (value < 2 * limit), cast(value, dtype), cast(whole, dtype)
        )
    return cast(whole, dtype)


def _high_half(value: Node) -> Node:
    return cast(bitcast(value, "uint32") >> 16, "uint16")


def _odd_float64(integer: Node) -> Node:
    """A float64 that rounds to 16 bits as the integer would."""
    nearest = cast(integer, "float64")
    if ITEMSIZE[integer.dtype] < 8:
        return nearest
    lost = integer & 0x7FF
    odd = cast(apply("xor", integer, lost) | 0x800, "float64")
    return select(lost.equals(0) | (apply("fabs", nearest) < 2.0**53), nearest, odd)


def _round_to_odd(value: Node) -> Node:
    """A float32 that rounds to 16 bits as the float64 would: if inexact, its last bit is set."""
    nearest = cast(value, "float32")
    back = cast(nearest, "float64")
    truncated = bitcast(nearest, "uint32") - cast(
        apply("fabs", back) > apply("fabs", value), "uint32"
    )
    return bitcast(truncated | cast(~back.equals(value), "uint32"), "float32")
