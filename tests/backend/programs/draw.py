"""From a seed to a program. Each line is tried in eager PyTorch, at every size, as it is drawn."""

import random
import re
import warnings
from dataclasses import replace

import torch

from tests.backend.programs.compare import USES, memory_of
from tests.backend.programs.operations import DTYPES, FAMILIES, SUBSCRIPTS, WRITES
from tests.backend.programs.program import Program, lines

#: The values of a, b and c. Only c is ever longer than a vector, so that tensors stay small.
_LENGTHS = [[1, 2, 2, 3, 3, 4, 4, 5]] * 2 + [[1, 2, 3, 4, 8, 17, 17]]
_MOST_ELEMENTS = 10_000
#: bfloat16 holds every integer up to this.
_LARGEST = 256
_REFUSALS = (RuntimeError, IndexError, ValueError, TypeError, ZeroDivisionError)


def draw(seed):
    rng = random.Random(seed)
    dynamic = rng.choice([False, False, False, False, True, True, None])
    sizes = [tuple(map(rng.choice, _LENGTHS)) for _ in range(1 if dynamic is False else 3)]
    use = rng.choice(["infer", "infer", *USES])
    setup, inputs = _draw_inputs(rng, trains=use != "infer")
    program = Program(setup, inputs, "", tuple(sizes), use, dynamic, rng.random() < 0.7)
    # Each program has its own mix, so that some are nearly all views, and some have no writes.
    weights = [weight * rng.choice([0.1, 1, 1, 2]) for _, weight in FAMILIES]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        values = _values(program)
        for _ in range(rng.randint(4, 14)):
            ((family, _),) = rng.choices(FAMILIES, weights)
            for _ in range(12):
                longer = program.followed_by(_draw_line(rng, family, program, values))
                if found := _try(longer):
                    program, values = longer, found
                    break
    unread = [name for name in values if len(re.findall(rf"\b{name}\b", program.body)) == 1]
    results = [name for name in unread if name[0] == "v"][-5:]
    results += rng.choices([*values], k=rng.choice([0, 1, 1, 2]) or int(not results))
    return program.followed_by(f"return {', '.join(results)},")


def _draw_inputs(rng, trains):
    """Most have one shape, so that they can meet in an op, but each lies in memory its own way."""
    common = rng.sample("aaabbbc122", k=rng.choice([1, 2, 2, 2, 3, 3, 4, 4, 4]))
    usual = rng.choice(["f32"] * 5 + ["bf16", "f64"] + ["i64"] * (not trains))
    setup, count = [], rng.randint(1, 4)
    for i in range(count):
        shape = rng.choice([common] * 4 + [common[1:], [rng.choice([n, "1"]) for n in common]])
        dtype = usual if rng.random() < 0.85 else rng.choice(DTYPES)
        grad = trains and "f" in dtype and (i == 0 or rng.random() < 0.6)
        if i and rng.random() < 0.15:
            view = rng.choice(["", "[...]", ".detach()", "[None]", ".transpose(0, -1)"])
            setup.append(f"x{i} = x{rng.randrange(i)}{view}")
        elif grad and rng.random() < 0.25:
            setup.append(f"x{i} = parameter({''.join(f'{n}, ' for n in shape)}dtype={dtype})")
        else:
            setup.append(f"x{i} = {_draw_tensor(rng, shape, dtype, grad)}")
    return "\n".join(setup), ", ".join(f"x{i}" for i in range(count))


def _draw_tensor(rng, shape, dtype, grad):
    #: The length in memory, and the subscript that leaves n of it.
    cuts = [("{}", ":")] * 4 + [("{} + 1", "1:"), ("{} + 2", ":-2"), ("2 * {}", "::2"), ("1", ":")]
    cuts = [rng.choice(cuts) for _ in shape] if rng.random() < 0.4 else cuts[:1] * len(shape)
    order = [*range(len(shape))]
    if rng.random() < 0.35:
        rng.shuffle(order)
    stored = "".join(f"{cuts[axis][0].format(shape[axis])}, " for axis in order)
    source = f"data({stored}dtype={dtype}{', grad=True' * grad})"
    source += ".clone()" * (grad and rng.random() < 0.6)  # A leaf cannot be written to.
    if order != sorted(order):
        source += f".permute({[*map(order.index, sorted(order))]})"
    if any(subscript != ":" for _, subscript in cuts):
        source += f"[{', '.join(subscript for _, subscript in cuts)}]"
    if ("1", ":") in cuts:
        source += f".expand({', '.join(shape)})"
    return source


def _draw_line(rng, family, program, values):
    names, name = [*values], f"v{len(lines(program.body))}"
    earlier = re.findall(r"^v\d+ = (.*)", program.body, re.MULTILINE)
    if earlier and rng.random() < 0.08:
        return f"{name} = {rng.choice(earlier)}"
    if earlier and rng.random() < 0.01:
        return "torch._dynamo.graph_break()"
    x = rng.choice(names if family is WRITES or rng.random() < 0.4 else names[-2:])
    alike = [other for other in names if values[other].shape == values[x].shape]
    y, z = (rng.choice(rng.choice([alike, names])) for _ in range(2))
    rank = values[x].ndim
    order = rng.sample(range(rank), rank)
    d, e = (axis - rng.choice([0, rank]) for axis in [*order, 0, 0][:2])
    at = ", ".join(rng.choices(SUBSCRIPTS, k=rng.randint(0, rank))) or "..."
    k, t = rng.randint(1, 3), rng.choice(DTYPES)
    line = rng.choice(family).format(x=x, y=y, z=z, d=d, e=e, p=order, at=at, k=k, t=t)
    if family is not WRITES:
        return f"{name} = {line}"
    # Eager's result is undefined if it writes an element twice, or reads one that it writes.
    read = {other for other in (y, z) if other in line.replace(x, "", 1)}
    is_defined = all(memory_of(values[other]) != memory_of(values[x]) for other in read)
    return line if is_defined and not _overlaps_itself(values[x]) else "raise ValueError"


def _overlaps_itself(x):
    places = torch.arange(x.untyped_storage().nbytes()).as_strided(x.shape, x.stride())
    return places.unique().numel() < x.numel()


def _try(program):
    """Its values at the first sizes, if it is valid and exact at all of them."""
    try:
        first, *_ = (_values(program, sizes) for sizes in program.sizes)
    except _REFUSALS:
        return None
    return first


def _values(program, sizes=None):
    function = replace(program, body=f"{program.body}\nreturn locals()").function()
    inputs, leaves = program.arguments(sizes or program.sizes[0])
    values = function(*inputs)
    for x in values.values():
        if x.ndim > 7 or not 0 < x.numel() <= _MOST_ELEMENTS:
            raise ValueError("it is too large, or empty")
        if x.detach().double().abs().max() > _LARGEST:
            raise ValueError("sums of it may not be exact")
    if roots := [x.sum() for x in values.values() if x.requires_grad]:
        torch.autograd.grad(roots, [x for x in leaves if x.requires_grad], allow_unused=True)
    return values
