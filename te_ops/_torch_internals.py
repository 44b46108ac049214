"""Every private name of PyTorch's that te-ops uses: the file to check against a new release.

Importing this module imports none of PyTorch. A name declared with `_at` is looked up when it is
first read, and is then PyTorch's own object, so a hot path binds it once and pays nothing per call.
Where PyTorch may not be loaded, import the module and read the name late: `from ... import name`
reads it at once. PyTorch 2.10 to 2.16 have every name, unless its comment says otherwise.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch
    from torch import Tensor, fx, nn
    from torch.nn.modules.conv import _ConvNd


class _Path(str):
    """Where PyTorch keeps an object, as "module:attribute.attribute"."""


def _at(path: str) -> Any:
    return _Path(path)


# Modules to look for in `sys.modules`.

#: The extension module. Its file links to the OpenMP that PyTorch runs on.
EXTENSION_MODULE = "torch._C"
#: torch.compile's front end. It takes seconds to import, and nothing is traced until it is loaded.
DYNAMO_MODULE = "torch._dynamo"

# Modes: what is tracing, transforming or intercepting the current thread's calls.

#: How many `TorchDispatchMode`s are active, fake tensor mode among them.
dispatch_mode_count: Callable[[], int] = _at("torch._C:_len_torch_dispatch_stack")
#: Whether `torch.jit.trace` is recording.
is_jit_tracing: Callable[[], bool] = _at("torch._C:_is_tracing")
#: Whether a `torch.func` transform, such as vmap or grad, is running.
is_func_transform_active: Callable[[], bool] = _at("torch._C:_are_functorch_transforms_active")
#: Whether autocast is on for any device.
is_any_autocast_enabled: Callable[[], bool] = _at("torch._C:_is_any_autocast_enabled")
#: False inside a tensor subclass's `__torch_function__`, once it has passed the call on.
is_torch_function_enabled: Callable[[], bool] = _at("torch._C:_is_torch_function_enabled")
#: The depth of forward-mode AD's `dual_level`, or -1 outside it. PyTorch has a variable for this.
forward_ad_level: Callable[[], int] = _at("torch.autograd.forward_ad:_current_level")


def is_fx_tracing() -> bool:
    """Whether `make_fx` is recording, as it is under `torch.export`."""
    proxy_tensor = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return bool(proxy_tensor and proxy_tensor.get_proxy_mode())


# Tensors.

#: `Tensor.data_ptr`, from the C base class.
data_ptr: Callable[[Tensor], int] = _at("torch._C:TensorBase.data_ptr")
#: Whether it is one of autograd's tensors of zeros, which have no memory.
is_zero_tensor: Callable[[Tensor], bool] = _at("torch:Tensor._is_zerotensor")
#: Whether it is a `torch.func` transform's wrapper around a tensor.
is_func_wrapper: Callable[[Tensor], bool] = _at("torch._C._functorch:is_functorch_wrapped_tensor")
#: Whether it is batched by the older vmap, which `autograd.grad(is_grads_batched=True)` uses.
is_legacy_batched: Callable[[Tensor], bool] = _at("torch._C._functorch:is_legacy_batchedtensor")
#: Whether it is a tracer's tensor without memory, or a wrapper around one.
is_fake: Callable[[object], bool] = _at("torch._subclasses.fake_tensor:is_fake")
#: A tensor's dispatch keys. A subclass with `__torch_dispatch__` has `DispatchKey.Python`.
dispatch_keys: Callable[[Tensor], torch.DispatchKeySet] = _at("torch._C:_dispatch_keys")
#: Whether any argument is a tensor that requires a gradient.
any_requires_grad: Callable[..., bool] = _at("torch._C:_any_requires_grad")
#: Tells autograd that the tensors have been written to.
increment_version: Callable[[Iterable[Tensor]], None] = _at("torch._C:_increment_version")
#: The `__torch_function__` of a subclass that does not override functions, such as `Parameter`.
disabled_torch_function: object = _at("torch._C:_disabled_torch_function_impl")
#: The `__name__`s of the builtins that ask whether an argument has a `__torch_function__`.
HAS_TORCH_FUNCTION_NAMES = frozenset(
    {"_has_torch_function", "_has_torch_function_unary", "_has_torch_function_variadic"}
)


def hint_of(size: torch.SymInt) -> int | None:
    """A symbolic size's value in the call that is being traced, unless data decides it."""
    return size.node.hint


# What the code that torch.compile generates calls. None of it imports Dynamo.

#: `(shape, strides, dtype)` to a new tensor, with no trip through the dispatcher.
empty_strided_cpu: Callable[..., Tensor] = _at("torch._C:_dynamo.guards._empty_strided_cpu")
#: The same on the current GPU.
empty_strided_cuda: Callable[..., Tensor] = _at("torch._C:_dynamo.guards._empty_strided_cuda")
#: `(x, shape, strides, further offset)` to a tensor on x's storage, with its own version counter.
reinterpret: Callable[..., Tensor] = _at("torch._C:_dynamo.guards._reinterpret_tensor")
#: A context that shows under the given name in the profiler.
profiled_as: Callable[[str], Any] = _at("torch._C:_profiler._RecordFunctionFast")
#: Made from tensors. Its `check` says whether others match them in all but their addresses.
TensorGuards: Callable[..., Any] = _at("torch._C:_dynamo.guards.TensorGuards")
#: The current GPU's index. Only builds with CUDA have it.
cuda_current_device: Callable[[], int] = _at("torch._C:_cuda_getDevice")
#: The `CUstream` that is current on a GPU. Only builds with CUDA have it.
cuda_current_stream: Callable[[int], int] = _at("torch._C:_cuda_getCurrentRawStream")

# Dynamo. Reading one of these imports it.

#: `comptime(f)` in traced code calls `f(context)` while Dynamo compiles.
comptime: Callable[[Callable[[Any], None]], None] = _at("torch._dynamo.comptime:comptime")
#: Adds a guard to the frame that is being compiled.
install_guard: Callable[..., None] = _at("torch._dynamo.guards:install_guard")
#: The kind of guard that compares an object's identity.
ID_MATCH: object = _at("torch._dynamo.guards:GuardBuilder.ID_MATCH")
#: `(f, variables, seen)` calls f on each of Dynamo's variables, and on all that they hold.
visit_variables: Callable[..., None] = _at("torch._dynamo.variables:VariableTracker.visit")
#: The class of Dynamo's variable for a closure's cell.
CellVariable: type = _at("torch._dynamo.variables.misc:CellVariable")
#: Holds the functions that Dynamo calls before and after it compiles a frame.
compile_callbacks: Any = _at("torch._dynamo:callback_handler")


def backends_in_use() -> list[Any]:
    """The function of each back end that `torch.compile` was given since Dynamo was reset."""
    given = [*sys.modules["torch._dynamo.eval_frame"].cached_backends.values()]
    return [getattr(backend, "compiler_fn", backend) for backend in given if callable(backend)]


def local_variable(context: Any, name: str) -> Any:
    """Dynamo's variable for a local of the function that called `comptime`."""
    return context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker()


def cell_contents(context: Any, cell: Any) -> Any:
    """Dynamo's variable for what a `CellVariable` holds."""
    translator = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    return translator.output.side_effects.load_cell(cell)


# What a back end of torch.compile is made with.

#: Makes a back end of compilers for the forward, backward and inference graphs of ATen ops.
aot_autograd: Callable[..., Any] = _at("torch._dynamo.backends.common:aot_autograd")
#: Within `lazy_modules(True)`, a traced module's Python code is generated only if it is needed.
lazy_modules: Callable[[bool], Any] = _at("torch.fx._lazy_graph_module:_use_lazy_graph_module")
#: The decompositions into the core ATen ops, as a dictionary.
core_decompositions: Callable[[], dict[Any, Any]] = _at(
    "torch._decomp:_core_aten_decompositions_post_autograd"
)
#: Splits a joint graph into a forward and a backward module.
min_cut_partition: Callable[..., Any] = _at(
    "torch._functorch.partitioners:min_cut_rematerialization_partition"
)
#: The part of it that chooses what to save.
choose_saved_values: Callable[..., list[fx.Node]] = _at(
    "torch._functorch.partitioners:choose_saved_values_set"
)
#: The op `a * b + c`, as which Dynamo writes `addcmul_` and `addcdiv_`. Reading this defines it.
multiply_add: Any = _at("torch._inductor.inductor_prims:fma")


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
    native = sys.modules[EXTENSION_MODULE]._storage_Use_Count(x.untyped_storage()._cdata)
    return native, sys.getrefcount(x.untyped_storage())


def partition_with(choose: Callable[..., list[fx.Node] | None]) -> Callable[..., Any]:
    """`min_cut_partition`, which saves `choose(graph, forward nodes, memory budget)`.

    If that is None, PyTorch chooses. Its search for common subexpressions is left out. This is a
    copy of the function with other globals, so Inductor's is untouched.
    """
    original = _look_up("min_cut_partition")

    def choose_saved_values_set(graph: fx.Graph, info: Any, memory_budget: float = 1) -> Any:
        saved = choose(graph, info.required_fw_nodes, memory_budget)
        if saved is None:
            return _look_up("choose_saved_values")(graph, info, memory_budget)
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
suggested_memory_format: Callable[..., Any] = _at("torch._prims_common:suggest_memory_format")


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


#: The tensors and other values in any nest of containers, a transformers model's output too.
tree_leaves: Callable[[Any], list[Any]] = _at("torch.utils._pytree:tree_leaves")


def uncompiled(model: Any) -> Any:
    """The module that torch.compile was given. It unwraps a compiled function by itself."""
    return getattr(model, "_orig_mod", model)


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
    return isinstance(fake, sys.modules["torch"].Tensor) and (
        fake.is_inference() or fake._version > 0
    )


def view_base(x: Tensor) -> Tensor | None:
    """The tensor that autograd takes it to be a view of."""
    return x._base


_SHAPES = "torch.fx.experimental.symbolic_shapes"
#: Whether a condition on symbolic sizes can be proved. It makes no guard.
statically_known_true: Callable[[Any], bool] = _at(f"{_SHAPES}:statically_known_true")
#: The condition that two sizes, or two shapes, are equal.
sym_eq: Callable[[Any, Any], Any] = _at(f"{_SHAPES}:sym_eq")


def formula_of(size: torch.SymInt) -> Any:
    """Its SymPy expression, with all that the guards have shown to be equal replaced."""
    return size.node.expr


def value_of_formula(formula: Any, size: torch.SymInt) -> int:
    """The value in the call that is being traced, of a formula in the same symbols as `size`."""
    environment = size.node.shape_env
    # PyTorch 2.11 renamed it.
    values = getattr(environment, "backed_var_to_val", None) or environment.var_to_val
    return int(formula.xreplace(values))


# AOTAutograd's cache. Where a release lacks one of these, graphs are not cached.

_GRAPH_CACHE = "torch._functorch._aot_autograd.autograd_cache"
#: Raises if a node of Dynamo's graph calls something whose name does not say what it does.
check_cacheable: Callable[[fx.GraphModule], None] = _at(f"{_GRAPH_CACHE}:check_cacheable")
#: A function's module and name.
qualified_name: Callable[[Any], str] = _at("torch.fx.node:_get_qualified_name")


def namespace_of(op: Any) -> str | None:
    """Such as "aten", for an overload or a packet of them. None for anything else."""
    ops = sys.modules["torch._ops"]
    if isinstance(op, ops.OpOverload | ops.OpOverloadPacket):
        return str(op).partition(".")[0]
    return None


def _values_are_guarded(fakes: Iterable[Any]) -> bool:
    """Whether tracing has relied on the number that one of these tensors holds."""
    for fake in fakes:
        if getattr(fake, "constant", None) is not None:
            return True
        if (node := getattr(getattr(fake, "item_memo", None), "node", None)) and (
            node.expr != node._expr
            or any(node._expr in guard.expr.free_symbols for guard in node.shape_env.guards)
        ):
            return True
    return False


def tracing_settings() -> tuple[Any, ...]:
    """Grad mode, autocast, the default dtype and the like, and AOTAutograd's configuration."""
    native, config = sys.modules[EXTENSION_MODULE], sys.modules["torch._functorch.config"]
    state = native._dynamo.guards.GlobalStateGuard().__getstate__()
    return state, native._get_sdp_priority_order(), config.save_config_portable()


def why_uncacheable(module: fx.GraphModule) -> str | None:
    if "_checkpoint_context_fn" in module.meta or hasattr(module, "saved_tensors_hooks_pack_0"):
        return "a function of the user's decides what it saves"
    check, config = _look_up("check_cacheable"), sys.modules["torch._functorch.config"]
    # Dynamo has traced both directions of an autograd.Function, into graphs that are checked too.
    with config.patch(autograd_cache_allow_custom_autograd_functions=True):
        try:
            check(module)
        except Exception as refusal:
            return str(refusal)
    return None


@contextlib.contextmanager
def caching_graphs_in(store: Any) -> Iterator[None]:
    """Have AOTAutograd call `store.key`, `load` and `store` in place of Inductor's cache.

    The caller holds Dynamo's lock. So another thread can only be saving a graph, which it compiled
    for a backward pass. Ours are compiled at once, to be saved before this ends.
    """
    from unittest.mock import patch

    module, config = sys.modules[_GRAPH_CACHE], sys.modules["torch._functorch.config"]
    theirs, keys = module.AOTAutogradCache, dict[str, Any]()
    their_save = theirs.save

    def key(graph: Any, fakes: Any, aot_config: Any, *_: Any, **__: Any) -> tuple[str, list[str]]:
        made = store.key([*fakes, aot_config.static_input_indices])
        keys[made] = list(fakes)
        return made, []

    def look_up(key: str, local: bool, remote: bool, fakes: Any, *_: Any, **__: Any) -> Any:
        hints = [*map(hint_of, theirs._filter_backed_symints(fakes))]
        return store.load(key, lambda guards: theirs.evaluate_guards(guards, hints))

    def save(key: str, entry: Any, *args: Any, **kwargs: Any) -> None:
        if key not in keys:
            their_save(key, entry, *args, **kwargs)
        elif not _values_are_guarded(keys[key]):  # An entry keeps only the guards on sizes.
            entry = copy.copy(entry)
            entry.aot_joint_graph_str = None
            entry.aot_forward_graph_str = entry.aot_backward_graph_str = None
            store.store(key, entry, entry.guards_expr)

    with (
        patch.object(module, "autograd_cache_key", key),
        patch.object(theirs, "_lookup", look_up),
        patch.object(theirs, "save", save),
        config.patch(
            force_autograd_cache=True,
            bundled_autograd_cache=True,
            force_non_lazy_backward_lowering=True,
        ),
    ):
        yield


#: The base class of what a compiler returns, if AOTAutograd is to cache it.
OutputCode: Any = _at("torch._inductor.output_code:OutputCode")


# Modules. Dynamo traces some of the callers, so the accessors are plain functions.


def parameters_of(module: nn.Module) -> dict[str, Any]:
    """A module's own parameters by name. Reading one as an attribute is many times slower."""
    return module._parameters


def buffers_of(module: nn.Module) -> dict[str, Any]:
    """The same for its buffers."""
    return module._buffers


def children_of(module: nn.Module) -> dict[str, Any]:
    """The same for its submodules."""
    return module._modules


def forward_hooks_of(module: nn.Module) -> dict[int, Callable[..., Any]]:
    """A module's forward hooks in the order of their calls. Deleting an item removes the hook."""
    return module._forward_hooks


def has_hooks(module: nn.Module) -> bool:
    """Whether the module has a forward or backward hook of its own."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


#: The method by which `DataParallel` makes a module's shallow copy for each GPU.
REPLICATE_METHOD = "_replicate_for_data_parallel"


def conv_forward(conv: _ConvNd, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A convolution module's forward pass, with another weight and bias."""
    return conv._conv_forward(x, weight, bias)


def conv_pad_widths(conv: _ConvNd) -> list[int]:
    """A convolution module's padding as `functional.pad` takes it, even if it is "same"."""
    return conv._reversed_padding_repeated_twice


def check_input_dim(batch_norm: BatchNormBase, x: Tensor) -> None:
    """Raises if a batch norm module does not take inputs of x's rank."""
    batch_norm._check_input_dim(x)


#: `(x, weight, bias, mean, variance, training, eps)` to the library that would run a batch norm.
select_batch_norm_backend: Callable[..., object] = _at("torch._C:_select_batch_norm_backend")
#: Its answer for cuDNN.
CUDNN_BACKEND: object = _at("torch._C:_BatchNormBackend.Cudnn")

if TYPE_CHECKING:
    from torch.ao.quantization._learnable_fake_quantize import _LearnableFakeQuantize
    from torch.nn.modules.batchnorm import _BatchNorm

    BatchNormBase = _BatchNorm
    LearnableFakeQuantize = _LearnableFakeQuantize
else:
    #: The base class of the batch norm modules.
    BatchNormBase = _at("torch.nn.modules.batchnorm:_BatchNorm")
    #: The fake-quantise module whose scale and zero point are trained.
    LearnableFakeQuantize = _at(
        "torch.ao.quantization._learnable_fake_quantize:_LearnableFakeQuantize"
    )

# Quantisation-aware training.

#: The forward hook by which `prepare_qat` quantises a layer's output.
observer_forward_hook: Callable[..., Any] = _at(
    "torch.ao.quantization.quantize:_observer_forward_hook"
)


def convolves_twice(layer: nn.Module) -> bool:
    """Whether a fused convolution and batch norm is set to its slower, more stable forward pass."""
    return getattr(layer, "_enable_slow_path_for_better_numerical_stability", False)


def learnable_fake_quantize_op(per_channel: bool, backward: bool) -> Callable[..., Any]:
    """ATen's fake quantisation with a trained scale and zero point, or its gradient."""
    kind, suffix = "channel" if per_channel else "tensor", "_backward" if backward else ""
    name = f"_fake_quantize_learnable_per_{kind}_affine{suffix}"
    return getattr(sys.modules["torch"].ops.aten, name)


def quantized_decomposed_kernel(name: str) -> Callable[..., Any]:
    """The Python function behind an op of `torch.ops.quantized_decomposed`, which this defines."""
    return getattr(importlib.import_module("torch.ao.quantization.fx._decomposed"), name)


#: The names declared with `_at`. Each is out of the module's globals until it is first read.
PATHS = {name: globals().pop(name) for name, v in [*globals().items()] if isinstance(v, _Path)}


def _look_up(name: str) -> Any:
    if name not in PATHS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, attributes = PATHS[name].split(":")
    __import__(module)
    *owners, last = attributes.split(".")
    owner = functools.reduce(getattr, owners, sys.modules[module])
    found = getattr(owner, last)
    # A number is a variable, which has to be read anew each time.
    globals()[name] = functools.partial(getattr, owner, last) if type(found) is int else found
    return globals()[name]


if not TYPE_CHECKING:  # Or mypy would accept any name.
    __getattr__ = _look_up
