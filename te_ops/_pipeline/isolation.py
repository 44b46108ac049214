"""Isolates a compilation from its process: fork-safe, in the default float mode, and quiet."""

import contextlib
import ctypes
import functools
import logging
import re
import sys
from collections.abc import Callable, Iterator
from ctypes import byref, c_size_t, c_void_p

from te_ops import _libraries
from te_ops._runtime.lock import LOCK, MUTEX, in_flight

_LOG = logging.getLogger("te_ops")
# A line, and any indented or empty ones after it.
_WARNING = re.compile(rb"\[\d\d:\d\d:\d\d\] \S+:\d+: Warning: (.*\n(?:[ \t].*\n|\n)*)")

# libstdc++'s std::cerr, std::ios::rdbuf(streambuf *), and a streambuf's constructor from a FILE *.
_CERR = "_ZSt4cerr"
_RDBUF = "_ZNSt9basic_iosIcSt11char_traitsIcEE5rdbufEPSt15basic_streambufIcS1_E"
_FILE_BUFFER = "_ZN9__gnu_cxx18stdio_sync_filebufIcSt11char_traitsIcEEC1EP8_IO_FILE"
_ROOM_BYTES = 256  # more than that streambuf or an fenv_t has

Isolation = Callable[[], contextlib.AbstractContextManager[None]]

#: The blocks that capture std::cerr, which all threads share, and its buffer from before the first.
_captures: set[object] = set()
_usual_buffer = 0


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """For the passes in Python, which run one at a time."""
    with LOCK, _without_topi_warnings(), beside_others():
        yield


@contextlib.contextmanager
def beside_others() -> Iterator[None]:
    """For LLVM's work, which may go on in many threads."""
    with in_flight(), contextlib.ExitStack() as stack:
        if sys.platform == "linux":
            stack.enter_context(_default_float_mode())
            stack.enter_context(_without_tvm_warnings())
        yield


@contextlib.contextmanager
def _default_float_mode() -> Iterator[None]:
    """Turn flush-to-zero off. It would make a tiny constant 0, in a kernel that is then cached."""
    callers, default = ctypes.create_string_buffer(_ROOM_BYTES), c_void_p(-1)  # FE_DFL_ENV
    _symbols().fegetenv(callers)
    try:
        _symbols().fesetenv(default)
        yield
    finally:
        _symbols().fesetenv(callers)


@contextlib.contextmanager
def _without_tvm_warnings() -> Iterator[None]:
    """Send TVM's warnings to the log instead of stderr.

    They are about TVM's own lowering: one says that `take` may segfault, which ours cannot.
    TVM writes them to std::cerr and has no switch. That stream alone is captured, and not the
    file descriptor, so Python's output and the message of a crash still come at once.
    """
    capture = object()
    try:
        _begin_capture(capture)
        yield
    finally:
        text = _end_capture(capture)
        for message in _WARNING.findall(text):
            _LOG.debug("TVM: %s", message.decode(errors="replace").strip())
        if others := _WARNING.sub(b"", text):
            with contextlib.suppress(OSError), open(2, "wb", closefd=False) as stderr:
                stderr.write(others)


def _begin_capture(capture: object) -> None:
    global _usual_buffer
    with MUTEX:
        _captures.add(capture)
        if not _usual_buffer:
            _usual_buffer = _swap_cerr_buffer(_captured_output().buffer)


def _end_capture(capture: object) -> bytes:
    """The last to end gets all the text. Before then, another thread may be in mid-message."""
    global _usual_buffer
    with MUTEX:
        _captures.discard(capture)
        if _captures or not _usual_buffer:
            return b""
        _swap_cerr_buffer(_usual_buffer)
        _usual_buffer = 0
        return _captured_output().take()


@contextlib.contextmanager
def _without_topi_warnings() -> Iterator[None]:
    def demote(record: logging.LogRecord) -> bool:
        _LOG.debug("TVM: %s", record.getMessage())
        return False

    logging.getLogger("topi").addFilter(demote)
    try:
        yield
    finally:
        logging.getLogger("topi").removeFilter(demote)


class _CapturedOutput:
    """A streambuf that collects what any thread writes to it."""

    def __init__(self) -> None:
        symbols = _symbols()
        symbols.open_memstream.restype = symbols.malloc.restype = c_void_p
        # The C library flushes the stream into these at exit, when Python's memory has gone.
        self._text = c_void_p.from_address(symbols.malloc(_ROOM_BYTES))
        self._length = c_size_t.from_address(symbols.malloc(_ROOM_BYTES))
        self._file = c_void_p(symbols.open_memstream(byref(self._text), byref(self._length)))
        self.buffer: int = symbols.malloc(_ROOM_BYTES)
        symbols[_FILE_BUFFER](c_void_p(self.buffer), self._file)

    def take(self) -> bytes:
        symbols = _symbols()
        symbols.flockfile(self._file)
        try:
            symbols.fflush(self._file)
            return ctypes.string_at(self._text, self._length.value)
        finally:
            symbols.rewind(self._file)
            symbols.funlockfile(self._file)


# Never freed, since another thread may still be in the middle of a write.
_captured_output = functools.cache(_CapturedOutput)


def _swap_cerr_buffer(buffer: int) -> int:
    # An ostream is a pointer to its virtual table, and then its std::ios.
    ios = ctypes.addressof(c_void_p.in_dll(_symbols(), _CERR)) + ctypes.sizeof(c_void_p)
    return int(ctypes.CFUNCTYPE(c_void_p, c_void_p, c_void_p)((_RDBUF, _symbols()))(ios, buffer))


@functools.cache
def _symbols() -> ctypes.CDLL:
    """The process's global symbols. Loading TVM's runtime adds libm and libstdc++."""
    _libraries.load_library("tvm_runtime")
    return ctypes.CDLL(None)
