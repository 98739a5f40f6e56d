import re
import sys

import pytest

import packmul as pm
from packmul.cli import main
from tests.models import tiny
from tests.models.test_load import assert_same_model


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dense = tiny.build()
    dense.save_pretrained("dense")
    tiny.save_tokenizer(tmp_path / "dense", chat_template="{{ messages[0].content }}")
    return dense


@pytest.fixture
def quantize(model, monkeypatch, capsys):
    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["packmul", "quantize", *arguments, "--device", "cpu"])
        monkeypatch.delenv("PACKMUL_TRACEBACK", raising=False)
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return call


def test_it_saves_the_quantized_model_with_its_tokenizer(quantize, model, tmp_path):
    options = ["--format", "int3", "--group-size", "32", "--zeros", "--skip", "o_proj"]
    status, out, err = quantize("dense", "out", *options)
    assert (status, out) == (0, "Wrote out: int3, 0.1 MB, as compressed-tensors\n"), err
    expected = pm.quantize_model(model, "int3", group_size=32, symmetric=False, skip="o_proj")
    assert_same_model(pm.load("out", "cpu"), expected)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "dense" / name).read_bytes()


def test_the_folder_keeps_the_activations(quantize, model):
    status, out, err = quantize("dense", "out", "--activations", "fp8", "--activation-scale", ".01")
    assert status == 0, err
    assert out.startswith("Wrote out: int4, fp8 activations with a static scale, 0.1 MB")
    expected = pm.quantize_model(model, "int4", activations="fp8", activation_scale=0.01)
    assert_same_model(pm.load("out", "cpu"), expected)


def test_it_overwrites_only_by_force(quantize, model):
    assert quantize("dense", "out")[0] == 0
    status, _, err = quantize("dense", "out", "--format", "nf4")
    assert (status, err) == (1, "error: out is not empty; --force replaces the checkpoint in it\n")
    assert "in packmul's own format" in quantize("dense", "out", "--format", "nf4", "--force")[1]
    assert_same_model(pm.load("out", "cpu"), pm.quantize_model(model, "nf4"))
    assert "out is already quantized" in quantize("out", "again")[2]
    assert "Wrote again: int8" in quantize("out", "again", "--format", "int8")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["dense", "out", "--format", "int9"], "--format is 'int9'; it must be one of int1"),
        (["dense", "out", "--format", "fp8", "--zeros"], ".*fp8"),
        (["dense", "./dense/", "--force"], "OUT is the folder of dense"),
        (["./absent", "out"], "'./absent' is neither a folder nor a hub id"),
    ],
)
def test_bad_arguments_give_one_line_and_write_nothing(quantize, tmp_path, arguments, message):
    before = sorted(tmp_path.rglob("*"))
    status, out, err = quantize(*arguments)
    assert (status, out) == (1, "")
    assert re.fullmatch(f"error: {message}.*\n", err)
    assert sorted(tmp_path.rglob("*")) == before
