"""The kit that brings the compiler: its pieces, its stages, and the benchmarks that they run."""

import json
import os
import runpy
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import psutil
import pytest

from benchmarks import host
from benchmarks.kit import pieces, stages, unpack
from benchmarks.training import gpu as on_gpu
from te_ops._bench.gpu import Gpu
from te_ops.torch._backend.entry import compile_graph

ROOT = Path(__file__).parents[2]
PAYLOAD = os.urandom(3000)


@pytest.fixture
def kit(tmp_path, monkeypatch):
    """With a few kilobytes in place of the compiler."""

    def install(*arguments):
        site = Path(arguments[arguments.index("--target") + 1])
        for name in ("tvm/lib/compiler.so", "tvm/3rdparty/header.h", "numpy/__init__.py"):
            (site / name).parent.mkdir(parents=True)
            (site / name).write_bytes(PAYLOAD)

    monkeypatch.setattr(pieces, "pip", install)
    monkeypatch.setattr(pieces, "PIECE_BYTES", 2000)
    monkeypatch.setattr(unpack, "_PYTHON", sys.version_info[:2])
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(sys, "path", list(sys.path))
    main = runpy.run_path(str(ROOT / "scripts" / "pack_gpu_kit.py"))["main"]
    main(["relu"], sample=1, wheels=False, output=tmp_path / "kit.zip", whole=True)
    return tmp_path / "kit.zip"


def test_it_unpacks_to_all_that_its_stages_run(kit):
    assert [piece.stat().st_size <= 2000 for piece in kit.parent.glob("*.?of2")] == [True, True]
    with unpack.unpacked(str(kit)) as folder:
        assert (folder / "tvm/lib/compiler.so").read_bytes() == PAYLOAD
        assert not (folder / "numpy").exists() and not (folder / "tvm/3rdparty").exists()
        assert (folder / "te_ops/schedules/cuda/prelude.cuh").is_file()
        (packed,) = metadata.distributions(name="te-ops", path=[str(folder)])
        assert packed.entry_points["te_ops"].load() is compile_graph
        options = stages.parse([], stages.STAGES)
        commands = [c for name in stages.STAGES for c in stages._commands(name, folder, options)]
        words = {str(word) for command in commands for word in command}
        named = {word for word in words if word.startswith(("tests/", "scripts/"))}
        assert len(named) > 3 and all((folder / name).exists() for name in named)


def test_a_second_kit_keeps_the_pieces_unless_one_is_missing(kit, monkeypatch):
    found = sorted(kit.parent.glob("*.?of2"))
    monkeypatch.setattr(pieces, "_archive", lambda _: b"new")
    assert pieces.write_pieces(kit.parent) == found
    found[1].unlink()
    assert [piece.read_bytes() for piece in pieces.write_pieces(kit.parent)] == [b"new"]


def test_a_piece_that_is_damaged_or_missing_is_named(kit):
    (piece,) = kit.parent.glob("*.2of2")
    piece.write_bytes(piece.read_bytes()[:-1])
    with pytest.raises(SystemExit, match=f"{piece.name} is cut short"), unpack.unpacked(str(kit)):
        pass
    piece.unlink()
    with pytest.raises(SystemExit, match=f"needs {piece.name} beside"), unpack.unpacked(str(kit)):
        pass


def test_a_stage_that_fails_or_hangs_leaves_its_log_and_the_next_runs(kit, monkeypatch, capsys):
    sleeper = "import os, time; print(os.getpid(), flush=True); time.sleep(600)"
    code = {
        "tests": ["raise SystemExit('wrong')", "print('more')"],
        "host": [sleeper],
        "tuning": ["print(1)"],
    }

    def commands(stage, *_):
        return [(sys.executable, "-S", "-c", line) for line in code[stage]]

    monkeypatch.setattr(stages, "_commands", commands)
    monkeypatch.setattr(stages, "_GRACE_SECONDS", 0)
    monkeypatch.setattr(stages.signal, "signal", lambda *_: None)
    folder, flags = kit.parent, ["--json", str(kit.parent / "out.json"), "--seconds", "3"]
    (folder / "manifest.json").write_bytes(zipfile.ZipFile(kit).read("manifest.json"))
    assert stages.main(folder, [*code, *flags]) == 1
    outcomes = [line.partition(" (")[0] for line in capsys.readouterr().out.splitlines()[-3:]]
    assert outcomes == ["tests: failed", "host: ran out of time", "tuning: passed"]
    assert (folder / "out.tests.log").read_text().splitlines()[1::2] == ["wrong", "more"]
    assert not psutil.pid_exists(int((folder / "out.host.log").read_text().splitlines()[1]))
    assert stages.main(folder, ["tuning", *flags]) == 0


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_the_hosts_benchmark_runs_and_times_nothing_on_the_emulator(rehearsed):
    gpu = Gpu()
    results = [case.measure(gpu, 1) for case in host.cases(gpu)]
    assert len(results) > 5 and all(result.keys() == {"case"} for result in results)


def test_the_training_benchmark_runs_each_contender_in_a_process(needs_emulator, tmp_path):
    code = "from tests.cuda import rehearsal; rehearsal.emulate(rehearsal.FOR_GOOD)"
    (tmp_path / "sitecustomize.py").write_text(code)
    flags = "--network=ResNet18", "--memory-format=channels_last", "--contender=float"
    sizes = "--size=8", "--batch=8", "--rounds=1", f"--json={tmp_path / 'out.json'}"
    subprocess.run(
        [sys.executable, ROOT / "scripts" / "bench_gpu_training.py", *flags, *sizes],
        env=os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"},
        check=True,
    )
    (case,) = json.loads((tmp_path / "out.json").read_text())["cases"]
    assert case["contenders"]["float"].keys() == {"losses"}


def test_a_contender_that_is_not_ready_in_time_is_ended():
    before = psutil.Process().children()
    (result,) = on_gpu.measure(None, ["float"], 1, seconds=0)["contenders"].values()
    assert "unfinished" in result
    started = {*psutil.Process().children()} - {*before}
    assert not [process for process in started if "spawn_main" in str(process.cmdline())]
