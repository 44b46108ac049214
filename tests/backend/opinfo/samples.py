"""Seeded calls from PyTorch's OpInfo database, and other data for the same calls.

Importing the database freezes the flags in `torch.backends`, so only a campaign's processes do.
"""

import functools
import math
import random

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.testing._internal.common_utils import noncontiguous_like

from tests.backend.opinfo.observation import Call, copy_of, is_plain
from tests.cuda import hardware

DEVICE = "cuda" if hardware.is_chosen() else "cpu"
ENTRIES = {entry.full_name: entry for entry in database.op_db}
#: These check their int64 operands as indices. Others would crash, or take them for sizes.
INDEXED = {
    *("__getitem__", "gather", "index_select", "take", "take_along_dim"),
    *("index_add", "index_copy", "index_fill", "index_put", "put", "scatter", "scatter_add"),
    *(f"scatter_reduce.{name}" for name in ["sum", "prod", "mean", "amin", "amax"]),
    *(f"nn.functional.{name}" for name in ["cross_entropy", "embedding", "nll_loss", "one_hot"]),
}
if DEVICE == "cuda":  # There a bad index ends the process's use of the GPU.
    INDEXED.clear()
_EXTREMES = (math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 0.5, 2.5, 100.0, -100.0)
_WHOLE_EXTREMES = (0, 1, -1, 2**63 - 1, -(2**63) + 1, 2**31, 2**24 + 1)

# Dynamo cannot trace the wrapper that seeds random ops.
database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)


def supports(name, dtype):
    """The jiterator's entries claim the CPU, and run only on CUDA."""
    is_listed = getattr(torch, dtype) in ENTRIES[name].supported_dtypes(DEVICE)
    return is_listed and not name.startswith("jiterator")


def draw(name, dtype, position, seed):
    """The sample at that place in a seeded order. Those without elements come after the third.

    Some are laid out anew. The calls are alternatives, of which the first that eager takes counts:
    for some the in-place variant, and at last the sample as it was.
    """
    entry, samples = ENTRIES[name], _samples(name, dtype, seed)
    if position >= len(samples):
        return ()
    call = original = samples[position]
    choices = random.Random(f"{seed} {name} {dtype} {position}")
    if "as_strided" not in name and "resize" not in name:
        call = call.map(choices.choice([_same, _same, _reversed_axes, _with_gaps]))
    if entry.inplace_variant and choices.random() < 0.25:
        return call._replace(function=entry.inplace_variant, in_place=True), call, original
    return call, original


@functools.lru_cache(maxsize=1)
def _samples(name, dtype, seed):
    entry, dtype = ENTRIES[name], getattr(torch, dtype)
    trains = entry.supports_autograd and dtype.is_floating_point
    trains = trains and dtype in entry.supported_backward_dtypes(DEVICE)
    torch.manual_seed(seed)
    random.seed(seed)
    found = entry.sample_inputs(DEVICE, dtype, requires_grad=trains, set_seed=False)
    calls = [_call(entry, sample) for sample in found]
    random.Random(f"{seed} {name} {dtype}").shuffle(calls)
    first = [i for i, call in enumerate(calls) if all(x.numel() for x in call.tensors)][:3]
    first.sort(key=lambda i: all(x.numel() == 1 for x in calls[i].tensors))
    return [calls[i] for i in first] + [call for i, call in enumerate(calls) if i not in first]


def errors(name):
    """The database's own invalid calls of an entry that takes indices."""
    entry = ENTRIES[name]
    found = entry.error_inputs(DEVICE) if name in INDEXED and entry.error_inputs_func else ()
    return [_call(entry, e.sample_input) for e in found if "out of" in str(e.error_regex)]


def _call(entry, sample):
    return Call(entry.op, ((sample.input, *sample.args), dict(sample.kwargs)))


def _same(x):
    return x


def _reversed_axes(x):
    if not is_plain(x):
        return x
    axes = [*reversed(range(x.ndim))]
    return x.detach().permute(axes).contiguous().permute(axes).requires_grad_(x.requires_grad)


def _with_gaps(x):
    return noncontiguous_like(x) if is_plain(x) else x


def with_extremes(name, call):
    """The same call with NaN, infinities, zeros and ties in about a third of its elements."""
    is_elementwise = isinstance(ENTRIES[name], database.UnaryUfuncInfo | database.BinaryUfuncInfo)
    choices = random.Random(name)

    def plant(x):
        if x.is_floating_point():
            return _planted(x, _EXTREMES, x.numel() // 3 + 1, choices)
        if x.dtype is torch.int64 and is_elementwise:
            return _planted(x, _WHOLE_EXTREMES, x.numel() // 3 + 1, choices)
        return x

    return call.map(plant)


def with_index(call, index):
    """The same call with that value somewhere in each int64 tensor."""
    choices = random.Random(index)
    return call.map(lambda x: _planted(x, [index], 1, choices) if x.dtype is torch.int64 else x)


def _planted(x, values, count, choices):
    x = copy_of(x)
    if is_plain(x) and x.numel():
        for _ in range(min(count, 64)):
            x.detach()[tuple(map(choices.randrange, x.shape))] = choices.choice(values)
    return x
