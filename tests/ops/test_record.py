"""The registry, and what is generated from it."""

import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np

from te_ops import ops
from te_ops.ops._core.record import RECORDS
from te_ops.ops._core.samples import Workload

ROOT = Path(__file__).parents[2]


def test_every_op_is_exported_and_registered():
    assert {name: getattr(ops, name) for name in ops.__all__} == {
        name: record.op for name, record in RECORDS.items()
    }


def test_every_op_has_a_script():
    for name in RECORDS:
        assert f'run_script("{name}")' in (ROOT / "scripts" / f"{name}.py").read_text()


def test_the_manual_is_current():
    generator = runpy.run_path(str(ROOT / "scripts" / "write_op_reference.py"))
    page = generator["PAGE"].read_text(encoding="utf-8")
    assert generator["updated"](page) == page, "run scripts/write_op_reference.py"
    assert all(f"### {name}\n" in page for name in RECORDS)


def test_the_readme_counts_the_ops():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert f"catalogue of {len(RECORDS)} ops" in " ".join(readme.split()), "update README.md"


def test_importing_the_catalogue_loads_no_compiler():
    code = "import sys, te_ops.ops; print(*{'tvm', 'torch'} & set(sys.modules))"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert loaded.stdout.split() == []


def test_a_blank_case_has_the_shapes_of_a_real_one():
    workload = Workload((2, 3, 5, 7), "NCHW", "float16")
    for record in RECORDS.values():
        blank, real = (
            [(np.shape(v), np.asarray(v).dtype) for v in record.case(workload, blank=blank).inputs]
            for blank in (True, False)
        )
        assert blank == real, record.name


def test_fewest_bytes():
    def fewest_bytes(name):
        record = RECORDS[name]
        case = record.case(Workload((2, 5, 10, 4), dtype="float16"))
        return record.fewest_bytes(case, record.expected(case))

    assert fewest_bytes("fused_bn_reduce") == (800, 32)
    assert fewest_bytes("fake_quantize_dequantize_abs_max") == (1600, 804)
    assert fewest_bytes("matrix_diag_part") == (80, 80)


def test_an_exact_op_may_not_be_off_by_one_bit():
    record = RECORDS["fake_quant_with_min_max_vars_per_channel"]
    y = np.ones(3, np.float32)
    assert "bits" in record.mismatch(np.nextafter(y, 2), y)
    assert record.mismatch(np.nextafter(y, 2), y, exact=False) is None
    assert "float64" in record.mismatch(y.astype(np.float64), y, exact=False)


def test_a_rounded_term_may_be_off_by_one_unit_of_its_own_size():
    expected = np.array([6] + [0.5] * 99, np.float16)
    unit = np.spacing(expected[0])
    assert RECORDS["fused_bn_double_follow_relu"].mismatch(expected + unit, expected) is None
    assert RECORDS["fused_bn_double_follow_relu"].mismatch(expected + 4 * unit, expected)
    assert RECORDS["fused_bn_follow_relu"].mismatch(expected + unit, expected)
