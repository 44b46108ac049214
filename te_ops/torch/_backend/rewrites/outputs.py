"""Makes a graph's outputs look like eager's, whatever decompositions did to compute them."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from te_ops._spec import dense_strides
from te_ops._torch_internals import is_fake
from te_ops._torch_internals.backend import storage_key, view_base
from te_ops.torch._backend.graphs import aliases, nodes, strides
from te_ops.torch._backend.graphs.editing import add_copy
from te_ops.torch._backend.graphs.nodes import value_of
from te_ops.torch._backend.graphs.sizes import Sizes
from te_ops.torch._backend.regions import sharing


class Eager(NamedTuple):
    """What Dynamo's graph tells of the call, and AOTAutograd's does not."""

    #: By position, the fake tensor of each output that shares memory with no input or other output.
    outputs: dict[int, Tensor]
    #: The positions of the inputs that are parameters.
    parameters: frozenset[int]
    #: The positions of the outputs whose fake tensors may have other strides than eager's.
    doubted: frozenset[int]
    #: By position, each output that is a view of one input: that one's position, and the view.
    views: dict[int, tuple[int, Tensor]]

    @classmethod
    def of(cls, module: fx.GraphModule, inputs: Sequence[Any]) -> "Eager":
        def examples(found: Any) -> dict[int, Tensor]:
            values = (getattr(node, "meta", {}).get("example_value") for node in found)
            return {i: x for i, x in enumerate(values) if strides.is_plain(x) and _has_memory(x)}

        graph = module.graph
        returned, doubted = [*nodes.leaves(graph.output_node().args[0])], _doubted(graph)
        outputs = examples(returned)
        sources = examples(node for node in graph.nodes if node.op in ("placeholder", "get_attr"))
        counts = Counter(map(storage_key, [*outputs.values(), *sources.values()]))
        given = examples(graph.find_nodes(op="placeholder"))
        bases = {
            i: [j for j, x in given.items() if storage_key(x) == storage_key(y)]
            for i, y in outputs.items()
            if all(y is not x for x in given.values())
        }
        return cls(
            {i: x for i, x in outputs.items() if counts[storage_key(x)] == 1},
            frozenset(i for i, x in enumerate(inputs) if isinstance(x, torch.nn.Parameter)),
            frozenset(i for i in outputs if returned[i] in doubted),
            {i: (found[0], outputs[i]) for i, found in bases.items() if len(found) == 1},
        )


def _doubted(graph: fx.Graph) -> set[fx.Node]:
    found: set[fx.Node] = set()
    for node in graph.nodes:
        if _is_mislaid(node) or found.intersection(node.all_input_nodes):
            found.add(node)
    return found


def _is_mislaid(node: fx.Node) -> bool:
    """Dynamo lays a batch norm's result out like its input, but the CPU writes a named format."""
    if "batch_norm" not in getattr(node.target, "__name__", ""):
        return False
    y = next(nodes.leaves([node.meta.get("example_value")]), None)
    if not strides.is_plain(y) or not y.is_cpu:
        return False
    is_channels_last = y.ndim in (4, 5) and strides.has_order(y, strides.channels_last(y.ndim))
    return not is_channels_last and not strides.has_order(y, tuple(range(y.ndim)))


def copy_unlike_outputs(graph: fx.Graph, eager: Eager) -> None:
    """Copy each output that has other strides than eager's, or shares what eager's does not."""
    reader = graph.output_node()
    outputs: Any = reader.args[0]
    returned = list(outputs)
    counts = Counter(s for x in returned if isinstance(x, fx.Node) for s in nodes.storages(x))
    counts.update(aliases.given(graph))
    for position, role in enumerate(reader.meta.get("desc", ())):
        due = eager.outputs.get(index := _index(role, "PlainAOTOutput"))
        node = returned[position]
        if (
            due is None
            or not isinstance(node, fx.Node)
            or not strides.is_plain(x := value_of(node))
        ):
            continue
        model = x if index in eager.doubted else due
        order, is_dense = strides.order_of(model), strides.is_dense(model)
        # Autograd forbids writes to a view that a compiled function returns.
        is_new_view = is_dense and view_base(due) is None and _is_autograd_view(node)
        is_shared = counts[storage_key(x)] > 1
        if is_shared or is_new_view or (is_dense and not strides.has_order(x, order)):
            counts[storage_key(x)] -= 1
            steps = model.stride() if is_dense else dense_strides(x.shape, order)
            returned[position] = add_copy(reader, node, x.new_empty_strided(x.shape, steps))
    reader.args = (type(outputs)(returned),)


def return_views_of_inputs(forward: fx.Graph, eager: Eager) -> None:
    """Return a view of an input that is written to as that, and not as a view of its new value.

    AOTAutograd makes the caller's view with the strides and the offset of the one returned. Those
    would pick the wrong elements of an input with gaps or an offset.
    """
    reader, sizes = forward.output_node(), Sizes(forward)
    placeholders = forward.find_nodes(op="placeholder")
    inputs = {_index(node.meta.get("desc"), "PlainAOTInput"): node for node in placeholders}
    returned = list(nodes.leaves(reader.args))
    for position, role in enumerate(reader.meta.get("desc", ())):
        index, due = eager.views.get(_index(role, "PlainAOTOutput"), (None, None))
        if due is None or index not in inputs:
            continue
        x, y = value_of(inputs[index]), value_of(returned[position])
        if storage_key(x) == storage_key(y) or strides.geometry(y) == strides.geometry(due):
            continue
        layout = due.shape, due.stride(), [due.storage_offset() - x.storage_offset()]
        if x.dtype == due.dtype and all(sizes.can_compute(n) for some in layout for n in some):
            shape, steps, (offset,) = ([*map(sizes.node_for, some)] for some in layout)
            with forward.inserting_before(reader):
                view = forward.call_function(sharing.view_at, (inputs[index], shape, steps, offset))
            returned[position] = view
            reader.args = (tuple(returned),)


def parameters_by_output(graph: fx.Graph, eager: Eager) -> dict[int, Tensor]:
    """For each output that is the gradient of a dense parameter, the parameter's fake tensor."""
    inputs = {node.meta.get("desc"): value_of(node) for node in graph.find_nodes(op="placeholder")}
    roles = (getattr(role, "grad_of", None) for role in graph.output_node().meta.get("desc", ()))
    return {
        position: x
        for position, role in enumerate(roles)
        if _index(role, "PlainAOTInput") in eager.parameters
        and strides.is_plain(x := inputs.get(role))
        and strides.is_dense(x)
    }


def parameters_in(graph: fx.Graph, eager: Eager) -> list[fx.Node]:
    inputs = graph.find_nodes(op="placeholder")
    return [x for x in inputs if _index(x.meta.get("desc"), "PlainAOTInput") in eager.parameters]


def eager_views_in(graph: fx.Graph, eager: Eager) -> list[fx.Node]:
    """The outputs that are eager PyTorch's only view of some intermediate."""
    reader = graph.output_node()
    views = {position for position, x in eager.outputs.items() if view_base(x) is not None}
    pairs = zip(nodes.leaves(reader.args), reader.meta.get("desc", ()), strict=False)
    return [node for node, role in pairs if _index(role, "PlainAOTOutput") in views]


def _index(role: Any, kind: str) -> int:
    """The position in Dynamo's graph, if AOTAutograd describes an input or output as that kind."""
    return role.idx if type(role).__name__ == kind else -1


def _has_memory(x: Tensor) -> bool:
    """A subclass that wraps other tensors has none."""
    return is_fake(x) and hasattr(x, "fake_mode")


def _is_autograd_view(node: fx.Node) -> bool:
    op = aliases.base_of(node).target if nodes.is_item(node) else node.target
    return getattr(op, "is_view", False)
