"""Files of format version 2: those that earlier releases wrote, and those that nobody should."""

import dataclasses
import hashlib
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import te_ops
from te_ops._runtime import artifact
from te_ops._symbolic import encoding
from te_ops._symbolic.size import count, evaluate, symbol
from tests.cuda.conftest import gpu, needs_emulator  # noqa: F401
from tests.jit.test_kernel import on_x86_linux

FIXTURES = Path(__file__).parents[1] / "fixtures"
SAVED = FIXTURES / "pair_sums_v2.teops"


def check_pair_sums(kernel, put=np.asarray, get=np.asarray):
    for shape in (2, 1), (3, 1), (6, 37), (7, 8), (1500, 130):
        x = np.random.default_rng(0).integers(-4, 5, shape).astype("float32")
        pairs, sums = map(get, kernel(put(x), 3.0))
        assert_array_equal(pairs, x[:-1:2] + x[1::2])
        assert_array_equal(sums, x.sum(0) * (-3 if len(x) % 2 else 3))
    with pytest.raises(ValueError, match="no variant for rows = 1, columns = 4"):
        kernel(put(np.ones((1, 4), "float32")), 3.0)


@on_x86_linux
def test_a_file_for_the_cpu_still_runs():
    check_pair_sums(te_ops.load(SAVED))


def test_a_file_of_cuda_abi_3_still_runs(gpu):  # noqa: F811
    check_pair_sums(te_ops.load(FIXTURES / "pair_sums_cuda_abi3.teops"), gpu.put, gpu.get)


@on_x86_linux
def test_a_pickle_still_runs():
    kernel, spec = pickle.loads((FIXTURES / "pickles" / "named_kernel.pkl").read_bytes())
    assert spec == te_ops.Spec(("n", 4), "float32")
    for rows in 0, 1, 9:
        x = np.arange(-2, 4 * rows - 2, dtype="float32").reshape(rows, 4)
        assert_array_equal(kernel(x), x.clip(0))


def test_a_count_keeps_its_meaning():
    size = encoding.decode(json.loads(json.dumps(encoding.encode(count(symbol("n") - 3, 5)))))
    assert [evaluate(size, {"n": n}) for n in (1, 6, 100)] == [1, 3, 5]


def test_a_condition_that_can_now_be_proved_still_loads():
    always = [[[1, ["max", [[1, ["symbol", "n", 1]]], 0]], [-1, ["symbol", "n", 1]]], "=="]
    assert encoding.decode_condition(always).holds({"n": 7})


def edited(old, new):
    def edit(body):
        assert old in body
        return body.replace(old, new.ljust(len(old)), 1)

    return edit


@pytest.mark.parametrize(
    ("version", "edit", "reason"),
    [
        (1, bytes, ""),
        (2, lambda body: body[:-1], "cut short"),
        (2, lambda body: body[: 8 + int.from_bytes(body[:8], "little")], ""),
        (2, edited(b'"floordiv"', b'"cbrt"'), "not a size"),
        (2, edited(b'"rows", 2]]], 2]', b'"rows", 2]]], 0]'), "not a divisor"),
        (2, edited(b'"rows"', b'"cols"'), "no input has the extent rows"),
        (2, edited(b'"=="', b'"<"'), "not a condition"),
    ],
)
def test_an_odd_file_with_a_right_checksum_is_refused(tmp_path, version, edit, reason):
    content, path = SAVED.read_bytes(), tmp_path / "odd.teops"
    body = edit(content[44:])
    path.write_bytes(content[:8] + bytes([version, 0, 0, 0]) + hashlib.sha256(body).digest() + body)
    with pytest.raises(te_ops.Error, match=f"odd.teops is damaged: .*{reason}"):
        te_ops.load(path)


def test_a_later_variant_of_a_later_abi_is_refused(tmp_path):
    family = artifact.decode_saved((FIXTURES / "pair_sums_cuda_abi3.teops").read_bytes())
    first, second, *_ = family.variants
    later = dataclasses.replace(
        second, requirements=dataclasses.replace(second.requirements, abi=9)
    )
    (tmp_path / "k").write_bytes(artifact.encode(artifact.Family(family.signature, (first, later))))
    with pytest.raises(NotImplementedError, match="CUDA ABI 9"):
        te_ops.load(tmp_path / "k")
