"""TVM is loaded without the packages that it would import only because they are there."""

import importlib
import sys
from concurrent.futures import ThreadPoolExecutor

from te_ops import _libraries


def test_a_saved_kernel_runs_without_slow_imports_even_beside_a_thread(python):
    code = """
        import gc, sys, threading, numpy as np, te_ops

        threading.Thread(target=threading.Event().wait, daemon=True).start()
        finders = list(sys.meta_path)
        te_ops.load("tests/fixtures/column_sums_v1.teops")(np.ones((4096, 64), "float32"))
        assert gc.isenabled() and sys.meta_path == finders
        print(sorted({"ml_dtypes", "torch", "tvm", "tvm_ffi"} & set(sys.modules)))

        import ml_dtypes

        x = np.array([-1, 2], ml_dtypes.bfloat16)
        assert te_ops.ops.relu(x).tolist() == [0, 2]
        tvm = te_ops._libraries.import_compiler()
        assert tvm.runtime.tensor(x).numpy().tolist() == [-1, 2]
    """
    assert python(code) == "['tvm_ffi']"


def test_a_hidden_module_is_there_for_other_threads(tmp_path, monkeypatch):
    (tmp_path / "heavy.py").touch()
    (tmp_path / "eager.py").write_text(
        "import sys\ntry:\n import heavy\nexcept ImportError:\n heavy = None\nsys.meanwhile()"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with ThreadPoolExecutor(1) as other:

        def meanwhile():
            other.submit(importlib.import_module, "heavy").result()

        monkeypatch.setattr(sys, "meanwhile", meanwhile, raising=False)
        _libraries._import("eager", without={"heavy"})
    assert sys.modules.pop("eager").heavy is None
    assert sys.modules.pop("heavy")


def test_ml_dtypes_is_imported_only_for_bfloat16(python):
    code = """
        import sys, numpy as np, te_ops

        x = np.array([1.00390625, 3], "float32")
        assert te_ops.op(lambda x: x.astype("float16") * 2 > 3)(x).tolist() == [False, True]
        assert "ml_dtypes" not in sys.modules
        narrow = te_ops.op(lambda x: (x.astype("bfloat16") * 0.5 > 0.5).astype("int32"))
        assert narrow(x).tolist() == [0, 1]
        tvm = sys.modules["tvm"]
        print(tvm.runtime.empty((2,), "bfloat16").numpy().dtype)
    """
    assert python(code) == "bfloat16"
