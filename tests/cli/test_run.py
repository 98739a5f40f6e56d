import re
import sys

import pytest
import torch

import packmul as pm
from packmul.cli import main
from tests.checkpoints.gguf_models import export
from tests.models import tiny

CHAT = "user {{ messages[0].content }}{% if add_generation_prompt %} assistant{% endif %}"


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Runs the command on the model in `tmp_path`. Returns its status, stdout and stderr."""

    def call(*options):
        arguments = ["run", str(tmp_path), "--device", "cpu", "--max-new-tokens", "6", *options]
        monkeypatch.setattr(sys, "argv", ["packmul", *arguments])
        monkeypatch.delenv("PACKMUL_TRACEBACK", raising=False)
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return call


def save(folder, architecture="llama", chat_template=None, **settings):
    model = tiny.build(architecture, **settings)
    model.save_pretrained(folder)
    tiny.save_tokenizer(folder, chat_template)
    return model


def continuation(model, prompt):
    ids = torch.tensor([[tiny.WORDS.index(word) for word in prompt.split()]])
    return [tiny.WORDS[i] for i in model.generate(ids, max_new_tokens=6, do_sample=False)[0, -6:]]


@pytest.mark.parametrize(
    ("architecture", "template", "prompt"),
    [
        ("llama", None, "w1 w2"),
        ("llama", CHAT, "user w1 w2 assistant"),
        ("t5", None, "w1 w2"),
        ("qwen3_moe", None, "w1 w2"),
    ],
)
def test_it_prints_the_quantized_models_greedy_answer(
    run, tmp_path, architecture, template, prompt
):
    model = save(tmp_path, architecture, template, initializer_range=0.3)
    status, out, err = run("--prompt", "w1 w2", "--group-size", "32")
    assert status == 0, err
    assert out.split() == continuation(pm.quantize_model(model, "int4", group_size=32), prompt)
    assert re.search(r"Speed:  6 tokens, first in [\d.]+ s, then [\d.]+ tokens/s", err)


@pytest.mark.parametrize(("format", "after"), [("dense", 1.4), ("int8", 0.7), ("int4", 0.4)])
def test_it_reports_memory_before_and_after(run, tmp_path, format, after):
    save(tmp_path, hidden_size=128, intermediate_size=704)
    status, _, err = run("--format", format, "--max-new-tokens", "1")
    assert status == 0, err
    assert f"Memory: 1.4 MB of weights before, {after} MB after ({format}, on cpu)" in err
    assert "tokens/s" not in err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--format", "int9"], "--format is 'int9'; it must be .*int4.* or dense"),
        (
            ["--group-size", "100"],
            "--group-size is '100'; it must be auto, row or a multiple of 16",
        ),
        (["--activations", "bf16"], "--activations is 'bf16'; it must be auto, none, fp8, int8, "),
        (["--activations", "fp8", "--format", "dense"], "--activations is 'fp8', which needs"),
        (["--activations", "fp8", "--activation-scale", "0"], "--activation-scale is '0'; it must"),
        (["--activation-scale", "group"], "--activation-scale is 'group', which needs --activ"),
        (["--prompt", " "], "--prompt is empty"),
        (["--device", "gpu"], "device is 'gpu'"),
        (["--prompt", "w1 " * 64], "the prompt's 64 tokens .* context of 64"),
    ],
)
def test_bad_options_give_one_line_before_any_weight_is_read(run, tmp_path, options, message):
    save(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    status, out, err = run(*options)
    assert (status, out) == (1, "")
    assert re.fullmatch(f"error: {message}.*\n", err)


def test_an_encoder_is_refused(run, tmp_path):
    save(tmp_path, "bert")
    status, _, err = run()
    assert status == 1
    assert "is a BertForMaskedLM, which does not generate text" in err


def test_a_missing_tokenizer_is_named(run, tmp_path):
    tiny.build().save_pretrained(tmp_path)
    status, _, err = run()
    assert status == 1
    assert f"the tokenizer of {tmp_path}" in err


def test_a_quantized_checkpoint_runs_as_it_is(run, tmp_path):
    model = pm.quantize_model(save(tmp_path, initializer_range=0.3), "int3")
    pm.save(model, tmp_path, overwrite=True)
    status, out, err = run("--prompt", "w1 w2")
    assert status == 0, err
    assert out.split() == continuation(model, "w1 w2")
    assert "(as stored, on cpu)" in err
    assert "so --format cannot be dense" in run("--format", "dense")[2]
    assert "so --group-size needs a --format" in run("--group-size", "32")[2]
    assert "(int8, on cpu)" in run("--format", "int8", "--prompt", "w1 w2")[2]


def test_it_says_which_activations_run(run, tmp_path):
    model = save(tmp_path)
    err = run("--activations", "int8", "--activation-scale", "group")[2]
    assert "(int4, int8 activations with a scale for each 128, on cpu)" in err
    pm.quantize_model(model, "int4", activations="fp8", skip="o_proj")
    pm.save(pm.quantize_model(model, "int4"), tmp_path, overwrite=True)
    assert "each token for 12 of 14 weights, 16-bit activations for 2 of 14 weights" in run()[2]
    assert "(as stored, on cpu)" in run("--activations", "none")[2]


def test_a_gguf_file_runs_with_the_tokenizer_inside_it(run, tmp_path):
    letters = [chr(code) for code in range(ord("?"), ord("?") + len(tiny.WORDS) - 1)]
    tokenizer = {"model": "gpt2", "tokens": [*letters, "yz"], "merges": ["y z"]}
    tokenizer["token_type"] = [1] * len(tiny.WORDS)
    model = tiny.build("qwen2", torch.float32, num_key_value_heads=1, initializer_range=0.3)
    export(model, tmp_path / "a.gguf", {f"tokenizer.ggml.{k}": v for k, v in tokenizer.items()})
    status, out, err = run("--prompt", "ab")
    assert status == 0, err
    ids = torch.tensor([[letters.index("a"), letters.index("b")]])
    answer = pm.load(tmp_path, "cpu").generate(ids, max_new_tokens=6, do_sample=False)[0, 2:]
    assert out.strip() == "".join(tokenizer["tokens"][i] for i in answer)
