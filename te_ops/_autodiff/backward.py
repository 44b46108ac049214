"""The backward walk over a TE graph."""

from collections.abc import Iterable, Sequence
from typing import Any

from tvm import te

from te_ops._autodiff import expressions as ex
from te_ops._autodiff import scatters, stage
from te_ops._autodiff.bprop import call_rule, is_differentiable
from te_ops._autodiff.cotangent import Cotangent, uniform_predicates
from te_ops._autodiff.expressions import key_of
from te_ops._autodiff.scans import scan_gradients
from te_ops._autodiff.support import Supports
from te_ops._autodiff.transpose import transpose
from te_ops._errors import Unsupported
from te_ops._frontend import markers
from te_ops._frontend.results import flatten
from te_ops._frontend.scatter import is_scatter
from te_ops._frontend.scope import unfollowed
from te_ops._frontend.tape import RecordedCall, Tape, nonzero

#: A node of the walk: a TE operation, or the whole call of an op that has a bprop.
Producer = Any


def backward(
    seeds: Sequence[tuple[te.Tensor, te.Tensor | None]],
    inputs: Sequence[te.Tensor | None],
    wanted: Sequence[te.Tensor],
    tape: Tape,
) -> list[te.Tensor | None]:
    """The gradients of the `wanted` inputs, given (output, cotangent) pairs. None is zero.

    The walk ends at `inputs`, each of which must be the only output of its operation.
    """
    seeds = [(output, seed) for output, seed in seeds if nonzero(seed) is not None]
    walk = Walk([output for output, _ in seeds], present(inputs), wanted, tape)
    walk.run(seeds)
    return [walk.gradient(tensor) for tensor in wanted]


class Walk:
    """The producers between some inputs and outputs, and the cotangents of what they make."""

    def __init__(
        self,
        outputs: Sequence[te.Tensor],
        inputs: Sequence[te.Tensor],
        wanted: Sequence[te.Tensor],
        tape: Tape,
    ) -> None:
        self._inputs, self._wanted, self._tape = inputs, wanted, tape
        self._ends = {tensor.op for tensor in inputs}
        self._cotangents: dict[object, Cotangent] = {}
        self._order = ex.postorder(
            self._producers(outputs), lambda producer: self._producers(_inputs_of(producer))
        )
        self._active = set(map(key_of, wanted))
        for producer in self._order:
            self._active.update(map(key_of, self._active_outputs(producer)))

    def is_active(self, tensor: te.Tensor) -> bool:
        """Whether a tensor varies with a wanted input. No other gets a cotangent."""
        return key_of(tensor) in self._active

    def cotangent(self, tensor: te.Tensor) -> Cotangent:
        if key_of(tensor) not in self._cotangents:
            self._cotangents[key_of(tensor)] = Cotangent(tensor)
        return self._cotangents[key_of(tensor)]

    def gradient(self, tensor: te.Tensor | None) -> te.Tensor | None:
        """A tensor's cotangent in the tensor's own dtype, or None if nothing has reached it."""
        if tensor is None or not self.cotangent(tensor).terms:
            return None
        return self.cotangent(tensor).tensor(str(tensor.dtype))

    def run(self, seeds: Sequence[tuple[te.Tensor, te.Tensor]]) -> None:
        for output, seed in seeds:
            if self.is_active(output):
                self.cotangent(output).add_tensor(seed)
        made = (tensor for producer in self._order for tensor in _outputs_of(producer))
        supports = Supports([seed for _, seed in seeds], [*self._inputs, *made])
        for producer in reversed(self._order):
            reached = [output for output in _outputs_of(producer) if self.cotangent(output).terms]
            if not reached:
                continue
            if isinstance(producer, RecordedCall):
                self._through_rule(producer, reached, supports)
            elif is_scatter(producer):
                self._through_scatter(producer)
            elif isinstance(producer, te.ComputeOp):
                for output in reached:
                    self._through_stage(output, supports)
            elif producer.tag == markers.SCAN:
                self._through_scan(reached[0], supports)
            else:
                construct = "te.scan" if isinstance(producer, te.ScanOp) else "te.extern"
                raise ex.cannot_differentiate(f"`{producer.name}`, which is made with {construct}")

    @unfollowed()
    def _through_stage(self, output: te.Tensor, supports: Supports) -> None:
        cotangent = self.cotangent(output)
        total = cotangent.total()
        terms = stage.backpropagate(output, cotangent.domain, total, self.is_active)
        for load, domain, term in terms:
            target, confined = self.cotangent(load.args[0]), supports.confine(term, total.value)
            indices = ex.operands(load)
            target.terms += transpose(confined, domain, indices, target.domain, total.predicates)

    @unfollowed()
    def _through_scatter(self, op: te.ComputeOp) -> None:
        if stage.reducer_of(op.body[0]) != "Add":
            raise ex.cannot_differentiate("a scatter that takes a product, a maximum or a minimum")
        cotangent = self.cotangent(op.output(0))
        load, domain, term = scatters.gathered(op, cotangent.domain, cotangent.total())
        target = self.cotangent(load.args[0])
        target.terms += transpose(term, domain, ex.operands(load), target.domain)

    @unfollowed()
    def _through_scan(self, output: te.Tensor, supports: Supports) -> None:
        cotangent = self.cotangent(output)
        total, predicates = cotangent.tensor(str(output.dtype)), uniform_predicates(cotangent.terms)
        gradients = scan_gradients(output, total, supports)
        for tensor, gradient in zip(output.op.input_tensors, gradients, strict=True):
            if self.is_active(tensor):
                self.cotangent(tensor).add_tensor(gradient, predicates)

    def _through_rule(
        self, call: RecordedCall, reached: Sequence[te.Tensor], supports: Supports
    ) -> None:
        cotangents = [self.gradient(output) for output in flatten(call.result)]
        gradients = call_rule(call, cotangents)
        # A rule may move values anywhere, so only a predicate on the whole call stays a predicate.
        predicates = uniform_predicates([term for t in reached for term in self.cotangent(t).terms])
        for tensor, gradient in zip(call.inputs, gradients, strict=True):
            if gradient is not None and self.is_active(tensor):
                masked = supports.after_rule(gradient, present(cotangents))
                self.cotangent(tensor).add_tensor(masked, predicates)

    def _producers(self, tensors: Iterable[te.Tensor]) -> list[Producer]:
        return [self._tape.get(t.op, t.op) for t in tensors if t.op not in self._ends]

    def _active_outputs(self, producer: Producer) -> list[te.Tensor]:
        outputs = _outputs_of(producer)
        if isinstance(producer, te.ComputeOp):
            return [output for output in outputs if stage.is_active(output, self.is_active)]
        if isinstance(producer, RecordedCall):
            self._refuse_captures(producer)
        if any(map(self.is_active, _inputs_of(producer))):
            return list(filter(is_differentiable, outputs))
        return []

    def _refuse_captures(self, call: RecordedCall) -> None:
        """Refuse an active tensor from a closure: a bprop covers only its op's inputs."""
        outputs = present(call.inner_outputs)
        ends = [*self._inputs, *present(call.inner_inputs)]
        if any(map(Walk(outputs, ends, self._wanted, self._tape).is_active, outputs)):
            raise Unsupported(
                f"{call.definition.name} has a bprop, and uses a tensor that needs a gradient but "
                "is not among its inputs; pass that tensor as an input"
            )


def _inputs_of(producer: Producer) -> list[te.Tensor]:
    if isinstance(producer, RecordedCall):
        return present(producer.inputs)
    if isinstance(producer, te.ComputeOp):
        return stage.inputs_of(producer)
    return list(producer.input_tensors)


def _outputs_of(producer: Producer) -> list[te.Tensor]:
    if isinstance(producer, RecordedCall):
        return present(flatten(producer.result))
    return [producer.output(i) for i in range(producer.num_outputs)]


def present(tensors: Iterable[te.Tensor | None]) -> list[te.Tensor]:
    return [tensor for tensor in tensors if tensor is not None]
