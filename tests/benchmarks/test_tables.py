from benchmarks import tables
from tests.bench.results import result


def report(*cases, kept=True):
    machine = {"cpu": "A CPU", "cache_bytes": 1 << 20, "threads": 2}
    settings = {"page_faults_removed": kept, "rounds": 7}
    return {"machine": machine, "settings": settings, "cases": cases}


def labelled(label, *arguments, **fields):
    return result(*arguments, **fields) | {"case": label, "dtype": label.split()[-1]}


FAST = labelled("NHWC float16", "a", 1, reduces=True, eager=8)
SLOW = labelled("NCHW bfloat16", "a", 4, reduces=True, eager=9, jax=2)


def test_means_by_dtype_and_layout_and_every_shortfall():
    close = labelled("float32", "b", 1, eager=0.97)
    text = tables.render([report(FAST, SLOW, close)])
    assert "ops with a reduction | 2.00 | 2 | - | 8.00 | 0.50 | 8.00 | 0.50 | 0.50 |" in text
    assert "past the cache | 63% | 3 | 100% | 100% | 25% | 100% | 25% | 25% |" in text
    assert text.count("| `a` | NCHW bfloat16 | jax | 0.50 | 25% |") == 2
    assert "Cases lost by less: 1" in text


def test_the_roof_is_the_faster_of_its_two_loops():
    slower, faster = ({"plain_loop": {"bytes": 4000, "seconds": s}} for s in (20, 4))
    text = tables.render([report(FAST | slower, SLOW | faster)])
    assert (
        "roof, past the cache | 32% | 2 | - | 100% | 10% | 100% | 10% | 10% | 1 under 70%" in text
    )
    assert "plain loop, past the cache | 45% | 2 | - | 200% | 10% |" in text


def test_a_case_run_again_counts_once_and_is_declared():
    again = labelled("NCHW bfloat16", "a", 1, reduces=True, jax=2)
    text = tables.render([report(FAST, SLOW), report(again)])
    assert "ops with a reduction | 4.00 | 2 |" in text
    assert "the last counts: 1" in text


def test_the_default_allocator_is_compared_on_the_same_cases_only():
    faulting = labelled("NHWC float16", "a", 2, reduces=True, eager=6)
    text = tables.render([report(FAST, SLOW), report(faulting, kept=False)])
    assert "ops with a reduction | 2.00 | 2 |" in text
    assert "ops with a reduction | 1 | 8.00 | 3.00 | 3.00 |" in text


def test_every_case_shows_every_contender():
    text = tables.render([report(FAST, SLOW)], every_case=True)
    assert "| `a` | 2 | 2.00 | - | 8.00 | 0.50 | 50% |" in text
    assert "| 9.00 s | 2.00 s | 0.50 | 25% |" in text
