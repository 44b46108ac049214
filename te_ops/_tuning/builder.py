"""The builder, which compiles a kernel in the configurations that tuning tries."""

import hashlib
import json
import time
from typing import Any

from te_ops._errors import Unsupported
from te_ops._pipeline import package
from te_ops._runtime import artifact
from te_ops._runtime.domain import Domain
from te_ops._runtime.lock import LOCK
from te_ops._runtime.target import Target
from te_ops._tuning.jobs import Job
from te_ops._tuning.process import Child, Message
from te_ops._tuning.runners import LIMIT_FACTOR
from te_ops.schedules.groups import Tuned

_LEAST_LIMIT = 10  # Seconds.


class Builder:
    """Compiles candidates in a forked child, since LLVM aborts on what it cannot do."""

    def __init__(self, job: Job, target: Target, timeout: float | None) -> None:
        self._job, self._target = job, target
        self._child: Child | None = None
        self._built: dict[str, Message] = {}
        start = time.monotonic()
        with LOCK, job.assuming() as assumed:
            #: The encoded artifact of the default configuration.
            self.default = artifact.encode(package.build(job.traced, target))
        traced = job.specialised.domain
        #: The calls that the default serves, and so must every candidate.
        self.domain = Domain(traced.inputs, (*traced.conditions, *assumed.conditions))
        #: What the default took to build, and what a candidate may take.
        self.seconds = time.monotonic() - start
        self.limit = max(_LEAST_LIMIT, LIMIT_FACTOR * self.seconds, timeout or 0)

    def build(self, tuned: Tuned, limit: float | None = None) -> Message:
        """A reply whose one blob is the encoded artifact, or a failure."""
        if not tuned:
            return Message({}, [self.default])
        key = json.dumps(tuned, sort_keys=True)
        if key in self._built:
            return self._built[key]
        if not (self._child and self._child.is_alive):
            self._child = Child.fork(self._build_in_child)
        reply = self._child.ask(Message({"tuned": tuned, "limit": limit or self.limit}))
        if not reply.failure:
            self._built[key] = reply
        return reply

    def close(self) -> None:
        if self._child:
            self._child.end()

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
