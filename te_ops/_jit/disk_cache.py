"""An op's entries in the disk cache: its kernels, and what finds them without the compiler."""

import contextlib
import functools
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from te_ops import _libraries
from te_ops._errors import BadValue
from te_ops._runtime import artifact, cache, devices
from te_ops._runtime.artifact import Artifact
from te_ops._runtime.domain import Domain
from te_ops._runtime.target import Target
from te_ops._version import VERSION

_MOST_DOMAINS = 256


class Entries:
    """Those for one target, of an op whose `maths` is the same text in every process."""

    def __init__(self, maths: str, target: Target) -> None:
        machine = devices.at(target.device).cache_identity(target)
        self._parts = maths, machine, source_digest(), *map(_libraries.version, _libraries.TVM)

    def domains(self) -> dict[Domain, dict[str, str]]:
        """Of the kernels built for run-time extents, each with why it fixes those that it does."""
        listed = json.loads(cache.read(self._name(cache.DOMAINS)) or b"[]")
        return {Domain.decode(domain): reasons for domain, reasons in listed}

    def add_domain(self, domain: Domain, reasons: dict[str, str]) -> None:
        """Of two processes that add one at once, one may have to build its kernel again."""
        latest = [*(self.domains() | {domain: reasons}).items()][-_MOST_DOMAINS:]
        listed = [(domain.encode(), reasons) for domain, reasons in latest]
        cache.write(self._name(cache.DOMAINS), json.dumps(listed).encode())

    def groups(self, domain: Domain) -> list[str] | None:
        """The keys of a kernel's fused groups, by which its tuning records are found."""
        content = cache.read(self._name(cache.GROUPS, domain.encode()))
        return None if content is None else content.decode().split()

    def store_groups(self, domain: Domain, keys: list[str]) -> None:
        cache.write(self._name(cache.GROUPS, domain.encode()), " ".join(keys).encode())

    def kernel(self, domain: Domain, tuned: Mapping[str, Any]) -> Artifact | None:
        with contextlib.suppress(BadValue):
            content = cache.read(self._name(cache.KERNEL, domain.encode(), tuned))
            return artifact.decode(content or b"")
        return None

    def store_kernel(self, built: Artifact, tuned: Mapping[str, Any]) -> None:
        cache.write(self._name(cache.KERNEL, built.domain.encode(), tuned), artifact.encode(built))

    def _name(self, kind: str, *details: Any) -> str:
        return cache.entry_name(kind, *self._parts, json.dumps(details, sort_keys=True))


@functools.cache
def source_digest() -> str:
    """This package's version and source, so that edits to a checkout count too."""
    root = Path(__file__).parents[1]
    digest = hashlib.sha256(VERSION.encode())
    # In a checkout, schedules is a link.
    for folder, _, names in sorted(os.walk(root, followlinks=True)):
        for name in sorted(name for name in names if name.endswith((".py", ".ll", ".cuh", ".in"))):
            if (path := Path(folder, name)).is_file():
                digest.update(f"{folder.removeprefix(str(root))}/{name}\0".encode())
                digest.update(path.read_bytes())
    return digest.hexdigest()
