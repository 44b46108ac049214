"""The memory roofline: the bandwidth of all threads on data that no cache holds."""

import functools
import itertools
import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import NamedTuple

import numpy as np

from te_ops import _libraries
from te_ops._bench import machine
from te_ops._bench.timing import interleave
from te_ops._codegen.cpu.objects import assemble
from te_ops._runtime import cache
from te_ops._runtime.cpu import host, places, threads

#: What a thread takes from each stream at a time.
_CHUNK = 1 << 19
#: Between streams, so that they do not meet in the same cache sets.
_STAGGER = 5 * 64
_MOST_STREAMS = 32
#: How far the share of writes among the streams may be from the op's.
_MIX_ERROR = 0.03
#: The streams that a split loop keeps going at once, and how far ahead a loop may prefetch.
_SPLIT_STREAMS, _PREFETCH_BYTES = 4, 512
_RACE_ROUNDS = 3


def stream_mix(read: int, written: int, largest: int) -> tuple[int, int]:
    """The streams to read and to write for an op that moves these bytes.

    As many as the op has arrays of its largest size, or more where the ratio needs them: float16
    in and float32 out is one read and two writes.
    """
    if not read + written:
        return 0, 0
    share = written / (read + written)
    streams = min(max(round((read + written) / largest), 1), _MOST_STREAMS)
    while abs(round(share * streams) / streams - share) > _MIX_ERROR:
        streams += 1
    writes = round(share * streams)
    return streams - writes, writes


class Loop(NamedTuple):
    """The form of a streaming loop. The defaults are the plain loop."""

    #: Each stream is taken as this many distant parts at once.
    parts: int = 1
    non_temporal: bool = False
    #: In bytes ahead of each read.
    prefetch: int = 0


PLAIN = Loop()


def loops(reads: int, writes: int) -> list[Loop]:
    """Every combination of the ways in which a kernel may beat the plain loop."""
    parts = sorted({1, math.ceil(_SPLIT_STREAMS / (reads or writes))})
    stores = (False, True) if writes else (False,)
    distances = (0, _PREFETCH_BYTES) if reads else (0,)
    return [Loop(*choice) for choice in itertools.product(parts, stores, distances)]


@dataclass(frozen=True)
class Stream:
    """A loop ready to time. `run` moves `bytes`, and returns the sum of the words that it read."""

    run: Callable[[], int]
    bytes: int
    loop: Loop


class Roofline:
    """Makes the streaming loops that measure it, over one block of memory."""

    def __init__(self, size: int | None = None) -> None:
        self._size = size or min(max(10 * machine.cache_bytes(), 256 << 20), 4 << 30)
        self._threads = threads.count()
        # Threads of its own, so that a fault in the kernels' pool cannot lower the roofline.
        self._helpers = ThreadPoolExecutor(
            self._threads, initializer=lambda: places.unbind(0, places.unbound_cpus())
        )
        self._fastest: dict[tuple[int, int], Stream] = {}

    @functools.cached_property
    def words(self) -> np.ndarray:
        """The memory that is streamed, aligned to a cache line."""
        words = np.ones(self._size // 4 + 16, np.uint32)
        return words[-words.ctypes.data % 64 // 4 :][: self._size // 4]

    def fastest(self, reads: int, writes: int) -> Stream:
        """The fastest loop for this mix of reads and writes, found by timing each once."""
        if (reads, writes) not in self._fastest:
            streams = {str(loop): self.stream(reads, writes, loop) for loop in loops(reads, writes)}
            timings = interleave({name: s.run for name, s in streams.items()}, _RACE_ROUNDS)
            winner = max(streams, key=lambda name: streams[name].bytes / min(timings[name].seconds))
            self._fastest[reads, writes] = streams[winner]
        return self._fastest[reads, writes]

    def stream(self, reads: int, writes: int, loop: Loop = PLAIN) -> Stream:
        reads, writes = reads * loop.parts, writes * loop.parts
        function, count = _streaming_loop(reads, writes, loop), reads + writes
        chunks = (self._size // count - _STAGGER) // _CHUNK
        # Many threads would finish one pass in the time that it takes to wake them.
        passes = math.ceil(self._threads / 2)
        stride = chunks * _CHUNK + _STAGGER

        def run() -> int:
            # `%job` in stream.ll.
            fields = 0, self.words.ctypes.data, stride, _CHUNK, chunks, chunks * passes
            job = np.array(fields, np.uint64)

            def work() -> int:
                return function(job.ctypes.data)

            others = [self._helpers.submit(work) for _ in range(self._threads - 1)]
            return (work() + sum(other.result() for other in others)) % 2**32

        return Stream(run, count * chunks * _CHUNK * passes, loop)


@functools.cache
def _streaming_loop(reads: int, writes: int, loop: Loop) -> Callable[[int], int]:
    template = Template(Path(__file__).with_name("stream.ll").read_text())
    source = template.safe_substitute(body="\n".join(_body(reads, writes, loop)), reads=reads)
    name = cache.entry_name(cache.GLUE, source, host.identity(), _libraries.version("apache-tvm"))
    code = cache.read(name)
    if code is None:
        code = _compile(source)
        cache.write(name, code)
    _libraries.import_ffi()
    import tvm_ffi_orcjit

    function = tvm_ffi_orcjit.default_session().load_module(code, cxx=os.devnull)["stream"]
    function.release_gil = True
    return function


def _body(reads: int, writes: int, loop: Loop) -> Iterator[str]:
    """The IR that moves one vector of each stream. A loop over them would be a tenth slower."""
    for i in range(reads + writes):
        if i < reads and loop.prefetch:
            yield f"  %ahead.{i} = getelementptr i8, ptr %at.{i}, i64 {loop.prefetch}"
            yield f"  call void @llvm.prefetch.p0(ptr %ahead.{i}, i32 0, i32 3, i32 1)"
        if i < reads:
            yield f"  %loaded.{i} = load <16 x i32>, ptr %at.{i}, align 64"
            yield f"  %sum.{i + 1} = add <16 x i32> %sum.{i}, %loaded.{i}"
        else:
            hint = ", !nontemporal !0" if loop.non_temporal else ""
            yield f"  store <16 x i32> %sum.{reads}, ptr %at.{i}, align 64{hint}"
        yield f"  %at.{i + 1} = getelementptr i8, ptr %at.{i}, i64 %stride"


def _compile(source: str) -> bytes:
    codegen = _libraries.import_compiler().target.codegen
    source = Template(source).substitute(cpu=codegen.llvm_get_system_cpu())
    return assemble(f'target triple = "{codegen.llvm_get_system_triple()}"\n{source}')
