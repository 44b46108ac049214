"""Writes a static library, in the `ar` format of System V and GNU."""

import itertools
import struct
from collections.abc import Mapping

_MAGIC = b"!<arch>\n"


def archive(objects: Mapping[str, bytes]) -> bytes:
    """A library of object files, each given under the one symbol by which a linker finds it."""
    members = [_member(f"{number}.o/", code) for number, code in enumerate(objects.values())]
    symbols = b"".join(symbol.encode() + b"\0" for symbol in objects)
    table = struct.Struct(f">{1 + len(objects)}I")  # their count, and where each member starts
    first = len(_MAGIC + _member("/", bytes(table.size) + symbols))
    *starts, _ = itertools.accumulate(map(len, members), initial=first)
    return b"".join([_MAGIC, _member("/", table.pack(len(objects), *starts) + symbols), *members])


def _member(name: str, content: bytes) -> bytes:
    # The zeros are the date, the owner and the group.
    header = f"{name:<16}{0:<12}{0:<6}{0:<6}{644:<8}{len(content):<10}`\n"
    return header.encode() + content + b"\n" * (len(content) % 2)
