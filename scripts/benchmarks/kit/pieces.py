"""Packs TVM, and the other packages that the whole kit needs, in files small enough to send."""

import hashlib
import io
import lzma
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path

from te_ops import _libraries
from te_ops._errors import Error
from te_ops._runtime import files

PIECE_BYTES = 45 << 20

#: The Python and the system that the kit expects.
PLATFORM = (
    "--only-binary=:all:",
    "--python-version=3.12",
    *(f"--platform=manylinux_2_{glibc}_x86_64" for glibc in (17, 24, 27, 28)),
)
_PACKAGES = (
    *("apache-tvm", "apache-tvm-ffi", "apache-tvm-ffi-orcjit", "platformdirs", "rich", "typer"),
    *("hypothesis", "pytest", "pytest-xdist", "expecttest", "torchao"),
)
#: The kit itself has the first two. TVM's copies of other projects' headers are never read, and
#: training needs neither torchao's own kernels nor its tests.
_LEFT_OUT = ("numpy", "ml_dtypes", "tvm/3rdparty", "torchao/_C", "test/")
# Nearly all of it is machine code, which the x86 filter shrinks by a further tenth.
_FILTERS = [{"id": lzma.FILTER_X86}, {"id": lzma.FILTER_LZMA2, "preset": 6}]


def pins(packages: Sequence[str]) -> list[str]:
    """Requirements for the versions that are installed here."""
    return [f"{name}=={_libraries.version(name)}" for name in packages]


def pip(*arguments: str) -> None:
    done = subprocess.run([sys.executable, "-m", "pip", *arguments], capture_output=True, text=True)
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2]
        raise Error(f"pip could not fetch the kit's packages ({reason})")


def write_pieces(folder: Path) -> list[Path]:
    """The parts of one tar.xz. It takes minutes to make, so those of an earlier kit are kept."""
    wanted = pins(_PACKAGES)
    stem = f"te-ops-compiler-{hashlib.sha256(repr(wanted).encode()).hexdigest()[:8]}"
    found = sorted(folder.glob(f"{stem}.?of?"))
    if found and found[0].name.endswith(f"of{len(found)}"):
        return found
    archive = _archive(wanted)
    starts = range(0, len(archive), PIECE_BYTES)
    paths = [folder / f"{stem}.{number + 1}of{len(starts)}" for number in range(len(starts))]
    for path, start in zip(paths, starts, strict=True):
        with files.saving(path) as file:
            file.write(archive[start : start + PIECE_BYTES])
    return paths


def _archive(requirements: Sequence[str]) -> bytes:
    def needed(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        return None if member.name.removeprefix("./").startswith(_LEFT_OUT) else member

    content = io.BytesIO()
    with tempfile.TemporaryDirectory() as site:
        pip("install", "--no-compile", *PLATFORM, "--target", site, *requirements)
        with (
            lzma.open(content, "wb", filters=_FILTERS) as compressed,
            tarfile.open(fileobj=compressed, mode="w|") as archive,
        ):
            archive.add(site, ".", filter=needed)
    return content.getvalue()
