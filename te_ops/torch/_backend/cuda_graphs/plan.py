"""Decides whether a graph can be replayed, and what each call must then do.

A replay repeats the recorded launches on the recorded addresses, and nothing that the host did.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, fx

from te_ops._torch_internals.backend import schema_of
from te_ops._torch_internals.cuda_graphs import describe_inputs, first_uncapturable, static_inputs
from te_ops.torch._backend.graphs import aliases, nodes, strides
from te_ops.torch._backend.graphs.nodes import tensors_in, value_of
from te_ops.torch._backend.graphs.sizes import Sizes
from te_ops.torch._backend.graphs.support import why_not
from te_ops.torch._backend.lowerings import LOWERINGS
from te_ops.torch._core.tensor_checks import present_value

Role = Literal["inference", "forward", "backward"]

#: Another's op may keep state on the host, or wait for the GPU or for another process.
_NAMESPACES = ("aten", "prims", "te_ops")
#: These wait for the GPU, though PyTorch does not list them.
_WAITING = ("linalg", "cholesky", "ctc_loss")
_INTEGERS = (int, torch.SymInt, torch.SymBool)


@dataclass
class Verdict:
    """A forward graph shares it with its backward graph, so that neither is replayed alone."""

    refusal: str | None = None
    is_told: bool = False


class Plan(NamedTuple):
    verdict: Verdict
    gpu: int
    role: Role
    inputs: Sequence[Any] = ()
    #: The positions of the inputs that keep their addresses, and of those that the graph writes to.
    static: Sequence[int] = ()
    written: Sequence[int] = ()
    outputs: int = 0
    #: The positions of the results that the caller gets. Some are copied one by one, and others
    #: with their whole storage, in a list for each.
    copied: Sequence[int] = ()
    copied_together: Sequence[Sequence[int]] = ()


class Planner:
    """For what one of Dynamo's graphs becomes: an inference graph, or a forward and a backward."""

    def __init__(self) -> None:
        self._verdict = Verdict()
        #: How many of the forward graph's results are the caller's. Backward gets the rest.
        self.returned: int | None = None
        self._static_results: set[str] = set()

    def plan(self, module: fx.GraphModule, role: Role) -> Plan | None:
        """None for a graph that uses no GPU."""
        graph = module.graph
        devices = {x.device for node in graph.nodes for x in tensors_in(value_of(node))}
        if not (gpus := [device.index for device in devices if device.type == "cuda"]):
            return None
        if len(devices) > 1:
            self._refuse(
                f"its tensors are on {' and '.join(sorted(map(str, devices)))}"
                + ", where a float that varies is the CPU's" * (len(gpus) == 1)
            )
        self._refuse(_why_not_graph(module))
        plan = Plan(self._verdict, gpus[0], role)
        return plan if self._verdict.refusal else self._with_memory(plan, graph)

    def _refuse(self, reason: str | None) -> None:
        self._verdict.refusal = self._verdict.refusal or reason

    def _with_memory(self, plan: Plan, graph: fx.Graph) -> Plan:
        inputs = graph.find_nodes(op="placeholder")
        results = [*nodes.leaves(graph.output_node().args)]
        together: list[list[int]] = []
        if plan.role == "backward":
            static = [i for i, x in enumerate(inputs) if x.name in self._static_results]
            # A gradient has no strides or aliases to keep.
            copied = [i for i, y in enumerate(results) if _storages(y)]
        else:
            static = [i for i in static_inputs() if i < len(inputs) and _storages(inputs[i])]
            copied, together = _copies(returned := results[: self.returned])
            if _storages(*returned) & aliases.given(graph):
                self._refuse("it returns an input, or a view of one")
        lasting, changed = _storages(*(inputs[i] for i in static)), aliases.written(graph)
        self._static_results = {y.name for y in results if _storages(y) & lasting}
        written = [i for i, x in enumerate(inputs) if _storages(x) & changed]
        if not {*written} <= {*static}:
            self._refuse("it writes to an input that is no parameter or buffer")
        moved = _storages(*inputs) - lasting
        for node in graph.nodes:
            is_suspect = node.op == "call_function" and "as_strided" in str(node.target)
            # One that a region may hold only reshapes.
            if is_suspect and _storages(node.args[0]) & moved and why_not(node, Sizes(graph)):
                self._refuse("`as_strided` may read the memory around an input")
        names = describe_inputs(graph)
        return Plan(*plan[:3], names, static, written, len(results), copied, together)


def _why_not_graph(module: fx.GraphModule) -> str | None:
    graph = module.graph
    if node := first_uncapturable(module):
        return f"{node.target} needs a tensor's values on the host"
    for node in graph.nodes:
        if node.op == "call_function" and (reason := _why_not_call(node)):
            return reason
    for node in (*graph.find_nodes(op="placeholder"), *graph.output_node().all_input_nodes):
        value = value_of(node)
        is_plain = isinstance(value, Tensor) and value.layout is torch.strided
        if not (is_plain or isinstance(value, _INTEGERS)):
            return f"it takes or returns a {type(value).__name__}"
    # Each set of integer inputs gets a recording, and nothing else tells two shapes apart.
    inputs = [*map(value_of, graph.find_nodes(op="placeholder"))]
    given = (_symbols([n]) for n in inputs if isinstance(n, torch.SymInt))
    needed = _symbols([n for x in tensors_in(inputs) for n in (*x.shape, *x.stride())])
    if needed.difference(*(symbols for symbols in given if len(symbols) == 1)):
        return "an input's size varies, and is not itself an input"
    return None


def _symbols(sizes: Sequence[Any]) -> set[Any]:
    return {s for n in strides.formulas(sizes) if not isinstance(n, int) for s in n.free_symbols}


def _why_not_call(node: fx.Node) -> str | None:
    op: Any = node.target
    if op in LOWERINGS or not (namespace := getattr(op, "namespace", None)):
        return None
    if namespace not in _NAMESPACES:
        return f"it calls {op}, whose work on the host a replay would skip"
    if any(word in op.__name__ for word in _WAITING):
        return f"{op} needs a tensor's values on the host"
    if "efficient_attention" in op.__name__:
        names = (argument.name for argument in schema_of(op).arguments)
        given = dict(zip(names, node.args, strict=False)) | node.kwargs
        # Its backward op would crash if only one of the two ran under capture.
        if given.get("dropout_p"):
            return f"{op} keeps its dropout's seed on the host"
    return None


def _copies(results: Sequence[Any]) -> tuple[list[int], list[list[int]]]:
    """A result is copied alone if it is all that the caller gets of its storage, and fills that."""
    sharers = defaultdict(list)
    for position, node in enumerate(results):
        for storage in _storages(node):
            sharers[storage].append(position)
    alone, together = [], []
    for positions in sharers.values():
        y = value_of(results[positions[0]])
        if len(positions) == 1 and strides.is_dense(y) and not present_value(y.storage_offset()):
            alone += positions
        else:
            together.append(positions)
    return alone, together


def _storages(*values: Any) -> set[int]:
    return set().union(*(nodes.storages(x) for x in values if isinstance(x, fx.Node)))
