"""What an FX node is, from its op's schema and its fake tensors. Nothing here makes a guard."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import CheckpointPolicy

from te_ops._runtime import arrays
from te_ops._spec import ITEMSIZE, Spec
from te_ops._torch_internals import hint_of
from te_ops._torch_internals.backend import schema_of, storage_key
from te_ops.torch._backend.lowerings import Result
from te_ops.torch._core.tensor_checks import present_value

#: Keywords that say only what the result is like.
_OPTIONS = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
_GUESSED_SIZE = 256


def value_of(node: fx.Node) -> Any:
    """Its fake tensor, its symbolic number, or a sequence of those."""
    return node.meta.get("val")


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def is_item(node: fx.Node) -> bool:
    """Whether it picks one result of an op that has several."""
    whole: Any = node.target is operator.getitem and node.args[0]
    return bool(whole) and isinstance(value_of(whole), list | tuple)


def mutates(node: fx.Node) -> bool:
    return bool((schema := schema_of(node.target)) and schema.is_mutable)


def is_checkpointed(node: fx.Node) -> bool:
    """Whether the user has asked that backward compute it again."""
    policy = node.meta.get("recompute")
    return policy in (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


def storages(node: fx.Node) -> set[int]:
    """Two nodes have one in common if their results share memory."""
    return {storage_key(x) for x in tensors_in(value_of(node)) if x.layout is torch.strided}


def dtype_name(x: Tensor) -> str:
    return str(x.dtype).removeprefix("torch.")


def byte_count(node: fx.Node) -> int:
    return sum(element_count(x) * x.element_size() for x in tensors_in(value_of(node)))


def element_count(x: Tensor) -> int:
    """In the call that is being traced. A size that depends on data is guessed."""
    sizes = (hint_of(n) if isinstance(n, torch.SymInt) else n for n in x.shape)
    return math.prod(_GUESSED_SIZE if n is None else int(n) for n in sizes)


def layout_of(x: Tensor) -> tuple[Spec, bool]:
    """The nearest spec in the call that is being traced, and whether the tensor is just that."""
    dtype = dtype_name(x)
    strides = tuple(present_value(step) * ITEMSIZE[dtype] for step in x.stride())
    return arrays.layout(tuple(map(present_value, x.shape)), strides, dtype)


def results_of(value: Any, extent: Callable[[Any], int] = present_value) -> Any:
    """A `Result` in place of each tensor."""
    if isinstance(value, list | tuple):
        return tuple(results_of(item, extent) for item in value)
    if value is None:
        return None
    return Result(tuple(map(extent, value.shape)), dtype_name(value), value.device.type)


def as_lowering_takes(op: Any, args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
    """All of the schema's arguments, each by position if it can be."""
    positional, keywords = list(args), {}
    for argument in schema_of(op).arguments[len(args) :]:
        value = kwargs.get(argument.name, argument.default_value)
        if not argument.kwarg_only:
            positional.append(value)
        elif argument.name not in _OPTIONS:
            keywords[argument.name] = value
    return positional, keywords
