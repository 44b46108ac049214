"""What a kernel is compiled for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """A kind of device, and which one.

    For "cuda", `options` is an architecture such as "sm_90". For "cpu" it is TVM's target as JSON,
    or None for the one in this machine.
    """

    device: str
    options: str | None = None

    def __str__(self) -> str:
        return f"{self.device}:{self.options}" if self.options else self.device


HOST = Target("cpu")
