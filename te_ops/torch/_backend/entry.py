"""What `torch.compile(model, backend="te_ops")` calls with each graph that Dynamo captures."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from te_ops._errors import BadValue
from te_ops._libraries import collector_paused
from te_ops._torch_internals.backend import aot_autograd, donate_no_saved_tensors, lazy_modules
from te_ops.torch._backend import collector, decompositions, graph_cache
from te_ops.torch._backend.cuda_graphs.plan import Planner, Role
from te_ops.torch._backend.cuda_graphs.replay import ReplayedGraph
from te_ops.torch._backend.fallback import unfused
from te_ops.torch._backend.partition.split import partition
from te_ops.torch._backend.regions.fusion import fuse
from te_ops.torch._backend.rewrites.captured import prepare, writes_to_a_lone_double
from te_ops.torch._backend.rewrites.in_place import write_in_place
from te_ops.torch._backend.rewrites.outputs import Eager, return_views_of_inputs
from te_ops.torch._backend.rewrites.simplify import simplify

_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
_WITH_CUDA_GRAPHS = ("reduce-overhead", "max-autotune")


def compile_graph(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """AOTAutograd traces the graph and its gradient to ATen ops, and calls the passes below."""
    _check_request(mode, options)
    planner = Planner() if mode in _WITH_CUDA_GRAPHS else None
    with collector_paused(), lazy_modules(True), graph_cache.serving(module, inputs, bool(planner)):
        try:
            prepare(module, inputs)
            eager = Eager.of(module, inputs)
            return aot_autograd(
                decompositions=decompositions.table(),
                partition_fn=functools.partial(_split_training_graph, eager, planner),
                fw_compiler=functools.partial(_compile, planner, "forward"),
                bw_compiler=functools.partial(_compile_backward_graph, planner),
                inference_compiler=functools.partial(_compile_inference_graph, eager, planner),
                keep_inference_input_mutations=not writes_to_a_lone_double(module),
            )(module, inputs)
        except Exception as error:
            whole = unfused(module, error)
    return lambda *values: whole([*values])


collector.pause_while_tracing_for(compile_graph)


def _check_request(mode: str | None, options: Mapping[str, Any] | None) -> None:
    if options:
        raise BadValue(
            f"the te_ops back end takes no `options`, got {', '.join(map(repr, options))}"
        )
    if mode and mode not in _MODES:
        raise BadValue(f"`mode` must be one of {', '.join(map(repr, _MODES))}, got {mode!r}")
    if mode and "autotune" in mode:
        advice = "te-ops does not tune while it compiles: give a step to `te_ops.tune`, once"
        warnings.warn(f"with mode={mode!r}, {advice}", UserWarning, stacklevel=2)


def _split_training_graph(
    eager: Eager, planner: Planner | None, joint: fx.GraphModule, inputs: Any, **options: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    simplify(joint, eager)
    forward, backward = partition(joint, inputs, eager, **options)
    return_views_of_inputs(forward.graph, eager)
    if planner:
        planner.returned = options["num_fwd_outputs"]
    return forward, backward


def _compile_inference_graph(
    eager: Eager, planner: Planner | None, module: fx.GraphModule, inputs: Sequence[Any]
) -> Callable[..., Any]:
    simplify(module, eager)
    return_views_of_inputs(module.graph, eager)
    write_in_place(module.graph)
    return _compile(planner, "inference", module, inputs)


def _compile_backward_graph(
    planner: Planner | None, module: fx.GraphModule, inputs: Sequence[Any]
) -> Callable[..., Any]:
    """Forward may have run by now, so it is too late to give up on that."""
    try:
        return _compile(planner, "backward", module, inputs)
    except Exception as error:
        module.recompile()
        return unfused(module, error)


def _compile(
    planner: Planner | None, role: Role, module: fx.GraphModule, inputs: Sequence[Any]
) -> Callable[..., Any]:
    """LLVM then works while Dynamo finishes."""
    donate_no_saved_tensors()
    fused = fuse(module)
    fused.start()
    plan = planner and planner.plan(module, role)
    return ReplayedGraph(fused, plan) if plan else fused
