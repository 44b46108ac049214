"""What runs in the AArch64 Python. It has te-ops' dependencies, and no pytest or PyTorch."""

import ctypes
import functools
import pickle
import resource
import signal
import sys
from unittest import mock

import te_ops
from te_ops._runtime import artifact
from te_ops._runtime.arrays import address
from te_ops._runtime.cpu.executable import CpuExecutable
from tests.guard_pages import fenced_bytes

_PATIENCE_SECONDS = 300


def serve():
    """Answer each pickled call with its result and its exception, until the host goes away."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    while sys.stdin.buffer.peek():
        function, arguments = pickle.load(sys.stdin.buffer)
        signal.alarm(_PATIENCE_SECONDS)
        try:
            answer = function(*arguments), None
        except Exception as error:
            answer = None, error
        signal.alarm(0)
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.flush()


def run(encoded, inputs, outputs):
    """Run a kernel by the general call and by the fast path, and return its outputs' bytes.

    An array is known by its spec and its address on the host, so one may be both an input and an
    output. `inputs` pairs each with its bytes.
    """
    executable = _executable(encoded)
    call = functools.partial(_run, te_ops.Kernel(executable), executable.signature, inputs, outputs)
    try:
        first = call(at_end=False)
    except te_ops.Error as error:
        # The host's loader makes the same error of what the kernel raised.
        raise (error.__cause__ or error) from None
    with mock.patch.object(executable, "run", wraps=executable.run) as general_call:
        assert call(at_end=True) == first, "a second run differs"
    has_empty_array = any(0 in spec.shape for spec, _ in [*dict(inputs), *outputs])
    assert has_empty_array or not general_call.called, "a second call missed the fast path"
    return first


@functools.lru_cache(maxsize=16)
def _executable(encoded):
    return CpuExecutable(artifact.decode(encoded))


def _run(kernel, signature, inputs, outputs, *, at_end):
    """The two ends fill the outputs differently, which shows an element that is never written."""
    contents, fill = dict(inputs), 0x55 if at_end else 0xAA
    arrays = {key: fenced_bytes(key[0], fill, at_end=at_end) for key in {*contents, *outputs}}
    for key, content in contents.items():
        ctypes.memmove(address(arrays[key]), content, len(content))

    def in_slots(specs, keys):
        keys = iter(keys)
        return tuple(spec and arrays[next(keys)] for spec in specs)

    def content_of(key):
        return ctypes.string_at(address(arrays[key]), arrays[key].nbytes)

    tensors = in_slots(signature.inputs, (key for key, _ in inputs))
    kernel(*tensors, out=in_slots(signature.outputs, outputs))
    for key in contents.keys() - outputs:
        assert content_of(key) == contents[key], "an input was changed"
    return list(map(content_of, outputs))
