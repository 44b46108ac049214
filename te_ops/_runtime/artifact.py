"""A compiled kernel as data, and its format in a file."""

import contextlib
import hashlib
import json
import struct
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from te_ops._errors import BadValue, Unsupported
from te_ops._runtime.domain import Domain
from te_ops._spec import Spec, Specs, decode_spec, encode_spec, specs_at, symbols_of
from te_ops._symbolic import encoding
from te_ops._symbolic.assumptions import Condition
from te_ops._symbolic.size import as_symbol, substitute, symbols

#: A kernel of fixed shapes keeps the first, which every release reads.
FIXED_FORMAT, FAMILY_FORMAT = 1, 2

_MAGIC = b"\x89teops\r\n"
_PREAMBLE = struct.Struct("<8sI32s")  # magic, format version, SHA-256 of the rest
_LENGTH = struct.Struct("<Q")
_SIDES = ("inputs", "outputs")
_MALFORMED = (ValueError, TypeError, KeyError, RecursionError, struct.error)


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

    @staticmethod
    def of(saved: "Artifact | Family") -> "Family":
        return saved if isinstance(saved, Family) else Family(saved.signature, (saved,))

    @property
    def requirements(self) -> Requirements:
        """Those of all the variants, which differ only in their libraries and ABIs."""
        needs = [variant.requirements for variant in self.variants]
        libraries = dict.fromkeys(library for one in needs for library in one.libraries)
        return replace(needs[0], abi=max(one.abi for one in needs), libraries=tuple(libraries))

    def check_outputs_alike(self) -> None:
        """For a caller that declares the outputs once, and so lets only their extents vary."""
        first = self.signature
        for other in (variant.signature for variant in self.variants):
            is_as_many = len(first.outputs) == len(other.outputs)
            if not (is_as_many and all(map(_are_alike, first.outputs, other.outputs))):
                raise Unsupported(
                    "the outputs cannot change in number, rank, dtype or memory order, as they do "
                    f"from {first} to {other}. Give some of the extents as numbers"
                )

    def has_one_shape(self, output: int) -> bool:
        """Whether the signature, which has the first variant's outputs, gives this one's in all."""
        return all(_has_output_of(self.signature, v.signature, output) for v in self.variants)


def _are_alike(first: Spec | None, other: Spec | None) -> bool:
    if not (first and other):
        return first == other
    same_rank = len(first.shape) == len(other.shape)
    return same_rank and Spec(other.shape, first.dtype, order=first.order) == other


def _has_output_of(whole: Signature, variant: Signature, output: int) -> bool:
    values = {
        symbol.name: length
        for named, own in zip(whole.inputs, variant.inputs, strict=True)
        if named and own
        for symbol, length in zip(map(as_symbol, named.shape), own.shape, strict=True)
        if symbol
    }
    stated, found = whole.outputs[output], variant.outputs[output]
    if stated and found:
        with contextlib.suppress(ZeroDivisionError):
            return tuple(substitute(n, values) for n in stated.shape) == found.shape
    return stated is found is None


def encode(saved: Artifact | Family) -> bytes:
    if isinstance(saved, Artifact) and symbols_of(saved.signature.inputs):
        saved = Family.of(saved)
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
        saved = _read_artifact(body) if version == FIXED_FORMAT else _read_family(body)
        _check_extents(saved)
        return saved
    except _MALFORMED as error:
        raise BadValue(f"is damaged: {error!r}") from error


def _check_extents(saved: Artifact | Family) -> None:
    """A call must be able to read from its inputs every extent that a variant uses."""
    named = _axis_names(saved.signature.inputs) if isinstance(saved, Family) else set()
    for variant in Family.of(saved).variants:
        inputs, outputs = variant.signature.inputs, variant.signature.outputs
        used = {*symbols_of(inputs + outputs)}.union(*(symbols(c.size) for c in variant.conditions))
        if unknown := {symbol.name for symbol in used} - (named & _axis_names(inputs)):
            raise ValueError(f"no input has the extent {min(unknown)}")
        if len(inputs) != len(saved.signature.inputs):
            raise ValueError("a variant has other inputs than the kernel")


def _axis_names(specs: Specs) -> set[str]:
    lengths = (n for spec in specs if spec for n in spec.shape)
    return {symbol.name for symbol in map(as_symbol, lengths) if symbol}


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
        if end > len(body):
            raise ValueError("a section is cut short")
        sections.append(body[start:end])
    return sections


def _lists_to_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(v) if isinstance(v, list) else v for name, v in fields.items()}
