import pytest

from te_ops import Spec, ops
from te_ops.torch._bridge import partition

MATRIX = Spec((2, 3), "float32", order=(1, 0))
ROWS = Spec(("n", 64), "float32")


@pytest.mark.parametrize("spec", [MATRIX, ROWS], ids=str)
@pytest.mark.parametrize(
    "op", [ops.relu, ops.top_k.bind(k=2), ops.fake_quantize_dequantize_abs_max]
)
def test_a_split_comes_back_from_the_disk_as_it_was(op, spec, monkeypatch):
    made = partition.split(op, (spec,), {"n": 5}, (0,), lambda stored: False)
    monkeypatch.delattr(partition, "_analyse")
    found = partition.split(op, (spec,), {"n": 5}, (0,), lambda stored: True)
    assert found == made and type(found.form) is type(made.form)
