import dataclasses
import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import te_ops
from te_ops._bench import peers
from te_ops._bench.measure import measure
from te_ops.ops._core.record import RECORDS

SCRIPTS = Path(__file__).parents[2] / "scripts"
SMALL = ("--shape", "2x3x5x8")
ONE_CASE = (*SMALL, "--dtype", "float32", "--rounds", 1)


def test_list(te_ops_command):
    out = te_ops_command("list").out
    assert re.findall(r"^(\w+)\(", out, re.MULTILINE) == sorted(RECORDS)
    assert te_ops_command("list", "top_k").out.startswith("top_k(x, *, k, sorted=True)\n    The k")


def test_commands_in_an_ascii_locale(python, tmp_path):
    folder = tmp_path / "übung"
    folder.mkdir()
    source = "def größe(höhe, *, β=2.0):\n    return höhe * β\n"
    (folder / "öl.py").write_text(source, encoding="utf-8")
    np.savez(folder / "ü.npz", weiß=np.ones(4, "float32"))
    code = """
        import os, sys
        from te_ops._cli import main

        assert sys.stdout.encoding == "ascii"
        os.chdir(sys.argv[1])
        for command in sys.argv[2:]:
            try:
                main(command.split())
            except SystemExit as stop:
                assert not stop.code, command
    """
    request = "öl.py:größe --input höhe=ü.npz:weiß --attr β=3.0"
    commands = "list", f"explain {request}", f"export {request} --output ä", "cache", "cache list"
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    out = python(code, folder, *commands, TE_OPS_CACHE_DIR=str(folder / "cache"), **locale)
    listing, _, rest = out.partition(r"gr\xf6\xdfe(h\xf6he: float32[4], \u03b2=3.0)")
    assert "With D = sum dy and E = sum (dy*x)" in listing
    assert "\\" not in listing  # Each of the catalogue's symbols is spelt out.
    assert {"  ä/gr_e.h", str(folder / "cache")} <= set(rest.splitlines())


def test_version(te_ops_command):
    assert te_ops_command("--version") == (0, f"te-ops {te_ops.__version__}\n", "")


def test_run_checks_and_times(te_ops_command):
    status, out, _ = te_ops_command("run", "fused_bn_reduce", *SMALL, "--layout", "nchw")
    assert status == 0
    assert out.startswith("fused_bn_reduce 2x3x5x8 NCHW float32\n")
    assert "matches the NumPy reference" in out
    assert re.search(r"time +[\d.]+ .?s.*\n +speed +[\d.]+ GB/s .*\n +roof +\d+% of", out)
    assert "fits in the cache" in out


def test_run_fails_on_a_wrong_result(te_ops_command, monkeypatch):
    monkeypatch.setitem(RECORDS, "relu", dataclasses.replace(RECORDS["relu"], reference=abs))
    status, out, err = te_ops_command("run", "relu", *SMALL)
    assert status == 1
    assert "relu differs from its NumPy reference" in err
    assert "GB/s" not in out


def test_the_default_case_is_a_resnet_shape_in_one_pass(te_ops_command):
    out = te_ops_command("explain", "fused_relu_grad_bn_double_update_grad").out
    assert "[32,56,56,256]" in out
    assert len(re.findall(r"^pass \d+", out, re.MULTILINE)) == 1


def test_explain_source(te_ops_command):
    assert "define " in te_ops_command("explain", "relu", *SMALL, "--source").out


def test_run_a_catalogue_op_on_given_inputs(te_ops_command):
    status, out, _ = te_ops_command("run", "maximum", "--input", "4x5", "--input", "5")
    assert (status, "matches the NumPy reference" in out) == (0, True)


def test_run_a_gradient(te_ops_command):
    status, out, _ = te_ops_command("run", "fused_batch_norm", *SMALL, "--grad")
    assert status == 0
    assert out.startswith("vjp(fused_batch_norm) ")
    assert "no reference" in out


def test_run_a_users_op(te_ops_command, user_file):
    inputs = "--input", "4x5:fp16", "--input", "5", "--attr", "power=2"
    status, out, _ = te_ops_command("run", f"{user_file}:scaled", *inputs)
    assert status == 0
    assert out.startswith("scaled 4x5:float16 5:float32 power=2\n")
    assert "no reference" in out


def test_explain_the_gradient_of_a_plain_function(te_ops_command, user_file):
    status, out, _ = te_ops_command("explain", f"{user_file}:row_sums", "--shape", "4,5", "--grad")
    assert status == 0
    assert "float32[4,5]" in out
    assert "float32[4]" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run fused_bn_redcue", "did you mean fused_bn_reduce?"),
        ("run zzz", "`te-ops list` names them all"),
        ("run fused_*", "ops; name one"),
        ("run relu --shape 3by4", "--shape takes sizes such as"),
        ("run relu --shape 1x2x3x4x5", "--input takes any"),
        ("run relu --shape 99999999999x99999999999", "more elements than any machine holds"),
        ("run relu --shape 4 --input 4", "not both"),
        ("run relu --dtype float33", "--dtype: expected a dtype"),
        ("run relu --layout CHWN", "--layout takes NHWC or NCHW"),
        ("run relu --attr oops", "--attr takes name=value"),
        ("run batch_norm --attr epsilom=1", "did you mean `epsilon`?"),
        ("run batch_norm --shape 2x2 --attr epsilon=-1", "batch_norm: epsilon"),
        ("run batch_norm --shape 2x2 --dtype bool", "batch_norm: x"),
        ("run maximum --input 4", "missing `y`"),
        ("run nowhere.py:f", "no such file: nowhere.py"),
        ("run {file}", "name the op, as in {file}:NAME; its ops: scaled"),
        ("run {file}:scaeld", "did you mean scaled?"),
        ("run {file}:LIMIT", "should be an op or a function, got int"),
        ("run {file}:scaled", "--input once for each of: x, scale"),
        ("run {file}:misspelt --shape 4", "{file}, line 14"),
        ("bench relu --peers jx", "did you mean jax?"),
        ("bench relu --json {file}/results.json", "--json takes a file in a folder that exists"),
    ],
)
def test_an_error_is_one_message(te_ops_command, user_file, arguments, message):
    status, _, err = te_ops_command(*(word.format(file=user_file) for word in arguments.split()))
    assert status == 1
    assert err.startswith("Error: ")
    assert err.count("\n") == 1
    assert message.format(file=user_file) in err


@pytest.mark.parametrize("text", ["x = (", "import no_such_module"])
def test_a_file_that_does_not_load(te_ops_command, user_file, text):
    user_file.write_text(f"\n{text}\n")
    status, _, err = te_ops_command("run", f"{user_file}:f")
    assert (status, err.count("\n")) == (1, 1)
    assert f"{user_file}, line 2: " in err


def test_bench_writes_a_table_and_json(te_ops_command, tmp_path, capsys):
    pytest.importorskip("torch")
    path = tmp_path / "results.json"
    status, out, _ = te_ops_command(
        "bench", "relu", "bn_beta_*", *ONE_CASE, "--peers", "eager", "--json", path
    )
    assert status == 0
    report = json.loads(path.read_text())
    assert [(case["op"], case["case"]) for case in report["cases"]] == [
        ("relu", "2x3x5x8 float32"),
        ("bn_beta_grad", "2x3x5x8 NHWC float32"),
        ("bn_beta_grad", "2x8x3x5 NCHW float32"),
    ]
    for case in report["cases"]:
        assert {name: entry["status"] for name, entry in case["contenders"].items()} == {
            "te-ops": "ok",
            "eager": "ok",
        }
    assert report["settings"]["page_faults_removed"]
    assert {"torch", "apache-tvm"} <= report["versions"].keys()
    assert "ops with a reduction (geometric mean of 2" in out

    runpy.run_path(str(SCRIPTS / "bench_summary.py"))["main"]([path, path])
    assert capsys.readouterr().out.startswith("3 cases of 2 ops\n")


def test_an_interrupted_bench_keeps_its_results(te_ops_command, tmp_path, monkeypatch):
    def interrupt_the_second(op_case, **settings):
        if op_case.name == "relu_grad":
            raise KeyboardInterrupt
        return measure(op_case, **settings)

    path = tmp_path / "results.json"
    monkeypatch.setattr("te_ops._bench.measure.measure", interrupt_the_second)
    arguments = "relu", "relu_grad", *ONE_CASE, "--peers", "none", "--json", path
    assert te_ops_command("bench", *arguments).status != 0
    report = json.loads(path.read_text())
    assert (report["settings"]["planned_cases"], len(report["cases"])) == (2, 1)


def test_bench_goes_on_after_a_refusal_and_fails_at_the_end(te_ops_command):
    status, out, err = te_ops_command("bench", "top_k", "relu", *ONE_CASE, "--peers", "none")
    assert status == 1
    assert "failed: te-ops on top_k 2x3x5x8 float32 k=50: top_k: k" in out
    assert re.search(r"^relu +2x3x5x8 float32 +[\d.]+ .?s", out, re.MULTILINE)
    assert "in 1 of 3 cases" in err


def test_a_missing_peer_says_what_to_install(te_ops_command, monkeypatch):
    monkeypatch.setattr(peers.Jax, "package", "no_such_package")
    assert "install te-ops[bench]" in te_ops_command("bench", "relu", "--peers", "jax").err


def test_cache(te_ops_command, tmp_path, monkeypatch):
    monkeypatch.setenv("TE_OPS_CACHE_DIR", str(tmp_path))
    (tmp_path / "notes.txt").write_text("not ours")
    te_ops_command("explain", "relu", "--shape", "3x1x41x2")
    assert te_ops_command("cache").out.startswith(f"{tmp_path}\n1 kernel, ")
    assert "relu(x: float32[3,1,41,2])" in te_ops_command("cache", "list").out
    assert te_ops_command("cache", "clear").out.startswith("Removed 1 kernel ")
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_doctor(te_ops_command):
    status, out, _ = te_ops_command("doctor")
    assert status == 0
    assert all(line.startswith(("ok ", "none  cuda ")) for line in out.splitlines())
    assert "got NumPy's result" in out


@pytest.mark.filterwarnings("ignore:te-ops is not keeping kernels")
def test_doctor_reports_a_cache_that_cannot_work(te_ops_command, user_file, monkeypatch):
    monkeypatch.setenv("TE_OPS_CACHE_DIR", str(user_file))
    status, out, err = te_ops_command("doctor")
    assert (status, err) == (1, "Error: these checks failed: cache\n")
    assert f"FAIL  cache     {user_file} is not a folder" in out


def test_a_script_needs_no_extras_and_when_warm_no_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("TE_OPS_CACHE_DIR", str(tmp_path))

    def run():
        hide = "import runpy, sys; sys.modules.update(torch=None, jax=None)"
        script = f"runpy.run_path({str(SCRIPTS / 'relu.py')!r}, run_name='__main__')"
        report = "import atexit; atexit.register(lambda: print('tvm' in sys.modules))"
        command = [sys.executable, "-c", f"{hide}; {report}; {script}", *SMALL]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    cold, warm = run(), run()
    assert "matches the NumPy reference" in cold
    assert (cold.split()[-1], warm.split()[-1]) == ("True", "False")
