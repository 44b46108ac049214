"""The worker: the process in which a runner checks and times candidates, with no compiler."""

import statistics
import time
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from te_ops._runtime import artifact
from te_ops._runtime.domain import Extents
from te_ops._spec import Spec, byte_size, is_float, numpy_dtype, with_extents
from te_ops._tuning.devices import Cpu, Gpu, Run, take_turn
from te_ops._tuning.process import Message, serve
from te_ops.testing import assert_close
from te_ops.testing._values import root_mean_square

_TURN_SECONDS = 0.003
_KEPT_LINKED = 4
# The machine is busy if our threads wait for a CPU for this share of the time.
_BUSY_SHARE = 0.25
# A candidate that has been this much slower in two rounds gets no more.
_HOPELESS = 1.5
# A trial ends when it misses its bar by this share after one round, or by less after more.
_DOUBT = 0.2
_PIECE_BYTES = 128 << 10
# On each side of an output, to catch stray stores. It keeps the alignment that a GPU needs.
_GUARD_BYTES = 256
_GUARD = np.full(_GUARD_BYTES, 0xA5, np.uint8)


class _Wrong(Exception):
    """A candidate's results are not the default kernel's."""


class _KernelArrays:
    """One kernel's arrays on a device, and the default kernel's results to check others against."""

    def __init__(
        self, device: Any, default: bytes, inputs: list[np.ndarray], extents: Extents
    ) -> None:
        self._device, self._extents = device, extents
        kernel = artifact.decode(default)
        self._specs = [with_extents(spec, extents) for spec in kernel.signature.outputs if spec]
        self._inputs = [(device.allocate(content.size), content) for content in inputs]
        sizes = [byte_size(spec) + 2 * _GUARD_BYTES for spec in self._specs]
        self._outputs = list(map(device.allocate, sizes))
        self._addresses = [device.address(memory) for memory, _ in self._inputs]
        self._addresses += [device.address(memory) + _GUARD_BYTES for memory in self._outputs]

        for memory, content in self._inputs:
            device.write(memory, content)
        run = device.link(kernel, self._addresses, extents)
        blanks = [np.zeros(byte_size(spec), np.uint8) for spec in self._specs]
        self._expected = [output.copy() for output in self._results(run, blanks)]
        self._scales: dict[int, float] = {}
        self._default = default, run
        self._recent: dict[bytes, Run] = {}
        self._checked = {default}

    def is_finite(self) -> bool:
        """Whether the default's results are finite. Against NaN, nearly anything would pass."""
        outputs = map(_typed, self._expected, self._specs)
        return all(np.isfinite(x).all() for x in outputs if is_float(x.dtype.name))

    def compare(
        self, baseline: bytes, candidate: bytes, rounds: int, bar: float | None = None
    ) -> list[list[float]]:
        """The seconds of each in every round. They take turns to go first.

        A check takes longer than a timing. So in a trial, which has a `bar`, the candidate is
        checked only if its time over the baseline's is under that. Otherwise it always is.
        """
        self._check(baseline)
        if bar is None:
            self._check(candidate)
        runs = self._linked(baseline), self._linked(candidate)
        seconds: list[list[float]] = [[], []]
        for done in range(1, rounds + 1):
            for side in (1 - done % 2, done % 2):
                seconds[side].append(take_turn(runs[side], _TURN_SECONDS))
            ratios = [new / old for old, new in zip(*seconds, strict=True)]
            if bar and statistics.median(ratios) > bar * (1 + _DOUBT / done**2):
                break
            if done > 1 and min(ratios) > _HOPELESS:
                break
        if bar and statistics.median(ratios) < bar:
            self._check(candidate)
        return seconds

    def _linked(self, code: bytes) -> Run:
        if code == self._default[0]:
            return self._default[1]
        run = self._recent.pop(code, None) or self._device.link(
            artifact.decode(code), self._addresses, self._extents
        )
        self._recent = dict([*self._recent.items(), (code, run)][-_KEPT_LINKED:])
        return run

    def _check(self, code: bytes) -> None:
        if code in self._checked:
            return
        for memory, content in self._inputs:  # One that was not checked may have changed them.
            self._device.write(memory, content)
        # An element that the candidate fails to write must not be right already.
        results = self._results(self._linked(code), [~expected for expected in self._expected])
        for position, result in enumerate(results):
            self._check_output(position, result)
        if not all(_are_same(self._device.read(m), content) for m, content in self._inputs):
            raise _Wrong("it changed an input")
        self._checked.add(code)

    def _check_output(self, position: int, content: np.ndarray) -> None:
        """A sum may be in another order, so the elements whose bits differ need only be close."""
        if _are_same(content, self._expected[position]):
            return
        result, expected = (
            _typed(x, self._specs[position]) for x in (content, self._expected[position])
        )
        if position not in self._scales:
            self._scales[position] = root_mean_square(expected)
        bits = f"u{result.itemsize}"
        differ = np.flatnonzero(result.view(bits) != expected.view(bits))
        try:
            assert_close(result[differ], expected[differ], scale=self._scales[position])
        except AssertionError:
            try:
                assert_close(result, expected)  # Its message has the true count and place.
            except AssertionError as error:
                detail = str(error).removeprefix("output 0: ")
                raise _Wrong(f"output {position}: {detail}") from None

    def _results(self, run: Run, before: list[np.ndarray]) -> list[np.ndarray]:
        for memory, content in zip(self._outputs, before, strict=True):
            self._device.write(memory, np.concatenate([_GUARD, content, _GUARD]))
        run()
        after = list(map(self._device.read, self._outputs))
        guards = (guard for x in after for guard in (x[:_GUARD_BYTES], x[-_GUARD_BYTES:]))
        if not all(np.array_equal(guard, _GUARD) for guard in guards):
            raise _Wrong("it wrote outside an output")
        return [content[_GUARD_BYTES:-_GUARD_BYTES] for content in after]


def _are_same(left: np.ndarray, right: np.ndarray) -> bool:
    """In pieces, which need no large temporary, and stop at the first that differs."""
    pieces = (slice(start, start + _PIECE_BYTES) for start in range(0, left.size, _PIECE_BYTES))
    return all(np.array_equal(left[piece], right[piece]) for piece in pieces)


def _typed(content: np.ndarray, spec: Spec) -> np.ndarray:
    return content if spec.dtype == "bool" else content.view(numpy_dtype(spec.dtype))


class _Session:
    """Answers `open`, then `load` for each kernel, and `compare` for each of its candidates."""

    def __call__(self, request: Message) -> Message:
        try:
            return Message(getattr(self, f"_{request.header['do']}")(request))
        except _Wrong as error:
            return Message({"failure": f"wrong: {error}"})

    def _open(self, request: Message) -> dict[str, Any]:
        header = request.header
        self._device = Cpu(header["options"]) if header["kind"] == "cpu" else Gpu(header["gpu"])
        return {"device": self._device.name}

    def _load(self, request: Message) -> dict[str, Any]:
        default, *inputs = request.blobs
        vars(self).pop("_arrays", None)  # Its memory may be needed.
        contents = [np.frombuffer(blob, np.uint8) for blob in inputs]
        self._arrays = _KernelArrays(
            self._device, bytes(default), contents, request.header["extents"]
        )
        return {"finite": self._arrays.is_finite()}

    def _compare(self, request: Message) -> dict[str, Any]:
        baseline, candidate = map(bytes, request.blobs)
        start, held_up = time.monotonic(), self._device.seconds_held_up()
        rounds, bar = request.header["rounds"], request.header["bar"]
        seconds = self._arrays.compare(baseline, candidate, rounds, bar)
        share = (self._device.seconds_held_up() - held_up) / (time.monotonic() - start)
        return {"seconds": seconds, "busy": share > _BUSY_SHARE}


def main(descriptor: int) -> None:
    serve(Connection(descriptor), _Session())
