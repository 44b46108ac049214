"""Lists, exports, imports and forgets tuning records."""

import codecs
import contextlib
import fnmatch
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from te_ops._errors import BadFile, BadValue
from te_ops._jit import memory_cache
from te_ops._runtime import files, records
from te_ops._runtime.records import Record


class Stored(NamedTuple):
    """One file: the records of a group on a device, and how many lines cannot be read."""

    path: Path
    records: list[Record]
    unreadable: int


def stored(pattern: str = "*") -> list[Stored]:
    """The files of the groups that were tuned in an op whose name matches."""
    found = (Stored(path, *records.decode(_read(path))) for path in records.files())
    return [
        one
        for one in found
        if pattern == "*" or any(fnmatch.fnmatchcase(op_name(r), pattern) for r in one.records)
    ]


def op_name(record: Record) -> str:
    """`vjp(swish)` from `vjp(swish)(x: float32[8]) -> ...`."""
    return record.kernel.partition(": ")[0].rpartition("(")[0]


def export(path: Path, pattern: str = "*") -> int:
    """Returns the number of records written."""
    found = [record for one in stored(pattern) for record in one.records]
    with files.saving(path) as file:
        file.writelines(map(records.encode, found))
    return len(found)


def import_(path: Path) -> tuple[int, int, int]:
    """Add a file's records. Returns how many were new, were known, and cannot be read."""
    content = _read(path)
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # As PowerShell joins files.
        content = content.decode("utf-16", "replace").encode()
    incoming, unreadable = records.decode(content)
    if unreadable and not incoming:
        raise BadValue(
            f"{path} has no tuning record of format {records.FORMAT}: "
            "it is another kind of file, is damaged, or comes from a newer te-ops"
        )
    by_file = defaultdict(list)
    for record in incoming:
        by_file[record.group, record.device].append(record)
    added = 0
    for place, arrivals in by_file.items():
        known = set(map(records.encode, records.read(*place)))
        for record in arrivals:
            if (line := records.encode(record)) not in known:
                records.append(record)
                known.add(line)
                added += 1
    memory_cache.forget_all()
    return added, len(incoming) - added, unreadable


def forget(pattern: str) -> int:
    """Returns the number of records removed."""
    doomed = stored(pattern)
    for one in doomed:
        one.path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # It has another device's.
            one.path.parent.rmdir()
    memory_cache.forget_all()
    return sum(len(one.records) for one in doomed)


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise BadFile(f"{path} cannot be read: {error.strerror}") from error
