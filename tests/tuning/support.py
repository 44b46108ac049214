"""Small ops to tune, steps to rig them with, and records to plant."""

import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import te_ops
from te_ops._pipeline.package import group_keys
from te_ops._runtime import records
from te_ops._runtime.cpu.device import tuning_name
from te_ops._runtime.target import Target
from te_ops._tuning.jobs import Job
from te_ops.lang import topi
from te_ops.schedules.cpu.config import DEFAULT, OPTIONS
from te_ops.schedules.step import Step

FIXTURES = Path(__file__).parents[1] / "fixtures"
X = np.random.default_rng(0).normal(size=(96, 80)).astype("float32")
#: Long enough that a stalled machine is not taken for a hung candidate.
PATIENT = 120


@te_ops.op
def triple(x):
    return x * 3.0


@te_ops.op
def two_groups(x, y):
    return x * 3.0, topi.sum(y, axis=0)


def emitting(make):
    """A step whose code is the statement `make(builder)`."""
    return Step((), SimpleNamespace(emit=lambda builder: builder.emit(make(builder))))


def calling(function, *arguments):
    """A step that calls libc."""
    from tvm import tirx

    return emitting(lambda _: tirx.Evaluate(tirx.call_extern("int32", function, *arguments)))


def keys_of(op, *inputs, target=None):
    job = Job.of_op(op, inputs, target)
    with job.assuming():
        return group_keys(job.traced, job.wanted.target)


def some_change(position=0):
    """One that this release offers."""
    name = list(OPTIONS)[position]
    return {name: next(value for value in OPTIONS[name] if value != getattr(DEFAULT, name))}


def plant(group, config, device=None, when=None, kernel="a(x: b)"):
    device = device or tuning_name(Target("cpu"))
    record = records.Record(records.VERDICT, group, device, config, when or time.time(), kernel)
    records.append(record)
    return record


def stored(kind):
    found = (records.decode(path.read_bytes())[0] for path in records.files())
    return [record for some in found for record in some if record.kind == kind]


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
