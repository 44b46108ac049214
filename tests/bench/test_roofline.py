import numpy as np
import pytest

from te_ops._bench import roofline
from te_ops._bench.timing import Timing


@pytest.mark.parametrize(
    ("read", "written", "largest", "streams"),
    [
        (1000, 2, 1000, (1, 0)),
        (5010, 6, 1000, (5, 0)),
        (2000, 1000, 1000, (2, 1)),
        (5000, 2000, 1000, (5, 2)),
        (500, 1000, 1000, (1, 2)),
        (1500, 1000, 1000, (3, 2)),
        (0, 1000, 1000, (0, 1)),
        (0, 0, 0, (0, 0)),
    ],
)
def test_the_streams_have_the_ops_mix(read, written, largest, streams):
    assert roofline.stream_mix(read, written, largest) == streams


@pytest.mark.parametrize(
    "loop", [roofline.PLAIN, roofline.Loop(2, non_temporal=True, prefetch=512)]
)
@pytest.mark.parametrize(("reads", "writes"), [(1, 0), (3, 2)])
def test_the_loop_moves_the_bytes_that_it_claims(reads, writes, loop, monkeypatch):
    monkeypatch.setattr(roofline.threads, "count", lambda: 2)
    memory = roofline.Roofline(16 << 20)
    stream = memory.stream(reads, writes, loop)
    words_per_stream = stream.bytes // 4 // (reads + writes)
    # Every word is 1, so the sum counts the words read, and a word written is no longer 1.
    assert stream.run() == reads * words_per_stream
    assert np.count_nonzero(memory.words != 1) == writes * words_per_stream
    assert stream.bytes > 0.8 * memory.words.nbytes


def test_the_roof_is_the_loop_that_moves_most_in_a_second(monkeypatch):
    best = roofline.Loop(4, prefetch=512)

    def race(calls, rounds):
        return {name: Timing([1 if name == str(best) else 2]) for name in calls}

    monkeypatch.setattr(roofline, "interleave", race)
    assert roofline.Roofline(16 << 20).fastest(1, 0).loop == best


def test_the_streams_do_not_fit_in_the_cache(monkeypatch):
    monkeypatch.setattr(roofline.machine, "cache_bytes", lambda: 100 << 20)
    assert roofline.Roofline().stream(1, 0).bytes > 9 * (100 << 20)
