"""Keeps torch.compile out of a direct call, which needs real memory and cannot be traced."""

import sys
from collections.abc import Callable
from typing import Any

from te_ops._torch_internals import DYNAMO_MODULE


def is_tracing() -> bool:
    return DYNAMO_MODULE in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, called eagerly at a break in the graph."""
    return sys.modules["torch"].compiler.disable(function)
