"""Writes a kernel as files that Python and C programs run without the compiler.

All of them are made from the saved kernel, so the machine code is the same whichever is used.
"""

import contextlib
import re
from pathlib import Path

from te_ops._errors import BadFile, BadValue, naming
from te_ops._export import cpu, cuda
from te_ops._jit.kernel import Kernel
from te_ops._runtime import artifact, files
from te_ops._runtime.artifact import Family

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_]*")


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise BadValue(
            "--name goes into a C function's name, so it takes ASCII letters, digits and "
            f"underscores, and starts with a letter or digit; got {name!r}"
        )


def export(kernel: Kernel, folder: Path, name: str) -> list[Path]:
    """Write the files, and return them. No older file is replaced until all are written."""
    with naming(kernel._signature.op):
        check_name(name)
        saved = kernel._to_save()
        backend = cuda if saved.requirements.device == "cuda" else cpu
        contents = {"teops": artifact.encode(saved), **backend.files(Family.of(saved), name)}
        paths = {folder / f"{name}.{suffix}": content for suffix, content in contents.items()}
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with contextlib.ExitStack() as all_written:
                for path, content in paths.items():
                    file = all_written.enter_context(files.replacing(path))
                    file.write(content)
                    file.flush()
        except OSError as error:
            raise BadFile(f"{folder / name}.* cannot be written: {error.strerror}") from error
        return list(paths)
