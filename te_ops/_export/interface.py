"""What the C files of both targets share: the function's parameters, and the checks on them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib import resources
from string import Template

from te_ops._runtime.artifact import Artifact
from te_ops._spec import ITEMSIZE, Spec, byte_size

#: Numbers the set of files, and the names and meaning of all that the header declares.
LAYOUT_VERSION = 1

_C_TYPES = {
    "bool": "bool",
    "float16": "uint16_t",
    "bfloat16": "uint16_t",
    "float32": "float",
    "float64": "double",
}


@dataclass(frozen=True)
class Parameter:
    """A pointer that the function takes. `may_be` names the inputs that it may coincide with."""

    name: str
    spec: Spec
    is_written: bool
    alignment: int
    may_be: tuple[str, ...] = ()

    def declaration(self) -> str:
        element = _C_TYPES.get(self.spec.dtype, f"{self.spec.dtype}_t")
        return f"{'' if self.is_written else 'const '}{element} *{self.name}"

    def remark(self) -> str:
        remarks = [str(self.spec)]
        if self.alignment > ITEMSIZE[self.spec.dtype]:
            remarks.append(f"aligned to {self.alignment} bytes")
        if self.may_be:
            remarks.append(f"may be {' or '.join(self.may_be)}")
        return ", ".join(remarks)


def parameters(saved: Artifact, alignments: Sequence[int] | None = None) -> list[Parameter]:
    """The C function's arrays: the inputs and then the outputs, less those that are None."""
    signature = saved.signature
    inputs, outputs = _names("in", signature.input_names), _names("out", signature.output_names)
    declared = iter(alignments or ())

    def parameter(name: str, spec: Spec, output: int | None = None) -> Parameter:
        may_be = tuple(
            inputs[i]
            for i, other in enumerate(signature.inputs)
            if (output, i) in saved.in_place and other and _lie_alike(spec, other)
        )
        alignment = next(declared, ITEMSIZE[spec.dtype])
        return Parameter(name, spec, output is not None, alignment, may_be)

    return [
        *(parameter(inputs[i], spec) for i, spec in enumerate(signature.inputs) if spec),
        *(parameter(outputs[o], spec, o) for o, spec in enumerate(signature.outputs) if spec),
    ]


def _lie_alike(first: Spec, second: Spec) -> bool:
    one, other = ((spec.shape, spec.order, ITEMSIZE[spec.dtype]) for spec in (first, second))
    return one == other


def _names(side: str, names: Sequence[str]) -> list[str]:
    """Parameter names. The prefix avoids C's keywords, and an input and output of one name."""
    plain = [re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_") for name in names]
    made = [n if re.fullmatch(rf"{side}\d*", n) else f"{side}_{n}" for n in plain]
    return made if len(set(made)) == len(made) else [f"{side}{i}" for i in range(len(made))]


def header(
    saved: Artifact, name: str, listed: Sequence[tuple[str, str]], needs: str, macros: str = ""
) -> bytes:
    """The header file. `listed` has each parameter's declaration, and a remark on it."""
    ends = [","] * (len(listed) - 1) + [");"]
    lines = [
        f"    {declaration}{end} /* {remark} */"
        for (declaration, remark), end in zip(listed, ends, strict=True)
    ]
    return fill(
        "kernel.h.in",
        name=name,
        version=LAYOUT_VERSION,
        # An attribute's value could otherwise end the comment.
        signature=ascii(str(saved.signature))[1:-1].replace("*/", "* /").replace("/*", "/ *"),
        needs=needs,
        macros=macros,
        parameters="\n".join(lines),
    )


def definition(template: str, name: str, arrays: Sequence[Parameter], **fields: object) -> bytes:
    return fill(
        template,
        name=name,
        helpers=_read("checks.c.in"),
        parameters=", ".join(array.declaration() for array in arrays),
        checks=indented(_checks(name, arrays)),
        **fields,
    )


def _checks(name: str, arrays: Sequence[Parameter]) -> Iterator[str]:
    def refuse(condition: str, problem: str) -> str:
        return f'if ({condition}) return "{name}: {problem}";'

    filled = [array for array in arrays if byte_size(array.spec)]
    for position, array in enumerate(filled):
        own = array.name
        yield refuse(f"!{own}", f"{own} is NULL")
        yield refuse(
            f"misaligned({own}, {array.alignment})",
            f"{own} must be aligned to {array.alignment} bytes",
        )
        for other in filled[:position] if array.is_written else ():
            spans = ", ".join(f"{a.name}, {byte_size(a.spec)}u" for a in (array, other))
            in_place = "true" if other.name in array.may_be else "false"
            yield refuse(f"collide({spans}, {in_place})", f"{own} overlaps {other.name}")


def indented(statements: Iterable[str]) -> str:
    return "\n".join(f"  {statement}" for statement in statements)


def fill(template: str, **fields: object) -> bytes:
    return Template(_read(template)).substitute(fields).encode()


def _read(file: str) -> str:
    return resources.files(__package__).joinpath(file).read_text()
