"""Print the seconds from importing te-ops to the end of this process's first accelerated QAT step.

PyTorch's own start-up and building the model come before the clock. TE_OPS_CACHE_DIR decides
whether the step is cold or warm.
"""

import sys
import time
from pathlib import Path

import torch
import typer

sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "qat"))
import networks


def main(network: str, memory_format: str, batch: int = 16, size: int = 112) -> None:
    model = getattr(networks, network)().to(memory_format=getattr(torch, memory_format))
    model = networks.prepare_qat(model)
    torch.optim.SGD(model.parameters())  # The first optimiser imports much of PyTorch.

    start = time.perf_counter()
    from benchmarks.training.step import Step, random_batch
    from te_ops.torch import accelerate

    Step(accelerate(model), *random_batch(batch, size, memory_format))()
    print(time.perf_counter() - start)


if __name__ == "__main__":
    typer.run(main)
