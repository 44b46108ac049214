"""Tuning records: what was tried for each fused group on each device, and what won.

They are the user's data, so they lie apart from the cache's entries, and nothing prunes them. A
file is only ever appended to. Each line has a checksum, and one that is damaged spoils no other.
"""

import contextlib
import fcntl
import functools
import hashlib
import json
import math
import os
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from te_ops._errors import BadFile
from te_ops._runtime import cache, devices
from te_ops._runtime.target import Target

FORMAT = 1
TRIAL, VERDICT = "trial", "verdict"

_GROUP = re.compile(r"[0-9a-f]{24}")
_FILE = re.compile(r"[0-9a-f]{16}\.jsonl")
_SHAPE = re.compile(r"\w\[(\d{1,19}(?:,\d{1,19})*)\]")


@dataclass(frozen=True)
class Record:
    """A trial of a configuration, or the verdict that kernels are to use it."""

    kind: str
    group: str
    device: str
    #: The fields that differ from the default configuration. With none, a verdict is for that.
    config: dict[str, Any]
    #: Since the epoch. The latest verdict holds.
    time: float
    #: The kernel that the group was timed in, and its seconds with and without `config`.
    kernel: str = ""
    seconds: float | None = None
    default_seconds: float | None = None
    #: Why the candidate was dropped, if it was.
    failure: str = ""
    #: Digests of the te-ops that generated the code, and of the code.
    release: str = ""
    code: str = ""

    @property
    def ratio(self) -> float:
        """Below 1 if it was faster than the default."""
        if self.failure or not (self.seconds and self.default_seconds):
            return math.inf
        return self.seconds / self.default_seconds


def describe(config: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in sorted(config.items()))


def directory() -> Path:
    if chosen := os.environ.get("TE_OPS_TUNING_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()
    if os.environ.get("TE_OPS_CACHE_DIR"):
        return cache.directory() / "tuning"
    import platformdirs

    try:
        return platformdirs.user_data_path("te-ops", appauthor=False) / "tuning"
    except RuntimeError:  # A user with no home has no records.
        return Path(os.devnull)


def winners(groups: Iterable[str], target: Target) -> dict[str, dict[str, Any]]:
    """The configuration of each of these groups for which tuning has beaten the default."""
    return {group: r.config for group, r in verdicts(groups, target).items() if r.config}


def verdicts(groups: Iterable[str], target: Target) -> dict[str, Record]:
    """Of those of these groups that have been tuned for a target."""
    found = {}
    for group in groups:
        if not os.path.isdir(directory() / group):
            continue
        if device := devices.at(target.device).tuning_name(target):
            stored = read(group, device)
        else:  # The kernel is for another machine, of which we know only the architecture.
            everywhere = (r for path in files(group) for r in _read(path))
            kind = f"{target.device} {target.options} "
            stored = [r for r in everywhere if r.device.startswith(kind)]
        if latest := verdict(stored):
            found[group] = latest
    return found


def may_be_tuned(shapes: Iterable[Sequence[int]]) -> bool:
    """Whether one kernel that has a verdict has arrays of all these sizes. It needs no trace."""
    sizes = {math.prod(shape) for shape in shapes if shape}
    return any(sizes <= tuned for tuned in _tuned_sizes(directory()))


@functools.cache
def _tuned_sizes(folder: Path) -> set[frozenset[int]]:
    kernels = {record.kernel for path in files() for record in _read(path, kind=VERDICT)}
    return {
        frozenset(math.prod(map(int, shape.split(","))) for shape in _SHAPE.findall(kernel))
        for kernel in kernels
    }


forget_tuned_sizes = _tuned_sizes.cache_clear


def verdict(stored: Iterable[Record]) -> Record | None:
    return max((r for r in stored if r.kind == VERDICT), key=lambda r: r.time, default=None)


def read(group: str, device: str) -> list[Record]:
    return [r for r in _read(_path(group, device)) if (r.group, r.device) == (group, device)]


def latest(device: str, count: int) -> list[list[Record]]:
    """The records of each of the groups that were last tuned on a device."""
    changed = {}
    for path in files():
        with contextlib.suppress(OSError):  # Another process has forgotten it.
            if path == _path(group := path.parent.name, device):
                changed[group] = path.stat().st_mtime
    return [read(group, device) for group in sorted(changed, key=changed.__getitem__)[-count:]]


def append(record: Record) -> None:
    """When this returns, the record outlives the process."""
    path = _path(record.group, record.device)
    check_writable()
    try:
        path.parent.mkdir(exist_ok=True)
        with open(path, "a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)  # Over NFS, appends are not atomic without it.
            size = file.seek(0, os.SEEK_END)
            is_torn = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
            file.write(b"\n" * is_torn + encode(record))
    except OSError as error:
        raise _unwritable(error.strerror) from error


def check_writable() -> None:
    """Make the folder, so that no trial is spent on records that cannot be kept."""
    try:
        cache.make_private(directory())
    except OSError as error:
        raise _unwritable(error.strerror) from error
    if not os.access(directory(), os.W_OK | os.X_OK):
        raise _unwritable("it is read-only")


def _unwritable(reason: str | None) -> BadFile:
    return BadFile(
        f"tuning records cannot be written in {directory()} ({reason}); "
        "set TE_OPS_TUNING_DIR to a writable folder"
    )


def files(group: str = "*") -> list[Path]:
    """The folder may hold the user's own files too, so only names like ours count."""
    found = directory().glob(f"{group}/*.jsonl")
    return sorted(p for p in found if _GROUP.fullmatch(p.parent.name) and _FILE.fullmatch(p.name))


def encode(record: Record) -> bytes:
    content = {"format": FORMAT, **asdict(record)}
    return json.dumps({**content, "crc32": _checksum(content)}).encode() + b"\n"


def decode(data: bytes) -> tuple[list[Record], int]:
    """The records, and the number of lines that are damaged or of a newer format."""
    lines = [line for line in data.splitlines() if line.strip()]
    sound = [record for line in lines if (record := _decode_line(line))]
    return sound, len(lines) - len(sound)


def _decode_line(line: bytes) -> Record | None:
    try:
        content = json.loads(line)
        if content.pop("crc32") != _checksum(content) or content["format"] != FORMAT:
            return None
        # A later release may add fields without a new format.
        known = {field.name: field.type for field in fields(Record) if field.name in content}
        record = Record(**{name: content[name] for name in known})
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return None
    texts = [content[name] for name, kind in known.items() if kind is str]
    numbers = [record.time, record.seconds or 0, record.default_seconds or 0]
    is_sound = (
        all(isinstance(text, str) for text in texts)
        and all(isinstance(number, int | float) and 0 <= number < math.inf for number in numbers)
        and isinstance(record.config, dict)
        and _GROUP.fullmatch(record.group)
    )
    return record if is_sound else None


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def _read(path: Path, kind: str = "") -> list[Record]:
    """With a `kind`, most lines of other kinds are not even decoded."""
    try:
        lines = [line for line in path.read_bytes().splitlines() if kind.encode() in line]
    except OSError:
        return []
    return [record for record in map(_decode_line, lines) if record and kind in ("", record.kind)]


def _path(group: str, device: str) -> Path:
    return directory() / group / f"{hashlib.sha256(device.encode()).hexdigest()[:16]}.jsonl"
