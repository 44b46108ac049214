"""Sorts a block's entries by falling key and then rising position, with a bitonic network.

Every comparison points the same way, so any length works: missing entries would stay at the end.
"""

from te_ops._ir import expr
from te_ops._ir.expr import TRUE, Buffer
from te_ops._ir.index import Index
from te_ops.schedules.cuda.points import ceil_power
from te_ops.schedules.cuda.sizes import ceil_div
from te_ops.schedules.cuda.thread import Store, Thread, Variable


def sort(thread: Thread, keys: Buffer, positions: Buffer, start: Index, count: int) -> None:
    """Sort `count` entries from `start`. Each round begins with a barrier."""
    if count == 1:
        return
    pairs, one = ceil_power(count) // 2, expr.const(1, "uint32")
    # Sorted runs of `run` entries are merged by comparing at distances run, run/2, ... 1.
    run, distance, again = Variable(thread, one), Variable(thread, one), Variable(thread, TRUE)
    with thread.repeat(again):
        thread.barrier()
        length, gap = run.get(), distance.get()
        with thread.loop(ceil_div(pairs, thread.threads)) as iteration:
            pair = expr.cast(expr.index_value(iteration * thread.threads + thread.number), "uint32")
            low = pair * 2 - (pair & (gap - 1))
            # The first round of a merge pairs each entry with its mirror image.
            high = expr.apply("xor", low, expr.select(gap.equals(length), gap * 2 - 1, gap))
            with thread.when(high < count):
                places = [(b, at) for at in (low, high) for b in (keys, positions)]
                held = thread.read([expr.load(b, start, shift=at) for b, at in places])
                key, position, other_key, other_position = held
                swaps = (other_key > key) | (other_key.equals(key) & (other_position < position))
                swapped = zip(places, held[2:] + held[:2], strict=True)
                thread.store([Store(b, start, value, swaps, at) for (b, at), value in swapped])
        merged = gap.equals(1)
        run.set(expr.select(merged, length * 2, length))
        distance.set(expr.select(merged, length * 2, gap >> 1))
        again.set(~merged | (length < pairs))
