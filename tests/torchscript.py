"""PyTorch 2.16 no longer exports these from torch.jit, but still has them."""

from torch.jit._script import script
from torch.jit._trace import trace

__all__ = ["script", "trace"]
