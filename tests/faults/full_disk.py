"""Writes that the system really refuses, part of the way through."""

import contextlib
import os
import resource
import tempfile
import warnings
from pathlib import Path

import numpy as np

import te_ops
from te_ops._cli import array_files
from te_ops._export import export
from te_ops._runtime import cache
from tests.faults.support import (
    X,
    assert_no_entry_is_damaged,
    check,
    in_child,
    refused,
    scaled_sums,
)

_PAGE = 4096


def with_a_size_limit():
    """RLIMIT_FSIZE, which needs no privilege and binds root too."""

    def fail_to_write(limit):
        with _size_limit(limit), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            check(1)  # It is on disk.
            with refused("`ulimit -f`"):
                check(3)
            cache.write(cache.entry_name(cache.GLUE, "large"), bytes(10 * _PAGE))
            *saves, export_it = _writes(Path(), second)
            for write in saves:
                with refused("File too large"):
                    write()
            with refused("`ulimit -f`"):  # LLVM writes the object file first.
                export_it()
        (warning,) = caught
        assert "File too large" in str(warning.message)

    first, second = scaled_sums(1).compile(X), scaled_sums(2).compile(X)
    for write in _writes(Path(), first):
        write()
    before, limits = _contents(Path()), (0, 1, 100, 2000)
    for limit in limits:
        in_child(fail_to_write, limit)
        after = _contents(Path())
        assert before.items() <= after.items()
        assert all(path.suffix == f".{cache.GROUPS}" for path in after.keys() - before)  # tiny

    tempfile.tempdir = os.devnull  # Building needs no folder.
    check(4)
    return 6 * len(limits) + 1


def on_a_small_file_system(mount):
    """The cache, TMPDIR and the user's files all on `mount`, with ever more room left on it."""

    def work(factor):
        warnings.simplefilter("ignore")
        check(factor)
        kernel = scaled_sums(factor).compile(X)
        for write in _writes(folder, kernel):
            with contextlib.suppress(te_ops.Error):
                write()
        assert_no_entry_is_damaged()
        for name in ("saved.teops", "exported.teops"):
            if (folder / name).exists():
                check(factor, te_ops.load(folder / name))
        assert len(list(folder.glob("exported.*"))) in (0, 4)
        for path in folder.glob("*.np?"):
            assert np.array_equal(array_files.read(path, "x" if path.suffix == ".npz" else None), X)
        assert not list(folder.rglob("*.tmp"))

    check(1)
    rooms = range(0, 24 * _PAGE, _PAGE)
    for factor, room in enumerate(rooms, 2):
        with tempfile.TemporaryDirectory(dir=mount) as name:
            folder, status = Path(name), os.statvfs(mount)
            (folder / "filler").write_bytes(bytes(status.f_bavail * status.f_frsize - room))
            os.environ["TE_OPS_CACHE_DIR"] = tempfile.tempdir = name
            in_child(work, factor)
    return 5 * len(rooms)


@contextlib.contextmanager
def _size_limit(limit):
    """Lifted at the end, so that a traceback can be written."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def _writes(folder, kernel):
    return [
        lambda: kernel.save(folder / "saved.teops"),
        lambda: array_files.write(folder / "one.npy", {"x": X}),
        lambda: array_files.write(folder / "several.npz", {"x": X}),
        lambda: export(kernel, folder, "exported"),
    ]


def _contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
