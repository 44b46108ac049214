"""The text that settles what a graph of Dynamo's compiles to, and so names it in the cache."""

import importlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from te_ops._jit.disk_cache import source_digest
from te_ops._torch_internals import hint_of
from te_ops._torch_internals.backend import storage_key, view_base
from te_ops._torch_internals.graph_cache import (
    namespace_of,
    qualified_name,
    tracing_settings,
    why_uncacheable,
)

#: PyTorch's version says what their ops mean. Another op's gradient or fake may be edited.
_NAMESPACES = ("aten", "prims", "_c10d_functional", "quantized_decomposed")
#: These packages' versions do so for theirs.
_PACKAGES = ("torchao", "torchvision")
_PLAIN = (
    *(type(None), type(...), bool, int, float, complex, str),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.nn.attention.SDPBackend),
)


class Uncacheable(Exception):
    """Says what the key could not cover."""


def of_graph(module: fx.GraphModule, inputs: Sequence[Any], replays: bool) -> str:
    """All but the tensors' descriptions. `replays` is whether the mode asks for CUDA graphs."""
    kinds = [type(x) for x in inputs]
    if odd := {*kinds} - {Tensor, torch.nn.Parameter, torch.SymInt, int}:
        raise Uncacheable(f"an input is a {odd.pop().__name__}")
    devices = {x.device for x in inputs if isinstance(x, Tensor) and x.is_cuda}
    gpus = sorted(torch.cuda.get_device_name(device) for device in devices)
    return repr((source_digest(), _settings(), replays, gpus, kinds, [*_lines(module)]))


def of_fakes(values: Sequence[Any]) -> str:
    """The inputs as AOTAutograd traces them. A symbolic size is there by its name alone."""
    tensors = [x for x in values if isinstance(x, Tensor)]
    if any(x.layout is not torch.strided or x.is_nested or x.is_quantized for x in tensors):
        raise Uncacheable("an input is not plain memory")
    # Only guards on integers are stored with a graph.
    if len({*map(storage_key, tensors)}) < len(tensors):
        raise Uncacheable("inputs share memory")
    if any(isinstance(x, torch.SymInt) and hint_of(x) is None for x in values):
        raise Uncacheable("a size depends on data")
    return repr([_tensor(x) if isinstance(x, Tensor) else x for x in values])


def _tensor(x: Tensor) -> tuple[Any, ...]:
    flags = x.requires_grad, x.is_leaf, x.is_inference(), x.is_conj(), x.is_neg()
    return x.dtype, x.device, x.shape, x.stride(), x.storage_offset(), view_base(x) is None, flags


def _settings() -> list[Any]:
    """What tracing reads besides the graph, such as which kernel attention would choose."""
    cuda, backends = torch.backends.cuda, torch.backends
    return [
        (torch.__version__, torch.version.git_version, torch.compiler.config.cache_key_tag),
        (torch.is_inference_mode_enabled(), torch.is_anomaly_enabled()),
        (backends.cpu.get_cpu_capability(), backends.mkldnn.enabled, backends.cudnn.enabled),
        (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()),
        (cuda.math_sdp_enabled(), cuda.fp16_bf16_reduction_math_sdp_allowed()),
        (backends.opt_einsum.enabled, backends.opt_einsum.strategy),
        tracing_settings(),
    ]


def _lines(module: fx.GraphModule) -> Iterator[Any]:
    if reason := why_uncacheable(module):
        raise Uncacheable(reason)
    positions = {node: f"%{position}" for position, node in enumerate(module.graph.nodes)}

    def plain(x: Any) -> Any:
        if isinstance(x, fx.Node):
            return positions[x]
        if isinstance(x, _PLAIN):
            return [type(x).__name__, x]
        if isinstance(x, dict):
            return ["dict", *map(plain, x.items())]
        if isinstance(x, slice):
            return ["slice", *map(plain, (x.start, x.stop, x.step))]
        if isinstance(x, list | tuple):
            return [type(x).__name__, *map(plain, x)]
        raise Uncacheable(f"an argument is a {type(x).__name__}")

    for node in module.graph.nodes:
        yield (
            node.op,
            _target(module, node),
            plain((node.args, node.kwargs, node.meta.get("custom"))),
        )


def _target(module: fx.GraphModule, node: fx.Node) -> Any:
    target: Any = node.target
    if node.op in ("placeholder", "output"):
        return None
    if node.op == "call_method":
        return str(target)
    if node.op != "call_function":
        if not isinstance(found := getattr(module, target, None), fx.GraphModule):
            raise Uncacheable(f"it holds {target}")
        return [*_lines(found)]
    namespace = namespace_of(target)
    if namespace in _PACKAGES:
        return str(target), importlib.import_module(namespace).__version__
    if namespace and namespace not in _NAMESPACES:
        raise Uncacheable(f"it calls {target}")
    name = str(target) if namespace else qualified_name(target)
    if "triton" in name:  # Its arguments give only the kernel's place in a table of this process's.
        raise Uncacheable("it calls a Triton kernel")
    return name
