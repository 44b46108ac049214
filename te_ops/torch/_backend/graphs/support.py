"""Decides which nodes of a graph regions may hold, and why the others are left to PyTorch."""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from te_ops._dtypes import DTYPES, FLOAT8
from te_ops.torch._backend.graphs import nodes
from te_ops.torch._backend.graphs.nodes import tensors_in, value_of
from te_ops.torch._backend.graphs.sizes import Sizes
from te_ops.torch._backend.lowerings import LOWERINGS, Kind
from te_ops.torch._core.tensor_checks import present_value

aten = torch.ops.aten

_LIBRARY_WORDS = ("mm", "conv", "attention", "matmul", "dot", "mv")
#: All that a kernel does with float8, besides views.
_MOVES = (
    *(aten._to_copy, aten.clone, aten.copy, aten.copy_, torch.ops.te_ops.copy_strided),
    torch.ops.prims.convert_element_type,
)
_WRITES = (aten.copy, aten.slice_scatter, aten.select_scatter, aten.diagonal_scatter)
#: Whether eager's cast saturates, as it does in PyTorch 2.13 and not in 2.10.
_SATURATES = not torch.tensor(1e4, device="cpu").to(torch.float8_e4m3fn).isnan()


class Support:
    def __init__(self, graph: fx.Graph, sizes: Sizes) -> None:
        #: The nodes that regions may hold. An item has the kind of the op that it is a result of.
        self.kinds: dict[fx.Node, Kind] = {}
        #: For each other op on tensors, why not.
        self.reasons: dict[fx.Node, str] = {}
        calls = [node for node in graph.nodes if node.op == "call_function"]
        read_later: set[int] = set()
        #: Whether a later op may reach beyond a tensor, into the rest of its storage.
        self._strays = False
        for node in reversed(calls):
            if nodes.is_item(node):
                continue
            if reason := why_not(node, sizes) or self._why_not_here(node, read_later):
                if tensors_in(value_of(node)) and node.target is not operator.getitem:
                    self.reasons[node] = reason
                self._strays |= "as_strided" in str(node.target)
            else:
                items = filter(nodes.is_item, node.users)
                self.kinds |= dict.fromkeys([node, *items], LOWERINGS[node.target].kind)
            if self.kinds.get(node) is not Kind.VIEW:
                read_later.update(*map(nodes.storages, node.all_input_nodes))

    def is_copied(self, node: fx.Node) -> bool:
        """Whether each region that reads the node has its own copy of it."""
        return self.kinds.get(node) in (Kind.VIEW, Kind.CONSTANT)

    def is_computed(self, node: fx.Node) -> bool:
        """Whether the node belongs to one region."""
        return node in self.kinds and not self.is_copied(node)

    def sources(self, node: fx.Node) -> list[fx.Node]:
        """The nodes whose tensors it reads, directly or through views."""
        found: dict[fx.Node, None] = {}
        for operand in node.all_input_nodes:
            if self.is_copied(operand):
                found |= dict.fromkeys(self.sources(operand))
            elif tensors_in(value_of(operand)):
                found[operand] = None
        return list(found)

    def _why_not_here(self, node: fx.Node, read_later: set[int]) -> str | None:
        if nodes.mutates(node):
            target: Any = node.args[0]
            if target.op != "placeholder" or not nodes.layout_of(value_of(target))[1]:
                return "it writes to a part of a tensor"
            if nodes.storages(target) & read_later:
                return "the graph goes on to read what it writes"
            return None
        is_view = LOWERINGS[node.target].kind is Kind.VIEW
        if self._strays and _copies_spare_storage(node):
            return "`as_strided` may read the memory around its result"
        if is_view or all(map(_fills_its_storage, tensors_in(value_of(node)))):
            return None
        return "its result has gaps in memory" if self._is_seen_by_pytorch(node) else None

    def _is_seen_by_pytorch(self, node: fx.Node) -> bool:
        return any(
            self._is_seen_by_pytorch(user)
            if nodes.is_item(user) or self.is_copied(user)
            else user not in self.kinds
            for user in node.users
        )


def why_not(node: fx.Node, sizes: Sizes) -> str | None:
    """Why no region can hold this call, wherever it stands."""
    if (lowering := LOWERINGS.get(node.target)) is None:
        words = str(getattr(node.target, "__name__", "")).partition(".")[0].split("_")
        if any(word.endswith(_LIBRARY_WORDS) or word == "convolution" for word in words):
            return "products, convolutions and attention are PyTorch's"
        return "it writes in place" if nodes.mutates(node) else "te-ops has no lowering for it"
    args, kwargs = fx.map_arg((node.args, node.kwargs), value_of)
    values = list(nodes.leaves([value_of(node), args, [*kwargs.values()]]))
    tensors = tensors_in(values)
    if not tensors_in(value_of(node)) or None in map(value_of, node.all_input_nodes):
        return "its tensors are unknown"
    for value in values:
        if reason := _why_not_operand(value, sizes):
            return reason
    if len({x.device for x in tensors}) > 1 or kwargs.get("pin_memory"):
        return "its tensors are on several devices"
    op: Any = node.target
    is_move = lowering.kind is Kind.VIEW or op.overloadpacket in _MOVES
    if not is_move and any(nodes.dtype_name(x) in FLOAT8 for x in tensors):
        return "it computes in float8"
    if not _SATURATES and lowering.kind is not Kind.VIEW and _makes_e4m3(node):
        return "this PyTorch's cast to float8_e4m3fn overflows to NaN, and te-ops' saturates"
    if lowering.unless is None:
        return None
    positional, keywords = nodes.as_lowering_takes(op, args, kwargs)
    return lowering.unless(nodes.results_of(value_of(node)), *positional, **keywords)


def _makes_e4m3(node: fx.Node) -> bool:
    return any(x.dtype is torch.float8_e4m3fn for x in tensors_in(value_of(node)))


def _why_not_operand(value: Any, sizes: Sizes) -> str | None:
    if isinstance(value, complex):
        return "it takes a complex number"
    if isinstance(value, torch.SymFloat | torch.SymBool):
        return "it takes a number that varies from call to call"
    if isinstance(value, torch.SymInt):
        return None if sizes.can_compute(value) else "a size depends on data"
    if not isinstance(value, Tensor):
        return None
    device = value.device.type  # A fake tensor's `is_cuda` would go through the dispatcher.
    if device not in ("cpu", "cuda") or (device == "cuda" and torch.version.hip):
        return f"te-ops has no kernels for {device}"
    if nodes.dtype_name(value) not in DTYPES:
        return f"te-ops has no {nodes.dtype_name(value)}"
    if value.layout is not torch.strided or value.is_nested or value.is_neg():
        return "a tensor is not plain memory"
    if not all(map(sizes.can_compute, (*value.shape, *value.stride()))):
        return "a size depends on data"
    return "a tensor has no elements" if 0 in map(present_value, value.shape) else None


def _copies_spare_storage(node: fx.Node) -> bool:
    """A write to a view is traced as a copy of the whole storage, though not of a fake one."""
    source = node
    while getattr(source.target, "overloadpacket", None) in _WRITES:
        source = source.all_input_nodes[0]
    if source is node or source.op != "placeholder":
        return False
    return present_value(value_of(source).untyped_storage().nbytes()) > nodes.byte_count(source)


def _fills_its_storage(x: Tensor) -> bool:
    return nodes.layout_of(x)[1] and present_value(x.storage_offset()) == 0
