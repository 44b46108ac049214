import os
from types import SimpleNamespace

import pytest

from te_ops._runtime.cuda.executable import CudaExecutable
from tests.cuda import gpus, hardware, rehearsal
from tests.cuda.emulator import build, memory

LIBRARIES = ["cupy", "torch"]
HARDWARE = [f"{library}-hardware" for library in gpus.real_libraries()]
TORCH_DEVICES = ["emulated", *(["hardware"] if "torch-hardware" in HARDWARE else [])]


def require(missing):
    """Skip with the reason, if there is one. CI must have everything."""
    if missing:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(missing)


def _require_emulator():
    if hardware.is_chosen():
        pytest.skip("it needs the emulator, and the GPU was chosen")
    require(build.missing())


@pytest.fixture(scope="session")
def needs_emulator():
    _require_emulator()


@pytest.fixture(scope="session")
def needs_device():
    """The GPU if it was chosen, and else the emulator."""
    if not hardware.is_chosen():
        require(build.missing())


def _gpu(request, monkeypatch):
    library, _, where = request.param.partition("-")
    if where == "hardware":
        return gpus.real(library)
    _require_emulator()
    memory.take_activity()
    return gpus.emulate(monkeypatch, library)


@pytest.fixture(params=[f"{library}-emulated" for library in LIBRARIES])
def emulated_gpu(request, monkeypatch):
    """For tests that need its two devices, or look at what was put on which stream."""
    return _gpu(request, monkeypatch)


@pytest.fixture(params=[f"{library}-emulated" for library in LIBRARIES] + HARDWARE)
def gpu(request, monkeypatch):
    """Each array library on the emulator, and on this machine's GPU if it has one."""
    return _gpu(request, monkeypatch)


@pytest.fixture(params=["torch-emulated", *(name for name in HARDWARE if "torch" in name)])
def torch_gpu(request, monkeypatch):
    return _gpu(request, monkeypatch)


@pytest.fixture(params=["cupy-emulated", *HARDWARE[:1]])
def on_gpu(request, monkeypatch):
    """Ops that the test calls on NumPy arrays run on the emulator, and then on any real GPU."""
    gpus.redirect_calls(monkeypatch, _gpu(request, monkeypatch))


@pytest.fixture
def rehearsed(needs_emulator, monkeypatch):
    """te-ops takes every tensor of PyTorch's to be on the emulated device."""
    rehearsal.emulate(monkeypatch)
    memory.take_activity()
    yield
    memory.trust_host_memory(False)


@pytest.fixture(params=TORCH_DEVICES)
def cuda_models(request):
    """A model and its tensors go to the device with `.cuda()`."""
    if request.param == "emulated":
        request.getfixturevalue("rehearsed")


def _backend(request, monkeypatch, **options):
    import torch

    torch.compiler.reset()
    if request.param == "emulated":
        from tests.cuda.traced_as_cuda import traced_as_cuda

        _require_emulator()
        with traced_as_cuda(**options) as trees:
            yield trees
        return
    trees, replay = SimpleNamespace(replays=0, begin_step=lambda: None), torch.cuda.CUDAGraph.replay

    def counted(graph):
        trees.replays += 1
        replay(graph)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", counted)
    yield trees
    torch.compiler.reset()


@pytest.fixture(params=TORCH_DEVICES)
def cuda_backend(request, monkeypatch):
    """The back end compiles for tensors from `.cuda()`. Its value counts CUDA graphs' `replays`."""
    yield from _backend(request, monkeypatch)


@pytest.fixture(params=TORCH_DEVICES)
def cuda_backend_for_inference(request, monkeypatch):
    """The same, and on the emulated device PyTorch too traces with CUDA's tensors."""
    yield from _backend(request, monkeypatch, by_pytorch_too=True)


@pytest.fixture
def general_calls(monkeypatch):
    """Has an entry for each call that took no fast path."""
    calls, run = [], CudaExecutable.run
    monkeypatch.setattr(CudaExecutable, "run", lambda *args: calls.append(1) or run(*args))
    return calls
