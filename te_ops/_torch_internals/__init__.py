"""Every private name of PyTorch's that te-ops uses: the package to check against a new release.

Importing this module imports none of PyTorch. A name declared with `_at` is looked up when it is
first read, and is then PyTorch's own object, so a hot path binds it once and pays nothing per call.
Where PyTorch may not be loaded, import the module and read the name late: `from ... import name`
reads it at once. PyTorch 2.10 to 2.16 have every name, unless its comment says otherwise.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn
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


def local_variable(context: Any, name: str) -> Any:
    """Dynamo's variable for a local of the function that called `comptime`."""
    return context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker()


def cell_contents(context: Any, cell: Any) -> Any:
    """Dynamo's variable for what a `CellVariable` holds."""
    translator = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    return translator.output.side_effects.load_cell(cell)


#: The tensors and other values in any nest of containers, a transformers model's output too.
tree_leaves: Callable[[Any], list[Any]] = _at("torch.utils._pytree:tree_leaves")


def uncompiled(model: Any) -> Any:
    """The module that torch.compile was given. It unwraps a compiled function by itself."""
    return getattr(model, "_orig_mod", model)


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


def find(path: str) -> Any:
    """The object at "module:attribute.attribute"."""
    module, attributes = path.split(":")
    __import__(module)
    *owners, last = attributes.split(".")
    owner = functools.reduce(getattr, owners, sys.modules[module])
    found = getattr(owner, last)
    # A number is a variable, which has to be read anew each time.
    return functools.partial(getattr, owner, last) if type(found) is int else found


def _look_up(name: str) -> Any:
    if name not in PATHS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = find(PATHS[name])
    return globals()[name]


if not TYPE_CHECKING:  # Or mypy would accept any name.
    __getattr__ = _look_up
