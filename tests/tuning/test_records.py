"""Stored records: what uses them, and what they survive."""

import json
import multiprocessing
import zlib
from dataclasses import replace

import pytest
from numpy.testing import assert_array_equal

import te_ops
from te_ops import Spec
from te_ops._runtime import records
from te_ops._runtime.cpu import host
from te_ops._runtime.target import HOST
from te_ops.lang import topi
from tests.tuning.support import FIXTURES, X, keys_of, plant, some_change, stored, triple

FIXTURE = FIXTURES / "records_v1.jsonl"


def is_tuned(op, *inputs):
    te_ops._jit.memory_cache.forget_all()
    return "tuned configuration" in op.compile(*inputs).explain()


def line(**content):
    crc = zlib.crc32(json.dumps(content, sort_keys=True).encode())
    return json.dumps({**content, "crc32": crc}).encode() + b"\n"


def test_format_1_still_opens_and_names_the_same_groups(te_ops_command, monkeypatch):
    @te_ops.op
    def column_sums(x):
        return x + x, topi.sum(x, axis=0)

    assert "Added 4 record(s); 0" in te_ops_command("tuning", "import", FIXTURE).out
    monkeypatch.setattr(host, "identity", lambda: "Linux x86_64 AuthenticAMD 25 1")
    monkeypatch.setenv("TE_OPS_NUM_THREADS", "2")
    keys = keys_of(column_sums, Spec((512, 64), "float32"))
    (verdict,) = stored("verdict")
    assert records.winners(keys, HOST) == {verdict.group: verdict.config}
    assert [trial.ratio < 1 for trial in stored("trial")] == [False, True, True]


def test_a_key_has_what_speed_depends_on_and_no_more():
    keys = keys_of(triple, X)
    assert keys_of(te_ops.op(lambda other: other * 5.0), X.reshape(8, 12, 80)) == keys
    assert keys_of(te_ops.op(lambda x: x / 3.0), X) != keys
    assert keys_of(triple, X[1:]) != keys
    assert keys_of(triple, X.astype("float64")) != keys


def test_the_latest_verdict_for_this_device_holds():
    (key,) = keys_of(triple, X)
    plant(key, some_change(), device="cpu of another kind")
    assert not is_tuned(triple, X)
    plant(key, some_change(), when=20)
    plant(key, {}, when=10)
    assert is_tuned(triple, X)
    plant(key, {}, when=30)
    assert not is_tuned(triple, X)


@pytest.mark.parametrize(
    "config",
    [
        {"dropped_field": 1},
        {**some_change(), "dropped_field": 1},
        dict.fromkeys(some_change(), -12345),
        dict.fromkeys(some_change(), "four"),
    ],
)
def test_a_field_or_value_that_is_gone_does_no_harm(config):
    plant(*keys_of(triple, X), config)
    assert not is_tuned(triple, X)
    assert_array_equal(triple(X), 3 * X)


def test_a_winner_that_no_longer_builds_gives_way_to_the_default(rig):
    plant(*keys_of(triple, X), some_change())
    rig(lambda steps: 1 / 0 if steps[0].tuned else steps)
    with pytest.warns(RuntimeWarning, match="triple has its default schedule"):
        assert not is_tuned(triple, X)
    assert_array_equal(triple(X), 3 * X)


def test_damage_spoils_only_its_own_line():
    first, second, third = (plant("a" * 24, {"n": n}, when=n) for n in (1, 2, 3))
    (path,) = records.files()
    sound = path.read_bytes()
    start, end = sound.index(b"\n") + 1, sound.rindex(b"\n", 0, -1)
    for position in range(start, end):
        damaged = sound[:position] + bytes([sound[position] ^ 1]) + sound[position + 1 :]
        assert records.decode(damaged) == ([first, third], 1)
    path.write_bytes(b"\xff\0[[[\n[]\n7\n" + sound[:-20])  # Killed while it wrote.
    fourth = plant("a" * 24, {"n": 4})
    assert stored("verdict") == [first, second, fourth]


def test_later_releases_may_add_fields_but_not_paths():
    usual = {
        "format": 1,
        "kind": "verdict",
        "group": "a" * 24,
        "device": "d",
        "config": {},
        "time": 1,
    }
    assert len(records.decode(line(**usual, more=1))[0]) == 1
    for odd in ({"format": 2}, {"group": "../x"}, {"time": "now"}, {"config": []}, {"device": 1}):
        assert records.decode(line(**usual | odd)) == ([], 1)


def append_many(record):
    for n in range(50):
        records.append(replace(record, config={**record.config, "n": n}))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_concurrent_writers_lose_nothing():
    record, context = plant("a" * 24, {}), multiprocessing.get_context("fork")
    writers = [
        context.Process(
            target=append_many, args=[replace(record, config={"by": n}, kernel="k" * 9000)]
        )
        for n in range(3)
    ]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert len({str(record.config) for record in stored("verdict")}) == 151


def test_export_import_list_and_forget(te_ops_command, tmp_path, monkeypatch):
    plant(*keys_of(triple, X), some_change())
    file = tmp_path / "records.jsonl"
    assert "Wrote 0" in te_ops_command("tuning", "export", file, "another_op").out
    assert "Wrote 1" in te_ops_command("tuning", "export", file).out

    monkeypatch.setenv("TE_OPS_TUNING_DIR", str(tmp_path / "elsewhere"))
    assert not is_tuned(triple, X)
    file.write_bytes(file.read_bytes() + b"damaged\n")
    outcome = te_ops_command("tuning", "import", file)
    assert "Added 1" in outcome.out and "Skipped 1" in outcome.out
    assert "tuned configuration" in triple.compile(X).explain()
    assert "Added 0 record(s); 1 were here" in te_ops_command("tuning", "import", file).out
    assert records.describe(some_change()) in te_ops_command("tuning", "list").out

    assert "has no tuning record" in te_ops_command("tuning", "import", __file__).err
    assert "cannot be read" in te_ops_command("tuning", "import", tmp_path / "none").err
    assert "Removed 0" in te_ops_command("tuning", "forget", "b*").out
    assert "Removed 1" in te_ops_command("tuning", "forget", "a").out
    assert not is_tuned(triple, X)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_an_export_that_was_saved_on_another_system(te_ops_command, tmp_path, encoding, line_end):
    (tmp_path / "saved").write_text(FIXTURE.read_text(), encoding, newline=line_end)
    assert "Added 4 record(s); 0" in te_ops_command("tuning", "import", tmp_path / "saved").out


def test_records_are_not_kept_in_the_platforms_cache(monkeypatch, tmp_path):
    monkeypatch.delenv("TE_OPS_CACHE_DIR")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    assert records.directory() == tmp_path / "te-ops" / "tuning"


def test_a_kernels_tir_has_the_records_that_it_was_built_with():
    assert not is_tuned(triple, X)
    default = triple.compile(X)
    plant(*keys_of(triple, X), some_change())
    assert is_tuned(triple, X)
    assert triple.compile(X).tir().script() != default.tir().script()
