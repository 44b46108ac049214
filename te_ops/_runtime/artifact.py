"""A compiled kernel as data, and its format in a file."""

import hashlib
import json
import struct
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from te_ops._errors import BadValue
from te_ops._runtime.domain import Domain
from te_ops._spec import Spec, decode_spec, encode_spec, specs_at, symbols_of
from te_ops._symbolic import encoding
from te_ops._symbolic.assumptions import Condition

#: A kernel of fixed shapes keeps the first, which every release reads.
FIXED_FORMAT, FAMILY_FORMAT = 1, 2

_MAGIC = b"\x89teops\r\n"
_PREAMBLE = struct.Struct("<8sI32s")  # magic, format version, SHA-256 of the rest
_LENGTH = struct.Struct("<Q")
_SIDES = ("inputs", "outputs")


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
        inputs, outputs = specs_at(self.inputs, extents), specs_at(self.outputs, extents)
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
    #: What its run-time extents must meet, beyond what the signature says.
    conditions: tuple[Condition, ...] = ()

    @property
    def domain(self) -> Domain:
        return Domain(self.signature.inputs, self.conditions)

    def source(self) -> str:
        return zlib.decompress(self.compressed_source).decode()


@dataclass(frozen=True)
class Family:
    """A kernel with run-time extents. A call runs the first variant whose domain it lies in."""

    signature: Signature
    variants: tuple[Artifact, ...]

    @property
    def requirements(self) -> Requirements:
        return self.variants[0].requirements


def encode(saved: Artifact | Family) -> bytes:
    if isinstance(saved, Artifact) and symbols_of(saved.signature.inputs):
        saved = Family(saved.signature, (saved,))
    if isinstance(saved, Artifact):
        version, body = FIXED_FORMAT, _write_artifact(saved)
    else:
        header = json.dumps({"signature": _encode_signature(saved.signature)}).encode()
        version, body = FAMILY_FORMAT, _join(header, *map(_write_artifact, saved.variants))
    return _PREAMBLE.pack(_MAGIC, version, hashlib.sha256(body).digest()) + body


def decode(data: bytes) -> Artifact:
    """Undoes `encode` of one artifact."""
    saved = decode_saved(data)
    return saved.variants[0] if isinstance(saved, Family) else saved


def decode_saved(data: bytes) -> Artifact | Family:
    """Raises BadValue, with a message that follows the file's name, unless `data` is sound."""
    if len(data) < _PREAMBLE.size or not data.startswith(_MAGIC):
        raise BadValue("is not a te-ops kernel, or is damaged")
    _, version, checksum = _PREAMBLE.unpack_from(data)
    if version not in (FIXED_FORMAT, FAMILY_FORMAT):
        raise BadValue(
            f"has format version {version}, and this te-ops reads versions up to {FAMILY_FORMAT}: "
            "it comes from a newer te-ops, or is damaged"
        )
    body = data[_PREAMBLE.size :]
    if hashlib.sha256(body).digest() != checksum:
        raise BadValue("is damaged: its checksum does not match")
    try:
        return _read_artifact(body) if version == FIXED_FORMAT else _read_family(body)
    except (ValueError, TypeError, KeyError, struct.error) as error:
        raise BadValue(f"is damaged: {error!r}") from error


def _write_artifact(artifact: Artifact) -> bytes:
    header = {
        "signature": _encode_signature(artifact.signature),
        "requirements": asdict(artifact.requirements),
        "in_place": sorted(artifact.in_place),
        "explanation": artifact.explanation,
    }
    if artifact.conditions:
        header["conditions"] = [*map(encoding.encode_condition, artifact.conditions)]
    return _join(json.dumps(header).encode(), artifact.compressed_source, *artifact.objects)


def _read_artifact(body: bytes) -> Artifact:
    header_text, source, *objects = _sections(body)
    header = json.loads(header_text, object_hook=_lists_to_tuples)
    return Artifact(
        signature=_decode_signature(header["signature"]),
        requirements=Requirements(**header["requirements"]),
        in_place=frozenset(map(tuple, header["in_place"])),
        explanation=header["explanation"],
        compressed_source=source,
        objects=tuple(objects),
        conditions=tuple(map(encoding.decode_condition, header.get("conditions", ()))),
    )


def _read_family(body: bytes) -> Family:
    header_text, first, *others = _sections(body)
    signature = json.loads(header_text, object_hook=_lists_to_tuples)["signature"]
    return Family(_decode_signature(signature), tuple(map(_read_artifact, (first, *others))))


def _encode_signature(signature: Signature) -> dict[str, Any]:
    sides = {side: [*map(encode_spec, getattr(signature, side))] for side in _SIDES}
    return vars(signature) | sides


def _decode_signature(fields: dict[str, Any]) -> Signature:
    sides: dict[str, Any] = {side: tuple(map(decode_spec, fields[side])) for side in _SIDES}
    return Signature(**fields | sides)


def _join(*sections: bytes) -> bytes:
    return b"".join(_LENGTH.pack(len(section)) + section for section in sections)


def _sections(body: bytes) -> list[bytes]:
    sections, end = [], 0
    while end < len(body):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(body, end)[0]
        sections.append(body[start:end])
    return sections


def _lists_to_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(v) if isinstance(v, list) else v for name, v in fields.items()}
