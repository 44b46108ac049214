"""`accelerate` and `restore`: swap te-ops' modules into a model, and out again."""

import logging
from collections.abc import Iterator, Mapping
from typing import TypeVar

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from te_ops._errors import BadType
from te_ops.torch._core.overlay import Overlay, overlay_of
from te_ops.torch._core.replacement import Replacement, is_replaced, own_class
from te_ops.torch._norm.batch_norm import BatchNorm1d, BatchNorm2d, BatchNorm3d
from te_ops.torch._norm.sync_batch_norm import SyncBatchNorm

_LOG = logging.getLogger("te_ops")

ANY_MODEL = 'torch.compile(model, backend="te_ops") fuses the ops of any model'

Model = TypeVar("Model", bound=nn.Module)
Replacements = Mapping[type[nn.Module], type[Replacement | Overlay]]


def accelerate(model: Model, *, skip_nonfinite: bool = False) -> Model:
    """Run the model's batch norms and quantisation-aware modules on te-ops' kernels.

    The model is changed in place and returned. Its parameters, buffers, hooks and checkpoint keys
    stay as they are. With `skip_nonfinite`, a batch that holds an inf or a NaN does not update
    running statistics or observed ranges. `report` says what was replaced, and `restore` undoes it.
    """
    check_model("accelerate", model)
    if not isinstance(skip_nonfinite, bool):
        raise BadType(f"accelerate: `skip_nonfinite` must be True or False, got {skip_nonfinite!r}")
    restore(model)
    known = replacements_for(model)
    # All are chosen first, so that each choice is made on a stock model.
    chosen = [
        (known[own_class(module)], module, name)
        for name, module in _children_first(model, "", set())
        if own_class(module) in known and not objection(module, known)
    ]
    for replacement, module, name in chosen:
        replacement.take_over(module, name, skip_nonfinite)
    if not chosen:
        _LOG.warning("accelerate replaced nothing in this %s; %s", type(model).__name__, ANY_MODEL)
    return model


def restore(model: Model) -> Model:
    """Give the model PyTorch's own modules again, in place, with all that it has learnt."""
    check_model("restore", model)
    for module in model.modules():
        if is_replaced(module):
            module.hand_back()
        elif overlay := overlay_of(module):
            overlay.hand_back()
    return model


def check_model(caller: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise BadType(f"{caller}: `model` must be a torch.nn.Module, got {type(model).__name__}")


def replacements_for(model: nn.Module) -> Replacements:
    """Our class for each stock class. torch.ao is deprecated, so a float model does without it."""
    classes: list[type[Replacement | Overlay]] = [
        BatchNorm1d,
        BatchNorm2d,
        BatchNorm3d,
        SyncBatchNorm,
    ]
    bases = {base for module in model.modules() for base in type(module).__mro__}
    if any(base.__module__.startswith("torch.ao.") for base in bases):
        from te_ops.torch._quantization.replacements import REPLACEMENTS

        classes += REPLACEMENTS
    return {replacement.stock: replacement for replacement in classes}


def objection(module: nn.Module, known: Replacements) -> str | None:
    """Why a module of a known class, or of a subclass or lazy form of one, cannot be replaced."""
    kind = own_class(module)
    if isinstance(module, LazyModuleMixin) and module.cls_to_become in known:
        return "it is lazy: run the model once, then accelerate it"
    replacement = next((known[base] for base in kind.__mro__ if base in known), None)
    if replacement is None:
        return None
    stock = replacement.stock
    if "forward" in vars(module) or kind.forward is not stock.forward:
        return "it has its own forward"
    if kind is not stock:
        return f"it is a subclass of {stock.__name__}, and would lose what it adds"
    if kind is not type(module) and issubclass(replacement, Overlay):
        return "it is parametrized"
    return replacement.objection(module)


def _children_first(
    module: nn.Module, name: str, seen: set[int]
) -> Iterator[tuple[str, nn.Module]]:
    """Each module once, under the name that `named_modules` gives it."""
    seen.add(id(module))
    for key, child in module.named_children():
        if id(child) not in seen:
            yield from _children_first(child, f"{name}.{key}" if name else key, seen)
    yield name, module
