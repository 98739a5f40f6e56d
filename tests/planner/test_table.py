"""The tuning table on disk."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import packmul as pm
from packmul import planner
from packmul.hardware import NAMED
from packmul.kernels import Config
from packmul.planner import table
from tests.epilogues.checking import fused_types
from tests.kernels.test_compile import USUAL, types_for

REQUEST = planner.Request(NAMED["sm_90"], USUAL, 16, 4096, 4096)
GPU = table.gpu_name(REQUEST.hardware)
ODD = Config.parse("mma tokens=16 channels=48 parts=2")
VERSION_1 = Path(__file__).with_name("table_v1.json")


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PACKMUL_CACHE_DIR", str(tmp_path))


def store(config=ODD):
    return table.add(table.Table(GPU, {table.entry_name(REQUEST): config}))


def test_an_entry_serves_its_bucket_on_its_gpu_and_nothing_else():
    assert planner.favourite(REQUEST).config != ODD
    store()
    plan = planner.plan(REQUEST._replace(m=11))
    assert (plan.kernel.config, plan.basis) == (ODD, "tuning")
    slice_of_it = replace(REQUEST.hardware, sms=66)
    for change in ({"m": 17}, {"n": 4112}, {"batch_invariant": True}, {"hardware": slice_of_it}):
        assert planner.favourite(REQUEST._replace(**change)).config != ODD


def test_a_table_of_format_1_still_counts():
    table.add(table.read(VERSION_1))
    assert planner.favourite(REQUEST).config == ODD


@pytest.mark.parametrize(
    ("function", "operands", "digest"),
    [
        (pm.swiglu, (), "4bbe5e8352124e2a"),
        (torch.add, (torch.ones(16, 64).bfloat16(),), "221d02fff8b91596"),
        (lambda acc: (acc, acc.sum(-1)), (), "03c5923f1f6ff9c8"),
    ],
)
def test_entries_for_epilogues_keep_the_names_of_format_1(function, operands, digest):
    x, w = torch.ones(16, 128).bfloat16(), pm.quantize(torch.ones(64, 128).bfloat16(), "int4")
    request = REQUEST._replace(types=fused_types(x, w, None, function, operands))
    assert table.entry_name(request).endswith(f"; epilogue {digest}")


def test_entries_for_block_scaled_activations_keep_the_names_of_format_1():
    request = REQUEST._replace(types=types_for("sm_100", "mxfp4", "mxfp8"))
    assert table.entry_name(request).endswith("; x scaled by micro")


def test_an_entry_that_cannot_run_is_passed_over():
    store(Config.parse("wgmma tokens=256 channels=512"))
    assert planner.favourite(REQUEST) is planner.ranking(REQUEST)[0]


def edited(**changes):
    return json.dumps(json.loads(VERSION_1.read_text()) | changes).encode()


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "damaged"),
        (VERSION_1.read_bytes()[:-20], "damaged"),
        (b"\xff\xfe\xfa", "damaged"),
        (b"[" * 100_000, "damaged"),
        (b"[]", "needs format"),
        (edited(entries=[]), "needs format"),
        (edited(entries={"call": 7}), "damaged"),
        (edited(format=99), "has format 99"),
        (edited(kernels=0), "stale"),
    ],
    ids=range(9),
)
def test_an_unusable_table_is_ignored_with_a_warning_and_kept(content, reason):
    path = store()
    path.write_bytes(content)
    with pytest.warns(UserWarning, match=f"ignores its tuning table.*{reason}"):
        assert planner.favourite(REQUEST).config != ODD
    store()
    assert planner.favourite(REQUEST).config == ODD
    assert [kept.read_bytes() for kept in path.parent.glob("*.unusable")] == [content]


def test_new_kernels_leave_the_old_table_alone(monkeypatch):
    old = store()
    before = old.read_bytes()
    monkeypatch.setattr(table, "KERNEL_VERSION", table.KERNEL_VERSION + 1)
    with pytest.warns(UserWarning, match="stale"):
        assert planner.favourite(REQUEST).config != ODD
    assert store() != old
    assert old.read_bytes() == before


def test_a_file_from_another_editor_reads_the_same(tmp_path):
    path = tmp_path / "copy.json"
    path.write_bytes(b"\xef\xbb\xbf" + VERSION_1.read_bytes().replace(b"\n", b"\r\n"))
    assert table.read(path) == table.read(VERSION_1)


def test_writers_at_once_lose_nothing():
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda i: table.add(table.Table(GPU, {f"call {i}": ODD})), range(24)))
    assert len(table.stored(GPU).entries) == 24


def test_a_gpus_name_cannot_leave_the_folder(tmp_path):
    assert table.add(table.Table("../../elsewhere", {})).parent == tmp_path / "tuning"
