from tests.cuda.conftest import needs_device, needs_emulator  # noqa: F401
