"""The kit's `__main__.py`. It runs before te_ops can be imported, on the standard library alone."""

import contextlib
import hashlib
import io
import json
import os
import re
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

#: What the wheels and the compiler are built for.
_PYTHON = (3, 12)
_OLDEST = {"numpy": (2, 1), "ml_dtypes": (0, 5)}
_FOR_THE_STAGES = {
    "TE_OPS_TEST_DEVICE": "gpu",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "PYTHONUNBUFFERED": "1",
}


@contextlib.contextmanager
def unpacked(archive: str) -> Iterator[Path]:
    """A temporary folder with the kit's content, from which `te_ops` is then imported."""
    with tempfile.TemporaryDirectory(prefix="te-ops-kit-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        _extract(archive, folder)
        if missing := [package for package in _OLDEST if not _is_installed(package)]:
            wheels = sorted(folder.glob("wheels/*.whl"))
            if not wheels or sys.version_info[:2] != _PYTHON:
                needs = ", ".join("{} {}.{}".format(p, *_OLDEST[p]) for p in missing)
                sys.exit(
                    f"Error: the kit needs {needs} or later, and has no wheels for this Python"
                )
            for wheel in wheels:
                # PyTorch may depend on the version that is installed.
                if wheel.name.partition("-")[0] in missing:
                    _extract(wheel, folder)
        _extract_pieces(Path(archive).parent, folder)
        sys.path.insert(0, name)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (name, os.getenv("PYTHONPATH"))))
        os.environ.update(_FOR_THE_STAGES)
        os.environ["TE_OPS_CACHE_DIR"] = str(folder / "cache")
        # The user's records would shape the kernels, and a tuning run would add to them.
        os.environ["TE_OPS_TUNING_DIR"] = str(folder / "records")
        # The workers are the parallelism. These are read on import.
        for library in ("OMP_NUM", "OPENBLAS_NUM", "TE_OPS_NUM", "TORCHINDUCTOR_COMPILE"):
            os.environ[f"{library}_THREADS"] = "1"
        yield folder


def _extract(archive: str | Path, folder: Path) -> None:
    with zipfile.ZipFile(archive) as opened:
        opened.extractall(folder)


def _extract_pieces(beside: Path, folder: Path) -> None:
    """Unpack the compiler of a whole kit."""
    digests, content = json.loads((folder / "manifest.json").read_text())["pieces"], b""
    if digests and sys.version_info[:2] != _PYTHON:
        sys.exit(f"Error: the kit's compiler needs Python 3.12, got {sys.version.split()[0]}")
    for name, digest in digests.items():
        if not (beside / name).is_file():
            sys.exit(f"Error: the kit needs {name} beside it, in {beside.absolute()}")
        piece = (beside / name).read_bytes()
        if hashlib.sha256(piece).hexdigest() != digest:
            sys.exit(
                f"Error: {beside / name} is cut short, or belongs to another kit: copy it again"
            )
        content += piece
    if content:
        with tarfile.open(fileobj=io.BytesIO(content), mode="r|xz", bufsize=1 << 16) as opened:
            opened.extractall(folder, filter="data")


def _is_installed(package: str) -> bool:
    try:
        release = re.findall(r"\d+", metadata.version(package))[:2]
    except metadata.PackageNotFoundError:
        return False
    return tuple(map(int, release)) >= _OLDEST[package]


if __name__ == "__main__":
    with unpacked(os.path.dirname(__file__)) as kit:
        from benchmarks.kit.stages import main

        sys.exit(main(kit))
