"""How an artifact holds a CUDA kernel. Saved files have this form, so it changes only with `ABI`.

The source is CUDA C++. The first object is the program, as JSON. A second, if there is one, is a
cubin for the architecture, which is the artifact's only required feature.
"""

import dataclasses
import json
from typing import Any

from te_ops._errors import Unsupported
from te_ops._runtime.artifact import Artifact, Requirements
from te_ops._runtime.cuda.program import Launch, Program
from te_ops._symbolic import encoding

#: In ABI 1 a launch has no `numbers`, and never `waits`.
FIXED_ABI = 2
#: Only kernels with run-time extents need it. A launch has `sizes`, and those, its grid and the
#: workspaces are encoded sizes.
ABI = 3


def capability(arch: str) -> tuple[int, int]:
    """(9, 0) for "sm_90"."""
    return divmod(int(arch.removeprefix("sm_")), 10)


def requirements(arch: str, abi: int) -> Requirements:
    return Requirements("cuda", "nvptx64-nvidia-cuda", (arch,), abi, versions={}, libraries=())


def check(needs: Requirements) -> None:
    if not 1 <= needs.abi <= ABI:
        raise Unsupported(f"the kernel needs CUDA ABI {needs.abi}, and this te-ops runs 1 to {ABI}")


def architecture(artifact: Artifact) -> str:
    return artifact.requirements.features[0]


def encode_program(program: Program, abi: int) -> bytes:
    fields = dataclasses.asdict(program.map_sizes(encoding.encode))
    if abi == FIXED_ABI:
        for launch in fields["launches"]:
            del launch["sizes"]
    return json.dumps(fields).encode()


def program(artifact: Artifact) -> Program:
    fields = json.loads(artifact.objects[0])
    launch: Any = Launch
    launches = tuple(
        launch(**{name: tuple(v) if isinstance(v, list) else v for name, v in one.items()})
        for one in fields["launches"]
    )
    encoded = Program(launches, tuple(fields["alignments"]), tuple(fields["workspaces"]))
    return encoded.map_sizes(encoding.decode)


def cubin(artifact: Artifact) -> bytes | None:
    return artifact.objects[1] if len(artifact.objects) > 1 else None


def with_cubin(artifact: Artifact, code: bytes) -> Artifact:
    return dataclasses.replace(artifact, objects=(artifact.objects[0], code))
