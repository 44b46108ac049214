"""The disk cache: checksummed entries, published atomically, dropped least recently used first.

It takes no locks. Processes that race on an entry each write a sound copy and the last one stays,
and an entry that is damaged or vanishes is only a miss. A write lists a large folder only when its
tally says that it may be over its cap.
"""

import contextlib
import functools
import hashlib
import itertools
import math
import os
import re
import stat
import time
import warnings
from pathlib import Path
from typing import NamedTuple

from te_ops._errors import BadFile, BadValue
from te_ops._runtime import artifact, files, tally

KERNEL = "kernel"
GLUE = "glue"
CUBIN = "cubin"
SOURCE = "source"
GROUPS = "groups"
DOMAINS = "domains"
SPLIT = "split"
GRAPH = "graph"

_DEFAULT_MEGABYTES = 1024
_DIGEST_SIZE = 32
_ABANDONED_SECONDS = 3600
#: A folder with no more files than this is listed at every write, and has no tally.
_FEW_FILES = 64
#: Pruning frees one part in so many, of the cap or of the entries, so that it is seldom needed.
_SPARE_PARTS = 16
# The folder may be one that holds the user's own files, so only names like ours are ever removed.
_KINDS = KERNEL, GLUE, CUBIN, SOURCE, GROUPS, DOMAINS, SPLIT, GRAPH
_ENTRY = re.compile(rf"[0-9a-f]{{64}}\.({'|'.join(_KINDS)})")

_warned: set[Path] = set()


class Entry(NamedTuple):
    last_used: float
    location: str  # Making a Path for each would take as long as the listing.
    size: int

    @property
    def path(self) -> Path:
        return Path(self.location)


def directory() -> Path:
    if chosen := os.environ.get("TE_OPS_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()
    import platformdirs

    try:
        return platformdirs.user_cache_path("te-ops", appauthor=False)
    except RuntimeError:  # A user with no home, as in many containers, gets the warning.
        return Path(os.devnull)


def capacity() -> int:
    """The cap on the cache's size, in bytes."""
    text = os.environ.get("TE_OPS_CACHE_MAX_MB") or str(_DEFAULT_MEGABYTES)
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return int(float(text) * 2**20)
    raise BadValue(f"TE_OPS_CACHE_MAX_MB must be a number of 0 or more, got {text!r}")


def entry_name(kind: str, *parts: str) -> str:
    """The name of the entry that `parts` determine."""
    return f"{hashlib.sha256(repr(parts).encode()).hexdigest()}.{kind}"


def read(name: str) -> bytes | None:
    folder = directory()
    if reason := distrust(folder):
        _warn_once(folder, reason)
        return None
    try:
        content = _verified(folder / name)
    except OSError:
        return None
    _touch(folder / name)
    return content


def write(name: str, content: bytes) -> None:
    """Store an entry if the folder allows it, and warn once if not."""
    folder, limit = directory(), capacity()
    try:
        make_private(folder)
        if reason := distrust(folder):
            _warn_once(folder, reason)
            return
        with files.replacing(folder / name, mode=0o644) as file:
            file.write(_checksum(name, content) + content)
        _touch(folder / name)
        bound = tally.add(folder, _DIGEST_SIZE + len(content))
        while bound > limit:
            bound = _recount(folder, limit)
    except OSError as error:
        _warn_once(folder, f"it cannot be written ({error.strerror or error})")


def make_private(folder: Path) -> None:
    """Make a folder and its missing parents, for this user alone whatever the umask."""
    if not folder.parent.exists():
        make_private(folder.parent)
    folder.mkdir(mode=0o700, exist_ok=True)


def entries() -> list[Entry]:
    """The cached kernels, least recently used first."""
    return [entry for entry in _scan()[0] if entry.location.endswith(f".{KERNEL}")]


def describe(entry: Entry) -> str:
    with contextlib.suppress(OSError, BadValue):
        saved = artifact.decode(_verified(entry.path) or b"")
        limits = " and ".join(saved.domain.limits())
        return f"{saved.signature}{f' where {limits}' if limits else ''}"
    return "damaged"


def size() -> int:
    return sum(entry.size for entry in _scan()[0])


def clear() -> int:
    """Empty the cache, and return how many kernels went."""
    kernels = [entry.path for entry in entries()]
    if stuck := [path for path in kernels if not files.remove(path) and path.exists()]:
        raise BadFile(f"{len(stuck)} of the kernels in {directory()} cannot be removed")
    tally.remove(directory())
    _prune(0)
    return len(kernels)


def problem() -> str | None:
    """Why kernels cannot be kept in the folder, if they cannot. Writes nothing."""
    folder = directory()
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not existing.is_dir():
        return f"{existing} is not a folder"
    if not os.access(existing, os.W_OK | os.X_OK):
        return f"{existing} cannot be written"
    return distrust(folder)


def distrust(folder: Path) -> str | None:
    """Entries are machine code: whoever can write them can run anything as this user."""
    with contextlib.suppress(OSError):
        status = folder.stat()
        if status.st_mode & stat.S_IWOTH:
            return "every user can write to it, so its code is not safe to load"
        # Anyone can make /tmp/kernels before the user who names it does.
        if status.st_uid not in (0, os.geteuid()) and folder.parent.stat().st_mode & stat.S_IWOTH:
            return "another user made it, in a folder that every user can write to"
    return None


def _checksum(name: str, content: bytes) -> bytes:
    # With the name in it, a sound entry under another's name is damaged too.
    return hashlib.sha256(name.encode() + content).digest()


def _verified(path: Path) -> bytes | None:
    """The content of a plain file that is undamaged, and that not every user can write."""
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        mode = os.fstat(file.fileno()).st_mode
        data = file.read() if stat.S_ISREG(mode) and not mode & stat.S_IWOTH else b""
    content = data[_DIGEST_SIZE:]
    return content if data[:_DIGEST_SIZE] == _checksum(path.name, content) else None


def _touch(path: Path) -> None:
    now = time.time_ns()  # finer than the file system's own clock
    with contextlib.suppress(OSError):
        os.utime(path, ns=(now, now))


def _scan() -> tuple[list[Entry], list[Entry]]:
    """The entries, least recently used first, and the temporary files."""
    found, temporary = list[Entry](), list[Entry]()
    with contextlib.suppress(OSError), os.scandir(directory()) as listing:
        for file in listing:
            if (is_entry := _ENTRY.fullmatch(file.name)) or files.TEMPORARY.fullmatch(file.name):
                with contextlib.suppress(OSError):  # another process may just have removed it
                    status = file.stat()
                    entry = Entry(status.st_mtime, file.path, status.st_size)
                    (found if is_entry else temporary).append(entry)
    return sorted(found), temporary


def _recount(folder: Path, limit: int) -> int:
    """Prune the folder, and return a bound on its size, which others may have added to since."""
    with contextlib.suppress(OSError), os.scandir(folder) as listing:
        if any(itertools.islice(listing, _FEW_FILES, None)):
            return tally.restart(folder, functools.partial(_prune, limit))
    tally.remove(folder)
    return _prune(limit)


def _prune(limit: int) -> int:
    """Returns the size of the entries that stay."""
    oldest_first, temporary = _scan()
    for entry in temporary:
        if time.time() - entry.last_used > _ABANDONED_SECONDS:
            files.remove(entry.path)
    total, enough = sum(entry.size for entry in oldest_first), len(oldest_first) // _SPARE_PARTS
    for removed, entry in enumerate(oldest_first):
        if total <= limit - limit // _SPARE_PARTS or (total <= limit and removed >= enough):
            break
        files.remove(entry.path)
        total -= entry.size
    return total


def _warn_once(folder: Path, reason: str) -> None:
    if folder not in _warned:
        _warned.add(folder)
        warnings.warn(
            f"te-ops is not keeping kernels in {folder}: {reason}. "
            "Set TE_OPS_CACHE_DIR to a private, writable folder.",
            RuntimeWarning,
            stacklevel=2,
        )
