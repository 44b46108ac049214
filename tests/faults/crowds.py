"""Many processes at once: on one cache, in pools, and forked beside busy threads."""

import multiprocessing
import os
import random
import threading
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

from numpy.testing import assert_array_equal

import te_ops
from te_ops import ops
from te_ops._runtime import cache, files, tally
from tests.faults.support import (
    assert_no_entry_is_damaged,
    check,
    in_child,
    refused,
    scaled_sums,
    start,
    status_of,
)
from tests.runtime.small_ops import ramp

_KERNELS = 4


def on_one_cache(processes, calls):
    """The cache has room for about half of their kernels, and is cleared under them too."""
    check(1)
    os.environ["TE_OPS_CACHE_MAX_MB"] = str(cache.entries()[0].size * (_KERNELS // 2 + 0.5) / 2**20)
    together = multiprocessing.get_context("fork").Barrier(processes)

    def work(seed):
        warnings.simplefilter("error")  # A lost race is no reason to give up on the folder.
        generator = random.Random(seed)
        together.wait()
        for _ in range(calls):
            check(generator.randint(1, _KERNELS))
            if generator.random() < 0.1:
                cache.clear()

    children = [start(work, seed) for seed in range(processes)]
    assert [status_of(child) for child in children] == [0] * processes
    assert_no_entry_is_damaged()
    assert cache.size() <= cache.capacity()
    assert not any(map(files.TEMPORARY.fullmatch, os.listdir(cache.directory())))
    return processes * calls


def on_a_large_cache(processes, writes):
    """It has a tally, and is full. Whenever they all pause, it is within its cap."""
    os.environ["TE_OPS_CACHE_MAX_MB"] = "0.5"
    together = multiprocessing.get_context("fork").Barrier(processes)

    def work(seed):
        warnings.simplefilter("error")
        generator, sizes = random.Random(seed), []
        for write in range(writes):
            name = cache.entry_name(cache.GLUE, str(generator.randrange(2000)))
            cache.write(name, bytes(generator.randrange(5000)))
            if write % 5 == 4:
                together.wait()
                sizes.append(0 if seed else cache.size())
                together.wait()
        assert max(sizes) <= cache.capacity()

    children = [start(work, seed) for seed in range(processes)]
    assert [status_of(child) for child in children] == [0] * processes
    assert cache.capacity() / 2 < cache.size() <= cache.capacity()
    assert (cache.directory() / tally.NAME).exists()
    return processes * writes


def in_pools(*methods):
    """Ops, kernels that have run, their results and their errors all cross to a worker and back."""
    x = ramp(8, 32, 32, 24)
    bound = ops.fused_bn_reduce.bind(layout="NHWC")
    kernel = bound.compile(x)
    expected = kernel(x)
    for method in methods:
        with ProcessPoolExecutor(2, multiprocessing.get_context(method)) as pool:
            # The kernel goes first, to a worker that has not loaded its result's type.
            for function in (kernel, bound):
                for result in pool.map(function, [x] * 3):
                    assert type(result) is type(expected)
                    assert_array_equal(result.sum_x, x.sum((0, 1, 2)))
            with refused("fused_bn_reduce: `x` must have shape"):
                pool.submit(kernel, x[1:]).result()
    return 7 * len(methods)


def forked_beside_busy_threads(forks):
    """One thread builds and links, and another keeps the kernels' workers busy."""
    x, op, stop, failures = ramp(4096, 64), scaled_sums(1), threading.Event(), []
    op.compile(x).save("kernel.teops")

    def repeat(action):
        try:
            while not stop.wait(0.001):
                action()
        except BaseException as error:
            failures.append(error)

    def work(factor):
        check(1, op, x)
        check(factor)

    factors = iter(range(1000, 10**6))
    actions = (
        lambda: check(1, op, x),
        lambda: check(1, te_ops.load("kernel.teops"), x),
        lambda: (check(next(factors)), time.sleep(0.2)),
    )
    threads = [threading.Thread(target=repeat, args=[action]) for action in actions]
    for thread in threads:
        thread.start()
    try:
        for fork in range(forks):
            in_child(work, 2 + fork % 2)
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    assert not failures
    return forks
