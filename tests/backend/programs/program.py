"""A program is Python source, so a failure prints as its own reproducer."""

from dataclasses import dataclass, replace

import torch
from torch.utils.checkpoint import checkpoint


@dataclass(frozen=True, repr=False)
class Program:
    """`setup` makes the inputs from the sizes a, b and c, and `body` is the function to compile."""

    setup: str
    inputs: str
    body: str
    #: The values of a, b and c in each call.
    sizes: tuple = ((2, 3, 4),)
    #: A name in `compare.USES`.
    use: str = "infer"
    dynamic: bool | None = False
    #: Whether the passes treat small tensors as they do large ones.
    as_large: bool = False
    #: That of torch.compile.
    mode: str | None = None

    def __repr__(self):
        setup, body = (
            "\n        ".join(['"""', *lines(x)]) + '\n    """' for x in (self.setup, self.body)
        )
        options = (f"{name}={value!r}" for name, value in [*vars(self).items()][3:])
        return (
            ",\n    ".join([f"Program({setup}", repr(self.inputs), body, ", ".join(options)]) + ")"
        )

    def followed_by(self, line):
        return replace(self, body=f"{self.body}\n{line}")

    def function(self, wide=False):
        """`wide` puts float64 in place of every float type."""
        names = _names(wide)
        body = "\n    ".join(lines(self.body))
        exec(f"def program({self.inputs}):\n    {body}", names)
        return names["program"]

    def arguments(self, sizes, seed=0, wide=False):
        """The inputs, and the leaves that they come from."""
        generator, leaves = torch.Generator().manual_seed(seed), []

        def data(*shape, dtype, grad=False):
            """Small integers, on which arithmetic is exact in any order."""
            x = torch.randint(-3, 4, shape, generator=generator, device="cpu")
            x = x.to(torch.get_default_device())
            leaves.append((x > 0 if dtype is torch.bool else x.to(dtype)).requires_grad_(grad))
            return leaves[-1]

        def parameter(*shape, dtype):
            leaves.append(torch.nn.Parameter(data(*shape, dtype=dtype)))
            return leaves[-1]

        names = _names(wide) | dict(zip("abc", sizes, strict=True), data=data, parameter=parameter)
        exec("\n".join([*lines(self.setup), f"inputs = [{self.inputs}]"]), names)
        return names["inputs"], leaves


def lines(source):
    return [line.strip() for line in source.splitlines() if line.strip()]


def _names(wide):
    floats = {"f16": torch.half, "bf16": torch.bfloat16, "f32": torch.float, "f64": torch.double}
    return {
        "__name__": __name__,
        "torch": torch,
        "F": torch.nn.functional,
        "checkpoint": checkpoint,
        "i32": torch.int32,
        "i64": torch.int64,
        "b8": torch.bool,
        **(dict.fromkeys(floats, torch.double) if wide else floats),
    }
