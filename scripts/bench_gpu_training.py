"""Time whole training steps on a GPU: under the back end and `accelerate`, beside Inductor."""

import itertools
import math
import sys
import time
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer

import te_ops
from benchmarks.training import compare
from benchmarks.training import gpu as on_gpu
from te_ops._bench import display, machine, summary
from te_ops._bench.gpu import Gpu
from te_ops._bench.run import check_destination
from te_ops._bench.timing import ROUNDS
from te_ops._cli.errors import one_message

sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "qat"))
import networks

Network = Enum("Network", {name: name for name in ("ResNet18", "MobileNetV2")})
Format = Enum("Format", {name: name for name in ("channels_last", "contiguous_format")})
Contender = Enum("Contender", {name: name for name in on_gpu.CONTENDERS})
#: Of the budget, for a case's turns. No case begins with less than twice as much left.
_TURNS_SECONDS = 30
#: What a case may take to compile, if so much is left.
_COMPILE_SECONDS = 180


def show(case: dict[str, Any]) -> None:
    print(f"{case['network']}, {case['memory_format']}")
    for name, result in case["contenders"].items():
        taken = display.duration(result["seconds"]) if "seconds" in result else "ran, emulated"
        print(f"  {name:<40}{result.get('failed') or result.get('unfinished') or taken}")
        for warning in result.get("warnings", ()):
            print(f"    {warning}")
    for name, ratio in case["ratios"].items():
        print(f"  {name.replace('_', ' '):<40}{ratio:.2f}", flush=True)


def main(
    network: Annotated[list[Network] | None, typer.Option(help="Default: both.")] = None,
    memory_format: Annotated[list[Format] | None, typer.Option(help="Default: both.")] = None,
    contender: Annotated[list[Contender] | None, typer.Option(help="Default: all.")] = None,
    batch: Annotated[int, typer.Option(min=2)] = 64,
    size: Annotated[int, typer.Option(min=1, help="The images' height and width.")] = 224,
    rounds: Annotated[int, typer.Option(min=1)] = ROUNDS,
    json: Annotated[Path | None, typer.Option(help="Write the results here.")] = None,
    seconds: Annotated[int | None, typer.Option(min=1, help="The time budget.")] = None,
) -> None:
    deadline = time.monotonic() + (seconds or math.inf)
    check_destination(json)
    gpu, contenders = Gpu(), [choice.value for choice in contender or Contender]
    torchao = machine.installed_version("torchao")
    if not (torchao or contender):
        print("PT2E is left out, as it needs torchao")
        contenders = [name for name in contenders if not name.startswith(on_gpu.EAGER_PT2E)]
    report = summary.header(gpu.describe(), batch=batch, size=size, rounds=rounds)
    report["versions"]["torchao"] = torchao
    report |= {"cases": [], "skipped": []}
    cases = [*itertools.product(memory_format or Format, network or Network)]
    for number, (order, name) in enumerate(cases, 1):
        labels = {"network": name.value, "memory_format": order.value}
        left = deadline - time.monotonic() - _TURNS_SECONDS
        if left < _TURNS_SECONDS:
            report["skipped"].append(labels)
            print(f"{name.value}, {order.value}: skipped, for lack of time")
        else:
            # A slow compiler may take half of what is left, so that the next case has its chance.
            share = left if number == len(cases) else min(left, max(left / 2, _COMPILE_SECONDS))
            build = getattr(networks, name.value)
            case = compare.Case(build, networks.prepare_qat, order.value, batch, size)
            result = on_gpu.measure(case, contenders, rounds, share if seconds else None)
            report["cases"].append(labels | result)
            show(report["cases"][-1])
        if json:
            summary.write_json(json, report)
    if any("failed" in r for case in report["cases"] for r in case["contenders"].values()):
        raise te_ops.Error("a contender failed")
    if not any("losses" in r for case in report["cases"] for r in case["contenders"].values()):
        raise te_ops.Error("no contender was ready within the time budget")


if __name__ == "__main__":
    with one_message():
        typer.run(main)
