"""Cheap views for PyTorch's ops to read, and the inputs whose memory a region may take."""

from collections.abc import Sequence

import torch
from torch import Tensor, fx

from te_ops._torch_internals import reinterpret
from te_ops._torch_internals.backend import schema_of
from te_ops.torch._backend.graphs import nodes
from te_ops.torch._backend.graphs.nodes import value_of

aten = torch.ops.aten

#: Writing over a smaller input saves less than it costs to find out that it is safe.
_WORTH_REUSING_BYTES = 1 << 16
#: The names of inputs that the graph's caller still holds.
_BORROWED = ("primals", "tangents", "arg")
_PLAIN = (Tensor, torch.nn.Parameter)


def only_reads(node: fx.Node) -> bool:
    """Whether it is an op of PyTorch's whose results share no memory with its operands."""
    schema = schema_of(node.target)
    if not (schema and schema.name.startswith("aten::")) or schema.is_mutable:
        return False
    shared = nodes.storages(node) & set().union(*map(nodes.storages, node.all_input_nodes))
    return not shared and not any(x.alias_info for x in schema.returns)


def is_window_of(view: fx.Node, base: fx.Node) -> bool:
    """Whether `window` can make the one from the other."""
    x, y = value_of(base), value_of(view)
    if not (isinstance(x, Tensor) and isinstance(y, Tensor) and x.dtype == y.dtype):
        return False
    return nodes.storages(view) == nodes.storages(base) and nodes.layout_of(x)[1]


def window(
    x: Tensor, due: tuple[int, ...], shape: tuple[int, ...], strides: tuple[int, ...], offset: int
) -> Tensor:
    """A chain of views in one step, to be read at once: it has its own version counter.

    x should have the strides `due`, but a fake tensor's are not always those that its op gives.
    """
    if x.stride() != due and any(
        n > 1 and a != b for n, a, b in zip(x.shape, x.stride(), due, strict=True)
    ):
        x = x.new_empty_strided(x.shape, due).copy_(x)
    if type(x) in _PLAIN:
        try:
            return reinterpret(x, shape, strides, offset)
        except RuntimeError:  # vmap's tensors have no storage.
            pass
    return view_at(x, shape, strides, offset)


def view_at(x: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    """The offset is from x's first element."""
    return x.as_strided(shape, strides, x.storage_offset() + offset)


def dying_inputs(call: fx.Node, positions: dict[fx.Node, int]) -> tuple[int, ...]:
    """The inputs that a region is the last to read, and that are the size of one of its outputs."""
    sizes = {_size(result) for result in call.users}
    return tuple(
        position
        for position, node in enumerate(call.args)
        if isinstance(node, fx.Node)
        and isinstance(x := value_of(node), Tensor)
        and x.is_cpu
        and _size(node) in sizes
        and nodes.byte_count(node) >= _WORTH_REUSING_BYTES
        and not (node.op == "placeholder" and node.name.startswith(_BORROWED))
        and max(node.users, key=positions.__getitem__) is call
    )


def _size(node: fx.Node) -> tuple[torch.dtype, int]:
    return value_of(node).dtype, nodes.byte_count(node)
