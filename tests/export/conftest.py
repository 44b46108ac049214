from tests.cuda.conftest import gpu, needs_emulator  # noqa: F401
