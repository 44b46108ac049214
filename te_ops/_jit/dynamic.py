"""Chooses the kernel for a direct call: one for its shapes, or a variant with run-time extents."""

import contextlib
import functools
import logging
from collections.abc import Callable, Hashable
from typing import Any

from te_ops._errors import Error
from te_ops._frontend import attribute_values
from te_ops._jit import hints, memory_cache, patterns
from te_ops._jit.guards.check import Guards
from te_ops._jit.lookup import Compiled
from te_ops._jit.memory_cache import OpCache
from te_ops._jit.request import Request
from te_ops._runtime import records
from te_ops._runtime.executable import Executable
from te_ops._runtime.lock import LOCK
from te_ops._spec import Spec, Specs, output_order

_LOG = logging.getLogger("te_ops.cache")


def find(request: Request) -> tuple[Executable, Guards]:
    """For a request of fixed shapes. Until its op changes, it gets the same kernel every time."""
    found = start(request)
    memory_cache.count_call(request)
    executable = found.executable()
    if found.request.extents and (extents := found.domain.extents(request.specs)):
        executable = executable.at(extents)
        if not (request.definition.output_orders or _has_usual_orders(executable)):
            found = memory_cache.find(request)
            executable = found.executable()
    return executable, found.guards


def start(request: Request) -> Compiled:
    """Like `find`, but it does not wait for LLVM."""
    memory, family = memory_cache.of(request.definition), _family(request)
    if (
        request.definition.dynamic is False
        or memory_cache.has(request)
        or memory_cache.is_recording()
        or (family in memory.variants and _has_been_tuned(request))
    ):
        return memory_cache.find(request)
    if known := _known(memory, family, request):
        return known
    with LOCK:  # Another thread may have just begun it.
        return _known(memory, family, request) or _new(memory, family, request)


def start_variant(request: Request) -> None:
    """For a caller who knows which axes will vary: later calls then need no third size."""
    memory, family = memory_cache.of(request.definition), _family(request)
    with LOCK:
        found = find_or_fix(request)
        if not any(found.build is known.build for known in memory.variants.get(family, ())):
            memory.add_variant(family, found)


def find_or_fix(request: Request) -> Compiled:
    """A variant, or if the op cannot have one, a kernel for the request's one call."""
    try:
        return memory_cache.find(request)
    except Error as error:
        if not request.extents:
            raise
        failure = str(error)
    fixed = memory_cache.find(request.fixed())  # If the fault is the call's, this says so.
    _LOG.info("%s has a kernel for each shape, since %s", request.definition.name, failure)
    return fixed._replace(request=request, reasons=dict.fromkeys(request.extents, failure))


def _known(memory: OpCache, family: Hashable, request: Request) -> Compiled | None:
    return next((v for v in memory.variants.get(family, ()) if _suits(v, request.specs)), None)


def _suits(variant: Compiled, call: Specs) -> bool:
    extents = variant.domain.extents(call)
    if extents is None or not variant.is_valid():
        return False
    suit = hints.suit_at_any_batch if variant.request.definition.is_layer else hints.suit
    return suit(variant.signature, variant.request.extents, extents)


def _new(memory: OpCache, family: Hashable, request: Request) -> Compiled:
    history = _history_after(request)
    choose = request.definition.dynamic or history.pattern
    pattern, extents = (patterns.every_axis if choose is True else choose)(request.specs)
    if not extents or _has_been_tuned(request):
        found = memory_cache.find(request)
    else:
        specialised = sum(bool(variant.reasons) for variant in memory.variants.get(family, ()))
        may_specialise = specialised < hints.MOST_SPECIALISED and not request.definition.is_layer
        aim = hints.Aim(may_specialise=may_specialise)
        found = find_or_fix(request._replace(specs=pattern, extents=extents, aim=aim))
        memory.add_variant(family, found)
        _start_follower(request, found.signature.at(extents).outputs)
    memory.set_history(family, history)  # Only now, so that a call that is refused does not count.
    return found


def remember(request: Request) -> None:
    """Count the call's sizes among those that its axes have met."""
    memory_cache.of(request.definition).set_history(_family(request), _history_after(request))


def _history_after(request: Request) -> patterns.History:
    histories = memory_cache.of(request.definition).histories
    return histories.get(_family(request), patterns.History()).after(request.specs)


def follows(op: Any) -> Callable[[Callable[..., Any]], None]:
    """Register `guess(*specs, out, **attributes)`, which gives the call that will follow the op's.

    It returns a bound op and its specs, or None. Whenever the op gets a variant, so does that
    call, and LLVM works on both at once. A wrong guess costs only that build.
    """
    return functools.partial(setattr, op._definition, "follower")


def _start_follower(request: Request, outputs: Specs) -> None:
    guess = request.definition.follower
    if guess and (call := guess(*request.specs, out=outputs, **request.attributes)):
        op, specs = call
        with contextlib.suppress(Error):
            start(Request(op._definition, specs, op._attributes, request.target))


def _family(request: Request) -> Hashable:
    kinds = tuple(spec and (spec.dtype, len(spec.shape)) for spec in request.specs)
    return kinds, attribute_values.key(request.attributes), request.target


def _has_been_tuned(request: Request) -> bool:
    """Finding a kernel's records takes a trace, which is worth it only for sizes that have some."""
    shapes = (spec.shape for spec in request.specs if spec)
    return records.may_be_tuned(shapes) and memory_cache.has_been_tuned(request)


def _has_usual_orders(executable: Executable) -> bool:
    """An output follows an input of its shape, which it may have by chance in this call."""
    inputs = [spec for spec in executable.signature.inputs if spec]
    return all(
        spec == Spec(spec.shape, spec.dtype, order=output_order(spec.shape, inputs))
        for spec in executable.signature.outputs
        if spec
    )
