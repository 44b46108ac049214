"""`te-ops explain --ir`, and the log of the compiler passes."""

import logging
import re
from pathlib import Path

import pytest

import te_ops
from te_ops._codegen.cpu.backend import CpuBackend
from te_ops._ir import remarks
from tests.tuning.support import keys_of, plant

PASSES = ["traced", "lowered", "fused", "scheduled", "tir"]
OPS = """\
from tvm import te, topi

def gather(x, index):
    return te.compute(index.shape, lambda i: topi.exp(x)[index[i]], "picked")

def running(x):
    return topi.scanop(x * x, te.max, 0, "running", 0)

def double(x):
    return x + x

def total(x):
    return topi.sum(x)

def deep(x):
    for _ in range(1200):
        x = x + 1
    return topi.reshape(x, (7,))
"""


@pytest.fixture
def explain(te_ops_command, tmp_path, monkeypatch):
    """Runs `explain` in a folder with `ops.py`, and gives its sections by their titles."""
    monkeypatch.chdir(tmp_path)
    Path("ops.py").write_text(OPS)

    def run(arguments, error=None):
        status, out, err = te_ops_command("explain", *arguments.split())
        assert (status == 1 and error in err) if error else (status, err) == (0, ""), err
        pieces = re.split(r"^=== (\w+) ===\n", out, flags=re.MULTILINE)
        return dict(zip(pieces[1::2], pieces[2::2], strict=True))

    return run


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90"])
def test_every_pass_is_shown_whether_or_not_the_kernel_is_cached(explain, cache_dir, target):
    command = f"ops.py:total --shape 9 --grad --target {target} --ir"
    sections = explain(command)
    assert list(sections) == PASSES and "@T.prim_func" in sections["tir"]
    assert explain(command) == sections


def test_the_manuals_sample_is_real(explain):
    page = (Path(__file__).parents[2] / "docs" / "debugging.md").read_text()
    source = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    command, sample = re.search(r"\$ te-ops explain (.*?)\n(.*?)```", page, re.DOTALL).groups()
    Path("norm.py").write_text(source)
    sections = explain(command) | {"tir": "..."}
    shown = "".join(f"=== {title} ===\n{text}" for title, text in sections.items())
    assert shown.strip() == sample.strip()


def test_temporaries_have_the_names_that_explain_gives_them(explain, te_ops_command):
    request = "fused_batch_norm --shape 64x32x32x8"
    plain = te_ops_command("explain", *request.split()).out
    steps = explain(f"{request} --ir-after scheduled")["scheduled"].split("\nstep ")[1:]
    stored = [set(re.findall(r"^ +(t\d+)\[.*?\] \S*= ", step, re.MULTILINE)) for step in steps]
    listed = [set(re.findall(r"\bt\d+", line)) for line in re.findall(r"writes .*", plain)]
    assert stored == listed and any(stored)


def test_tuning_records_apply(explain, cache_dir):
    (key,) = keys_of(te_ops.op(lambda x: x + x), te_ops.Spec((999,), "float32"))
    plant(key, {"vectors": 1})
    text = explain("ops.py:double --shape 999 --ir-after scheduled")["scheduled"]
    assert re.search(r"step 0: elementwise, 1 x .*, tuned configuration", text)


def test_lowering_says_why_it_stores_a_tensor_or_leaves_a_stage_to_tvm(explain):
    text = explain("ops.py:gather --input 9 --input 4:int64 --ir-after lowered")["lowered"]
    assert "out[i0] = exp(x[v0, mask=" in text
    assert "# set if an index is out of bounds in picked" in text
    text = explain("ops.py:running --shape 9 --ir-after lowered")["lowered"]
    assert "# inlining declined: T_multiply is stored: an extern reads it" in text
    assert "so it is left to TVM\nout = Opaque(t0, reason=" in text


def test_a_remark_is_printed_once_beside_what_its_stage_became(explain, monkeypatch):
    schedule = CpuBackend.schedule

    def remarking(self, graph, fused, tuned):
        for _ in range(2):
            remarks.decline("a rule", fused[0], "a reason")
        return schedule(self, graph, fused, tuned)

    monkeypatch.setattr(CpuBackend, "schedule", remarking)
    text = explain("ops.py:total --shape 4000000 --ir-after scheduled")["scheduled"]
    assert re.search(r"# a rule declined: a reason\n( +#.*\n)* +for .*, split by j", text)
    assert text.count("a rule declined") == 1


def test_the_passes_before_a_failure_are_shown(explain):
    sections = explain("ops.py:deep --shape 9 --ir", error="cannot make (7,) of (9,)")
    assert list(sections) == ["traced"]
    assert "T_add.1200[ax0] = T_add.1199[ax0] + 1.0" in sections["traced"]


def test_invalid_ir_is_shown_and_then_refused(explain, cache_dir, monkeypatch):
    monkeypatch.setattr("te_ops._pipeline.observers._observers", [])  # Not the suite's verifier.
    monkeypatch.setattr(CpuBackend, "fuse", lambda self, graph: [])
    sections = explain("ops.py:total --shape 9 --ir", error="the fused IR is invalid")
    assert list(sections) == PASSES[:3]


def test_ir_and_source_exclude_each_other(explain):
    assert not explain("relu --ir --source", error="give --source or --ir, not both")


def test_the_time_of_each_pass_is_logged(caplog, cache_dir):
    def cube(x):
        return x * x * x

    with caplog.at_level(logging.DEBUG, "te_ops.compile"):
        te_ops.op(cube).compile(te_ops.Spec((9,), "float32"))
    logged = dict.fromkeys(re.findall(r"cube: (.*) in \d+\.\d ms", caplog.text))
    assert list(logged) == [*PASSES[:-1], "emitted", "code generated"]
