"""Turn what a user can get wrong into one message and a status. Our own faults keep a traceback."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from te_ops._cli.terminal import print_anything
from te_ops._errors import Error

#: The files that `file.py:name` has loaded.
USER_FILES: set[str] = set()


@contextmanager
def one_message() -> Iterator[None]:
    print_anything()
    try:
        yield
    except Exception as error:
        message = _message(error)
        if message is None:
            raise
        print(f"Error: {message}", file=sys.stderr)
        sys.exit(1)


def _message(error: Exception) -> str | None:
    place = _place_in_user_file(error)
    if isinstance(error, Error):
        return f"{error} ({place})" if place else str(error)
    if place:
        return f"{place}: {type(error).__name__}: {error}"
    if isinstance(error, SyntaxError) and error.filename in USER_FILES:
        return f"{error.filename}, line {error.lineno}: {error.msg}"
    if isinstance(error, MemoryError):
        return f"out of memory: {error}".removesuffix(": ")
    return str(error) if isinstance(error, OSError) else None


def _place_in_user_file(error: BaseException) -> str | None:
    if error.__cause__ and (place := _place_in_user_file(error.__cause__)):
        return place
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename in USER_FILES]
    return f"{frames[-1].filename}, line {frames[-1].lineno}" if frames else None
