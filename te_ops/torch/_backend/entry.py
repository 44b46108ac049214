"""What `torch.compile(model, backend="te_ops")` calls with each graph that Dynamo captures."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from te_ops._torch_internals import aot_autograd
from te_ops.torch._backend import decompositions
from te_ops.torch._backend.captured import prepare
from te_ops.torch._backend.fusion import fuse
from te_ops.torch._backend.outputs import Eager
from te_ops.torch._backend.partition import partition
from te_ops.torch._backend.simplify import simplify


def compile_graph(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """AOTAutograd traces the graph and its gradient to ATen ops, and calls the passes below."""
    prepare(module, inputs)
    eager = Eager.of(module, inputs)
    return aot_autograd(
        decompositions=decompositions.table(),
        partition_fn=functools.partial(_split_training_graph, eager),
        fw_compiler=_compile,
        inference_compiler=functools.partial(_compile_inference_graph, eager),
        keep_inference_input_mutations=True,
    )(module, inputs)


def _split_training_graph(
    eager: Eager, joint: fx.GraphModule, inputs: Any, **options: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    simplify(joint, eager)
    return partition(joint, inputs, **options)


def _compile_inference_graph(
    eager: Eager, module: fx.GraphModule, inputs: Sequence[Any]
) -> Callable[..., Any]:
    simplify(module, eager)
    return _compile(module, inputs)


def _compile(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    return fuse(module).start()
