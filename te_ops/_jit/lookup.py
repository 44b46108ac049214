"""Finds a kernel in the disk cache, under its tuning records, or else builds and stores it."""

import functools
import logging
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from te_ops import _libraries
from te_ops._errors import Error
from te_ops._jit import builders, hints, progress
from te_ops._jit.builders import Build
from te_ops._jit.disk_cache import Entries
from te_ops._jit.guards.check import NO_GUARDS, Guards
from te_ops._jit.guards.recorder import Follow, record
from te_ops._jit.request import Request
from te_ops._jit.specialisation import Specialised, specialise
from te_ops._runtime import devices, records
from te_ops._runtime.artifact import Artifact, Signature
from te_ops._runtime.domain import Domain
from te_ops._runtime.executable import Executable
from te_ops._runtime.target import Target
from te_ops._spec import Specs, symbols_of

_LOG = logging.getLogger("te_ops.cache")

_Built = TypeVar("_Built")
#: The winning changes to the configuration, for each fused group that has any.
Tuned = Mapping[str, Mapping[str, Any]]


class Compiled(NamedTuple):
    """A kernel, with what only the op that it came from knows. LLVM may still be at work on it."""

    request: Request
    signature: Signature
    domain: Domain
    #: What its trace read. While they hold, a new trace would give the same kernel.
    guards: Guards
    #: Compiles the op again, for the generated source and its TIR.
    recompile: Callable[[], tuple[str, Any]]
    #: For each run-time extent of the request that the kernel fixes, why, as a clause.
    reasons: Mapping[str, str]
    #: The same text for two traces that compute the same.
    maths: str
    build: Build[Executable]

    def executable(self) -> Executable:
        """Waits for the build. Other threads compile meanwhile, unless this one has the lock."""
        if self.build.has_run:
            return self.build.result()
        with progress.compiling(self.signature.op):
            return self.build.result()

    def is_valid(self) -> bool:
        return self.guards.hold() and not self.build.error


class Lookup:
    """One request, under the compiler's lock.

    `by_name` says that the op's identity fixes its maths, so that a hit needs no tracing.
    """

    def __init__(self, request: Request, *, by_name: bool) -> None:
        self._request, self._target = request, request.target
        definition, specs, given, _, extents, aim = request
        self._attributes = definition.complete_attributes(given)
        self._guards, self._named_tuple, self._reasons = NO_GUARDS, None, dict[str, str]()
        if by_name:
            maths: Any = definition.identity, definition.name, specs, self._attributes
        else:
            self._traced = first = specialise(self._trace_with_guards, specs, extents, aim)
            specs, self._reasons = first.specs, dict(first.assumed.reasons)
            self._named_tuple = first.result.named_tuple
            maths = first.result.signature, first.result.graph.fingerprint(), first.domain.encode()
        self._is_fixed = not symbols_of(specs)
        self._specs, self._maths = specs, repr(maths)
        scheduled_for = symbols_of(specs), hints.typical(specs, extents, aim)
        if aim.may_specialise and not self._is_fixed:
            maths = maths, aim
        self._entries = Entries(repr((maths, scheduled_for)), self._target)

    def load(self) -> Compiled | None:
        for domain, reasons in self._candidates():
            if (groups := self._entries.groups(domain)) is None:
                continue
            tuned = records.winners(groups, self._target)
            if found := self._entries.kernel(domain, tuned):
                _LOG.debug("loaded %s for %s from the disk cache", found.signature, self._target)
                loaded = Build(functools.partial(devices.load, found, self._named_tuple))
                loaded.run()
                reasons = self._reasons | reasons
                return self._compiled(found.signature, domain, tuned, reasons, loaded)
        return None

    def build(self, why: Callable[[Signature, Target], str]) -> Compiled:
        """`why` gives the reason that the kernel was not in memory."""
        with progress.compiling(self._request.definition.name, is_last_wait=False):
            traced, groups, tuned, finish = self._emit()
        signature, domain, reasons = traced.result.signature, traced.domain, traced.assumed.reasons
        if _LOG.isEnabledFor(logging.INFO):
            how = f"{self._target}, as tuned" if tuned else self._target
            _LOG.info("compiling %s for %s: %s", signature, how, why(signature, self._target))
        self._entries.store_groups(domain, groups)
        if not self._is_fixed:
            self._entries.add_domain(domain, reasons)
        entries, named_tuple = self._entries, traced.result.named_tuple

        def store_and_load() -> Executable:
            built = replace(finish(), conditions=domain.conditions)
            entries.store_kernel(built, tuned)
            return devices.load(built, named_tuple)

        return self._compiled(signature, domain, tuned, reasons, builders.submit(store_and_load))

    def _emit(self) -> tuple[Specialised[Any], list[str], Tuned, Callable[[], Artifact]]:
        traced = self._traced
        from te_ops._pipeline.package import emit, group_keys

        while True:
            with traced.resumed():
                groups = group_keys(traced.result, self._target)
                tuned = records.winners(groups, self._target)
                finish = _as_tuned(emit, traced.result, self._target, tuned)
            if not traced.has_lost_an_extent:
                return traced, groups, tuned, finish
            traced = traced.refined(self._trace)

    def has_been_tuned(self) -> bool:
        """For a request of fixed shapes."""
        domain = Domain(self._specs)
        if (groups := self._entries.groups(domain)) is None:
            traced = self._traced.result
            from te_ops._pipeline.package import group_keys

            self._entries.store_groups(domain, groups := group_keys(traced, self._target))
        return bool(records.verdicts(groups, self._target))

    def _candidates(self) -> list[tuple[Domain, dict[str, str]]]:
        if self._is_fixed:
            return [(Domain(self._specs), {})]
        call = self._request.fixed().specs
        return [one for one in self._entries.domains().items() if one[0].extents(call) is not None]

    @functools.cached_property
    def _traced(self) -> Specialised[Any]:
        return specialise(
            self._trace, self._request.specs, self._request.extents, self._request.aim
        )

    def _trace(self, specs: Specs, *follow: Follow) -> Any:
        return _trace(self._request, self._attributes, specs, *follow)

    def _trace_with_guards(self, specs: Specs) -> Any:
        trace = functools.partial(self._trace, specs)
        traced, self._guards = record(self._request.definition, self._attributes, trace)
        return traced

    def _compiled(
        self,
        signature: Signature,
        domain: Domain,
        tuned: Tuned,
        reasons: Mapping[str, str],
        build: Build[Executable],
    ) -> Compiled:
        refined = self._request._replace(specs=domain.inputs)
        recompile = functools.partial(_recompile, refined, self._attributes, tuned)
        return Compiled(
            self._request, signature, domain, self._guards, recompile, reasons, self._maths, build
        )


def _trace(request: Request, attributes: Mapping[str, Any], specs: Specs, *follow: Follow) -> Any:
    _libraries.import_compiler()
    from te_ops._pipeline.trace import trace

    return trace(request.definition, specs, attributes, *follow)


def _recompile(request: Request, attributes: Mapping[str, Any], tuned: Tuned) -> tuple[str, Any]:
    trace = functools.partial(_trace, request, attributes)
    traced = specialise(trace, request.specs, request.extents, request.aim)
    from te_ops._pipeline.package import source_and_tir

    with traced.resumed():
        return _as_tuned(source_and_tir, traced.result, request.target, tuned)


def _as_tuned(build: Callable[..., _Built], traced: Any, target: Target, tuned: Tuned) -> _Built:
    if not tuned:
        return build(traced, target)
    try:
        return build(traced, target, tuned=tuned)
    except Error as error:
        # The record may come from another op or another release, and must do no harm.
        built = build(traced, target)
        message = f"{traced.signature.op} has its default schedule, as the tuned one fails: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return built
