"""Measure whole models, float and quantisation-aware, in eager PyTorch, Inductor and te_ops."""

import json as json_format
import os
import sys
import time
from enum import Enum
from pathlib import Path
from typing import Annotated

import torch
import typer

import te_ops
from benchmarks.models import processes, tables, zoo
from benchmarks.models.processes import COLD, MEMORY, PROFILE, STEPS, WARM
from benchmarks.models.step import EAGER, INDUCTOR, OURS
from te_ops._bench import machine, summary
from te_ops._cli.errors import one_message

#: Inherited by the processes that we start.
QUIET = {"PYTHONWARNINGS": "ignore", "TRANSFORMERS_VERBOSITY": "error", "KINETO_LOG_LEVEL": "6"}

Model = Enum("Model", {name: name for name in zoo.MODELS | zoo.HELD_OUT})
Kind = Enum("Kind", {name: name for name in ("float", "qat")})
Figure = Enum("Figure", {name: name for name in (STEPS, MEMORY, COLD, WARM)})
REUSE = "Keep each case's cache in this folder. Only its first run has a cold figure."


def main(
    model: Annotated[list[Model] | None, typer.Option(help="Default: the six main ones.")] = None,
    held_out: Annotated[bool, typer.Option(help="Default to the three other models.")] = False,
    kind: Annotated[list[Kind] | None, typer.Option(help="Default: both.")] = None,
    contender: Annotated[
        list[str] | None,
        typer.Option(help="A back end to set beside eager. Default: inductor and te_ops."),
    ] = None,
    figure: Annotated[list[Figure] | None, typer.Option(help="Default: all.")] = None,
    rounds: Annotated[int, typer.Option(min=1)] = 9,
    channels_last: Annotated[bool, typer.Option(help="For images and their models.")] = True,
    dropout: Annotated[bool, typer.Option(help="Without, all results can be compared.")] = True,
    inductor_cache: Annotated[Path | None, typer.Option(help=REUSE)] = None,
    te_ops_cache: Annotated[Path | None, typer.Option(help=REUSE)] = None,
    profile: Annotated[bool, typer.Option(help="Print te_ops' profile instead.")] = False,
    json: Annotated[Path | None, typer.Option(help="Write the results here.")] = None,
    resume: Annotated[bool, typer.Option(help="Keep the whole cases in that file.")] = False,
) -> None:
    names = [m.value for m in model] if model else zoo.HELD_OUT if held_out else zoo.MODELS
    cases = [
        zoo.Case(name, each is Kind.qat, channels_last, dropout)
        for name in names
        for each in kind or Kind
        if each is Kind.float or name in zoo.MODELS
    ]
    compilers = contender or ([OURS] if profile else [INDUCTOR, OURS])
    known = [EAGER, *torch.compiler.list_backends(exclude_tags=())]
    if unknown := [name for name in compilers if name not in known]:
        raise te_ops.Error(f"--contender must be an installed back end, got {unknown[0]}")
    if not profile:
        compilers = [name for name in compilers if name != EAGER]
    figures = [PROFILE] if profile else [choice.value for choice in figure or Figure]
    folders = {INDUCTOR: inductor_cache, OURS: te_ops_cache}
    caches = {name: folder for name, folder in folders.items() if folder}
    os.environ.update(QUIET | dict(os.environ))

    report = summary.header(
        rounds=rounds,
        channels_last=channels_last,
        dropout=dropout,
        torch_threads=torch.get_num_threads(),
    )
    report["versions"] |= {p: machine.installed_version(p) for p in ("torchao", "transformers")}
    earlier = json_format.loads(json.read_text()) if resume and json and json.exists() else {}
    report["cases"] = [case for case in earlier.get("cases", []) if "error" not in case]
    print(report["machine"]["cpu"], flush=True)

    for case in cases:
        if any(done["case"] == str(case) for done in report["cases"]):
            continue
        start = time.perf_counter()
        result = processes.run(processes.Job(case, compilers, figures, rounds, caches))
        seconds = time.perf_counter() - start
        print(f"{case}: {result.get('error', 'done')}, after {seconds:.0f} s", file=sys.stderr)
        report["cases"].append({"case": str(case), "qat": case.qat, "seconds": seconds} | result)
        if json and not profile:
            summary.write_json(json, report)

    print(f"\n{tables.render(report['cases'])}")
    if any("error" in case for case in report["cases"]):
        raise typer.Exit(1)


if __name__ == "__main__":
    with one_message():
        typer.run(main)
