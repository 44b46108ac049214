"""The builder, which compiles a kernel in the configurations that tuning tries."""

import hashlib
import json
import time
from collections.abc import Sequence
from typing import Any

from te_ops._errors import Unsupported
from te_ops._pipeline import package
from te_ops._runtime import artifact
from te_ops._runtime.cpu import host
from te_ops._runtime.domain import Domain
from te_ops._runtime.lock import LOCK
from te_ops._runtime.target import Target
from te_ops._tuning.jobs import Job
from te_ops._tuning.process import Child, Message
from te_ops._tuning.runners import LIMIT_FACTOR
from te_ops.schedules.groups import Tuned

_LEAST_LIMIT = 10  # Seconds.
# With more at once, the search would choose too many before it learns from any.
_MOST_CHILDREN = 6


class Builder:
    """Compiles candidates in forked children, since LLVM aborts on what it cannot do."""

    def __init__(self, job: Job, target: Target, timeout: float | None) -> None:
        self._job, self._target = job, target
        self._children: list[Child] = []
        #: How many candidates it builds at once.
        self.width = min(host.usable_cpus(), _MOST_CHILDREN)
        start = time.monotonic()
        with LOCK, job.assuming() as assumed:
            #: The encoded artifact of the default configuration.
            self.default = artifact.encode(package.build(job.traced, target))
        self._built = {"{}": Message({}, [self.default])}
        traced = job.specialised.domain
        #: The calls that the default serves, and so must every candidate.
        self.domain = Domain(traced.inputs, (*traced.conditions, *assumed.conditions))
        #: What the default took to build, and what a candidate may take.
        self.seconds = time.monotonic() - start
        self.limit = max(_LEAST_LIMIT, LIMIT_FACTOR * self.seconds, timeout or 0)

    def build(self, tuned: Tuned) -> Message:
        """A reply whose one blob is the encoded artifact, or a failure."""
        return self.build_together([tuned], self.limit)[0]

    def build_together(self, configurations: Sequence[Tuned], limit: float) -> list[Message]:
        """Up to `width` of them, each in a child of its own."""
        keys = [json.dumps(tuned, sort_keys=True) for tuned in configurations]
        new = {k: t for k, t in zip(keys, configurations, strict=True) if k not in self._built}
        self._children = [child for child in self._children if child.is_alive]
        while len(self._children) < len(new):
            self._children.append(Child.fork(self._build_in_child))
        for child, tuned in zip(self._children, new.values(), strict=False):
            child.tell(Message({"tuned": tuned, "limit": limit}))
        replies = {key: child.answer() for child, key in zip(self._children, new, strict=False)}
        self._built |= {key: reply for key, reply in replies.items() if not reply.failure}
        return [replies.get(key) or self._built[key] for key in keys]

    def close(self) -> None:
        for child in self._children:
            child.end()

    def _build_in_child(self, request: Message) -> Message:
        with self._job.assuming() as assumed:
            built = package.build(self._job.traced, self._target, tuned=request.header["tuned"])
        if more := [str(c) for c in assumed.conditions if c not in self.domain.conditions]:
            raise Unsupported(f"it is right only where {' and '.join(more)}")
        return Message({}, [artifact.encode(built)])


def code_digest(encoded: Any) -> str:
    """A digest of an artifact's code, without its explanation."""
    kernel = artifact.decode(bytes(encoded))
    source = kernel.compressed_source if kernel.requirements.device == "cuda" else b""
    return hashlib.sha256(b"".join([source, *kernel.objects])).hexdigest()[:16]
