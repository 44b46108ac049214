"""The line that long waits show on a terminal."""

import contextlib
import os
import select
import sys
import termios
import tty
from types import SimpleNamespace

import pytest

from te_ops._jit import progress

ERASE = "\r\x1b[K"


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)
    monkeypatch.setattr(progress, "_row", progress._Row())
    monkeypatch.setenv("TERM", "xterm")
    return clock


@contextlib.contextmanager
def on_a_terminal():
    """Yields a function that returns all that has been written since its last call."""
    ours, theirs = os.openpty()
    tty.setraw(theirs)

    def read(until=""):
        text = ""
        while until not in text and select.select([ours], [], [], 60)[0]:
            text += os.read(ours, 4096).decode()
        os.write(theirs, b"$")
        while not text.endswith("$"):
            text += os.read(ours, 4096).decode()
        return text[:-1]

    with open(ours), open(theirs, "w") as terminal, contextlib.redirect_stderr(terminal):
        yield read


def wait(clock, name, seconds):
    with progress.compiling(name):
        clock.now += seconds


def test_waits_in_a_row_add_up_and_a_pause_starts_again(clock):
    with on_a_terminal() as read:
        wait(clock, "first", 1.5)
        clock.now += 1
        wait(clock, "second", 0.4)
        assert read() == ""
        wait(clock, "third", 0.4)
        with progress.compiling("fourth"):
            assert read() == ERASE + "te-ops: compiling fourth (3 done)"
        assert read() == ERASE
        clock.now += 10
        wait(clock, "fifth", 1.5)
        assert read() == ""


def test_one_long_wait_shows_while_it_lasts_and_an_error_erases_it(clock):
    with on_a_terminal() as read:
        wait(clock, "first", 1.8)
        with contextlib.suppress(KeyboardInterrupt), progress.compiling("slow"):
            clock.now += 1
            assert read(until=")") == ERASE + "te-ops: compiling slow (1 done)"
            raise KeyboardInterrupt
        assert read() == ERASE


@pytest.mark.skipif(not hasattr(termios, "tcsetwinsize"), reason="needs Python 3.11")
def test_the_line_never_wraps(clock):
    with on_a_terminal() as read:
        termios.tcsetwinsize(sys.stderr, (24, 25))
        wait(clock, "first", 3)
        wait(clock, "a\nvery long name", 0)
        assert read() == ERASE + "te-ops: compiling a?very" + ERASE


def test_nothing_shows_in_a_file_or_on_a_dumb_terminal(clock, capfd, monkeypatch):
    for stream in sys.stderr, None:
        with contextlib.redirect_stderr(stream):
            wait(clock, "first", 3)
            wait(clock, "second", 3)
    assert capfd.readouterr() == ("", "")
    monkeypatch.setenv("TERM", "dumb")
    with on_a_terminal() as read:
        wait(clock, "first", 3)
        wait(clock, "second", 3)
        assert read() == ""
