"""Writes files so that a full disk or a killed process never leaves half of one."""

import contextlib
import functools
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from te_ops._errors import BadFile

#: What a process that is killed while it writes leaves beside the file.
TEMPORARY = re.compile(r"\.te-ops-[0-9a-f]{32}\.tmp")


@contextlib.contextmanager
def replacing(path: Path, *, mode: int = 0o666) -> Iterator[BinaryIO]:
    """A file to write. Readers see the old one until the block ends, and then all of the new."""
    temporary = path.parent / f".te-ops-{uuid.uuid4().hex}.tmp"
    try:
        with open(temporary, "xb", opener=functools.partial(os.open, mode=mode)) as file:
            yield file
        os.replace(temporary, path)
    finally:
        remove(temporary)


@contextlib.contextmanager
def saving(path: Path) -> Iterator[BinaryIO]:
    """The same for a path that the user chose, which may be a link, a pipe or a device."""
    try:
        if path.exists() and not path.is_file():
            with open(path, "wb") as stream:
                yield stream
            return
        mode = path.stat().st_mode & 0o777 if path.exists() else 0o666
        with replacing(Path(os.path.realpath(path)), mode=mode) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())  # Unlike a cache entry, it cannot be made again unasked.
    except OSError as error:
        raise BadFile(f"{path} cannot be written: {error.strerror or error}") from error


def remove(path: Path) -> bool:
    try:
        path.unlink()
    except OSError:
        return False
    return True
