"""Zips te-ops: with each case's saved kernels, or with all that the whole kit runs."""

import dataclasses
import hashlib
import io
import json
import tempfile
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import te_ops
from benchmarks.kit import MANIFEST, kernels, pieces
from te_ops._bench import machine
from te_ops._bench.op_cases import OpCase
from te_ops._errors import BadValue, Error
from te_ops._runtime import artifact, files

MOST_BYTES = 40 << 20

#: PyTorch brings neither, so they travel too.
_WHEELS = ("numpy", "ml_dtypes")
#: What the whole kit takes from the clone, beside te_ops. Globs do not follow the link.
_FROM_THE_CLONE = (
    "te_ops/schedules",
    "tests",
    "scripts",
    "examples",
    "docs/ops.md",
    "pyproject.toml",
)
#: Nothing is installed on the GPU machine, so the kit holds what registers the back end.
_REGISTRATION = {
    "METADATA": f"Metadata-Version: 2.1\nName: te-ops\nVersion: {te_ops.__version__}\n",
    "entry_points.txt": (
        "[torch_dynamo_backends]\nte_ops = te_ops.torch._backend.entry:compile_graph\n"
    ),
}


def pack(
    cases: Iterable[OpCase], path: Path, *, wheels: bool = True, whole: bool = False
) -> list[Path]:
    """Write the kit. Returns its files: the zip, and for the whole kit the compiler's pieces."""
    if path.is_dir() or not path.absolute().parent.is_dir():
        raise BadValue(f"the kit needs a file's name in a folder that exists, got {path}")
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as kit:
        if wheels:
            _add_wheels(kit)
        _add_source(kit, ("te_ops", *_FROM_THE_CLONE) if whole else ("te_ops",))
        for name, text in _REGISTRATION.items() if whole else ():
            kit.writestr(f"te_ops-{te_ops.__version__}.dist-info/{name}", text)
        listed = [
            _add_case(kit, number, case, build=not whole) for number, case in enumerate(cases)
        ]
        parts = pieces.write_pieces(path.parent) if whole else []
        manifest = {
            "packed_with": machine.versions() | {"te-ops": te_ops.__version__},
            "pieces": {part.name: hashlib.sha256(part.read_bytes()).hexdigest() for part in parts},
            "cases": listed,
        }
        kit.writestr(MANIFEST, json.dumps(manifest, indent=1))
    if content.tell() > MOST_BYTES:
        size, limit = content.tell() >> 20, MOST_BYTES >> 20
        raise Error(f"the kit would take {size} MiB, and may take {limit}: pack fewer cases")
    with files.saving(path) as file:
        file.write(content.getvalue())
    return [path, *parts]


def _add_source(kit: zipfile.ZipFile, names: Iterable[str]) -> None:
    root = Path(te_ops.__file__).parents[1]
    found = {file for name in names for file in (root / name, *(root / name).rglob("*"))}
    for file in sorted(found):
        if file.is_file() and "__pycache__" not in file.parts:
            kit.write(file, file.relative_to(root))
    # At the top of the kit, so that `python -m` finds this package there.
    here = Path(__file__).parents[1]
    for file in sorted(here.rglob("*.py")):
        kit.write(file, file.relative_to(here.parent))
    kit.write(Path(__file__).with_name("unpack.py"), "__main__.py")


def _add_wheels(kit: zipfile.ZipFile) -> None:
    with tempfile.TemporaryDirectory() as folder:
        try:
            pieces.pip(
                "download", "--no-deps", *pieces.PLATFORM, "-d", folder, *pieces.pins(_WHEELS)
            )
        except Error as error:
            raise Error(f"{error}; pass --no-wheels if the GPU machine has them") from error
        for wheel in sorted(Path(folder).iterdir()):
            kit.write(wheel, f"wheels/{wheel.name}", zipfile.ZIP_STORED)


def _add_case(kit: zipfile.ZipFile, number: int, case: OpCase, *, build: bool) -> dict[str, Any]:
    if not (case.record and case.workload):
        raise BadValue(f"the kit takes only the catalogue's ops, and {case.name} is not one")
    saved = {}
    for name, built in (kernels.configurations(case) if build else {}).items():
        saved[name] = f"kernels/{number}-{case.name}-{name}.teops"
        kit.writestr(saved[name], artifact.encode(built))
    workload = dataclasses.asdict(case.workload)
    return {"op": case.name, "case": case.label, "workload": workload, "kernels": saved}
