import io
import os
import re
import subprocess
import sys

import pytest
import torch

import packmul as pm
from packmul.cli import main
from tests.checkpoints.gguf_models import export
from tests.models import tiny
from tests.parallel.launch import LOOPBACK

CHAT = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}assistant"


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Runs the command on the model in `tmp_path`. Returns its status, stdout and stderr."""

    def call(*options, typed="w1\n"):
        arguments = ["run", str(tmp_path), "--device", "cpu", "--max-new-tokens", "6", *options]
        monkeypatch.setattr(sys, "argv", ["packmul", *arguments])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(os.fsencode(typed)), "utf-8"))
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


def continuation(model, prompt, **options):
    ids = torch.tensor([[tiny.WORDS.index(word) for word in prompt.split()]])
    return [tiny.WORDS[i] for i in model.generate(ids, max_new_tokens=6, **options)[0, -6:]]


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


def test_it_samples_when_asked(run, tmp_path):
    model = save(tmp_path, "llama", CHAT, initializer_range=0.1, dtype=torch.float32)
    asked, prompt = ["--prompt", "w1", "--format", "dense", "--seed", "5"], "user w1 assistant"
    for flags, options in [
        (["--temperature", "2"], {"temperature": 2.0}),
        (["--top-p", "0.5"], {"top_p": 0.5}),
        (["--temperature", "0.7", "--top-p", "0.9"], {"temperature": 0.7, "top_p": 0.9}),
    ]:
        torch.manual_seed(5)
        wanted = continuation(model, prompt, do_sample=True, **options)
        assert run(*asked, *flags)[1].split() == wanted != continuation(model, prompt)
    assert run(*asked, "--temperature", "0")[1].split() == continuation(model, prompt)
    assert run("--temperature", "9")[1] != run("--temperature", "9")[1]


def test_the_system_message_outlives_the_oldest_exchanges(run, tmp_path):
    model = save(tmp_path, "llama", CHAT, initializer_range=0.3, dtype=torch.float32)
    out = run("--format", "dense", "--system", "w7 w8", typed=f"{'w1 ' * 48}\nw3\n")[1]
    assert out.splitlines()[1].split() == continuation(model, "<unk> w7 w8 user w3 assistant")


def test_it_packs_the_head_when_asked(run, tmp_path):
    model = save(tmp_path, initializer_range=0.3, tie_word_embeddings=True)
    _, out, err = run("--prompt", "w1", "--head", "int2")
    assert out.split() == continuation(pm.quantize_model(model, "int4", head="int2"), "w1")
    assert "(int4, int2 head, on cpu)" in err


def test_it_stops_at_the_end_of_the_answer(run, tmp_path):
    words = continuation(save(tmp_path, initializer_range=0.3), "w1 w2")
    save(tmp_path, initializer_range=0.3, eos_token_id=[0, tiny.WORDS.index(words[2])])
    out = run("--prompt", "w1 w2", "--format", "dense")[1]
    assert out.split() == words[: words.index(words[2]) + 1]


def test_without_a_prompt_it_chats(run, tmp_path):
    model = save(tmp_path, "llama", CHAT, initializer_range=0.3, dtype=torch.float32)
    status, out, err = run("--format", "dense", typed="w1 w2\n\nw3\n/clear\nw3\n/exit\nw4\n")
    assert status == 0, err
    first = continuation(model, "user w1 w2 assistant")
    second = continuation(model, f"user w1 w2 assistant {' '.join(first)} user w3 assistant")
    alone = continuation(model, "user w3 assistant")
    assert [line.split() for line in out.splitlines()] == [first, second, alone]
    assert err.count("(static cache)") == 3


def test_a_chat_outlives_the_context(run, tmp_path):
    model = save(tmp_path, "llama", CHAT, initializer_range=0.3, dtype=torch.float32)
    status, out, err = run("--format", "dense", typed=f"{'w1 ' * 48}\n{'w2 ' * 64}\nw3 w4\n")
    assert status == 0, err
    assert "error: the prompt's 66 tokens" in err
    assert "The oldest messages no longer fit" in err
    assert out.splitlines()[1].split() == continuation(model, "user w3 w4 assistant")


def test_a_bad_line_does_not_end_a_chat(run, tmp_path):
    refusal = "{{ raise_exception('no w9') if messages[-1].content == 'w9' }}"
    save(tmp_path, "llama", refusal + CHAT)
    status, out, err = run(typed="w1\ncaf\udce9\nw9\nw2\n")
    assert (status, len(out.splitlines())) == (0, 2)
    assert re.search("error: the prompt .* is not valid UTF-8\nerror: .* refuses: no w9", err)


def test_a_model_without_a_template_continues_each_line(run, tmp_path):
    model = save(tmp_path, initializer_range=0.3, dtype=torch.float32)
    out = run("--format", "dense", typed="w1\nw2\n")[1]
    assert out.split() == continuation(model, "w1") + continuation(model, "w2")


def test_other_families_are_not_compiled(run, tmp_path):
    save(tmp_path, "gpt2")
    assert "(transformers' generate)" in run()[2]
    assert "cannot compile a GPT2LMHeadModel" in run("--compile")[2]


def test_other_adapters_than_lora_run_but_are_not_compiled(run, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[])
    peft.get_peft_model(save(tmp_path), config).save_pretrained(tmp_path)
    assert "(transformers' generate)" in run()[2]
    assert "holds an adapter of type IA3" in run("--compile")[2]


def torchrun(ranks, folder, *options):
    """Chats for two turns."""
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    launcher += ["--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = ["-m", "packmul", "run", folder, "--max-new-tokens", "6", *options]
    done = subprocess.run(
        [sys.executable, *launcher, *command],
        input="w1 w2\nw3\n",
        env=os.environ | LOOPBACK,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout, done.stderr


def test_ranks_chat_as_one_process_does(run, tmp_path):
    heads = {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 96}
    save(tmp_path, "llama", CHAT, initializer_range=0.3, dtype=torch.float32, **heads)
    sampling = "--temperature", "0.8", "--seed", "3"
    out, err = torchrun(2, tmp_path, "--device", "cpu", "--format", "int4,up_proj=int8", *sampling)
    assert "warning: format holds 'up_proj' to no effect" in err
    assert "Loading weights" not in err  # as it is no terminal
    assert out == run(*sampling, typed="w1 w2\nw3\n")[1]
    assert err.count("on cpu, the first of 2 ranks") == 1


@pytest.mark.parametrize("options", [[], ["--fused-all-reduce"], ["--compile"]], ids=str)
def test_a_rank_chats_from_a_graph(run, tmp_path, cuda, options):
    save(tmp_path, "llama", CHAT, initializer_range=0.3, dtype=torch.float16)
    out, err = torchrun(1, tmp_path, *options)
    assert err.count("(CUDA graph)") == 2
    assert out.split() == run("--device", "cuda", typed="w1 w2\nw3\n")[1].split()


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
        (["--format", "int9"], "--format is 'int9'; it must be .*int4.*, dense, or rules"),
        (
            ["--group-size", "100"],
            "--group-size is '100'; it must be auto, row or a multiple of 16",
        ),
        (["--activations", "bf16"], "--activations is 'bf16'; it must be auto, none, fp8, int8, "),
        (["--activations", "fp8", "--format", "dense"], "--activations is 'fp8', which needs"),
        (["--activations", "fp8", "--activation-scale", "0"], "--activation-scale is '0'; it must"),
        (["--activation-scale", "group"], "--activation-scale is 'group', which needs --activ"),
        (["--fused-all-reduce"], "--fused-all-reduce needs ranks"),
        (["--prompt", " "], "--prompt is empty"),
        (["--temperature", "nan"], "--temperature is nan; it must be 0 or a positive number"),
        (["--top-p", "0"], "--top-p is 0.0; it must be above 0"),
        (["--seed", "-1"], "--seed is -1; it must be from 0"),
        (["--system", "w1"], "--system needs a chat template"),
        (["--head", "int9"], "--head is 'int9'; it must be one of int1"),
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


LETTERS = [chr(code) for code in range(ord("?"), ord("?") + len(tiny.WORDS) - 2)]
GGUF_TOKENIZER = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.tokens": [*LETTERS, "yz", "zy"],
    "tokenizer.ggml.merges": ["y z", "z y"],  # transformers 5.17 takes a single one for no list
    "tokenizer.ggml.token_type": [1] * len(tiny.WORDS),
}


def test_a_gguf_file_runs_with_the_tokenizer_inside_it(run, tmp_path):
    model = tiny.build("qwen2", torch.float32, num_key_value_heads=1, initializer_range=0.3)
    export(model, tmp_path / "a.gguf", GGUF_TOKENIZER)
    status, out, err = run("--prompt", "ab")
    assert status == 0, err
    ids = torch.tensor([[LETTERS.index("a"), LETTERS.index("b")]])
    answer = pm.load(tmp_path, "cpu").generate(ids, max_new_tokens=6, do_sample=False)[0, 2:]
    assert out.strip() == "".join(GGUF_TOKENIZER["tokenizer.ggml.tokens"][i] for i in answer)


def test_the_cost_of_a_lattice_type_is_told(run, tmp_path):
    model = tiny.build("qwen2", torch.float32, num_key_value_heads=1, intermediate_size=8192)
    zeros = torch.zeros(64, 8192 // 256 * 66, dtype=torch.uint8).numpy()
    lattices = {f"blk.{block}.ffn_down.weight": (zeros, "IQ2_XXS") for block in range(2)}
    export(model, tmp_path / "a.gguf", GGUF_TOKENIZER, lattices)
    status, _, err = run("--prompt", "ab")
    assert status == 0, err
    assert "IQ2_XXS weights take 0.3 MB in the file and 0.5 MB in memory (1.9 times" in err
