import json

import pytest

from te_ops._bench import display, summary
from tests.bench.results import result


def means(*results):
    figures = summary.summarize(results)["figures"]
    return {title: figure["geometric_mean"] for title, figure in figures.items()}


def test_each_figure_is_a_geometric_mean_over_its_own_cases():
    assert means(
        result("a", 1, reduces=True, eager=9, jax=2),
        result("b", 4, reduces=True, eager=32, jax=40),
        result("in_cache", 0.1, exceeds_cache=False, eager=0.05),
        result("top_k", 1, bound=False, eager=7),
    ) == pytest.approx(
        {summary.ROOFLINE: 0.5, summary.REDUCING: 4, summary.ELEMENTWISE: 0.5, summary.UNBOUND: 7}
    )


def test_a_wrong_or_failed_peer_is_shown_and_is_no_rival():
    wrong = {"status": "wrong", "seconds": 0.1, "detail": "relative error 3"}
    case = result("a", 1, eager=3, jax=wrong, compile={"status": "failed", "detail": "no g++"})
    assert means(case)[summary.ELEMENTWISE] == pytest.approx(3)
    text = display.summary(summary.summarize([case]))
    assert "wrong: jax on a small: relative error 3" in text
    assert "failed: compile on a small: no g++" in text


def test_our_wrong_result_earns_no_figure():
    summarized = summary.summarize([result("a", 0.001, status="wrong", eager=3)])
    assert summarized["figures"] == {}
    assert [problem["contender"] for problem in summarized["problems"]] == ["te-ops"]


def test_cases_timed_on_a_busy_machine_are_counted():
    cases = [result("a", 1) | {"other_load": load} for load in (0.02, 0.9)]
    assert display.summary(summary.summarize(cases)).endswith("were busy (*): 1")


def test_the_worst_cases_come_first():
    cases = [result(f"op{n}", n, eager=3) for n in (2, 8, 1, 4)]
    figure = summary.summarize(cases)["figures"][summary.ELEMENTWISE]
    assert [worst["op"] for worst in figure["worst"]] == ["op8", "op4", "op2", "op1"]
    assert figure["below_one"] == 2


def test_json_has_a_line_for_each_case(tmp_path):
    path, cases = tmp_path / "results.json", [result("a", 1), result("b", 2)]
    summary.write_json(path, {"format": summary.FORMAT, "cases": cases})
    assert [json.loads(line.rstrip(",")) for line in path.read_text().splitlines()[3:5]] == cases
    assert summary.read_json(path)["cases"] == cases


def test_json_is_replaced_whole_and_through_a_link(tmp_path):
    target, link = tmp_path / "results.json", tmp_path / "link.json"
    target.write_text("old")
    link.symlink_to(target)
    summary.write_json(link, {"seconds": 1 / 3, "shape": (1, 2)})
    assert json.loads(target.read_text()) == {"seconds": 0.3333, "shape": [1, 2]}
    assert sorted(tmp_path.iterdir()) == [link, target]
