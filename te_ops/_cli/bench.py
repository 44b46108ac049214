"""The `bench` command."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from te_ops._bench import sampling, summary, timing
from te_ops._bench.gpu import Gpu
from te_ops._bench.peers import GPU_PEERS, PEERS
from te_ops._bench.peers.baselines import BASELINES
from te_ops._bench.run import run
from te_ops._cli import flags
from te_ops._cli.request import Request
from te_ops._errors import BadValue
from te_ops._spelling import suggestion

_Ops = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="OP",
        help="Catalogue ops, patterns such as 'fused_*', or FILE.py:NAME. Default: the catalogue.",
    ),
]
_Peers = Annotated[
    str | None,
    typer.Option(
        "--peers",
        metavar="NAMES",
        help=f"Some of {','.join(PEERS)} (on a GPU, {','.join(GPU_PEERS)}), or none. "
        f"Default: those installed. On request: {','.join(BASELINES)}.",
    ),
]
_Sample = Annotated[
    int | None,
    typer.Option(
        "--sample",
        metavar="N",
        min=1,
        help="Take N cases of each op, spread evenly over shapes, layouts and dtypes.",
    ),
]
_RandomShapes = Annotated[
    int | None,
    typer.Option("--random-shapes", metavar="N", min=1, help="Deal N random shapes to the ops."),
]
_Seed = Annotated[int, typer.Option("--seed", metavar="N", help="The seed of --random-shapes.")]
_Lost = Annotated[
    Path | None,
    typer.Option("--lost", metavar="FILE", help="Take the cases that these results lost."),
]
_Rounds = Annotated[
    int, typer.Option("--rounds", metavar="N", min=1, help="Turns that each contender gets.")
]
_PageFaults = Annotated[
    bool,
    typer.Option("--page-faults", help="Leave the allocator alone, so that fresh outputs fault."),
]
_NoCheck = Annotated[
    bool, typer.Option("--no-check", help="Skip the reference, for cases that have passed it.")
]
_CompileOnly = Annotated[
    bool,
    typer.Option("--compile-only", help="Fill the compilers' caches for this run; time nothing."),
]
_Json = Annotated[
    Path | None,
    typer.Option("--json", metavar="FILE", help="Write the results here, after every case."),
]


def bench(
    ops: _Ops = None,
    shapes: flags.Shapes = None,
    layouts: flags.Layouts = None,
    dtypes: flags.Dtypes = None,
    inputs: flags.Inputs = None,
    attributes: flags.Attributes = None,
    grad: flags.Grad = False,
    target: flags.Target = "cpu",
    peers: _Peers = None,
    sample: _Sample = None,
    random_shapes: _RandomShapes = None,
    seed: _Seed = 0,
    lost: _Lost = None,
    rounds: _Rounds = timing.ROUNDS,
    page_faults: _PageFaults = False,
    no_check: _NoCheck = False,
    compile_only: _CompileOnly = False,
    json: _Json = None,
) -> None:
    """Time ops beside PyTorch, JAX and the memory roof.

    Repeat --shape, --layout and --dtype for several. Shapes are read in the first layout given.
    """
    request = Request(shapes, layouts, dtypes, inputs, attributes, target)
    request.refuse_names()
    _refuse_together(sample=sample, random_shapes=random_shapes, lost=lost)
    _refuse_together(shape=shapes, random_shapes=random_shapes)
    settings: dict[str, Any] = {"sample": sample, "target": target}
    if lost:
        if ops or shapes or layouts or dtypes or inputs or attributes or grad:
            raise BadValue("--lost takes its ops and their arguments from the file: give no others")
        if json and json.resolve() == lost.resolve():
            raise BadValue(f"--json would replace the results that --lost reads, {lost}")
        results = filter(summary.is_lost, summary.read_json(lost)["cases"])
        if not (cases := list(map(sampling.case_of, results))):
            print(f"{lost} has no lost case")
            return
    elif random_shapes:
        cases = sampling.on_random_shapes(request.groups(ops), random_shapes, seed)
        settings |= {"random_shapes": random_shapes, "seed": seed}
    else:
        cases = request.choose(ops, sample)
    if request.on_gpu and (no_check or compile_only):
        raise BadValue(f"--no-check and --compile-only are for the CPU, got --target {target}")

    gpu = Gpu() if request.on_gpu else None
    kinds = _choose_peers(peers, GPU_PEERS, {}) if gpu else _choose_peers(peers, PEERS, BASELINES)
    run(
        [dataclasses.replace(case, target=request.target) for case in cases],
        kinds if not grad and any(case.record for case in cases) else [],
        json,
        gpu=gpu,
        rounds=rounds,
        grad=grad,
        check=not no_check,
        page_faults=page_faults,
        compile_only=compile_only,
        **settings,
    )


def _refuse_together(**values: Any) -> None:
    given = [f"--{name.replace('_', '-')}" for name, value in values.items() if value]
    if len(given) > 1:
        raise BadValue(f"give {given[0]} or {given[1]}, not both")


def _choose_peers(
    text: str | None, usual: Mapping[str, Any], on_request: Mapping[str, Any]
) -> list[Any]:
    if text is None:
        return [kind for kind in usual.values() if kind.installed()]
    kinds = {**usual, **on_request}
    names = [] if text.lower() == "none" else [name.strip() for name in text.lower().split(",")]
    for name in names:
        if name not in kinds:
            known = f"{', '.join(kinds)} or none"
            raise BadValue(f"--peers takes {known}, got {name!r}{suggestion(name, kinds)}")
        if not kinds[name].installed():
            kind = kinds[name]
            raise BadValue(f"--peers {name} needs {kind.package}: install {kind.requirement}")
    return [kinds[name] for name in dict.fromkeys(names)]
