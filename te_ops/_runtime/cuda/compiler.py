"""Turns CUDA C++ into a cubin, with NVRTC or nvcc, and keeps it in the disk cache."""

import ctypes
import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from te_ops._errors import BadValue, Error, Unsupported
from te_ops._runtime import cache

#: IEEE arithmetic, as on the CPU. By default both compilers would fuse multiplies and adds.
OPTIONS = ("--std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true")

_CHOICE = "TE_OPS_CUDA_COMPILER"
# Each major version of NVRTC, newest first, and the folder that pip puts it in.
_NVRTC_FOLDERS = {13: "nvidia/cu13/lib", 12: "nvidia/cuda_nvrtc/lib"}


class Nvrtc:
    """NVIDIA's compiler as a library. It needs no toolkit, headers or host compiler."""

    name = "NVRTC"

    def __init__(self, path: str) -> None:
        self._api = ctypes.CDLL(path)
        self._api.nvrtcGetErrorString.restype = ctypes.c_char_p
        major, minor = ctypes.c_int(), ctypes.c_int()
        self._call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
        self.version = (major.value, minor.value)
        # NVRTC opens this by its bare name, which the system does not find in pip's folder.
        builtins = Path(path).with_name(f"libnvrtc-builtins.so.{major.value}.{minor.value}")
        if builtins.is_absolute() and builtins.exists():
            ctypes.CDLL(str(builtins))

    @functools.cached_property
    def architectures(self) -> set[str]:
        count = ctypes.c_int()
        self._call("nvrtcGetNumSupportedArchs", ctypes.byref(count))
        numbers = (ctypes.c_int * count.value)()
        self._call("nvrtcGetSupportedArchs", numbers)
        return {f"sm_{number}" for number in numbers}

    @classmethod
    def installed(cls) -> Iterator["Nvrtc"]:
        for major, pip_folder in _NVRTC_FOLDERS.items():
            file = f"libnvrtc.so.{major}"
            folders = [Path(folder, pip_folder) for folder in sys.path]
            folders += [toolkit / "lib64" for toolkit in _toolkits()]
            paths = [str((f / file).absolute()) for f in folders if os.path.exists(f / file)]
            for path in (*paths, file):
                try:
                    yield cls(path)
                except OSError:
                    continue

    def compile(self, source: str, arch: str) -> bytes:
        program = ctypes.c_void_p()
        self._call(
            "nvrtcCreateProgram",
            ctypes.byref(program),
            source.encode(),
            b"kernel.cu",
            0,
            None,
            None,
        )
        try:
            options = [option.encode() for option in (f"--gpu-architecture={arch}", *OPTIONS)]
            array = (ctypes.c_char_p * len(options))(*options)
            if self._api.nvrtcCompileProgram(program, len(options), array):
                log = self._fetch("nvrtcGetProgramLog", program).rstrip(b"\0")
                raise _failure(self, arch, log.decode(errors="replace"))
            return self._fetch("nvrtcGetCUBIN", program)
        finally:
            self._call("nvrtcDestroyProgram", ctypes.byref(program))

    def _fetch(self, getter: str, program: ctypes.c_void_p) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"{getter}Size", program, ctypes.byref(size))
        content = ctypes.create_string_buffer(size.value)
        self._call(getter, program, content)
        return content.raw

    def _call(self, name: str, *arguments: Any) -> None:
        if result := getattr(self._api, name)(*arguments):
            raise Error(f"{name} failed with {self._api.nvrtcGetErrorString(result).decode()}")


class Nvcc:
    """The CUDA toolkit's compiler."""

    name = "nvcc"

    def __init__(self, path: str, version: tuple[int, int]) -> None:
        self.path, self.version = path, version

    @functools.cached_property
    def architectures(self) -> set[str]:
        return set(_run(self.path, "--list-gpu-code").stdout.split())

    @classmethod
    def installed(cls) -> Iterator["Nvcc"]:
        candidates = ("nvcc", *(str(toolkit / "bin" / "nvcc") for toolkit in _toolkits()))
        for path in filter(None, map(shutil.which, candidates)):
            if release := re.search(r"release (\d+)\.(\d+)", _run(path, "--version").stdout):
                yield cls(path, (int(release[1]), int(release[2])))

    def compile(self, source: str, arch: str) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            file, cubin = Path(folder, "kernel.cu"), Path(folder, "kernel.cubin")
            file.write_text(source, encoding="utf-8")
            done = _run(
                self.path, "--cubin", f"-arch={arch}", *OPTIONS, str(file), "-o", str(cubin)
            )
            if done.returncode:
                raise _failure(self, arch, done.stdout)
            return cubin.read_bytes()


Compiler = Nvrtc | Nvcc


def find(newest: int | None = None, arch: str | None = None) -> Compiler:
    """The first NVRTC, or else nvcc, that knows the architecture and suits the driver.

    A driver loads no code from beyond its `newest` major CUDA version.
    """
    return _find(os.environ.get(_CHOICE, "").lower(), newest, arch)


@functools.cache
def _find(choice: str, newest: int | None, arch: str | None) -> Compiler:
    kinds: dict[str, Any] = {"nvrtc": Nvrtc, "nvcc": Nvcc}
    if choice and choice not in kinds:
        raise BadValue(f'{_CHOICE} must be "nvrtc" or "nvcc", got {choice!r}')
    too_new, unaware = None, []
    for kind in [kinds[choice]] if choice else kinds.values():
        for compiler in kind.installed():
            if newest is not None and compiler.version[0] > newest:
                too_new = compiler
            elif arch and arch not in compiler.architectures:
                unaware.append(describe(compiler))
            else:
                return compiler
    if unaware:
        raise Unsupported(
            f"{arch} is unknown to {' and '.join(dict.fromkeys(unaware))}: for a GPU before sm_75, "
            "pip install nvidia-cuda-nvrtc-cu12; for a new one, pip install -U nvidia-cuda-nvrtc"
        )
    if too_new:
        raise Unsupported(
            f"the NVIDIA driver runs CUDA {newest}, and cannot load code from {describe(too_new)}: "
            "update the driver or, for CUDA 12, pip install nvidia-cuda-nvrtc-cu12"
        )
    raise Unsupported(
        f"CUDA kernels need {f'{choice}, which {_CHOICE} asks for' if choice else 'a compiler'}: "
        'pip install "te-ops[cuda]" for NVRTC, or put the CUDA toolkit\'s nvcc on PATH'
    )


def describe(compiler: Compiler) -> str:
    return f"{compiler.name} {compiler.version[0]}.{compiler.version[1]}"


def compile_cubin(source: str, arch: str, newest: int | None = None) -> bytes:
    """The machine code for an architecture such as "sm_90", from the disk cache if it is there."""
    compiler = find(newest, arch)
    name = cache.entry_name(cache.CUBIN, source, arch, describe(compiler), *OPTIONS)
    if cached := cache.read(name):
        return cached
    cubin = compiler.compile(source, arch)
    cache.write(name, cubin)
    return cubin


def _toolkits() -> list[Path]:
    roots = (os.environ.get("CUDA_PATH"), os.environ.get("CUDA_HOME"), "/usr/local/cuda")
    return [Path(root) for root in roots if root]


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    # nvcc takes further options from these, and --use_fast_math among them would change results.
    ignored = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
    environment = {name: value for name, value in os.environ.items() if name not in ignored}
    try:
        return subprocess.run(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            env=environment,
        )
    except OSError as error:
        return subprocess.CompletedProcess(command, 1, str(error))


def _failure(compiler: Compiler, arch: str, log: str) -> Error:
    return Error(f"{describe(compiler)} could not compile the kernel for {arch}: {log.strip()}")
