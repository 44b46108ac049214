from tests.cuda.conftest import gpu, needs_emulator, rehearsed  # noqa: F401
