"""Pauses Python's garbage collector while Dynamo compiles for this back end.

Tracing makes many lasting objects, so the collector would walk the whole heap several times, for a
tenth of a first step. Dynamo collects what it has left once it is done.
"""

import contextlib
from collections.abc import Callable
from typing import Any

from te_ops._libraries import collector_paused
from te_ops._torch_internals.backend import backends_in_use, compile_callbacks


def pause_while_tracing_for(backend: Callable[..., Any]) -> None:
    """Until `torch.compiler.reset`, which drops Dynamo's callbacks."""
    pause = contextlib.ExitStack()

    def begin(*_: Any) -> None:
        # Dynamo does not say whose turn it is, and another back end may leave tensors in cycles.
        if all(other is backend for other in backends_in_use()):
            pause.enter_context(collector_paused())

    compile_callbacks.register_start_callback(begin)
    compile_callbacks.register_end_callback(lambda *_: pause.close())
