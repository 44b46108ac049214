"""A kernel for named extents: a family of variants, of which each call picks one."""

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from te_ops._errors import BadValue, Error, Unsupported, naming
from te_ops._jit import coverage, dynamic, hints
from te_ops._jit.kernel import Kernel, read_input, refuse_attributes
from te_ops._jit.lookup import Compiled
from te_ops._jit.memory_cache import SHAPES_PER_OP
from te_ops._jit.request import Request
from te_ops._runtime import arrays, devices, dynamo
from te_ops._runtime.artifact import Family, Signature
from te_ops._runtime.domain import Extents, describe
from te_ops._runtime.executable import Executable
from te_ops._runtime.lock import LOCK
from te_ops._spec import is_number, specs_at, symbols_of
from te_ops._symbolic.size import Size


class DynamicKernel(Kernel):
    """A family whose variants are all there, as one that was saved has them."""

    def __init__(self, signature: Signature, variants: Sequence[Executable], *origin: Any) -> None:
        super().__init__(variants[0], *origin)
        self._signature, self._variants = signature, tuple(variants)
        self._by_shapes: dict[Hashable, Kernel] = {}

    @staticmethod
    def of(saved: Family) -> "DynamicKernel":
        return DynamicKernel(saved.signature, [*map(devices.load, saved.variants)])

    def __call__(self, /, *tensors: Any, out: Any = None, **attributes: Any) -> Any:
        """Run on arrays like those that it was compiled for, with any sizes for the names."""
        if dynamo.is_tracing():
            return dynamo.untraced(self.__call__)(*tensors, out=out, **attributes)
        shapes = tuple([getattr(tensor, "shape", None) for tensor in tensors])
        try:
            kernel = self._by_shapes[shapes]
        except (KeyError, TypeError):
            kernel = None
        if kernel is None:
            with naming(self._signature.op):
                refuse_attributes(attributes)
                extents = self._extents(tensors)
                kernel = Kernel(self._variant(extents))
            if len(self._by_shapes) >= SHAPES_PER_OP:
                self._by_shapes = {}
            # DLPack alone does not show an array's shape.
            if all(hasattr(x, "shape") or x is None or is_number(x) for x in tensors):
                self._by_shapes[shapes] = kernel
        return kernel(*tensors, out=out, **attributes)

    def explain(self) -> str:
        """Each pass over memory and how it is scheduled, in each variant so far."""
        first, *others = self._variants
        others = [v for v in others if not any(s and 0 in s.shape for s in v.signature.inputs)]
        return "\n\n".join("\n".join(self._describe(variant)) for variant in (first, *others))

    def _describe(self, variant: Executable) -> Iterator[str]:
        yield str(variant.signature)
        if limits := variant.artifact.domain.limits():
            yield f"where {' and '.join(limits)}; other extents have variants of their own"
        yield variant.artifact.explanation

    def _to_save(self) -> Family:
        return Family(self._signature, tuple(variant.to_save() for variant in self._variants))

    def _extents(self, tensors: Sequence[Any]) -> Extents:
        names, specs = self._signature.input_names, self._signature.inputs
        values = self._complete(tensors)
        arrays.check_devices(names, values)
        found: dict[str, tuple[int, str]] = {}
        for name, value, spec in zip(names, values, specs, strict=True):
            if not (spec and (array := read_input(name, value, spec))):
                continue
            shape, axes = array.spec.shape, [*zip(spec.shape, array.spec.shape, strict=False)]
            wanted = f"`{name}` must have shape {spec.shape}"
            is_fixed_alike = all(isinstance(n, Size) or n == length for n, length in axes)
            if len(shape) != len(spec.shape) or not is_fixed_alike:
                raise BadValue(f"{wanted}, got {shape}")
            for n, length in axes:
                if isinstance(n, Size) and found.setdefault(str(n), (length, name))[0] != length:
                    first, owner = found[str(n)]
                    raise BadValue(f"{wanted}, where {n} is {first} as in `{owner}`, got {shape}")
        return {extent: length for extent, (length, _) in found.items()}

    def _variant(self, extents: Extents) -> Executable:
        if bound := self._known(extents):
            return bound
        raise BadValue(
            f"the kernel has no variant for {describe(extents)}: "
            "its op refuses such extents, or they were not found when the kernel was saved"
        )

    def _known(self, extents: Extents) -> Executable | None:
        specs = specs_at(self._signature.inputs, extents)
        fits = (v for v in self._variants if v.artifact.domain.extents(specs) is not None)
        return next((variant.at(extents) for variant in fits), None)


class GrowingKernel(DynamicKernel):
    """What `Op.compile` makes. It compiles another variant when a call or a save needs one."""

    def __init__(self, request: Request) -> None:
        request = request._replace(aim=hints.Aim.at_any_size(request.target))
        first = _first_variant(request)
        signature = replace(first.signature, inputs=request.specs)
        super().__init__(signature, [first.executable()], first.guards, first.recompile)
        self._request, self._compiled = request, [first]
        self._names = [symbol.name for symbol in symbols_of(request.specs)]
        #: Compiled for calls with short rows. They are only for speed, and are not saved.
        self._for_short_rows: list[Compiled] = []

    def explain(self) -> str:
        """Each pass over memory and how it is scheduled, in each variant so far."""
        extras = (
            [str(v.signature), *_specialisations(v.reasons), v.executable().artifact.explanation]
            for v in self._for_short_rows
            if v.reasons
        )
        return "\n\n".join([super().explain(), *map("\n".join, extras)])

    def _describe(self, variant: Executable) -> Iterator[str]:
        signature, *rest = super()._describe(variant)
        reasons = self._compiled[self._variants.index(variant)].reasons
        yield from (signature, *_specialisations(reasons), *rest)

    def _variant(self, extents: Extents) -> Executable:
        if not (bound := self._known(extents)):
            with LOCK:
                self._add(extents)
                self._finish()
            bound = super()._variant(extents)
        return self._with_fixed_rows(extents) or bound

    def _with_fixed_rows(self, extents: Extents) -> Executable | None:
        """A faster variant for a large call, if the rules would rather know its rows' length."""
        request, known = self._request, self._for_short_rows
        if request.target.device != "cpu" or not hints.has_short_rows(request.specs, extents):
            return None
        specs = specs_at(request.specs, extents)
        with LOCK:
            found = next((v for v in known if v.domain.extents(specs) is not None), None)
            if not found and len(known) < hints.MOST_SPECIALISED and self._is_current():
                aim = request.aim._replace(may_specialise=True)
                known.append(found := dynamic.find_or_fix(request.at(extents)._replace(aim=aim)))
        return found.executable().at(extents) if found and found.reasons else None

    def _to_save(self) -> Family:
        """A saved kernel cannot compile, so it gets a variant for all that the op accepts."""
        with LOCK:
            for variant in self._compiled:  # The list grows meanwhile.
                # An extent that is missing is 0.
                inside = dict.fromkeys(self._names, 0) | dict(variant.request.extents)
                for extents in coverage.neighbours(variant.domain, inside):
                    self._add_unless_refused(extents)
                    self._check_growth()
            self._finish()
        return super()._to_save()

    def _add(self, extents: Extents) -> None:
        specs = specs_at(self._request.specs, extents)
        if any(variant.domain.extents(specs) is not None for variant in self._compiled):
            return
        if not self._is_current():
            raise BadValue(
                f"the kernel needs another variant for {describe(extents)}, and the op has changed "
                "since it was compiled; compile it again"
            )
        self._compiled.append(dynamic.find_or_fix(self._request.at(extents)))

    def _is_current(self) -> bool:
        """Whether the op, with the state and the rules that it has now, gives these variants."""
        return all(
            dynamic.find_or_fix(variant.request).maths == variant.maths
            for variant in (*self._compiled, *self._for_short_rows)
        )

    def _finish(self) -> None:
        """Wait for the builds, which run side by side."""
        self._variants = tuple(variant.executable() for variant in self._compiled)

    def _add_unless_refused(self, extents: Extents) -> None:
        try:
            self._add(extents)
        except Error as error:
            if isinstance(error, OSError) or not self._is_current():
                raise

    def _check_growth(self) -> None:
        fixing = [variant.reasons for variant in self._compiled if variant.reasons]
        if len(fixing) > coverage.MOST_FIXING or len(self._compiled) > coverage.MOST_VARIANTS:
            cause = "; ".join(_specialisations(fixing[-1])) if fixing else "it has too many names"
            raise Unsupported(
                f"the kernel cannot be saved, since it needs too many variants: {cause}. "
                "Give some of the extents as numbers"
            )


def _specialisations(reasons: Mapping[str, str]) -> list[str]:
    return [f"specialised for each value of {name}, since {why}" for name, why in reasons.items()]


def _first_variant(request: Request) -> Compiled:
    """At the first example that the op accepts: extents with many divisors, and unequal first."""
    names, errors = [symbol.name for symbol in symbols_of(request.specs)], []
    for first, step in ((48, 32), (3072, 2048), (2520, 2520), (3, 2), (48, 0)):
        extents = dict(zip(names, itertools.count(first, step)))
        try:
            return dynamic.find_or_fix(request.at(extents))
        except Error as error:
            errors.append(type(error)(f"{error} (tried with {describe(extents)})"))
    raise errors[0]
