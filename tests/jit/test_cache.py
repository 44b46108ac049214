import errno
import os
import stat
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import te_ops
from te_ops import _libraries
from te_ops._jit import disk_cache
from te_ops._runtime import cache, files, tally
from te_ops._runtime.cpu import host
from te_ops.lang import topi
from tests.runtime.small_ops import ramp

X = ramp(4, 6)

pytestmark = pytest.mark.usefixtures("cache_dir")


def times(factor):
    """A new op, which has nothing in memory, as in a new process."""

    @te_ops.op
    def times(x):
        return x * factor

    return times


def name(number):
    return cache.entry_name(cache.KERNEL, str(number))


def test_a_kernel_is_built_once(builds, cache_dir):
    for _ in range(2):
        assert_array_equal(times(2.0)(X), 2 * X)
    assert builds == ["times"]
    assert list(map(cache.describe, cache.entries())) == ["times(x: float32[4,6]) -> float32[4,6]"]
    assert stat.S_IMODE(cache_dir.stat().st_mode) == 0o700


def test_the_key_covers_all_that_shapes_the_code(builds, monkeypatch):
    times(2.0)(X)
    assert_array_equal(times(3.0)(X), 3 * X)
    for x in (X[:2], X.astype("f8"), np.asfortranarray(X)):
        assert_array_equal(times(2.0)(x), 2 * x)
    times(2.0).compile(X, target={"kind": "llvm"})
    assert len(builds) == 6
    for module, function in [(host, "identity"), (disk_cache, "source_digest")]:
        monkeypatch.setattr(module, function, lambda: "another")
        times(2.0).compile(X)
    monkeypatch.setattr(_libraries, "version", lambda _: "9.9")
    times(2.0).compile(X)
    assert len(builds) == 9


def test_the_digest_covers_every_file_of_the_compiler(monkeypatch):
    package, read = Path(te_ops.__file__).parent, set()
    monkeypatch.setattr(Path, "read_bytes", lambda path: read.add(path.resolve()) or b"")
    disk_cache.source_digest.__wrapped__()
    walk = os.walk(package, followlinks=True)
    every = {Path(folder, name).resolve() for folder, _, names in walk for name in names}
    assert (package / "schedules" / "cuda" / "prelude.cuh").resolve() in every
    assert read == {path for path in every if path.suffix not in (".pyc", ".typed")}


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:-500] + bytes([data[-500] ^ 4]) + data[-499:],
    ],
    ids=["empty", "truncated", "bit-flipped"],
)
def test_a_damaged_entry_is_rebuilt(builds, damage):
    times(2.0)(X)
    (entry,) = cache.entries()
    entry.path.write_bytes(damage(entry.path.read_bytes()))
    assert cache.describe(entry) == "damaged"
    for _ in range(2):
        assert_array_equal(times(2.0)(X), 2 * X)
    assert len(builds) == 2


def test_an_entry_under_another_name_is_a_miss(cache_dir):
    cache.write(name(1), b"one")
    os.rename(cache_dir / name(1), cache_dir / name(2))
    assert cache.read(name(2)) is None


def fail_with(code):
    def fail(*arguments, **keywords):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.mark.parametrize("fault", ["read-only", "full", "a file", "world-writable"])
def test_an_unusable_folder_gives_one_warning(fault, cache_dir, monkeypatch):
    # Permissions do not bind root, so the system's refusals are staged.
    if fault == "read-only":
        monkeypatch.setattr(files, "open", fail_with(errno.EROFS), raising=False)
    elif fault == "full":
        monkeypatch.setattr(os, "replace", fail_with(errno.ENOSPC))
    elif fault == "a file":
        cache_dir.touch()
        assert "is not a folder" in cache.problem()
    else:
        cache.write(name(1), b"one")
        cache_dir.chmod(0o777)
        assert "every user" in cache.problem()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for factor in (2.0, 3.0):
            assert_array_equal(times(factor)(X), factor * X)
        assert cache.read(name(1)) is None
    assert len(caught) == 1
    assert str(cache_dir) in str(caught[0].message)
    assert not list(cache_dir.glob("*.tmp"))


def test_the_default_folder_is_private_whatever_the_umask(tmp_path, monkeypatch):
    monkeypatch.delenv("TE_OPS_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "new"))
    umask = os.umask(0)
    try:
        cache.write(name(1), b"one")
    finally:
        os.umask(umask)
    made = (tmp_path / "new", tmp_path / "new" / "te-ops", cache.directory() / name(1))
    assert [stat.S_IMODE(path.stat().st_mode) for path in made] == [0o700, 0o700, 0o644]


def test_an_entry_that_anyone_can_write_or_that_is_no_file_is_a_miss(cache_dir):
    cache.write(name(1), b"one")
    (cache_dir / name(1)).chmod(0o666)
    os.mkfifo(cache_dir / name(2))
    for number in (1, 2):
        assert cache.read(name(number)) is None
        cache.write(name(number), b"again")
        assert cache.read(name(number)) == b"again"


def test_a_folder_that_another_user_made_where_anyone_can(cache_dir, monkeypatch):
    cache.write(name(1), b"one")
    if os.geteuid() == 0:
        os.chown(cache_dir, 12345, -1)
    monkeypatch.setattr(os, "geteuid", lambda: 54321)
    assert cache.read(name(1)) == b"one"  # A colleague's, in a place of their own.
    cache_dir.parent.chmod(0o1777)
    with pytest.warns(RuntimeWarning, match="another user made it"):
        assert cache.read(name(1)) is None


def test_clearing_says_when_it_cannot(monkeypatch):
    cache.write(name(1), b"one")
    monkeypatch.setattr(Path, "unlink", fail_with(errno.EROFS))
    with pytest.raises(te_ops.Error, match=r"1 of the kernels in .* cannot be removed"):
        cache.clear()


def test_a_user_with_no_home(monkeypatch):
    def homeless(*arguments, **keywords):
        raise RuntimeError("could not determine the home directory")

    monkeypatch.delenv("TE_OPS_CACHE_DIR")
    monkeypatch.setattr("platformdirs.user_cache_path", homeless)
    with pytest.warns(RuntimeWarning, match="Set TE_OPS_CACHE_DIR"):
        assert_array_equal(times(2.0)(X), 2 * X)


def test_the_least_recently_used_go_first(monkeypatch):
    monkeypatch.setenv("TE_OPS_CACHE_MAX_MB", "0.3")
    content = bytes(100_000)
    for number in (1, 2, 3):
        cache.write(name(number), content)
    assert cache.read(name(1)) == content
    cache.write(name(4), content)
    assert [entry.path.name for entry in cache.entries()] == [name(3), name(1), name(4)]
    assert 300_000 < cache.size() <= cache.capacity()


def fill(numbers, size=1000):
    """As a copy of another folder would, behind the tally's back."""
    cache.make_private(cache.directory())
    for number in numbers:
        (cache.directory() / name(number)).write_bytes(bytes(size))
        os.utime(cache.directory() / name(number), (number, number))


@pytest.fixture
def listed(monkeypatch):
    """How many entries each listing of the folder has found."""
    counts, scan = [], cache._scan

    def counted():
        found = scan()
        counts.append(len(found[0]))
        return found

    monkeypatch.setattr(cache, "_scan", counted)
    return counts


def test_a_large_folder_under_its_cap_is_listed_once(listed):
    fill(range(100))
    for number in range(100, 200):
        cache.write(name(number), b"new")
    assert listed == [101]


@pytest.mark.parametrize(("count", "old_size"), [(100, 1000), (400, 1000), (800, 100)])
def test_a_full_folder_keeps_its_cap_at_a_flat_cost(monkeypatch, listed, count, old_size):
    monkeypatch.setenv("TE_OPS_CACHE_MAX_MB", str(count * old_size / 2**20))
    fill(range(count), old_size)
    for number in range(count, count + 200):
        cache.write(name(number), bytes(968))
        sizes = [
            file.stat().st_size for file in os.scandir(cache.directory()) if file.name != tally.NAME
        ]
        assert 0.9 * cache.capacity() < sum(sizes) <= cache.capacity()
    assert sum(listed) < 16 * (count + 200)
    kept = [entry.path.name for entry in cache.entries()]
    assert kept == [*map(name, range(count + 200))][-len(kept) :]


def test_a_lower_cap_holds_at_once(monkeypatch):
    fill(range(100))
    cache.write(name(100), b"new")
    monkeypatch.setenv("TE_OPS_CACHE_MAX_MB", "0.05")
    cache.write(name(101), b"new")
    assert cache.size() <= cache.capacity()


def test_what_the_tally_missed_is_found_a_day_later(monkeypatch, cache_dir):
    monkeypatch.setenv("TE_OPS_CACHE_MAX_MB", "0.2")
    fill(range(100))
    cache.write(name(100), b"new")
    fill(range(101, 300))
    (abandoned := cache_dir / f".te-ops-{'0' * 32}.tmp").touch()
    tomorrow = time.time() + 24 * 3600
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    cache.write(name(300), b"new")
    assert cache.size() <= cache.capacity()
    assert not abandoned.exists()


def test_a_write_during_a_count_is_counted(monkeypatch):
    monkeypatch.setenv("TE_OPS_CACHE_MAX_MB", "0.2")
    fill(range(100))
    scan = cache._scan

    def interrupted():
        monkeypatch.setattr(cache, "_scan", scan)
        found = scan()
        cache.write(name(101), bytes(150_000))
        return found

    monkeypatch.setattr(cache, "_scan", interrupted)
    cache.write(name(100), b"new")
    assert 150_000 < cache.size() <= cache.capacity()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "plant",
    [
        Path.touch,
        Path.mkdir,
        os.mkfifo,
        lambda path: path.write_bytes(bytes(16)),
        lambda path: path.write_bytes(bytes(8) + b"\x7f" * 8),
        lambda path: path.symlink_to("notes"),
    ],
    ids=["empty", "folder", "pipe", "zeros", "far-future", "link"],
)
def test_the_cap_holds_with_a_damaged_tally(monkeypatch, cache_dir, plant):
    monkeypatch.setenv("TE_OPS_CACHE_MAX_MB", "0.09")
    fill(range(100))
    (cache_dir / "notes").write_text("mine")
    plant(cache_dir / tally.NAME)
    cache.write(name(100), b"new")
    assert cache.size() <= cache.capacity()
    assert (cache_dir / "notes").read_text() == "mine"


def test_clearing_a_large_folder_leaves_nothing(cache_dir):
    fill(range(100))
    cache.write(name(100), b"new")
    assert cache.clear() == 101
    assert not os.listdir(cache_dir)


def test_a_bad_cap(monkeypatch):
    monkeypatch.setenv("TE_OPS_CACHE_MAX_MB", "lots")
    with pytest.raises(te_ops.Error, match="TE_OPS_CACHE_MAX_MB must be a number"):
        times(2.0)(X)


def test_clearing_removes_only_our_files(cache_dir):
    cache.write(name(1), b"one")
    abandoned, in_progress = (cache_dir / f".te-ops-{digit * 32}.tmp" for digit in "01")
    for path in (abandoned, in_progress, cache_dir / "notes.kernel"):
        path.touch()
    os.utime(abandoned, (0, 0))
    assert cache.clear() == 1
    assert {path.name for path in cache_dir.iterdir()} == {in_progress.name, "notes.kernel"}


def test_threads_that_race_build_once(builds):
    negate = te_ops.op(lambda x: topi.negative(x))
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(negate, [X] * 4)), [-X] * 4)
    assert len(builds) == 1


def test_processes_race_on_a_cold_entry_and_a_later_one_is_warm(python):
    race = """
        import multiprocessing, sys, numpy as np
        from te_ops import ops
        from te_ops.lang import topi

        hook = sys.excepthook
        topi.add  # The children share one import of the compiler.
        assert sys.excepthook is hook
        context = multiprocessing.get_context("fork")
        start = context.Barrier(4)

        def run():
            start.wait()
            assert ops.fused_bn_reduce(np.ones((2, 3, 4, 5), "f4"), layout="NHWC")[0][0] == 24

        children = [context.Process(target=run) for _ in range(4)]
        [child.start() for child in children]
        [child.join() for child in children]
        print([child.exitcode for child in children])
    """
    assert python(race, PATH="") == "[0, 0, 0, 0]"  # There is no C compiler on that PATH.
    assert len(cache.entries()) == 1
    warm = """
        import sys, numpy as np
        from te_ops import ops

        result = ops.fused_bn_reduce(np.ones((2, 3, 4, 5), "f4"), layout="NHWC")
        print(result[0][0], type(result).__module__.startswith("te_ops.ops"))
        print(sorted({"tvm", "torch"} & set(sys.modules)))
    """
    assert python(warm).splitlines() == ["24.0 True", "[]"]
