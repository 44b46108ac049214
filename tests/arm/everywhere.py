"""A pytest plugin that runs any tests' kernels on an emulated AArch64 CPU.

pytest -p tests.arm.everywhere --arm neoverse-v2 tests/ops tests/autodiff
"""

import pytest

from tests.arm import emulator


def pytest_addoption(parser):
    parser.addoption("--arm", choices=emulator.CPUS, default="neoverse-v2")


@pytest.fixture(autouse=True)
def _on_arm(request):
    with emulator.running_on(request.config.getoption("--arm")):
        yield
