"""Accelerates a module by changing its class. PyTorch's own class is called the stock class."""

from typing import ClassVar, TypeGuard

from torch import nn
from torch.nn.utils import parametrize

from te_ops._errors import Unsupported

#: Older pickles of a module make its unused attribute `memo` with this.
Memo = dict


class Replacement(nn.Module):
    """The base of the classes that `accelerate` gives to existing modules of class `stock`.

    Only the module's class changes. So its parameters, buffers, hooks and checkpoint keys are
    untouched, and whoever holds the module, such as a second parent, sees the change.
    """

    stock: ClassVar[type[nn.Module]]

    #: Whether a batch with an inf or a NaN leaves the running statistics and ranges as they were.
    skip_nonfinite: bool
    #: The module's path in the model, for errors.
    layer_name: str

    @classmethod
    def objection(cls, module: nn.Module) -> str | None:
        """Why this module of the stock class must stay as it is, if it must."""
        return None

    def adopt(self) -> None:
        """Called when the module and its children have taken on their new classes."""

    def release(self) -> None:
        """Undoes `adopt`, before the module and its children go back to their stock classes."""

    @classmethod
    def take_over(cls, module: nn.Module, layer_name: str, skip_nonfinite: bool) -> None:
        _change_class(module, cls)
        vars(module).update(
            skip_nonfinite=skip_nonfinite,
            layer_name=layer_name,
            # By this torch.fx knows the modules that it keeps whole instead of tracing them.
            __module__=cls.stock.__module__,
        )
        assert isinstance(module, Replacement)
        module.adopt()

    def hand_back(self) -> None:
        self.release()
        for name in ("skip_nonfinite", "layer_name", "memo", "__module__"):
            vars(self).pop(name, None)
        _change_class(self, self.stock)

    def __prepare_scriptable__(self) -> nn.Module:
        raise Unsupported(
            f"TorchScript cannot compile the accelerated {type(self).__name__} "
            f"{self.layer_name!r}; call te_ops.torch.restore(model) first"
        )


def stock_type(module: nn.Module) -> type[nn.Module]:
    """The class that the module has when it is not accelerated."""
    if is_replaced(module) and not parametrize.is_parametrized(module):
        return module.stock
    return type(module)


def is_replaced(module: nn.Module) -> TypeGuard[Replacement]:
    """Whether `restore` can undo the module's class. It cannot for a user's subclass of ours."""
    return isinstance(module, Replacement) and "stock" in vars(own_class(module))


def own_class(module: nn.Module) -> type[nn.Module]:
    """The module's class, leaving aside the subclass that a parametrization puts on top."""
    return parametrize.type_before_parametrizations(module)


def _change_class(module: nn.Module, new: type[nn.Module]) -> None:
    if parametrize.is_parametrized(module):
        # Copies of the module share its subclass, so that is made again and not changed.
        new = type(f"Parametrized{new.__name__}", (new,), dict(vars(type(module))))
    module.__class__ = new
