"""Why a rule or a fusion pass declined. No code is generated."""

from dataclasses import replace

import pytest
from tvm import te, topi

from te_ops import Spec, op
from te_ops._frontend import primitives
from te_ops._fusion.reasons import in_bytes
from te_ops._ir import remarks
from te_ops._pipeline.trace import trace
from te_ops.schedules.cpu import config as cpu_config
from te_ops.schedules.cpu import scheduler as cpu_scheduler
from te_ops.schedules.cpu.machine import Machine
from te_ops.schedules.cuda import config as cuda_config
from te_ops.schedules.cuda import scheduler as cuda_scheduler


def cpu(nontemporal=True, **changes):
    machine, config = Machine(8, False, nontemporal), replace(cpu_config.DEFAULT, **changes)
    return lambda graph: cpu_scheduler.schedule(cpu_scheduler.fused_stages(graph), machine, config)


def cuda(**changes):
    config = replace(cuda_config.DEFAULT, **changes)
    return lambda graph: cuda_scheduler.schedule(graph, cuda_scheduler.fused_stages(graph), config)


def collect(schedule, function, *shapes):
    specs = [s if isinstance(s, Spec) else Spec(s, "float32") for s in shapes]
    graph = trace(op(function)._definition, specs, {}).graph
    with remarks.collecting() as collected:
        schedule(graph)
    assert len({(remark.rule, remark.stage) for remark in collected}) == len(collected)
    return collected


def reason(rule, schedule, function, *shapes):
    (only,) = (r.reason for r in collect(schedule, function, *shapes) if r.rule == rule)
    return only


def centred(axis):
    return lambda x: x - topi.sum(x, axis, keepdims=True)


def softmax(x):
    weights = topi.exp(x - topi.max(x, 1, True))
    return weights / topi.sum(weights, 1, True)


def increment(x):
    return x + 1


def polynomial(x, degree):
    value = x
    for coefficient in range(2, degree + 2):
        value = value * x + coefficient
    return value


@pytest.mark.parametrize("schedule", [cpu(), cuda()], ids=["cpu", "cuda"])
@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (increment, (4096, 4096)),
        (lambda x: (topi.sum(x, 0), topi.max(x, 0)), (65536, 64)),
        (lambda x: topi.sum(topi.sum(x, 2), 0), (32, 64, 3136)),
        (lambda x: topi.sum(topi.max(x, 2), 1), (1 << 16, 16, 64)),
        (centred(1), (4, 8)),
    ],
    ids=["elementwise", "siblings", "sum of sums", "sum of maxima", "tiny"],
)
def test_nothing_is_said_when_nothing_was_missed(function, shape, schedule):
    assert collect(schedule, function, shape) == []


def stored_then_gathered(x):
    y = polynomial(x, 200)
    return topi.take(y, topi.cast(x, "int32"), mode="clip")


@pytest.mark.parametrize(
    ("function", "shapes", "expected"),
    [
        (centred(1), [(512, 512)], "needs the result of a reduction"),
        (stored_then_gathered, [(8192,)], "needs an array that the previous nest"),
        (lambda x: (topi.sum(x, 0), topi.sum(x, 1)), [(512, 512)], "reduces other axes"),
        (
            lambda x, y: (topi.sum(x, 1), topi.sum(y, 1)),
            [(600, 400), (400, 600)],
            "loops (400, 600) cannot be split to match the previous nest's (600, 400)",
        ),
        (
            lambda x, y: (topi.sum(x), x * topi.sum(y)),
            [(8192,), (16384,)],
            "needs a stage that runs after",
        ),
    ],
)
def test_nests_of_one_size_stay_apart(function, shapes, expected):
    assert expected in reason("sibling fusion", cpu_scheduler.fused_stages, function, *shapes)


def both_sums(x):
    inner = topi.sum(x, 2)
    return inner, topi.sum(inner, 0), topi.sum(inner, 1)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (both_sums, "also used elsewhere"),
        (lambda x: topi.sum(topi.sqrt(topi.sum(x, 2)), 0), "computed on"),
        (lambda x: topi.sum(topi.strided_slice(topi.sum(x, 2), [0], [7]), 0), "each of its"),
    ],
)
def test_nested_sums_stay_apart(function, expected):
    assert expected in reason("nested reductions", cpu_scheduler.fused_stages, function, (32,) * 3)


@pytest.mark.parametrize(
    ("then", "expected"),
    [
        (lambda y: topi.sum(y, 1), "not elementwise"),
        (lambda y: (y, topi.sum(y, 1)), "also used elsewhere"),
        (lambda y: y[::-1], "each of its results once"),
    ],
)
def test_a_scatter_is_stored(then, expected):
    def function(x):
        return then(topi.index_put(x, [topi.cast(x[:, 0], "int32")], x, True))

    assert expected in reason("epilogue fusion", cpu_scheduler.fused_stages, function, (99, 64))


def rows_and_columns(x):
    return topi.sum(x, 0), topi.sum(x, 1)


@pytest.mark.parametrize(
    ("schedule", "function", "shape", "expected"),
    [
        (cpu(), centred(None), (1 << 20,), "no axis cuts it"),
        (cpu(), centred(1), (64, 1 << 21), "a slice takes 16 MiB, and a block may take 8 MiB"),
        (cpu(), centred(0), (8192, 64), "needs 1024 slice(s) to stream, and there are only 64"),
        (cpu(), centred(0), (8192, 2048), "they take 64 MiB, and a block may take 8 MiB"),
        (cpu(), centred(1), (3, 1 << 18), "3 block(s), too few for 64 cores"),
        (cpu(), centred(1), (64, 128), "only work for several threads"),
        (cpu(block=0), centred(1), (1024, 1024), "block=0"),
        (cuda(), centred(None), (1 << 20,), "no axis cuts it"),
        (cuda(), centred(1), (512, 1 << 16), "a slice takes 512 KiB, and a block may take 128 KiB"),
        (cuda(), centred(0), (1024, 64), "needs 32 to coalesce; they take 256 KiB"),
        (cuda(), centred(0), (8192, 3), "and there are only 3"),
        (cuda(), centred(1), (64, 8192), "64 block(s), too few for 132 multiprocessors"),
        (cuda(), rows_and_columns, (1024, 1024), "a reduction runs across the slices"),
    ],
)
def test_passes_are_not_blocked(schedule, function, shape, expected):
    assert expected in reason("cache blocking", schedule, function, shape)


@pytest.mark.parametrize(
    ("schedule", "function", "shape", "expected"),
    [
        (cpu(), increment, (8192,), "waking threads pays from 256 KiB"),
        (cpu(parallel=False), increment, (1 << 20,), "parallel=False"),
        (cpu(), lambda x: primitives.select_largest(x, 8, by_rank=True), (1, 1 << 20), "one row"),
        (cpu(), lambda x: primitives.select_largest(x, 1, by_rank=True), (2, 4096), "take 32 KiB"),
    ],
)
def test_a_step_runs_on_one_thread(schedule, function, shape, expected):
    assert expected in reason("threads", schedule, function, shape)


def output_read_again(x):
    y = polynomial(x, 120)
    return y, y - topi.sum(y, 1, True)


@pytest.mark.parametrize(
    ("schedule", "function", "shape", "expected"),
    [
        (cpu(), increment, (1 << 21,), "moves 16 MiB, and up to 32 MiB may stay in cache"),
        (cpu(nontemporal=False), increment, (1 << 24,), "on this CPU"),
        (cpu(bypass=False), increment, (1 << 24,), "bypass=False"),
        (cpu(), lambda x: topi.transpose(x), (4096, 4096), "runs of less than 2 KiB"),
        (cpu(), output_read_again, (16384, 1024), "a later nest of the step reads the output"),
    ],
)
def test_stores_go_through_the_cache(schedule, function, shape, expected):
    assert expected in reason("non-temporal stores", schedule, function, shape)


@pytest.mark.parametrize(
    ("function", "shapes", "expected"),
    [
        (lambda x, y, z: topi.sum(x * y * z, 0), [(4096, 64)] * 3, "6 memory streams"),
        (lambda x: topi.sum(polynomial(x, 12), 0), [(4096, 64)], "operations, and the limit is 64"),
        (lambda x: topi.sum(x, 0), [(4099, 64)], "loop of 4099 does not split evenly"),
    ],
)
def test_a_reduction_is_not_unrolled(function, shapes, expected):
    assert expected in reason("unroll-and-jam", cpu(), function, *shapes)


def test_exponentials_too_large_for_the_stack_are_computed_again():
    assert "would take 512 KiB of stack" in reason("value reuse", cpu(), softmax, (128, 1 << 17))
    assert {r.rule for r in collect(cpu(), softmax, (1031, 301))} == {"sibling fusion"}


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: topi.sum(x * topi.transpose(x), 1), "the nest reduces"),
        (lambda x: te.compute((256, 256), lambda i, j: x[j, 2 * i]), "also strided"),
    ],
)
def test_a_gpu_does_not_transpose_in_registers(function, expected):
    assert expected in reason("transposing", cuda(), function, (512, 512))
    assert collect(cuda(), lambda x: topi.transpose(x), (512, 512)) == []


def test_a_table_is_not_worth_a_launch():
    arguments = lambda x, v: x * topi.sqrt(v), (4096, 64), (64,)
    assert "launch costs as much as 50,000,000" in reason("hoisting", cuda(), *arguments)
    assert collect(cuda(launch_instructions=0), *arguments) == []


def windowed(x, w):
    table = polynomial(w, 150)
    return te.compute(x.shape, lambda i, j: x[i, j] * table[i + j])


def gathered(x, w):
    return topi.take(polynomial(w, 4), topi.cast(x, "int32"), mode="clip")


def costly_and_shared(x, w):
    table = polynomial(w, 40)
    return x * table, x + table


def beside_a_state(x, w):
    table = polynomial(topi.exp(w), 40)
    return w + table, x * table


@pytest.mark.parametrize(
    ("function", "size", "expected"),
    [
        (windowed, 4095, "through a window"),
        (gathered, 64, "an index that is data"),
        (costly_and_shared, 2048, "and may gain 64"),
        (beside_a_state, 2048, "the launch would stay"),
    ],
)
def test_a_small_table_keeps_its_launch(function, size, expected):
    assert expected in reason("recomputation", cuda(), function, (2048, 2048), (size,))


@pytest.mark.parametrize(
    ("function", "shape", "expected"),
    [
        (lambda x: topi.max(topi.sum(x, 1)), (4096, 1024), "results from other blocks"),
        (lambda x: topi.sum(topi.max(x, 2), 1), (4096, 16, 64), "launch's 65536 slices"),
        (lambda x: x * topi.max(topi.strided_slice(x, [0], [1])), (64, 1024), "may take 16384"),
    ],
)
def test_a_small_nest_keeps_its_launch(function, shape, expected):
    assert expected in reason("launch merging", cuda(), function, shape)


def test_sizes_are_rounded_for_a_reader():
    assert list(map(in_bytes, (1, 1023, 1024, 3_355_443, 1000 << 20))) == [
        "1 byte",
        "1023 bytes",
        "1 KiB",
        "3.2 MiB",
        "1000 MiB",
    ]
