"""Accelerates a module by replacing some of its methods, where its class must stay PyTorch's.

`convert` and `freeze_bn_stats` match a module's exact class, and silently skip a subclass.
"""

from typing import Any, ClassVar

from torch import nn

from te_ops._torch_internals import REPLICATE_METHOD

_KEY = "_te_ops_overlay"


class Overlay:
    """An object whose `methods` are set as attributes of one module, hiding those of its class."""

    stock: ClassVar[type[nn.Module]]
    methods: ClassVar[tuple[str, ...]] = ("forward",)

    def __init__(self, module: nn.Module, layer_name: str, skip_nonfinite: bool) -> None:
        self.module, self.layer_name, self.skip_nonfinite = module, layer_name, skip_nonfinite

    @classmethod
    def objection(cls, module: nn.Module) -> str | None:
        """Why this module of the stock class must stay as it is, if it must."""
        own = [name for name in cls.methods if name in vars(module)]
        return f"it has its own {own[0]}" if own else None

    def adopt(self) -> None:
        """Called when the module's children have been replaced."""

    def release(self) -> None:
        """Undoes `adopt`."""

    @classmethod
    def take_over(cls, module: nn.Module, layer_name: str, skip_nonfinite: bool) -> None:
        overlay = cls(module, layer_name, skip_nonfinite)
        vars(module).update(overlay._attributes())
        overlay.adopt()

    def hand_back(self) -> None:
        self.release()
        for name in self._attributes():
            del vars(self.module)[name]

    def _attributes(self) -> dict[str, Any]:
        names = (*self.methods, REPLICATE_METHOD)
        return {_KEY: self} | {name: getattr(self, name) for name in names}

    def _replicate_for_data_parallel(self) -> nn.Module:
        """Gives a `DataParallel` replica its own overlay, so that it uses its own weights."""
        replica = getattr(self.stock, REPLICATE_METHOD)(self.module)
        overlay = object.__new__(type(self))
        vars(overlay).update(vars(self), module=replica)
        vars(replica).update(overlay._attributes())
        return replica


def overlay_of(module: nn.Module) -> Overlay | None:
    return vars(module).get(_KEY)
