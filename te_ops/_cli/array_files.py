"""Arrays in NumPy's .npy and .npz files. Nothing is ever unpickled.

The format has no name for bfloat16: NumPy writes it as two raw bytes, and so it is read here.
One raw byte could be any float8, so those are records of one byte, whose field is the dtype's name.
"""

import contextlib
import io
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy

from te_ops._dtypes import FLOAT8
from te_ops._errors import BadFile, BadValue, Error
from te_ops._runtime import arrays, files
from te_ops._spec import numpy_dtype
from te_ops._spelling import suggestion

SUFFIXES = (".npy", ".npz")

_ZIP_MAGIC = b"PK"


def read(path: Path, key: str | None = None) -> np.ndarray | dict[str, np.ndarray]:
    """An .npy file's array, an .npz file's arrays by name, or the one of them that `key` names."""
    with _reading(path) as file:
        magic = file.read(len(npy.MAGIC_PREFIX))
        file.seek(0)
        if magic.startswith(_ZIP_MAGIC):
            return _read_archive(file, path, key)
        if magic != npy.MAGIC_PREFIX:
            raise _wrong_format(path)
        if key is not None:
            raise BadValue(f"{path} holds one array with no name, so leave out ':{key}'")
        array = _read_array(file, str(path))
        if file.read(1):
            raise BadValue(f"{path} goes on after its first array; for several, use numpy.savez")
        return array


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[BinaryIO]:
    try:
        with open(path, "rb") as file:
            yield file if file.seekable() else io.BytesIO(file.read())
    except Error:
        raise
    except OSError as error:
        raise BadFile(f"{path} cannot be read: {error.strerror or error}") from None
    except MemoryError as error:
        raise BadFile(f"{path} is damaged, or too large for the memory: {error}") from None
    # NumPy, zipfile and the decompressors have a dozen ways to say so.
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise BadValue(f"{path} is damaged or cut short: {reason}") from None


def _read_archive(
    file: BinaryIO, path: Path, key: str | None
) -> np.ndarray | dict[str, np.ndarray]:
    with zipfile.ZipFile(file) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        if not names:  # PyTorch's files are archives too.
            raise _wrong_format(path)
        if key is not None and key not in names:
            hint = suggestion(key, names) or f"; it has {', '.join(names)}"
            raise BadValue(f"{path} has no array {key!r}{hint}")

        def member(name: str) -> np.ndarray:
            with archive.open(f"{name}.npy") as stored:
                return _read_array(stored, f"{path}:{name}")

        return {name: member(name) for name in names} if key is None else member(key)


def _read_array(file: Any, label: str) -> np.ndarray:
    try:
        array = npy.read_array(file, allow_pickle=False)
    except ValueError as error:
        if "f1'" in str(error):  # NumPy cannot read what it writes for float8_e5m2.
            raise _unnamed_float8(label) from None
        if "allow_pickle=False" not in str(error):
            raise
        raise BadValue(
            f"{label} holds pickled Python objects, which are never loaded; save plain arrays"
        ) from None
    if array.dtype == np.dtype("V2"):
        return array.view(numpy_dtype("bfloat16"))
    if array.dtype == np.dtype("V1"):
        raise _unnamed_float8(label)
    for name in FLOAT8:
        if array.dtype == _record(name):
            return array.view(numpy_dtype(name))
    # In another byte order, every call would be timed with a copy in it.
    return array.astype(numpy_dtype(arrays.checked_dtype(label, array.dtype)), copy=False)


def _record(name: str) -> np.dtype:
    return np.dtype([(name, "u1")])


def _unnamed_float8(label: str) -> Error:
    return BadValue(
        f"{label} does not say which float8 it holds; save x.view([(x.dtype.name, 'u1')]) for x"
    )


def _wrong_format(path: Path) -> Error:
    return BadValue(f"{path} is not an .npy or .npz file, as numpy.save and numpy.savez write")


def check_destination(path: Path, names: list[str] | None = None) -> None:
    """Refuse a file that `write` could not make, for arrays of these names if they are known."""
    if path.suffix.lower() not in SUFFIXES:
        raise BadValue(f"--output takes a file that ends in .npy or .npz, got {path}")
    if path.is_dir() or not path.absolute().parent.is_dir():
        raise BadValue(f"--output takes a file in a folder that exists, got {path}")
    if path.suffix.lower() == ".npy" and names and len(names) > 1:
        raise BadValue(
            f"an .npy file holds one array, and the outputs are {', '.join(names)}: "
            f"use --output {path.with_suffix('.npz')}"
        )


def write(path: Path, named: Mapping[str, np.ndarray]) -> None:
    check_destination(path, list(named))
    with files.saving(path) as file:
        if path.suffix.lower() == ".npy":
            # Given a real file, NumPy writes through C's buffer and misses a full disk at the end.
            _write_array(SimpleNamespace(write=file.write), *named.values())
            return
        # numpy.savez takes names as keywords, where one called `file` would meet its own.
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in named.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    _write_array(member, array)


def _write_array(file: Any, array: np.ndarray) -> None:
    if array.dtype.name in FLOAT8:
        array = array.view(_record(array.dtype.name))
    npy.write_array(file, array, allow_pickle=False)
