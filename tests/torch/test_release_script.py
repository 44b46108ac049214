"""What the script that checks a release of PyTorch installs and runs."""

import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def script():
    pytest.importorskip("tomllib")
    return runpy.run_path(str(ROOT / "scripts" / "check_torch_release.py"))


def test_the_release_takes_the_place_of_the_pin(script):
    arguments = script["requirements"]("2.10.0")
    assert [line for line in arguments if line.startswith("torch==")] == ["torch==2.10.0"]
    assert any(line.startswith("pytest") for line in arguments)
    # By its name, pip would look for te-ops in the index.
    assert not any(line.startswith("te-ops") for line in arguments)
    assert arguments[arguments.index("--editable") + 1].startswith(f"{ROOT.resolve()}[")


def test_it_finds_the_tests_that_pass_tensors(script):
    found = {ROOT / name for name in script["torch_tests"]()}
    assert found >= {*ROOT.glob("tests/torch/**/test_*.py"), ROOT / "tests/runtime/test_arrays.py"}
    assert found >= {*ROOT.glob("tests/backend/**/test_*.py")}
    assert ROOT / "tests/ops/basic/test_relu.py" not in found
