"""Time whole training steps on a GPU, with and without `accelerate`, beside torch.compile."""

import sys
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


def show(case: dict[str, Any]) -> None:
    print(f"{case['network']}, {case['memory_format']}")
    for name, result in case["contenders"].items():
        taken = display.duration(result["seconds"]) if "seconds" in result else "ran, emulated"
        print(f"  {name:<30}{result.get('failed', taken)}")
    for name, ratio in case["ratios"].items():
        print(f"  {name.replace('_', ' '):<30}{ratio:.2f}", flush=True)


def main(
    network: Annotated[list[Network] | None, typer.Option(help="Default: both.")] = None,
    memory_format: Annotated[list[Format] | None, typer.Option(help="Default: both.")] = None,
    contender: Annotated[list[Contender] | None, typer.Option(help="Default: all.")] = None,
    batch: Annotated[int, typer.Option(min=2)] = 64,
    size: Annotated[int, typer.Option(min=1, help="The images' height and width.")] = 224,
    rounds: Annotated[int, typer.Option(min=1)] = ROUNDS,
    json: Annotated[Path | None, typer.Option(help="Write the results here.")] = None,
) -> None:
    check_destination(json)
    gpu, contenders = Gpu(), [choice.value for choice in contender or Contender]
    torchao = machine.installed_version("torchao")
    if not (torchao or contender):
        print("PT2E is left out, as it needs torchao")
        contenders.remove(compare.PT2E)
    report = summary.header(gpu.describe(), batch=batch, size=size, rounds=rounds)
    report["versions"]["torchao"] = torchao
    report["cases"] = []
    formats = [choice.value for choice in memory_format or Format]
    # A network at a time, so that a run that is cut short keeps those that it has done.
    for name in (choice.value for choice in network or Network):
        build = getattr(networks, name)
        cases = [compare.Case(build, networks.prepare_qat, f, batch, size) for f in formats]
        for order, result in zip(formats, on_gpu.measure(cases, contenders, rounds), strict=True):
            report["cases"].append({"network": name, "memory_format": order} | result)
            show(report["cases"][-1])
        if json:
            summary.write_json(json, report)
    if any("failed" in r for case in report["cases"] for r in case["contenders"].values()):
        raise te_ops.Error("a contender failed")


if __name__ == "__main__":
    with one_message():
        typer.run(main)
