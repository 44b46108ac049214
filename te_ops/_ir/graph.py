"""A graph: an op's arguments, and the stages that compute its outputs."""

import hashlib
from dataclasses import dataclass, fields
from typing import Any

import tvm_ffi
from tvm import tirx

from te_ops._ir import expr
from te_ops._ir.expr import Buffer, Node
from te_ops._ir.nest import Stage
from te_ops._ir.printable import Printable
from te_ops._spec import Spec, symbols_of
from te_ops._symbolic.size import Symbol


@dataclass(frozen=True, repr=False)
class Graph(Printable):
    """An op lowered for some input specs. Its stages are in topological order."""

    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]
    #: The inputs, then the outputs.
    arguments: tuple[Buffer, ...]
    stages: tuple[Stage, ...]
    #: Booleans that the stages set when an index is out of bounds, each with its stage's name.
    faults: dict[Buffer, str]

    @property
    def symbols(self) -> list[Symbol]:
        """The run-time extents, in the order in which a kernel takes them."""
        return symbols_of(self.inputs)

    def fingerprint(self) -> str:
        """A digest of everything but names, the same in every process."""
        numbers: dict[Any, int] = {buffer: i for i, buffer in enumerate(self.arguments)}
        digest = hashlib.sha256(repr((self.inputs, self.outputs, self.symbols)).encode())

        def encode(item: Any) -> Any:
            if isinstance(item, Buffer):
                return numbers.setdefault(item, len(numbers)), item.dtype, item.size
            if isinstance(item, Node):
                for new in expr.walk([item], enter=lambda node: node not in numbers):
                    if new not in numbers:
                        parts = new.op, new.dtype, encode(new.attr), new.index.sort_key
                        digest.update(repr((parts, [numbers[a] for a in new.args])).encode())
                        numbers[new] = len(numbers)
                return numbers[item]
            if isinstance(item, tirx.PrimFunc):
                return tvm_ffi.structural_hash(item)
            if isinstance(item, tuple | frozenset):
                return [
                    encode(part) for part in (item if isinstance(item, tuple) else sorted(item))
                ]
            if hasattr(item, "__dataclass_fields__"):
                return type(item).__name__, [encode(getattr(item, f.name)) for f in fields(item)]
            return item

        digest.update(repr(encode((self.stages, tuple(self.faults)))).encode())
        return digest.hexdigest()
