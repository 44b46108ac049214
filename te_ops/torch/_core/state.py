"""The base of modules that keep running ranges or statistics."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

from te_ops.torch._core.eager import HALVES

_Self = TypeVar("_Self", bound="Tracking")


class Tracking(nn.Module):
    """A module whose float buffers never become 16-bit, in which a slow average would stall."""

    #: Whether an update that holds an infinity or a NaN is left out.
    skip_nonfinite = False

    def _apply(self: _Self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> _Self:
        before = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        for name, buffer in list(self.named_buffers(recurse=False)):
            if buffer.dtype in HALVES:
                setattr(self, name, before[name].to(buffer.device, torch.float32))
        return self

    def _update(self, *pairs: tuple[Tensor, Tensor]) -> None:
        """Copy each (buffer, value), all or none. The host never waits for the device."""
        values = [value.detach() for _, value in pairs]
        if self.skip_nonfinite:
            finite = torch.cat(values).isfinite().all()
            values = [
                torch.where(finite, new, old) for new, (old, _) in zip(values, pairs, strict=True)
            ]
        for (buffer, _), value in zip(pairs, values, strict=True):
            buffer.copy_(value)
