"""Train in eager PyTorch and under torch.compile, and set the loss curves side by side."""

import json
import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch


def train(loss_of: Callable, optimiser: torch.optim.Optimizer, batches: Iterable) -> dict[str, Any]:
    """An ordinary training loop. Returns each step's loss and seconds."""
    losses, seconds = [], []
    for batch in batches:
        start = time.perf_counter()
        loss = loss_of(batch)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
        print(f"step {len(losses):3}: loss {losses[-1]:.4f} in {seconds[-1]:.2f} s", flush=True)
    return {"losses": losses, "seconds": seconds}


def report(runs: dict[str, dict[str, Any]], out: Path) -> None:
    """Print the runs, and write them as JSON, and as SVG if matplotlib is installed."""
    print("\nstep" + "".join(f"{name:>10}" for name in runs))
    for step, losses in enumerate(zip(*(run["losses"] for run in runs.values()), strict=True), 1):
        print(f"{step:4}" + "".join(f"{loss:10.4f}" for loss in losses))
    for name, run in runs.items():
        scores = ", ".join(f"{title} {value:.4g}" for title, value in run["scores"].items())
        print(f"{name}: {statistics.median(run['seconds']):.2f} s a step, {scores}")
    out.parent.mkdir(parents=True, exist_ok=True)
    out.with_suffix(".json").write_text(json.dumps(runs) + "\n")

    try:
        from matplotlib import rc_context
        from matplotlib.figure import Figure
    except ImportError:
        return
    figure = Figure(figsize=(5, 3), layout="tight")
    axes = figure.subplots(subplot_kw={"xlabel": "step", "ylabel": "loss"})
    for (name, run), style in zip(runs.items(), ("-", "--"), strict=False):
        axes.plot(range(1, len(run["losses"]) + 1), run["losses"], style, label=name)
    axes.legend()
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(out.with_suffix(".svg"))
