"""Code generation: a backend for each device, which turns a graph into machine code or source."""

from typing import TYPE_CHECKING, Any

from te_ops._runtime.target import Target

if TYPE_CHECKING:
    from te_ops._codegen.backend import Backend


def backend_for(target: Target, config: Any = None) -> "Backend":
    """Imports only that device's schedule rules."""
    if target.device == "cuda":
        from te_ops._codegen.cuda.backend import CudaBackend

        return CudaBackend(target, config)
    from te_ops._codegen.cpu.backend import CpuBackend

    return CpuBackend(target, config)
