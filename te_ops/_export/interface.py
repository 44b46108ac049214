"""What the C files of both targets share: the function's parameters, and the checks on them.

A kernel of fixed shapes is written as a family of one variant, with no extents.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib import resources
from string import Template

from te_ops._dtypes import DTYPES
from te_ops._export import formulas
from te_ops._runtime.artifact import Artifact, Family
from te_ops._spec import ITEMSIZE, Spec, Specs, is_c_order
from te_ops._symbolic.size import as_symbol

#: They number the set of files, and the names and meaning of all that the header declares.
FIXED_LAYOUT, FAMILY_LAYOUT = 1, 2

#: A parameter's declaration, and a remark on it.
Listed = tuple[str, str]


@dataclass(frozen=True)
class Parameter:
    """A pointer that the function takes. `may_be` names the inputs that it may coincide with."""

    name: str
    #: None if no one formula gives its shape in every variant.
    spec: Spec | None
    #: Its spec in each variant.
    specs: tuple[Spec, ...]
    is_written: bool
    alignment: int
    may_be: tuple[str, ...] = ()

    @property
    def dtype(self) -> str:
        return self.specs[0].dtype

    @property
    def rank(self) -> int:
        return len(self.specs[0].shape)

    def listed(self) -> Listed:
        element = DTYPES[self.dtype].c_type
        order = "" if is_c_order(self.specs[0]) else f" in order {self.specs[0].order}"
        remarks = [str(self.spec or f"{self.dtype}[as {self.name}_shape below says]{order}")]
        if self.alignment > ITEMSIZE[self.dtype]:
            remarks.append(f"aligned to {self.alignment} bytes")
        if self.may_be:
            remarks.append(f"may be {' or '.join(self.may_be)}")
        return f"{'' if self.is_written else 'const '}{element} *{self.name}", ", ".join(remarks)


class Interface:
    """The C function `te_ops_NAME`, which takes the extents, the arrays and then `more`."""

    def __init__(self, family: Family, name: str, alignments: Sequence[int] = ()) -> None:
        self.family, self.name = family, name
        #: The C variable for each named extent, in the order in which the inputs have them.
        self.extents = _extent_names(family.signature.inputs)
        #: The inputs and then the outputs, less those that are None.
        self.arrays = _parameters(family, alignments)
        self.more: list[Listed] = []

    def expression(self, size: int) -> str:
        return formulas.expression(size, self.extents)

    def header(self, needs: str, macros: str = "") -> bytes:
        signature, shapes = str(self.family.signature), ""
        if self.extents:
            signature = signature.rpartition(" -> ")[0]  # Its outputs are the first variant's.
            shapes = fill("shapes.h.in", name=self.name, parameters=_lines(self._of_shapes()))
        return fill(
            "kernel.h.in",
            name=self.name,
            version=FAMILY_LAYOUT if self.extents else FIXED_LAYOUT,
            signature=_comment(signature),
            needs=needs,
            macros=macros,
            parameters=_lines(self._of_call()),
            shapes=shapes,
        ).encode()

    def definition(self, template: str, runs: Iterable[Iterable[str]], **fields: object) -> bytes:
        """The C file. `runs` has the statements that run each variant."""
        choice = fill(
            "choice.c.in",
            lengths=sum(array.rank for array in self.arrays if array.is_written) or 1,
            arrays=len(self.arrays),
            parameters=_declared([*self._of_extents(), ("Choice *choice", "")]),
            statements=indented(self._choice()),
        )
        helpers = [_read("checks.c.in"), _read("formulas.c.in"), choice]
        if self.extents:
            helpers.append(self._shapes_function())
        cases = (
            line
            for number, run in enumerate(runs)
            for line in (f"if (choice.variant == {number}) {{", *(f"  {s}" for s in run), "}")
        )
        return fill(
            template,
            name=self.name,
            helpers="\n".join(helpers),
            parameters=_declared(self._of_call()),
            checks=indented([*self._choosing(), *self._checks()]),
            variants=indented(cases),
            **fields,
        ).encode()

    def refusal(self, condition: str, problem: str) -> str:
        return f'if ({condition}) return "{self.name}: {problem}";'

    def _of_extents(self) -> list[Listed]:
        return [(f"int64_t {own}", name) for name, own in self.extents.items()]

    def _of_call(self) -> list[Listed]:
        return [*self._of_extents(), *(array.listed() for array in self.arrays), *self.more]

    def _of_shapes(self) -> list[Listed]:
        results = (
            (f"int64_t *{array.name}_shape", f"room for {array.rank}")
            for array in self.arrays
            if array.is_written
        )
        return [*self._of_extents(), *results]

    def _choice(self) -> Iterator[str]:
        """Picks the first variant whose domain has the extents, and sizes the arrays."""

        def sizing(position: int, lengths: Iterable[str]) -> Iterator[str]:
            array, own = self.arrays[position], f"choice->bytes[{position}]"
            yield f"{own} = {formulas.product(str(ITEMSIZE[array.dtype]), *lengths)};"
            yield self.refusal(f"too_large({own})", f"the size of {array.name} is out of range")

        yield from (self.refusal(f"{n} < 0", f"{n} is negative") for n in self.extents.values())
        for position, array in enumerate(self.arrays):
            if array.spec and not array.is_written:
                yield from sizing(position, map(self.expression, array.spec.shape))
        for number, variant in enumerate(self.family.variants):
            test = formulas.admits(variant.domain, self.family.signature.inputs, self.extents)
            yield f"{'else ' * bool(number)}if ({test}) {{"
            yield f"  choice->variant = {number};"
            shapes = (array.specs[number].shape for array in self.arrays if array.is_written)
            for i, length in enumerate(n for shape in shapes for n in shape):
                yield f"  choice->lengths[{i}] = {self.expression(length)};"
            yield "}"
        yield f'else return "{self.name}: the op does not accept these extents";'
        for position, places in self._length_places():
            yield from sizing(position, (f"choice->lengths[{i}]" for i in places))

    def _length_places(self) -> Iterator[tuple[int, range]]:
        """The position of each written array, and those of its axes among a choice's lengths."""
        start = 0
        for position, array in enumerate(self.arrays):
            if array.is_written:
                yield position, range(start, start + array.rank)
                start += array.rank

    def _choosing(self) -> Iterator[str]:
        yield "Choice choice;"
        yield f"const char *problem = choose({', '.join([*self.extents.values(), '&choice'])});"
        yield "if (problem) return problem;"

    def _shapes_function(self) -> str:
        statements = [*self._choosing()]
        for position, places in self._length_places():
            shape = f"{self.arrays[position].name}_shape"
            copies = [
                f"if ({shape}) {shape}[{a}] = choice.lengths[{i}];" for a, i in enumerate(places)
            ]
            statements += copies or [f"(void){shape};"]
        heading = f"const char *te_ops_{self.name}_shapes({_declared(self._of_shapes())})"
        return f"{heading} {{\n{indented([*statements, 'return NULL;'])}\n}}\n"

    def _checks(self) -> Iterator[str]:
        for position, array in enumerate(self.arrays):
            own, size = array.name, f"choice.bytes[{position}]"
            yield self.refusal(f"{size} && !{own}", f"{own} is NULL")
            yield self.refusal(
                f"{size} && misaligned({own}, {array.alignment})",
                f"{own} must be aligned to {array.alignment} bytes",
            )
            for i, other in enumerate(self.arrays[:position] if array.is_written else ()):
                spans = f"{own}, {size}, {other.name}, choice.bytes[{i}]"
                in_place = "true" if other.name in array.may_be else "false"
                yield self.refusal(f"collide({spans}, {in_place})", f"{own} overlaps {other.name}")


def _parameters(family: Family, alignments: Sequence[int]) -> list[Parameter]:
    signature, declared = family.signature, iter(alignments)
    inputs, outputs = _names("in", signature.input_names), _names("out", signature.output_names)
    family.check_outputs_alike()
    found = []
    for name, spec in zip(inputs, signature.inputs, strict=True):
        if spec:
            found.append(
                Parameter(name, spec, (spec,), False, next(declared, ITEMSIZE[spec.dtype]))
            )
    for o, (name, spec) in enumerate(zip(outputs, signature.outputs, strict=True)):
        if spec:
            specs = tuple(filter(None, (v.signature.outputs[o] for v in family.variants)))
            is_known = family.has_one_shape(o)
            may_be = tuple(
                other
                for i, other in enumerate(inputs)
                if all(_may_coincide(variant, o, i) for variant in family.variants)
            )
            alignment = next(declared, ITEMSIZE[spec.dtype])
            found.append(
                Parameter(name, spec if is_known else None, specs, True, alignment, may_be)
            )
    return found


def _may_coincide(variant: Artifact, output: int, input: int) -> bool:
    written, read = variant.signature.outputs[output], variant.signature.inputs[input]
    if not (written and read):
        return False
    one, other = ((spec.shape, spec.order, ITEMSIZE[spec.dtype]) for spec in (written, read))
    return one == other and (output, input) in variant.in_place


def _extent_names(inputs: Specs) -> dict[str, str]:
    lengths = (n for spec in inputs if spec for n in spec.shape)
    names = list(dict.fromkeys(symbol.name for symbol in map(as_symbol, lengths) if symbol))
    spelt = [name if name.isascii() else f"extent{i}" for i, name in enumerate(names)]
    return dict(zip(names, _names("extent", spelt), strict=True))


def _names(side: str, names: Sequence[str]) -> list[str]:
    """Parameter names. The prefix avoids C's keywords, and an input and output of one name."""
    plain = [re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_") for name in names]
    made = [n if re.fullmatch(rf"{side}\d*", n) else f"{side}_{n}" for n in plain]
    return made if len(set(made)) == len(made) else [f"{side}{i}" for i in range(len(made))]


def _declared(listed: Sequence[Listed]) -> str:
    return ", ".join(declaration for declaration, _ in listed)


def _lines(listed: Sequence[Listed]) -> str:
    ends = [","] * (len(listed) - 1) + [");"]
    return "\n".join(
        f"    {declaration}{end} /* {_comment(remark)} */"
        for (declaration, remark), end in zip(listed, ends, strict=True)
    )


def _comment(text: str) -> str:
    """An attribute's value could otherwise end the comment."""
    return ascii(text)[1:-1].replace("*/", "* /").replace("/*", "/ *")


def indented(statements: Iterable[str]) -> str:
    return "\n".join(f"  {statement}" for statement in statements)


def fill(template: str, **fields: object) -> str:
    return Template(_read(template)).substitute(fields)


def _read(file: str) -> str:
    return resources.files(__package__).joinpath(file).read_text()
