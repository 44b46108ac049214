"""Rehearses the benchmark and its kit on the emulated device.

    python tests/cuda/rehearsal.py KIT.zip [--inductor] [THE KIT'S ARGUMENTS]

The kit then runs on its own copy of te_ops. One without the compiler has TVM and all else that it
may not need hidden. The processes of a whole kit's stages each find the emulator in place.
"""

import contextlib
import functools
import inspect
import os
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

HIDDEN = ("tvm", "tvm_ffi", "tvm_ffi_orcjit", "jax", "platformdirs", "rich", "typer")
FOR_GOOD = SimpleNamespace(
    setattr=lambda owner, name, value, raising=True: setattr(owner, name, value),
    setitem=dict.__setitem__,
)
_SITECUSTOMIZE = """
from tests.cuda import rehearsal
rehearsal.emulate(rehearsal.FOR_GOOD, {inductor})
rehearsal.emulate_backend(rehearsal.FOR_GOOD)
"""


def emulate(patch, inductor=False):
    """The emulated device, on which te-ops takes every tensor of PyTorch's to lie.

    So whole models run: PyTorch's operators on its CPU kernels, and ours on the emulator.
    PyTorch's own decompositions stand in for cuDNN.
    """
    import torch
    from torch._decomp import decompositions

    from te_ops._bench.peers import torch_arrays
    from te_ops._runtime import arrays
    from tests.cuda import gpus
    from tests.cuda.emulator import memory, tensors

    gpus.emulate(patch, "torch")
    memory.trust_host_memory(True)
    guards, device_of = torch._C._dynamo.guards, arrays.place_of
    patch.setattr(guards, "_empty_strided_cuda", guards._empty_strided_cpu)
    tensors.look_up_again(patch)
    patch.setattr(arrays, "place_of", lambda x: "cuda:0" if arrays.is_torch(x) else device_of(x))
    patch.setattr(torch.Tensor, "cuda", lambda tensor, device=None: tensor.clone())
    patch.setattr(torch.cuda, "Event", Event)
    for name, answer in {"is_cpu": False, "is_cuda": True}.items():
        real = getattr(torch._C.TensorBase, name).__get__
        patch.setattr(torch.Tensor, name, property(to_te_ops_alone(answer, real)))
    properties = SimpleNamespace(L2_cache_size=4096, multi_processor_count=1, total_memory=1 << 30)
    answers = {
        "is_available": True,
        "current_device": 0,
        "get_device_properties": properties,
        "synchronize": None,
    }
    for name, answer in answers.items():
        patch.setattr(torch.cuda, name, to_te_ops_alone(answer, getattr(torch.cuda, name)))

    def checked(name):
        def call(*arguments):
            schema = getattr(torch.ops.aten, name).default._schema
            assert len(arguments) == len(schema.arguments), schema
            return getattr(decompositions, name)(*arguments)

        return call

    aten = {
        name: getattr(torch.ops.aten, name)
        for name in ("threshold_backward", "native_batch_norm_backward")
    }
    aten |= {name: checked(name) for name in ("cudnn_batch_norm", "cudnn_batch_norm_backward")}
    patch.setattr(torch_arrays, "aten", SimpleNamespace(**aten))
    if not inductor:
        stock = functools.wraps(torch.compile)(lambda function, **options: function)
        patch.setattr(torch, "compile", stock)
        patch.setattr(torch.compiler, "reset", lambda: None)


def emulate_backend(patch):
    """The back end then compiles for the emulated device. It is loaded only if it is asked for."""
    import torch

    other = torch.compile

    @functools.cache
    def prepare():
        from tests.cuda import traced_as_cuda

        traced_as_cuda.install(patch)

    def compile(function, **options):
        if options.get("backend") != "te_ops":
            return other(function, **options)
        prepare()
        return inspect.unwrap(other)(function, **options)

    patch.setattr(torch, "compile", compile)


def to_te_ops_alone(answer, real):
    """PyTorch itself must go on believing that it has no CUDA."""

    def call(*arguments):
        is_ours = sys._getframe(1).f_globals.get("__name__", "").startswith("te_ops")
        return answer if is_ours else real(*arguments)

    return call


class Event:
    """Its clock stands still."""

    def __init__(self, enable_timing):
        assert enable_timing

    def record(self):
        self.recorded = True

    def synchronize(self):
        assert self.recorded

    def elapsed_time(self, end):
        assert self.recorded and end.recorded
        return 0.0


@contextlib.contextmanager
def rehearsing(archive, inductor=False):
    """Yields the kit's `main`, to call with its arguments."""
    with runpy.run_path(archive, run_name="kit")["unpacked"](archive) as folder:
        if (folder / "tests").is_dir():
            (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE.format(inductor=inductor))
        else:
            sys.path.insert(1, os.fspath(Path(__file__).parents[2]))
            sys.modules.update({name: None for name in HIDDEN if name != "platformdirs"})
            import tests.cuda.gpus  # noqa: F401  The emulator itself needs platformdirs.

            sys.modules.update(dict.fromkeys(HIDDEN))
            emulate(FOR_GOOD, inductor)
        from benchmarks.kit import stages

        assert Path(stages.__file__).is_relative_to(folder)
        yield lambda arguments: stages.main(folder, arguments)


if __name__ == "__main__":
    given = [word for word in sys.argv[2:] if word != "--inductor"]
    with rehearsing(sys.argv[1], "--inductor" in sys.argv) as main:
        sys.exit(main(given))
