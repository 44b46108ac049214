"""Decides whether a graph can be replayed, and what each call must then do.

A replay repeats the recorded launches on the recorded addresses, and nothing that the host did.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, fx

from te_ops._torch_internals import cuda_graphs
from te_ops._torch_internals.backend import schema_of
from te_ops.torch._backend.graphs import aliases, nodes, strides
from te_ops.torch._backend.graphs.nodes import tensors_in, value_of
from te_ops.torch._backend.graphs.sizes import Sizes
from te_ops.torch._backend.graphs.support import Support
from te_ops.torch._backend.lowerings import LOWERINGS
from te_ops.torch._backend.lowerings.promotion import FLOATS
from te_ops.torch._core.tensor_checks import present_value

Role = Literal["inference", "forward", "backward"]

#: Another's op may keep state on the host, or wait for the GPU or for another process.
_NAMESPACES = ("aten", "prims")
#: Outside a region, our other ops may do so too: `within` and `observe` read tensors on the host.
_PLAIN_PRIMITIVES = {
    f"te_ops.{name}.default" for name in ("draw_seeds", "restride", "copy_strided", "full_strided")
}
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
    #: The positions of the results that the caller gets. Those in a list of `batches` are copied by
    #: one op. Those in a list of `sharers` lie in one storage, which is copied whole.
    batches: Sequence[Sequence[int]] = ()
    sharers: Sequence[Sequence[int]] = ()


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
            hint = " (a float that varies is passed on the CPU)" if len(gpus) == 1 else ""
            self._refuse(f"its tensors are on {' and '.join(sorted(map(str, devices)))}{hint}")
        # What regions compute is ours to launch, whatever PyTorch's own kernel for it would do.
        fused = Support(graph, Sizes(graph)).kinds
        left = [node for node in graph.nodes if node.op == "call_function" and node not in fused]
        for node in left:
            self._refuse(_why_not_call(node))
        self._refuse(_why_not_interface(graph))
        plan = Plan(self._verdict, gpus[0], role)
        return plan if self._verdict.refusal else self._with_memory(plan, graph, left)

    def _refuse(self, reason: str | None) -> None:
        self._verdict.refusal = self._verdict.refusal or reason

    def _with_memory(self, plan: Plan, graph: fx.Graph, left: Sequence[fx.Node]) -> Plan:
        inputs = graph.find_nodes(op="placeholder")
        results = [*nodes.leaves(graph.output_node().args)]
        sharers: list[list[int]] = []
        if plan.role == "backward":
            static = [i for i, x in enumerate(inputs) if x.name in self._static_results]
            # A gradient has no strides or aliases to keep.
            alone = [i for i, y in enumerate(results) if _storages(y)]
        else:
            static = [i for i in cuda_graphs.static_inputs() if i < len(inputs)]
            static = [i for i in static if _storages(inputs[i])]
            alone, sharers = _by_storage(returned := results[: self.returned])
            if _storages(*returned) & aliases.given(graph):
                self._refuse("it returns an input, or a view of one")
        lasting, changed = _storages(*(inputs[i] for i in static)), aliases.written(graph)
        self._static_results = {y.name for y in results if _storages(y) & lasting}
        written = [i for i, x in enumerate(inputs) if _storages(x) & changed]
        if not {*written} <= {*static}:
            self._refuse("it writes to an input that is no parameter or buffer")
        moved = _storages(*inputs) - lasting
        if any("as_strided" in str(n.target) and _storages(n.args[0]) & moved for n in left):
            self._refuse("`as_strided` may read the memory around an input")
        return plan._replace(
            inputs=cuda_graphs.describe_inputs(graph),
            static=static,
            written=written,
            outputs=len(results),
            batches=_batches(results, alone),
            sharers=sharers,
        )


def _why_not_interface(graph: fx.Graph) -> str | None:
    for node in (*graph.find_nodes(op="placeholder"), *graph.output_node().all_input_nodes):
        value = value_of(node)
        is_plain = isinstance(value, Tensor) and value.layout is torch.strided
        if not (is_plain or isinstance(value, _INTEGERS)):
            return f"it takes or returns a {type(value).__name__}"
        if cuda_graphs.symbols_from_data(value):
            return "a size depends on data"
        # A replay's results are rebuilt from their addresses, shapes and strides alone.
        if is_plain and (value.is_conj() or value.is_neg()):
            return "it takes or returns a conjugate view"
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
    if cuda_graphs.is_uncapturable(node) or cuda_graphs.symbols_from_data(value_of(node)):
        return f"{op} needs a tensor's values on the host"
    if not (namespace := getattr(op, "namespace", None)):
        return None
    if namespace not in _NAMESPACES and str(op) not in _PLAIN_PRIMITIVES:
        return f"it calls {op}, whose work on the host a replay would skip"
    if op not in LOWERINGS and any(word in op.__name__ for word in _WAITING):
        return f"{op} needs a tensor's values on the host"
    if "efficient_attention" in op.__name__:
        names = (argument.name for argument in schema_of(op).arguments)
        given = dict(zip(names, node.args, strict=False)) | node.kwargs
        # Its backward op would crash if only one of the two ran under capture.
        if given.get("dropout_p"):
            return f"{op} keeps its dropout's seed on the host"
    return None


def _by_storage(results: Sequence[Any]) -> tuple[list[int], list[list[int]]]:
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


def _batches(results: Sequence[Any], positions: Sequence[int]) -> list[list[int]]:
    """One odd tensor among them would make `copy_each` take a launch for each, or refuse."""
    alike = defaultdict(list)
    for position in positions:
        y = value_of(results[position])
        is_usual = nodes.dtype_name(y) in FLOATS and strides.is_dense(y)
        alike[y.dtype if is_usual else position].append(position)
    return [*alike.values()]


def _storages(*values: Any) -> set[int]:
    return set().union(*(nodes.storages(x) for x in values if isinstance(x, fx.Node)))
