"""Finds a kernel in the disk cache, under its tuning records, or else builds and stores it."""

import contextlib
import functools
import hashlib
import json
import logging
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from te_ops import _libraries
from te_ops._errors import BadValue, Error
from te_ops._frontend.definition import Definition
from te_ops._jit.guards.check import NO_GUARDS, Guards
from te_ops._jit.guards.recorder import Follow, record
from te_ops._runtime import artifact, cache, devices, records
from te_ops._runtime.executable import Executable
from te_ops._runtime.target import Target
from te_ops._spec import Spec
from te_ops._version import VERSION

_LOG = logging.getLogger("te_ops.cache")

_Built = TypeVar("_Built")


class Compiled(NamedTuple):
    """A kernel, with what only the op that it came from knows."""

    executable: Executable
    target: Target
    #: What its trace read. While they hold, a new trace would give the same kernel.
    guards: Guards
    #: Compiles the op again, for the generated source and its TIR.
    recompile: Callable[[], tuple[str, Any]]


def load_or_build(
    definition: Definition,
    specs: tuple[Spec | None, ...],
    attributes: Mapping[str, Any],
    target: Target,
    *,
    by_name: bool,
    why: Callable[[artifact.Signature, Target], str],
) -> Compiled:
    """`by_name` says that the op's identity fixes its maths, so that a hit needs no tracing.

    `why` gives the reason that the kernel was not in memory.
    """

    def trace_afresh(*follow: Follow) -> Any:
        _libraries.import_compiler()
        from te_ops._pipeline.trace import trace

        return trace(definition, specs, attributes, *follow)

    def recompile() -> tuple[str, Any]:
        traced = trace_afresh()
        from te_ops._pipeline.package import source_and_tir

        return _build(source_and_tir, traced, target, tuned)

    trace: Callable[[], Any]
    if by_name:
        trace = functools.cache(trace_afresh)
        maths = repr((definition.identity, definition.name, specs, attributes))
        named_tuple, guards = None, NO_GUARDS
    else:
        recorded, guards = record(definition, attributes, trace_afresh)
        maths = repr((recorded.signature, recorded.graph.fingerprint()))
        trace, named_tuple = lambda: recorded, recorded.named_tuple
    machine = devices.at(target.device).cache_identity(target)
    parts = maths, machine, source_digest(), *map(_libraries.version, _libraries.TVM)
    groups = _group_keys(cache.entry_name(cache.GROUPS, *parts), trace, target)
    tuned = records.winners(groups, target)
    name = cache.entry_name(cache.KERNEL, *parts, json.dumps(tuned, sort_keys=True))
    executable = None
    with contextlib.suppress(BadValue):
        executable = devices.load(artifact.decode(cache.read(name) or b""), named_tuple)
    if executable is None:
        traced = trace()
        from te_ops._pipeline.package import build

        if _LOG.isEnabledFor(logging.INFO):
            how = f"{target}, as tuned" if tuned else target
            _LOG.info(
                "compiling %s for %s: %s", traced.signature, how, why(traced.signature, target)
            )
        built = _build(build, traced, target, tuned)
        cache.write(name, artifact.encode(built))
        executable = devices.load(built, traced.named_tuple)
    else:
        _LOG.debug("loaded %s for %s from the disk cache", executable.signature, target)
    return Compiled(executable, target, guards, recompile)


def _group_keys(name: str, trace: Callable[[], Any], target: Target) -> list[str]:
    """They have an entry of their own, so that a kernel's records are found without tracing."""
    if (content := cache.read(name)) is None:
        traced = trace()
        from te_ops._pipeline.package import group_keys

        content = " ".join(group_keys(traced, target)).encode()
        cache.write(name, content)
    return content.decode().split()


def _build(
    build: Callable[..., _Built], traced: Any, target: Target, tuned: Mapping[str, Any]
) -> _Built:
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


@functools.cache
def source_digest() -> str:
    """This package's version and source, so that edits to a checkout count too."""
    root = Path(__file__).parents[1]
    digest = hashlib.sha256(VERSION.encode())
    # In a checkout, schedules is a link, which a glob does not follow.
    patterns = ("*.py", "*.ll", "*.cuh", "*.in")
    files = {f for top in (root, root / "schedules") for kind in patterns for f in top.rglob(kind)}
    for path in sorted(filter(Path.is_file, files)):
        digest.update(f"{path.relative_to(root)}\0".encode() + path.read_bytes())
    return digest.hexdigest()
