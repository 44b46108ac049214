"""Keeps the tests out of the user's cache, and gives them ways to see what the compiler does."""

import os
import runpy
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

pytest.register_assert_rewrite("tests.schedules.cuda.harness")


def pytest_addoption(parser):
    parser.addoption(
        "--cpu",
        choices=("avx2", "x86-64"),
        help="test as if this machine had no later instructions",
    )


def pytest_configure(config):
    """The processes that tests start find the same module as their `sitecustomize`."""
    if level := config.getoption("--cpu"):
        folder = ROOT / "tests" / "older_cpu"
        paths = filter(None, (str(folder), os.environ.get("PYTHONPATH")))
        os.environ.update(TE_OPS_TEST_CPU=level, PYTHONPATH=os.pathsep.join(paths))
        runpy.run_path(str(folder / "sitecustomize.py"))


@pytest.fixture(scope="session", autouse=True)
def _session_cache(tmp_path_factory):
    """A cold cache for the session, unless the caller has chosen a folder."""
    with pytest.MonkeyPatch.context() as patch:
        if not os.environ.get("TE_OPS_CACHE_DIR"):
            patch.setenv("TE_OPS_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("TE_OPS_TUNING_DIR", raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def _verified_ir():
    """Runs the IR's verifier after every compiler pass in this process."""
    from te_ops import Error
    from te_ops._pipeline.observers import observing

    def verify(snapshot):
        try:
            snapshot.verify()
        except Error as error:
            # Not an Exception, which the compiler or a test might take for a refusal.
            pytest.fail(str(error))

    with observing(verify):
        yield


@pytest.fixture
def cache_dir(tmp_path, monkeypatch):
    """A cache folder for this test alone. It does not exist yet."""
    folder = tmp_path / "cache"
    monkeypatch.setenv("TE_OPS_CACHE_DIR", str(folder))
    return folder


@pytest.fixture
def builds(monkeypatch):
    """The names of the ops that the compiler has generated code for during the test."""
    from te_ops._pipeline import package

    names, emit = [], package.emit

    def counted(traced, target, **options):
        names.append(traced.signature.op)
        return emit(traced, target, **options)

    monkeypatch.setattr(package, "emit", counted)
    return names


@pytest.fixture
def python():
    """Runs code in a new interpreter, fails if it does, and returns what it printed."""

    def run(code, *arguments, **environment):
        finished = subprocess.run(
            [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
            env=os.environ | environment,
            cwd=ROOT,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert finished.returncode == 0, finished.stderr
        return finished.stdout.strip()

    return run
