"""Run the tests that pass PyTorch's tensors to te-ops, against one release of PyTorch.

The release gets a virtual environment, which later runs reuse. Other arguments go to pytest.
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path

import tomllib

ROOT = Path(__file__).resolve().parent.parent
#: In these folders PyTorch only computes the expected values.
ORACLE_ONLY = {"autodiff", "ops", "programs"}


def requirements(release: str) -> list[str]:
    """Pip's arguments for this tree with its dev extra, and the release in place of the pin."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    arguments = [f"torch=={release}"]
    for line in project["optional-dependencies"]["dev"]:
        if line.startswith("te-ops["):
            arguments += ["--editable", line.replace("te-ops", str(ROOT), 1)]
        elif not line.startswith("torch=="):
            arguments.append(line)
    return arguments


def torch_tests() -> list[str]:
    """The files that name PyTorch, and all of the back end's."""
    files = sorted(path.relative_to(ROOT) for path in ROOT.glob("tests/**/test_*.py"))
    return [
        str(path)
        for path in files
        if path.parts[1] not in ORACLE_ONLY
        and re.search(r"\btorch\b|^tests/backend/", f"{path} {(ROOT / path).read_text()}")
    ]


def run(*command: str | Path) -> None:
    if status := subprocess.run(command, cwd=ROOT).returncode:
        sys.exit(status)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("release", help="such as 2.11.0")
    parser.add_argument("--venv", type=Path, help="default: build/torch-RELEASE")
    parser.add_argument("--python", default=sys.executable, help="for a new environment")
    options, for_pytest = parser.parse_known_args()

    venv = (options.venv or ROOT / "build" / f"torch-{options.release}").resolve()
    python = venv / "bin" / "python"
    if not python.exists():
        run(options.python, "-m", "venv", venv)
    run(python, "-m", "pip", "install", "--quiet", "--no-compile", *requirements(options.release))
    run(python, "-c", "import sys, torch; print('PyTorch', torch.__version__, 'on', sys.version)")
    # As testpaths, they give way to any path among the arguments.
    run(python, "-m", "pytest", "-o", f"testpaths={' '.join(torch_tests())}", *for_pytest)


if __name__ == "__main__":
    main()
