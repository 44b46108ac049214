"""The private names that the back end of torch.compile is made with. Importing it loads Dynamo."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, fx

from te_ops._torch_internals import find

#: Makes a back end of compilers for the forward, backward and inference graphs of ATen ops.
aot_autograd: Callable[..., Any] = find("torch._dynamo.backends.common:aot_autograd")
#: Within `lazy_modules(True)`, a traced module's Python code is generated only if it is needed.
lazy_modules: Callable[[bool], Any] = find("torch.fx._lazy_graph_module:_use_lazy_graph_module")
#: The decompositions into the core ATen ops, as a dictionary.
core_decompositions: Callable[[], dict[Any, Any]] = find(
    "torch._decomp:_core_aten_decompositions_post_autograd"
)
#: Splits a joint graph into a forward and a backward module.
min_cut_partition: Callable[..., Any] = find(
    "torch._functorch.partitioners:min_cut_rematerialization_partition"
)
#: The part of it that chooses what to save.
choose_saved_values: Callable[..., list[fx.Node]] = find(
    "torch._functorch.partitioners:choose_saved_values_set"
)
#: The op `a * b + c`, as which Dynamo writes `addcmul_` and `addcdiv_`. This defines it.
multiply_add: Any = find("torch._inductor.inductor_prims:fma")


def take_inputs_in_a_list(function: Any) -> None:
    """Have AOTAutograd call it with a list to empty, so that inputs are freed early."""
    function._boxed_call = True


def donate_no_saved_tensors() -> None:
    """Say so of the graph that is being compiled, or its backward pass refuses `retain_graph`."""
    context = sys.modules["torch._guards"].TracingContext.try_get()
    if context and context.fw_metadata:
        context.fw_metadata.bw_donated_idxs = []


def native_function(op: Any) -> Callable[..., Any]:
    """What an overload's `__call__` calls, unless it is one that also looks at its arguments."""
    return op._op if type(op).__call__ is sys.modules["torch._ops"].OpOverload.__call__ else op


def is_profiling() -> bool:
    return sys.modules["torch.autograd.profiler"]._is_profiler_enabled


def storage_users(x: Tensor) -> tuple[int, int]:
    """The references to x's storage, in C++ and in Python. Each tensor on it is one of the first.

    The storage goes through no variable, which a debugger or Dynamo might hold as well.
    """
    native = torch._C._storage_Use_Count(x.untyped_storage()._cdata)
    return native, sys.getrefcount(x.untyped_storage())


def partition_with(choose: Callable[..., list[fx.Node] | None]) -> Callable[..., Any]:
    """`min_cut_partition`, which saves `choose(graph, forward nodes, memory budget)`.

    If that is None, PyTorch chooses. Its search for common subexpressions is left out. This is a
    copy of the function with other globals, so Inductor's is untouched.
    """
    original = min_cut_partition

    def choose_saved_values_set(graph: fx.Graph, info: Any, memory_budget: float = 1) -> Any:
        saved = choose(graph, info.required_fw_nodes, memory_budget)
        if saved is None:
            return choose_saved_values(graph, info, memory_budget)
        return saved

    names = {
        "choose_saved_values_set": choose_saved_values_set,
        "fx_graph_cse": lambda graph, *_, **__: graph,
    }
    copy = types.FunctionType(
        original.__code__, original.__globals__ | names, argdefs=original.__defaults__
    )
    copy.__kwdefaults__ = original.__kwdefaults__
    return copy


def is_traced_in_backward(node: fx.Node) -> bool:
    """Whether eager PyTorch would run this node of a joint graph in backward."""
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def inputs_mutated_after(joint: fx.Graph) -> list[fx.Node]:
    """The inputs that AOTAutograd overwrites with outputs, once the forward graph has run."""

    def whole(description: Any) -> Any:  # The plain tensors in a subclass are described by it.
        return whole(description.base) if hasattr(description, "base") else description

    outputs = map(whole, joint.output_node().meta.get("desc") or ())
    named = {output.mutated_input for output in outputs if hasattr(output, "mutated_input")}
    return [n for n in joint.find_nodes(op="placeholder") if whole(n.meta.get("desc")) in named]


#: The memory format that eager's kernels choose for a result like this tensor.
suggested_memory_format: Callable[..., Any] = find("torch._prims_common:suggest_memory_format")


def accept_new_shape(placeholder: fx.Node, x: Tensor) -> None:
    """Tell Dynamo that a back end has resized an input, so that it guards on the new shape."""
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    output = InstructionTranslator.current_tx().output
    recorded = output.input_source_to_sizes_strides[placeholder._dynamo_source]  # type: ignore[attr-defined]
    recorded["size"], recorded["stride"] = x.shape, x.stride()
    context = output.tracing_context.tensor_to_context[x]
    context.dynamic_sizes[:] = [DimDynamic.STATIC] * x.ndim
    context.shape_env_to_source_to_symbol_cache.clear()


def schema_of(op: Any) -> Any:
    """An overload's `FunctionSchema`, or None for any other target of a node."""
    return getattr(op, "_schema", None)


def storage_key(x: Tensor) -> int:
    """The same number for two tensors that share a storage, real or fake."""
    return x.untyped_storage()._cdata


def make_no_guards(x: Any) -> AbstractContextManager[Any]:
    """Meanwhile, ops on fake tensors like `x` decide by the sizes in the call being traced."""
    environment = x.fake_mode.shape_env
    return environment.suppress_guards() if environment else nullcontext()


def was_written(fake: object) -> bool:
    """Whether it is a fake tensor that Dynamo's graph may have changed in place."""
    return isinstance(fake, Tensor) and (fake.is_inference() or fake._version > 0)


def view_base(x: Tensor) -> Tensor | None:
    """The tensor that autograd takes it to be a view of."""
    return x._base


_SHAPES = "torch.fx.experimental.symbolic_shapes"
#: Whether a condition on symbolic sizes can be proved. It makes no guard.
statically_known_true: Callable[[Any], bool] = find(f"{_SHAPES}:statically_known_true")
#: The condition that two sizes, or two shapes, are equal.
sym_eq: Callable[[Any, Any], Any] = find(f"{_SHAPES}:sym_eq")


def formula_of(size: torch.SymInt) -> Any:
    """Its SymPy expression, with all that the guards have shown to be equal replaced."""
    return size.node.expr


def value_of_formula(formula: Any, size: torch.SymInt) -> int:
    """The value in the call that is being traced, of a formula in the same symbols as `size`."""
    environment = size.node.shape_env
    # PyTorch 2.11 renamed it.
    values = getattr(environment, "backed_var_to_val", None) or environment.var_to_val
    return int(formula.xreplace(values))


#: The base class of what a compiler returns, if AOTAutograd is to cache it.
OutputCode: Any = find("torch._inductor.output_code:OutputCode")


#: Holds the functions that Dynamo calls before and after it compiles a frame.
compile_callbacks: Any = find("torch._dynamo:callback_handler")


def backends_in_use() -> list[Any]:
    """The function of each back end that `torch.compile` was given since Dynamo was reset."""
    given = [*sys.modules["torch._dynamo.eval_frame"].cached_backends.values()]
    return [getattr(backend, "compiler_fn", backend) for backend in given if callable(backend)]
