from tests.cuda.conftest import emulated_gpu, general_calls, gpu, needs_emulator, torch_gpu  # noqa: F401
