import pytest

from tests.arm import emulator
from tests.cuda.conftest import require


@pytest.fixture(autouse=True)
def _needs_emulator():
    require(emulator.missing())
