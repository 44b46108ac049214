"""The benchmark's peers: the catalogue's ops as a user of PyTorch or JAX would write them.

Each formula has its op's name, takes the array namespace and then the op's inputs, and names the
attributes that it needs.
"""

import functools
import importlib.util
import inspect
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from te_ops._bench.peers import abs_max, affine, batch_norm, fold, groups, min_max, resnet, tensor
from te_ops._bench.peers.arrays import Array, Arrays
from te_ops._dtypes import DTYPES, FROM_ML_DTYPES
from te_ops._frontend.results import flatten
from te_ops._runtime.cpu import threads
from te_ops._spec import numpy_dtype
from te_ops.ops._core.record import Record
from te_ops.ops._core.samples import Case

Formulas = dict[str, Callable[..., Any]]


def _formulas(*families: ModuleType) -> Formulas:
    return {
        name: formula
        for family in families
        for name, formula in inspect.getmembers(family, inspect.isfunction)
        if formula.__module__ == family.__name__ and not name.startswith("_")
    }


FORMULAS = _formulas(abs_max, affine, batch_norm, fold, groups, min_max, resnet, tensor)

Upload = Callable[[np.ndarray], Array]

# A peer gets these as Python numbers. Its user would keep the step on the host and branch there.
_STEPS = ("step", "global_step")


def covers(record: Record) -> bool:
    """Whether the op has peers. One on per-channel vectors alone would time only the call."""
    return record.name in FORMULAS


class Peer(ABC):
    """One way to run the formulas. Making one imports its library."""

    name: str
    package: str
    #: What to install, to get `package`.
    requirement = "te-ops[bench]"
    xp: Arrays
    formulas = FORMULAS
    #: Whether it compiles each case, and keeps the result on disk.
    compiles = False

    @classmethod
    def installed(cls) -> bool:
        return importlib.util.find_spec(cls.package) is not None

    def covers(self, record: Record) -> bool:
        return record.name in self.formulas

    def prepare(self, record: Record, case: Case) -> Callable[[], Any]:
        """A call that runs the op (to completion, on the CPU), its inputs already converted."""
        named = dict(zip(record.input_names, case.inputs, strict=False))
        fixed = {
            name: value if value is None else np.asarray(value).item()
            for name, value in named.items()
            if value is None or name in _STEPS
        }
        names, free = record.input_names, [name for name in named if name not in fixed]
        attributes = {**record.defaults, **case.attributes}
        formula = _with_attributes(self.formulas[record.name], attributes)
        xp = self.xp

        def function(*arrays: Array) -> Any:
            values = {**fixed, **dict(zip(free, arrays, strict=True))}
            return formula(xp, *[values.get(name) for name in names])

        return self._bind(function, [np.asarray(named[name]) for name in free])

    def to_numpy(self, outputs: Any) -> tuple[np.ndarray | None, ...]:
        return tuple(
            None if output is None else self._to_numpy(output) for output in flatten(outputs)
        )

    def _bind(self, function: Callable[..., Any], inputs: list[np.ndarray]) -> Callable[[], Any]:
        return functools.partial(function, *inputs)

    @abstractmethod
    def _to_numpy(self, output: Array) -> np.ndarray: ...


def _with_attributes(formula: Callable[..., Any], attributes: dict[str, Any]) -> Callable[..., Any]:
    signature = inspect.getfullargspec(formula)
    wanted = attributes if signature.varkw else signature.kwonlyargs
    return functools.partial(formula, **{name: attributes[name] for name in wanted})


def to_torch(array: np.ndarray) -> Array:
    """A tensor on the same memory."""
    import torch

    if (name := array.dtype.name) in FROM_ML_DTYPES:
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, name))
    return torch.from_numpy(array)


def from_torch(tensor: Array) -> np.ndarray:
    import torch

    if (name := str(tensor.dtype).removeprefix("torch.")) in FROM_ML_DTYPES:
        bits = getattr(torch, DTYPES[name].unsigned)
        return tensor.cpu().view(bits).numpy().view(numpy_dtype(name))
    return tensor.cpu().numpy()


class Eager(Peer):
    """PyTorch's eager mode, on the CPU or wherever `upload` puts its inputs."""

    name, package = "eager", "torch"

    def __init__(self, upload: Upload | None = None) -> None:
        import torch

        from te_ops._bench.peers.torch_arrays import CudaEagerArrays, EagerArrays

        torch.set_num_threads(threads.count())
        self.xp = CudaEagerArrays() if upload else EagerArrays()
        self._upload = upload or to_torch

    def _bind(self, function: Callable[..., Any], inputs: list[np.ndarray]) -> Callable[[], Any]:
        return functools.partial(self._compile(function), *map(self._upload, inputs))

    def _compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function

    def _to_numpy(self, output: Array) -> np.ndarray:
        return from_torch(output)


class Native(Eager):
    """PyTorch's own op, where `Eager` runs a formula. Which of the two is faster varies."""

    name = "native"

    def __init__(self) -> None:
        from te_ops._bench.peers import native

        super().__init__()
        self.formulas = _formulas(native)


class Cudnn(Eager):
    """What PyTorch's batch-norm layer runs on a GPU. `Eager` has its other kernels for that."""

    name = "cudnn"

    def __init__(self, upload: Upload) -> None:
        from te_ops._bench.peers.torch_arrays import CudnnArrays

        super().__init__(upload)
        self.xp = CudnnArrays()

    def covers(self, record: Record) -> bool:
        return record.name.removeprefix("fused_") in ("batch_norm", "batch_norm_grad")


class Compiled(Eager):
    name, compiles = "compile", True

    def __init__(self, upload: Upload | None = None) -> None:
        from te_ops._bench.peers.torch_arrays import TorchArrays

        super().__init__(upload)
        self.xp = TorchArrays()

    def _compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        import torch

        # All cases share one code object, so without a reset they would reach the recompile limit.
        # `fullgraph` makes that, and any graph break, an error instead of a return to eager mode.
        torch.compiler.reset()
        return torch.compile(function, fullgraph=True, dynamic=False)


class Jax(Peer):
    name, package, compiles = "jax", "jax", True

    def __init__(self) -> None:
        # XLA sizes its pool from this, when it starts.
        os.environ["PJRT_NPROC"] = str(threads.count())
        import jax

        from te_ops._bench.peers.jax_arrays import JaxArrays

        jax.config.update("jax_platforms", "cpu")
        # Where JAX_COMPILATION_CACHE_DIR is set, keep even what was quick to compile.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        self.xp = JaxArrays()

    def _bind(self, function: Callable[..., Any], inputs: list[np.ndarray]) -> Callable[[], Any]:
        import jax

        jax.config.update("jax_enable_x64", any(x.dtype == np.float64 for x in inputs))
        jitted, arrays = jax.jit(function), jax.device_put(inputs)
        return lambda: jax.block_until_ready(jitted(*arrays))

    def _to_numpy(self, output: Array) -> np.ndarray:
        return np.asarray(output)


PEERS: dict[str, type[Peer]] = {"eager": Eager, "native": Native, "compile": Compiled, "jax": Jax}
GPU_PEERS: dict[str, type[Eager]] = {"eager": Eager, "cudnn": Cudnn, "compile": Compiled}
