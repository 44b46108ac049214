"""A compiled kernel as data, and its format in a file."""

import hashlib
import json
import struct
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from te_ops._errors import BadValue
from te_ops._spec import Spec, with_extents

FORMAT_VERSION = 1

_MAGIC = b"\x89teops\r\n"
_PREAMBLE = struct.Struct("<8sI32s")  # magic, format version, SHA-256 of the rest
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Signature:
    """What a kernel takes and returns. An absent input or a disabled output has the spec None.

    `result` is "array", "tuple", or "module:name" for a named tuple of the `output_names`.
    """

    op: str
    attributes: str
    input_names: tuple[str, ...]
    inputs: tuple[Spec | None, ...]
    output_names: tuple[str, ...]
    outputs: tuple[Spec | None, ...]
    result: str

    def arrays(self) -> list[tuple[str, Spec]]:
        """Those that the code takes, by name: the inputs, then the outputs."""
        named = zip(self.input_names + self.output_names, self.inputs + self.outputs, strict=True)
        return [(name, spec) for name, spec in named if spec]

    def at(self, extents: Mapping[str, int]) -> "Signature":
        inputs, outputs = (
            tuple(spec and with_extents(spec, extents) for spec in specs)
            for specs in (self.inputs, self.outputs)
        )
        return replace(self, inputs=inputs, outputs=outputs)

    def __str__(self) -> str:
        inputs = [f"{name}: {s}" for name, s in zip(self.input_names, self.inputs, strict=True)]
        arguments = ", ".join(filter(None, [*inputs, self.attributes]))
        return f"{self.op}({arguments}) -> {', '.join(map(str, self.outputs))}"


@dataclass(frozen=True)
class Requirements:
    """What a machine must have to run a kernel. `abi` numbers the interface of its glue."""

    device: str
    triple: str
    features: tuple[str, ...]
    abi: int
    versions: dict[str, str]
    libraries: tuple[str, ...]


@dataclass(frozen=True)
class Artifact:
    """`in_place` has the (output, input) positions that may be the very same memory."""

    signature: Signature
    requirements: Requirements
    in_place: frozenset[tuple[int, int]]
    explanation: str
    compressed_source: bytes
    objects: tuple[bytes, ...]

    def source(self) -> str:
        return zlib.decompress(self.compressed_source).decode()


def encode(artifact: Artifact) -> bytes:
    header = {
        "signature": asdict(artifact.signature),
        "requirements": asdict(artifact.requirements),
        "in_place": sorted(artifact.in_place),
        "explanation": artifact.explanation,
    }
    sections = (json.dumps(header).encode(), artifact.compressed_source, *artifact.objects)
    body = b"".join(_LENGTH.pack(len(section)) + section for section in sections)
    return _PREAMBLE.pack(_MAGIC, FORMAT_VERSION, hashlib.sha256(body).digest()) + body


def decode(data: bytes) -> Artifact:
    """Raises BadValue, with a message that follows the file's name, unless `data` is sound."""
    if len(data) < _PREAMBLE.size or not data.startswith(_MAGIC):
        raise BadValue("is not a te-ops kernel, or is damaged")
    _, version, checksum = _PREAMBLE.unpack_from(data)
    if version != FORMAT_VERSION:
        raise BadValue(
            f"has format version {version}, and this te-ops reads version {FORMAT_VERSION}: "
            "it comes from a newer te-ops, or is damaged"
        )
    body = data[_PREAMBLE.size :]
    if hashlib.sha256(body).digest() != checksum:
        raise BadValue("is damaged: its checksum does not match")
    try:
        return _read_body(body)
    except (ValueError, TypeError, KeyError, struct.error) as error:
        raise BadValue(f"is damaged: {error!r}") from error


def _read_body(body: bytes) -> Artifact:
    header_text, source, *objects = _sections(body)
    header = json.loads(header_text, object_hook=_lists_to_tuples)
    signature = header["signature"]
    for side in ("inputs", "outputs"):
        signature[side] = tuple(fields and Spec(**fields) for fields in signature[side])
    return Artifact(
        signature=Signature(**signature),
        requirements=Requirements(**header["requirements"]),
        in_place=frozenset(map(tuple, header["in_place"])),
        explanation=header["explanation"],
        compressed_source=source,
        objects=tuple(objects),
    )


def _sections(body: bytes) -> list[bytes]:
    sections, end = [], 0
    while end < len(body):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(body, end)[0]
        sections.append(body[start:end])
    return sections


def _lists_to_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(v) if isinstance(v, list) else v for name, v in fields.items()}
