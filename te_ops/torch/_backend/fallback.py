"""Leaves a whole graph to PyTorch, with a warning, if one of our passes fails on it."""

import traceback
import warnings
from pathlib import Path

from torch import fx

from te_ops.torch._backend.regions.fusion import FusedGraph
from te_ops.torch._backend.regions.script import Script

_PASSES = Path(__file__).parent
_CALL = "def run(inputs):\n    values = inputs[:]; inputs.clear()\n    return c0(*values)"


def unfused(module: fx.GraphModule, error: Exception) -> FusedGraph:
    """It raises the error again if no pass of ours was running, as the fault is then not ours."""
    ours = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_in_a_pass(frame)]
    if not ours:
        raise error
    passes = [frame.name for frame in ours if frame.name.isidentifier() and frame.name[0] != "_"]
    summary = str(error).partition("\n")[0]
    reason = (
        f"te-ops failed in {' > '.join(passes[:2]) or ours[0].name}"
        f" ({Path(ours[-1].filename).name}:{ours[-1].lineno})"
        f" with {type(error).__name__}: {summary}"
    )
    message = f"a region runs in PyTorch: it is a whole graph, on which {reason}"
    warnings.warn(message, RuntimeWarning, stacklevel=2)
    return FusedGraph(Script(_CALL, [module]), [], [("a whole graph", reason)])


def _is_in_a_pass(frame: traceback.FrameSummary) -> bool:
    path = Path(frame.filename)
    return _PASSES in path.parents and path.name != "entry.py"
