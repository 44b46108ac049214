"""Changes to Dynamo's graph and its inputs, where AOTAutograd would trace other than eager runs."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from te_ops._torch_internals import is_func_wrapper
from te_ops._torch_internals.backend import accept_new_shape, schema_of, was_written

aten = torch.ops.aten

#: Each call's parameters, as far as they matter here, and their defaults.
_DROPOUTS: dict[Any, dict[str, Any]] = {
    torch.nn.functional.dropout: {"input": None, "p": 0.5, "training": True, "inplace": False},
    **{
        op: {"input": None, "p": None, "train": None}
        for op in (torch.dropout, aten.dropout, aten.dropout.default)
    },
}
_OBSERVERS = {
    spelling
    for name in ("fused_moving_avg_obs_fake_quant", "_fused_moving_avg_obs_fq_helper")
    for spelling in (getattr(torch, name), getattr(aten, name), getattr(aten, name).default)
}
_OBSERVER_SCHEMA = schema_of(aten.fused_moving_avg_obs_fake_quant.default)
_OBSERVER_PARAMETERS = dict.fromkeys(["input", *(x.name for x in _OBSERVER_SCHEMA.arguments[1:])])


def prepare(module: fx.GraphModule, inputs: Sequence[Any]) -> None:
    _prepare(module, dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)), {})


def writes_to_a_lone_double(module: fx.GraphModule) -> bool:
    """PyTorch 2.13 takes a 0-d float64 input on the CPU for a Python float, and drops a write to it
    that the graph itself makes. AOTAutograd must then make the writes, after the graph."""
    inputs = (node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder"))
    return any(
        isinstance(x, Tensor) and x.is_cpu and x.dtype is torch.float64 and not x.ndim
        for x in inputs
        if was_written(x)
    )


def _prepare(module: fx.GraphModule, inputs: dict[Any, Any], outer: dict[Any, Any]) -> None:
    """`outer` has the outermost graph's node for each input of a subgraph."""
    is_changed = False
    for node in [node for node in module.graph.nodes if node.op == "call_function"]:
        if node.target in _OBSERVERS:
            _size_observer(_arguments(node, _OBSERVER_PARAMETERS), inputs, outer)
        elif node.target in _DROPOUTS:
            is_changed |= _spell_out_dropout(node, *_arguments(node, _DROPOUTS[node.target]))
        elif node.args and getattr(node.args[0], "op", None) == "get_attr":
            _prepare_subgraph(module, node, inputs, outer)
    if is_changed:
        module.recompile()


def _prepare_subgraph(
    module: Any, call: Any, inputs: dict[Any, Any], outer: dict[Any, Any]
) -> None:
    """Such as a checkpoint's, which takes the call's other arguments."""
    if isinstance(body := getattr(module, call.args[0].target, None), fx.GraphModule):
        pairs = zip(body.graph.find_nodes(op="placeholder"), call.args[1:], strict=False)
        passed = {ours: outer.get(x, x) for ours, x in pairs if isinstance(x, fx.Node)}
        _prepare(body, inputs, passed)


def _arguments(node: fx.Node, parameters: dict[str, Any]) -> list[Any]:
    given = parameters | dict(zip(parameters, node.args, strict=False)) | node.kwargs
    return [given[name] for name in parameters]


def _size_observer(arguments: list[Any], inputs: dict[Any, Any], outer: dict[Any, Any]) -> None:
    """An observer by channel resizes its buffers in its first call, which compiled code cannot do.

    That call is about to be made, so they get their size now, and the graph is compiled once.
    """
    x, _, _, *buffers, _, _, _, axis, by_channel, _ = arguments
    buffers = [outer.get(node, node) for node in buffers]
    if not by_channel or not all(node in inputs for node in buffers) or inputs[buffers[0]].numel():
        return
    channels = int(x.meta["example_value"].shape[axis])
    for node, start in zip(buffers, (math.inf, -math.inf, 1, 0), strict=True):
        buffer: Tensor = inputs[node]
        with torch.inference_mode(buffer.is_inference()), torch.no_grad():
            buffer.resize_(channels).fill_(start)
        accept_new_shape(node, buffer)


def _spell_out_dropout(node: fx.Node, x: Any, p: Any, trains: Any, in_place: Any = False) -> bool:
    """PyTorch would trace it as CUDA's `native_dropout`, whose factor is rounded otherwise."""
    example = x.meta.get("example_value")
    if trains is not True or in_place or not _is_plain_on_cpu(example):
        return False
    p = p.meta["example_value"] if isinstance(p, fx.Node) else p
    if not isinstance(p, float | torch.SymFloat) or not 0 < (chance := 1 - float(p)) < 1:
        return False
    factor = torch.ones((), dtype=example.dtype, device="cpu").div_(chance).item()
    with node.graph.inserting_before(node):
        blank = node.graph.call_function(torch.empty_like, (x,))
        kept = node.graph.call_method("bernoulli_", (blank, chance))
        noise = node.graph.call_function(torch.mul, (kept, factor))
    node.target, node.args, node.kwargs = torch.mul, (x, noise), {}
    return True


def _is_plain_on_cpu(x: Any) -> bool:
    if not isinstance(x, Tensor) or x.is_nested or is_func_wrapper(x):
        return False
    return x.is_cpu and x.layout is torch.strided and x.is_floating_point()
