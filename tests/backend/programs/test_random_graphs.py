"""A seeded sample of random programs, and some that failed. `campaign.py` makes longer runs."""

import pytest

from te_ops.torch._backend.graphs import aliases
from tests.backend.programs.campaign import is_cached, shrink
from tests.backend.programs.compare import check
from tests.backend.programs.draw import draw
from tests.backend.programs.program import Program, lines

FAILED = {
    **{
        f"a view of an input that has gaps and was written to, {use}": Program(
            f"x0 = data(a + 1, 2 * b, dtype=f32, grad={use == 'train'}).clone()[1:, ::2]",
            "x0",
            """
            x0.mul_(3)
            return x0.view_as(x0), x0[x0.shape[0] // 2 :].T, x0 + 1,
            """,
            sizes=((3, 4, 1), (5, 2, 1)),
            use=use,
            dynamic=True,
        )
        for use in ("infer", "train")
    },
    "as_strided reads beyond an input that was written to": Program(
        "x0 = data(3, 2, dtype=f32)[:1]",
        "x0",
        """
        x0[:, :1] -= 2
        x0[:, 1:] *= 3
        return x0.as_strided((2,), (2,), 1) + 1,
        """,
    ),
}


@pytest.mark.parametrize("seeds", [range(6), range(6, 12)], ids=str)
def test_random_programs_do_what_eager_does(seeds):
    compared = 0
    for seed in seeds:
        print(program := draw(seed))
        compared += check(program, is_cached(seed))["compared"]
    assert compared > len(seeds) / 2


@pytest.mark.parametrize("name", FAILED)
def test_programs_that_failed(name):
    assert check(FAILED[name])["compared"]


def test_a_planted_fault_is_found_and_shrunk(monkeypatch, cache_dir):
    body = "v0 = x0.T\nv1 = x0 + 1\nv2 = x0 + 1\nreturn v0, v1, v2,"
    program = Program("x0 = data(a, b, dtype=f32)", "x0", body)
    monkeypatch.setattr(aliases, "exposed", lambda graph: set())
    with pytest.raises(AssertionError, match="sharing of call 0"):
        check(program)
    assert lines(shrink(program, False).body) == ["v1 = x0 + 1", "v2 = x0 + 1", "return v1, v2,"]
