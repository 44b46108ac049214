"""The `tune` command, and `tuning`, which manages records and runs a server."""

import dataclasses
import os
import runpy
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

from te_ops import _libraries
from te_ops._bench import op_cases
from te_ops._bench.op_cases import OpCase
from te_ops._cli import flags
from te_ops._cli.errors import USER_FILES
from te_ops._cli.request import Request
from te_ops._cli.terminal import as_typed
from te_ops._errors import BadValue, Error
from te_ops._runtime import records
from te_ops._tuning import exchange
from te_ops._tuning.jobs import Job
from te_ops._tuning.tune import Settings, run

app = typer.Typer(
    rich_markup_mode=None,
    no_args_is_help=True,
    help="List, export, import or forget tuning records, or measure for another machine.",
)

_TRACKER = typer.Option("--tracker", metavar="HOST:PORT", help="A TVM RPC tracker.")
_KEY = typer.Option("--key", metavar="KEY", help="The name of the tracker's servers.")
_File = Annotated[Path, typer.Argument(metavar="FILE", show_default=False)]
_Pattern = Annotated[str, typer.Argument(metavar="OP", help="An op's name, or a pattern.")]


def tune(
    what: Annotated[
        list[str],
        typer.Argument(
            metavar="OP... | SCRIPT.py [-- ARGUMENTS]",
            help="Catalogue ops, patterns or FILE.py:NAME; or a script, to tune all that it uses.",
            show_default=False,
        ),
    ],
    seconds: Annotated[
        float | None, typer.Option(help="The budget in all; 30 if there is none in trials.")
    ] = None,
    trials: Annotated[int | None, typer.Option(help="The most candidates to try.")] = None,
    timeout: Annotated[float | None, typer.Option(help="The seconds for one candidate.")] = None,
    shape: flags.Shapes = None,
    layout: flags.Layouts = None,
    dtype: flags.Dtypes = None,
    inputs: flags.Inputs = None,
    attributes: flags.Attributes = None,
    grad: flags.Grad = False,
    target: flags.Target = "cpu",
    tracker: Annotated[str | None, _TRACKER] = None,
    key: Annotated[str | None, _KEY] = None,
) -> None:
    """Search for faster schedules, which later calls then use."""
    settings = Settings(seconds, trials, timeout, tracker, key)
    if what[0].endswith(".py"):
        if any([shape, layout, dtype, inputs, attributes, grad, target != "cpu"]):
            raise BadValue("a script chooses its own shapes and target; put its flags after `--`")
        jobs = Job.used_by(lambda: _run_script(what[0], what[1:]))
        if not jobs:
            raise BadValue(f"{what[0]} used no kernel; to tune an op in it, give {what[0]}:NAME")
        budget = settings.budget()
    else:
        budget = settings.budget()
        request = Request(shape, layout, dtype, inputs, attributes, target)
        cases = _cases(what, request)
        jobs = [_job(op_cases.gradient_of(case) if grad else case, request) for case in cases]
    try:
        print(run(jobs, settings, budget))
    except KeyboardInterrupt:
        print(f"Stopped. {budget.spent} trial(s) are kept: run it again to go on.", file=sys.stderr)
        raise typer.Exit(130) from None


def _cases(names: Sequence[str], request: Request) -> Iterator[OpCase]:
    """A case for each combination of the flags that are given, and the usual one of the rest."""
    flagged = {"size": request.shapes, "layout": request.layouts, "dtype": request.dtypes}
    fields = [field for field, given in flagged.items() if given]
    for cases in request.groups(names):
        alike: dict[object, list[OpCase]] = {}
        for case in cases:
            key = tuple(getattr(case.workload, f) for f in fields) if case.workload else case.label
            alike.setdefault(key, []).append(case)
        yield from map(op_cases.usual, alike.values())


def _job(op_case: OpCase, request: Request) -> Job:
    """A job whose arrays are made when its turn comes. It makes up random ones itself."""
    blank = op_case.make(True)
    job = Job.of_op(op_case.op.bind(**blank.attributes), blank.inputs, op_case.target)
    has_samples = op_case.workload and not job.wanted.extents
    is_realistic = has_samples or any(given.path for given in request.inputs)
    examples = (lambda: op_case.make(False).inputs) if is_realistic else tuple
    return dataclasses.replace(job, examples=examples)


def _run_script(file: str, arguments: Sequence[str]) -> None:
    """Run a script in this process, as `python FILE ARGUMENTS` would."""
    path = Path(file).absolute()
    if not path.is_file():
        raise BadValue(f"no such file: {file}")
    USER_FILES.add(str(path))
    sys.path.insert(0, str(path.parent))
    ours, sys.argv = sys.argv, [file, *arguments]
    try:
        runpy.run_path(str(path), run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            raise Error(f"{file} exited with {stop.code!r}, so nothing was tuned") from None
    finally:
        sys.argv = ours


@app.command("list")
def list_records(op: _Pattern = "*") -> None:
    """Show what stands for each fused group and device."""
    print(records.directory())
    for one in exchange.stored(as_typed(op)):
        if one.records:
            verdict = records.verdict(one.records)
            outcome = records.describe(verdict.config) or "default" if verdict else "no verdict yet"
            if verdict and verdict.config and verdict.seconds:
                outcome += f", {1 / verdict.ratio:.2f}x"
            latest = verdict or one.records[-1]
            trials = sum(record.kind == records.TRIAL for record in one.records)
            print(f"{latest.kernel}\n    {outcome}; {trials} trial(s); {latest.device}")
        if one.unreadable:
            print(f"{one.path}: {one.unreadable} line(s) are damaged, or from a newer te-ops")


@app.command()
def export(file: _File, op: _Pattern = "*") -> None:
    """Write the records to a file."""
    print(f"Wrote {exchange.export(file, as_typed(op))} record(s) to {file}")


@app.command("import")
def import_(file: _File) -> None:
    """Add a file's records to those here."""
    added, known, unreadable = exchange.import_(file)
    print(f"Added {added} record(s); {known} were here already")
    if unreadable:
        print(f"Skipped {unreadable} line(s) that are damaged, or from a newer te-ops")


@app.command()
def forget(op: _Pattern) -> None:
    """Remove an op's records for good. '*' is every op."""
    print(f"Removed {exchange.forget(as_typed(op))} record(s)")


@app.command()
def serve(
    tracker: Annotated[str, _TRACKER],
    key: Annotated[str, _KEY],
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="The first port to try.")] = 9091,
) -> None:
    """Measure candidates for a tracker's clients. It runs whatever code they send."""
    _libraries.import_compiler()
    from te_ops._tuning import rpc_server

    try:
        rpc_server.serve(tracker, key, host, port)
    except KeyboardInterrupt:
        os._exit(130)  # TVM's listening thread cannot be stopped, and Python would wait for it.
