"""Time whole training steps, float and quantisation-aware, with and without `accelerate`."""

import itertools
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

import te_ops
from benchmarks.training import compare
from te_ops._bench import machine, summary
from te_ops._bench.display import duration
from te_ops._cli.errors import one_message

sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "qat"))
import networks

FIRST_STEP = Path(__file__).with_name("bench_first_step.py")
#: Inherited by the processes that we start. PyTorch warns that eager quantisation is deprecated.
QUIET = "ignore::DeprecationWarning,ignore::UserWarning"

Network = Enum("Network", {name: name for name in ("ResNet18", "MobileNetV2")})
Format = Enum("Format", {name: name for name in ("channels_last", "contiguous_format")})
Contender = Enum("Contender", {name: name for name in compare.CONTENDERS})


def first_step_seconds(network: str, case: compare.Case) -> float:
    arguments = network, case.memory_format, f"--batch={case.batch}", f"--size={case.size}"
    command = [sys.executable, FIRST_STEP, *arguments]
    return float(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout)


def measure(network: str, case: compare.Case, contenders: list[str], rounds: int) -> dict[str, Any]:
    """One case, from an empty kernel cache, so that no tuning or earlier case has a part in it."""
    result: dict[str, Any] = {"network": network, "memory_format": case.memory_format}
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ["TE_OPS_CACHE_DIR"] = empty_cache
        if compare.OUR_QAT in contenders:
            result["first_step_seconds"] = {
                cache: first_step_seconds(network, case) for cache in ("cold", "warm")
            }
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            figures = process.submit(compare.measure, case, contenders, rounds).result()
    return result | {"ratios": compare.ratios(figures), "contenders": figures}


def show(result: dict[str, Any]) -> None:
    def row(*cells: str) -> None:
        print(f"  {cells[0]:<18}" + "".join(f"{cell:>20}" for cell in cells[1:]))

    print(f"\n{result['network']}, {result['memory_format']}")
    row("", "step", "without page faults", "saved for backward", "less parameters")
    for name, figures in result["contenders"].items():
        timings = figures["step"], figures.get("step_without_page_faults")
        times = (duration(timing["seconds"]) if timing else "" for timing in timings)
        row(name, *times, *(f"{size / 2**20:.1f} MiB" for size in figures["saved_bytes"].values()))
    for name, values in result["ratios"].items():
        print(f"  {name.replace('_', ' ')}: " + " and ".join(map("{:.2f}".format, values.values())))
    for cache, seconds in result.get("first_step_seconds", {}).items():
        print(f"  first step, {cache} cache: {duration(seconds)}")
    sys.stdout.flush()


def main(
    network: Annotated[list[Network] | None, typer.Option(help="Default: both.")] = None,
    memory_format: Annotated[list[Format] | None, typer.Option(help="Default: both.")] = None,
    contender: Annotated[list[Contender] | None, typer.Option(help="Default: all.")] = None,
    batch: Annotated[int, typer.Option(min=2)] = 16,
    size: Annotated[int, typer.Option(min=1, help="The images' height and width.")] = 112,
    rounds: Annotated[int, typer.Option(min=1)] = 5,
    profile: Annotated[bool, typer.Option(help="Print each step's profile instead.")] = False,
    json: Annotated[Path | None, typer.Option(help="Write the results here.")] = None,
) -> None:
    contenders = [choice.value for choice in contender or Contender]
    torchao = machine.installed_version("torchao")
    if compare.PT2E in contenders and not torchao:
        raise te_ops.Error('PT2E needs torchao: pip install ".[bench]", or choose with --contender')
    os.environ.setdefault("PYTHONWARNINGS", QUIET)
    report = summary.header(
        batch=batch,
        size=size,
        rounds=rounds,
        torch_threads=torch.get_num_threads(),
        omp_wait_policy=os.environ.get("OMP_WAIT_POLICY"),
    )
    report["versions"]["torchao"] = torchao
    print(report["machine"]["cpu"])
    start = time.perf_counter()

    for name, order in itertools.product(network or Network, memory_format or Format):
        build = getattr(networks, name.value)
        case = compare.Case(build, networks.prepare_qat, order.value, batch, size)
        if profile:
            for title, step in case.steps(contenders).items():
                print(f"\n{name.value}, {order.value}, {title}\n{step.profile()}")
            continue
        show(result := measure(name.value, case, contenders, rounds))
        report.setdefault("cases", []).append(result)
        report["run_seconds"] = time.perf_counter() - start
        if json:
            summary.write_json(json, report)


if __name__ == "__main__":
    with one_message():
        typer.run(main)
