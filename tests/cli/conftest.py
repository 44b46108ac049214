from typing import NamedTuple

import pytest

from te_ops._bench import machine, roofline
from te_ops._cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def te_ops_command(capsys, monkeypatch):
    """Runs the command line in this process, with a small roof and the allocator left alone."""
    monkeypatch.setattr(machine, "keep_freed_memory", lambda: True)
    monkeypatch.setattr(roofline.Roofline.__init__, "__defaults__", (16 << 20,))

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Outcome(stop.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def user_file(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text(
        """\
import te_ops
from tvm import topi

LIMIT = 3

@te_ops.op
def scaled(x, scale, *, power=1):
    return x * scale if power == 1 else x * x * scale

def row_sums(x):
    return topi.sum(x, axis=-1)

def misspelt(x):
    return topi.sigmiod(x)
"""
    )
    return path
