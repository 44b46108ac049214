"""Real faults, after which nothing may crash, hang or return a wrong number.

TE_OPS_TEST_FAULTS=full runs them at full size, in minutes. TE_OPS_TEST_SMALL_MOUNT names a file
system to fill, such as one from `mount -t tmpfs -o size=256k`.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MOUNT = os.environ.get("TE_OPS_TEST_SMALL_MOUNT")

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")

#: Each scenario's arguments: small, and at full size.
SCENARIOS = {
    "kills.during_builds": ([6], [150]),
    "kills.during_writes": ([], []),
    "kills.during_counts": ([], []),
    "full_disk.with_a_size_limit": ([], []),
    "full_disk.on_a_small_file_system": ([MOUNT], [MOUNT]),
    "crowds.on_one_cache": ([16, 2], [16, 40]),
    "crowds.on_a_large_cache": ([8, 60], [16, 2000]),
    "crowds.in_pools": (["fork", "spawn"], ["fork", "spawn", "forkserver"]),
    "crowds.forked_beside_busy_threads": ([5], [100]),
    "growth.over_calls": ([40_000], [1_000_000]),
    "growth.over_shapes": ([16], [1000]),
    "growth.over_loads": ([200], [10_000]),
}


@pytest.fixture(scope="module")
def warm_parent():
    """A process that has loaded the compiler once, and forks a child for each scenario."""
    command = [sys.executable, "-c", "from tests.faults.support import serve; serve()"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "TE_OPS_NUM_THREADS": "2"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, cwd=ROOT, **pipes) as process:
        yield process


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_scenario(scenario, warm_parent, tmp_path):
    arguments = SCENARIOS[scenario][os.environ.get("TE_OPS_TEST_FAULTS") == "full"]
    if None in arguments:
        pytest.skip("needs TE_OPS_TEST_SMALL_MOUNT")
    print(json.dumps([scenario, arguments, str(tmp_path)]), file=warm_parent.stdin, flush=True)
    status = warm_parent.stdout.readline()
    print(scenario, (tmp_path / "log").read_text())
    assert status == "0\n"
