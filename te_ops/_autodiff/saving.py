"""Choose what a forward pass saves, so that the backward pass need not repeat its work.

The backward graph reaches into the forward graph. It is cut at the op's inputs, at its outputs,
and at small results of reductions. For a layer norm those are x, gamma, and each row's mean and
deviation: beta and y are not reached, and `x - mean` is computed again.

A tensor of the forward graph is known by its number: the inputs come first, then the outputs, then
all the rest. The numbers of the rest are the same in all traces that have one `outline`.
"""

import hashlib
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from tvm import te, tirx

from te_ops._autodiff import expressions as ex
from te_ops._autodiff.backward import Walk, backward, present
from te_ops._autodiff.cut import cut
from te_ops._autodiff.expressions import key_of
from te_ops._errors import BadValue
from te_ops._frontend.definition import Definition
from te_ops._frontend.results import flatten
from te_ops._frontend.tape import BOUNDARY, Tape, apply, fresh_copies, outputs_of, zeros_like
from te_ops._frontend.values import same_shape, shape_of
from te_ops._symbolic.size import hint

#: An intermediate is small if the largest input or output has this many times its elements.
_SMALL_RATIO = 8


class Forward:
    """The forward graph of an op, traced while `tape` records, with its tensors numbered."""

    def __init__(
        self,
        definition: Definition,
        tensors: Sequence[te.Tensor | None],
        attributes: Mapping[str, Any],
        tape: Tape,
    ) -> None:
        self._tape = tape
        self.inputs = fresh_copies(tensors)
        self.result = apply(definition, self.inputs, definition.complete_attributes(attributes))
        self.outputs = outputs_of(self.result)
        self._ends = {key_of(tensor) for tensor in present(self.inputs)}
        made = ex.postorder(present(self.outputs), self._sources_and_siblings, key_of)
        self.tensors: list[Any] = [*self.inputs, *self.outputs, *made]
        self._numbers: dict[object, int] = {}
        for number, tensor in enumerate(self.tensors):
            if tensor is not None:
                self._numbers.setdefault(key_of(tensor), number)

    def outline(self) -> str:
        """A digest of what each tensor is and reads. It leaves out the extents."""

        def describe(tensor: te.Tensor) -> tuple[Any, ...]:
            op = tensor.op
            sources = [self._numbers.get(key_of(x)) for x in self._sources_and_siblings(tensor)]
            name = op.tag if op.tag == BOUNDARY else op.name  # A copy may have the caller's name.
            return name, _is_costly(op), str(tensor.dtype), tensor.ndim, sources

        described = [*map(describe, present(self.tensors))]
        return hashlib.sha256(repr(described).encode()).hexdigest()[:32]

    def varying(self, wanted: Sequence[int]) -> set[int]:
        """The tensors that a gradient passes on its way to the `wanted` inputs."""
        inputs = [self.inputs[position] for position in wanted]
        walk = Walk(present(self.outputs), present(self.inputs), inputs, self._tape)
        return {n for n, t in enumerate(self.tensors) if t is not None and walk.is_active(t)}

    def gradients(self, wanted: Sequence[int], cotangents: Sequence[Any]) -> list[te.Tensor]:
        """The gradients of the `wanted` inputs, from a cotangent or None for each output."""
        seeds = [pair for pair in zip(self.outputs, cotangents, strict=True) if pair[1] is not None]
        inputs = [self.inputs[position] for position in wanted]
        found = backward(seeds, self.inputs, inputs, self._tape)
        return [zeros_like(x) if g is None else g for x, g in zip(inputs, found, strict=True)]

    def to_save(
        self, gradients: Sequence[te.Tensor], varying: Collection[int], *, statistics: bool = True
    ) -> list[int]:
        """The numbers of the forward tensors that the gradients read.

        A saved intermediate is a constant. So when the gradients are to be differentiated in turn,
        one that varies is computed again, and what that takes is saved too.
        """
        arguments = set(range(len(self.inputs) + len(self.outputs)))
        cuts = arguments | (self._statistics() if statistics else set())

        def with_rule_inputs(tensor: te.Tensor) -> list[te.Tensor]:
            # A rule of the forward op has run already; one of the backward op may read anything.
            inputs = present(self._tape[tensor.op].inputs) if tensor.op in self._tape else []
            if key_of(tensor) in self._numbers:
                inputs = [x for x in inputs if self._numbers.get(key_of(x)) in varying]
            return [*_sources(tensor), *inputs]

        once = self._reached(gradients, cuts, _sources)
        twice = self._reached(gradients, arguments | cuts.difference(varying), with_rule_inputs)
        return sorted(once | twice)

    def inputs_read(self, roots: Sequence[te.Tensor]) -> set[int]:
        return self._reached(roots, set(range(len(self.inputs))), _sources)

    def reading(self, saved: Mapping[int, te.Tensor], roots: Sequence[te.Tensor]) -> list[Any]:
        """Rebuild the roots to read the saved tensors in place of this trace's own."""
        for number, tensor in saved.items():
            expected, found = shape_of(self.tensors[number]), shape_of(tensor)
            if not same_shape(found, expected):
                raise BadValue(f"a saved tensor must have shape {expected}, got {found}")
        given = {key_of(self.tensors[number]): tensor for number, tensor in saved.items()}
        return cut(roots, given, self._tape)

    def _sources_and_siblings(self, tensor: te.Tensor) -> list[te.Tensor]:
        """A tensor's inputs, and all the results of its call: a bprop may read unused ones too."""
        if key_of(tensor) in self._ends:
            return []
        call = self._tape.get(tensor.op)
        return [
            *_sources(tensor),
            *(present([*call.inputs, *flatten(call.result)]) if call else ()),
        ]

    def _statistics(self) -> set[int]:
        """The small tensors that depend on a reduction, apart from copies and views of others."""
        largest = max(map(_size, present([*self.inputs, *self.outputs])))
        costly, statistics = set[object](), set[int]()

        def sources(tensor: te.Tensor) -> list[te.Tensor]:
            return [] if key_of(tensor) in self._ends else _sources(tensor)

        for tensor in ex.postorder(present(self.tensors), sources, key_of):
            if _is_costly(tensor.op) or any(key_of(t) in costly for t in sources(tensor)):
                costly.add(key_of(tensor))
                if 0 < _size(tensor) * _SMALL_RATIO <= largest and not _is_view(tensor):
                    statistics.add(self._numbers[key_of(tensor)])
        return statistics

    def _reached(
        self,
        roots: Sequence[te.Tensor],
        cuts: set[int],
        sources: Callable[[te.Tensor], list[te.Tensor]],
    ) -> set[int]:
        def until_cut(tensor: te.Tensor) -> list[te.Tensor]:
            return [] if self._numbers.get(key_of(tensor)) in cuts else sources(tensor)

        reached = map(key_of, ex.postorder(roots, until_cut, key_of))
        return cuts.intersection(map(self._numbers.get, reached))


def placeholder(shape: Sequence[int], dtype: str, name: str) -> te.Tensor:
    return te.placeholder([ex.index(extent) for extent in shape], dtype, name)


def _sources(tensor: te.Tensor) -> list[te.Tensor]:
    return list(tensor.op.input_tensors)


def _size(tensor: te.Tensor) -> int:
    return hint(math.prod(shape_of(tensor)))


def _is_costly(op: Any) -> bool:
    return not isinstance(op, te.ComputeOp) or isinstance(op.body[0], tirx.Reduce)


def _is_view(tensor: te.Tensor) -> bool:
    """Whether it only loads another tensor, which is no larger."""
    if _is_costly(tensor.op):
        return False
    body = tensor.op.body[tensor.value_index]
    return ex.kind(body) == ex.LOAD and _size(body.args[0]) <= _size(tensor)
