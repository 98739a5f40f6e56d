import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

import packmul as pm
from packmul.cli import main
from tests.checkpoints.conftest import _no_network  # noqa: F401  (a fixture)
from tests.checkpoints.folders import settings_of
from tests.checkpoints.gguf_models import export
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
    assert status == 0, err
    assert out.splitlines() == [
        "Wrote out: int3, 0.1 MB, as compressed-tensors",
        "Opens in: packmul, transformers, vLLM",
    ]
    expected = pm.quantize_model(model, "int3", group_size=32, symmetric=False, skip="o_proj")
    assert_same_model(pm.load("out", "cpu"), expected)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "dense" / name).read_bytes()


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"name": name}))


def names_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def test_it_carries_over_all_but_the_weights(quantize, model, tmp_path):
    source = tmp_path / "dense"
    put(source, "LICENSE", "own.py", "1_Pooling/config.json", "2_Dense/model.safetensors")
    put(source, "voices.pt", "head.safetensors", "original/tokenizer.model", ".gitattributes")
    expected = names_in(source) | {"model.safetensors.index.json"}
    put(source, "pytorch_model.bin", "consolidated.safetensors", "original/consolidated.00.pth")
    put(source, "onnx/model.onnx", "checkpoint-20/optimizer.pt", ".git/HEAD")
    (source / "loop").symlink_to(source)
    for _ in range(2):
        assert quantize("dense", "dense/out", "--force")[0] == 0
        assert names_in(source / "out") == expected
    # The index keeps vLLM from reading head.safetensors as part of the model.
    index = json.loads((source / "out/model.safetensors.index.json").read_text())
    assert {*index["weight_map"].values()} == {"model.safetensors"}
    assert_same_model(pm.load("dense/out", "cpu"), pm.quantize_model(model, "int4"))


@pytest.mark.parametrize("has_code", [False, True])
def test_copies_of_the_model_in_subfolders_lose_their_weights(quantize, model, tmp_path, has_code):
    source = tmp_path / "dense"
    assert quantize("dense", "dense/int4")[0] == 0
    for name in ("user", "runs/[1]", "query/encoder"):  # the first is a word of the tokenizer
        model.float().save_pretrained(source / name)
    tiny.build(num_hidden_layers=1).save_pretrained(source / "speech_tokenizer")
    (source / "modules.json").write_text(json.dumps([{"path": "query"}]))
    put(source, "user/notes.txt", "broken/model.safetensors", *["own.py"] * has_code)
    (source / "broken/config.json").write_text("{")
    copies = {f"{name}/model.safetensors" for name in ("int4", "user", "runs/[1]")}
    assert quantize("dense", "out")[0] == 0
    assert names_in(source) - names_in(tmp_path / "out") == (set() if has_code else copies)


def test_a_model_from_the_hub_brings_its_files(quantize, tmp_path, monkeypatch):
    repository, commit = tmp_path / "cache/models--some--model", "a" * 40
    shutil.copytree("dense", snapshot := repository / "snapshots" / commit)
    put(repository, "refs/main")
    (repository / "refs/main").write_text(commit)
    put(snapshot, "additional_chat_templates/tools.jinja")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    status, _, err = quantize("some/model", "out")
    assert status == 0, err
    assert names_in(tmp_path / "out") == names_in(snapshot)


def test_force_leaves_nothing_of_the_old_model_and_all_else(quantize, tmp_path):
    out = tmp_path / "out"
    put(out, "notes.txt", "tokenizer_notes.txt", "data/train.json")
    expected = names_in(out) | names_in(tmp_path / "dense")
    put(out, "tokenizer.model", "additional_chat_templates/tools.jinja", "adapter_config.json")
    put(out, "consolidated.safetensors", "params.json", "video_preprocessor_config.json")
    put(out, "model-00001-of-00002.safetensors", "pytorch_model.bin", "quantize_config.json")
    assert quantize("dense", "out", "--force")[0] == 0
    assert names_in(out) == expected


def test_a_gguf_file_brings_its_tokenizer_but_not_its_neighbours(quantize, tmp_path):
    words = {"model": "gpt2", "tokens": ["a", "b", "ab", "ba", *tiny.WORDS[4:]]}
    words["merges"] = ["a b", "b a"]
    fields = {f"tokenizer.ggml.{key}": value for key, value in words.items()}
    export(tiny.build("qwen2", torch.float32, num_key_value_heads=1), tmp_path / "a.gguf", fields)
    put(tmp_path, "letter.txt")
    status, _, err = quantize("a.gguf", "out", "--format", "int4")
    assert status == 0, err
    assert AutoTokenizer.from_pretrained("out").encode("abb") == [2, 1]
    assert not (tmp_path / "out/letter.txt").exists()


def test_the_folder_keeps_the_activations(quantize, model):
    status, out, err = quantize("dense", "out", "--activations", "fp8", "--activation-scale", ".01")
    assert status == 0, err
    assert out.startswith("Wrote out: int4, fp8 activations with a static scale, 0.1 MB")
    expected = pm.quantize_model(model, "int4", activations="fp8", activation_scale=0.01)
    assert_same_model(pm.load("out", "cpu"), expected)


@pytest.mark.parametrize(
    ("options", "scales", "engines"),
    [
        ("int8 --activations int8", "channel", "transformers, vLLM"),
        ("int8 --activations int8 --group-size 32", "group", "transformers, vLLM"),
        ("fp8 --activations fp8", "channel", "transformers, vLLM"),
        ("fp8 --activations fp8 --activation-scale group", "block", "transformers, vLLM"),
        ("fp8 --group-size 32", "group", "transformers"),
        ("int1 --group-size 32", "group", "transformers"),
        ("int4 --group-size 32 --activations fp8", "group", "transformers"),
        ("int4 --skip v_proj", "group", "transformers"),
        ("nf4", None, "transformers after `import packmul`, vLLM where packmul is installed"),
    ],
)
def test_it_says_which_engines_open_the_result(quantize, tmp_path, options, scales, engines):
    tiny.build(hidden_size=128, intermediate_size=256, num_hidden_layers=1).save_pretrained("wide")
    status, out, err = quantize("wide", "out", "--format", *options.split())
    assert (status, out.splitlines()[1:]) == (0, [f"Opens in: packmul, {engines}"]), err
    groups = settings_of(tmp_path / "out").get("config_groups", {}).values()
    assert [group["weights"]["strategy"] for group in groups] == ([scales] if scales else [])


def save_with_tower(family, text, tower, inner=64, **settings):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 32}
    sizes["num_attention_heads"] = 2
    config = getattr(transformers, f"{family}Config")(
        text_config=sizes | {"model_type": text, "vocab_size": 64, "num_key_value_heads": 1},
        vision_config=sizes
        | {"model_type": tower, "image_size": 64, "patch_size": 4}
        | {"intermediate_size": inner},
        **settings,
    )
    getattr(transformers, f"{family}ForConditionalGeneration")(config).save_pretrained("seeing")


def layers_in(folder):
    return {name.rpartition(".")[0] for name in load_file(f"{folder}/model.safetensors")}


def test_a_tower_keeps_the_names_that_it_was_published_with(quantize):
    save_with_tower("Gemma3", "gemma3_text", "siglip_vision_model")
    tensors = load_file(file := "seeing/model.safetensors")
    prefix = re.compile(r"vision_tower\.(vision_model\.)?")
    save_file({prefix.sub("vision_tower.vision_model.", k): v for k, v in tensors.items()}, file)
    assert quantize("seeing", "out")[0] == 0
    assert layers_in("out") == layers_in("seeing")
    assert_same_model(pm.load("out", "cpu"), pm.load("seeing", "cpu", format="int4"))

    settings = {"quantization_config": pm.PackmulConfig("int4")}
    model = transformers.AutoModelForImageTextToText.from_pretrained("seeing", **settings)
    model.dequantize().save_pretrained("dense again")
    assert layers_in("dense again") == layers_in("seeing")


@pytest.mark.parametrize("rules", [[], ["multi_modal_projector=int8", "*=int4"]])
def test_what_vllm_builds_dense_stays_dense_unless_a_rule_names_it(quantize, rules):
    save_with_tower("Mistral3", "mistral", "pixtral")
    _, out, _ = quantize("seeing", "out", *(f"--format={rule}" for rule in rules))
    assert (", vLLM" in out) == (not rules)
    model = pm.load("out", "cpu").model
    assert isinstance(model.multi_modal_projector.linear_1, pm.Linear) == bool(rules)
    assert isinstance(model.language_model.layers[0].mlp.down_proj, pm.Linear)


def dense_layers_in(folder):
    layers = pm.load(folder, "cpu").named_modules()
    return {name for name, layer in layers if type(layer) is torch.nn.Linear} - {"lm_head"}


@pytest.mark.parametrize("inner", [64, 80])
def test_siglips_mlps_stay_dense_at_the_sizes_at_which_vllm_builds_them_so(quantize, inner):
    save_with_tower("PaliGemma", "gemma", "siglip_vision_model", inner, projection_dim=64)
    _, out, _ = quantize("seeing", "out", "--format", "fp8", "--activations", "fp8")
    assert ", vLLM\nLeft dense for vLLM: " in out
    dense = {name.rpartition(".")[2] for name in dense_layers_in("out")}
    assert dense == ({"linear"} if inner == 64 else {"linear", "fc1", "fc2"})


def test_the_config_also_has_vllms_names_for_a_head_and_a_tower(quantize):
    sizes = {"hidden_size": 64, "intermediate_size": 64}
    text = {"num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 64}
    config = transformers.Glm4vConfig(
        text_config=sizes | text,
        vision_config=sizes | {"depth": 1, "num_heads": 2, "out_hidden_size": 64},
    )
    transformers.Glm4vForConditionalGeneration(config).save_pretrained("seeing")
    assert quantize("seeing", "out", "--head", "int8", "--skip", "visual")[0] == 0
    settings = settings_of(Path("out"))
    targets = {g["weights"]["num_bits"]: g["targets"] for g in settings["config_groups"].values()}
    assert targets == {4: ["Linear"], 8: ["lm_head", "language_model.lm_head"]}
    assert "model.visual.blocks.0.attn.qkv_proj" in settings["ignore"]


BLOCKS = "--format fp8 --activations fp8 --activation-scale group"


@pytest.mark.parametrize(
    ("sizes", "options", "dense", "opens"),
    [
        ({"intermediate_size": 40}, "", "down", True),
        ({"intermediate_size": 48}, "--format nvfp4", "", True),
        ({"intermediate_size": 16}, BLOCKS, "gate up down", True),
        ({"intermediate_size": 48}, "--group-size 128", "", False),
        ({"intermediate_size": 48}, "--format down_proj=int8,int4", "", False),
        ({"intermediate_size": 400}, "", "", False),  # too much of the model
        ({"intermediate_size": 128, "num_key_value_heads": 1}, BLOCKS, "", False),  # 64 rows of k
    ],
    ids=str,
)
def test_a_few_layers_whose_sizes_vllm_refuses_stay_dense(quantize, sizes, options, dense, opens):
    tiny.build(hidden_size=128, num_hidden_layers=1, **sizes).save_pretrained("odd")
    status, out, err = quantize("odd", "out", *options.split())
    assert (status, ", vLLM\n" in out) == (0, opens), err
    assert dense_layers_in("out") == {f"model.layers.0.mlp.{own}_proj" for own in dense.split()}


@pytest.mark.parametrize(
    ("family", "options", "method", "opens"),
    [
        ("Llama4", "", "compressed-tensors", True),
        ("Llama4", "--zeros", "packmul", False),  # vLLM would leave the zeros of q and k in place
        ("Llama4", BLOCKS, "compressed-tensors", False),
        ("Llama4", "--format nf4 --skip [qkv]_proj", "packmul", True),
        ("Bloom", "", "compressed-tensors", False),
        ("HrmText", "", "compressed-tensors", False),
        ("OPT", "--head int8", "compressed-tensors", False),
    ],
)
def test_vllm_is_not_named_where_its_loader_fails(quantize, family, options, method, opens):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_key_value_heads": 4}
    sizes |= {"num_local_experts": 2, "ffn_dim": 128, "tie_word_embeddings": False}
    tiny.family(family, **sizes).save_pretrained("turned")
    status, out, err = quantize("turned", "out", *options.split())
    assert (status, ", vLLM" in out) == (0, opens), err
    assert settings_of(Path("out"))["quant_method"] == method


@pytest.mark.parametrize("format", ["int4", "nf4"])
@pytest.mark.parametrize(("family", "part"), [("Mellum", "mtp"), ("Glm4Moe", "model.layers.46")])
def test_the_layers_for_multi_token_prediction_come_along(quantize, family, part, format):
    tiny.family(family, num_local_experts=2, num_experts=2, num_experts_per_tok=2).save_pretrained(
        "drafting"
    )
    tensors = load_file(file := "drafting/model.safetensors")
    extra = {
        name.replace("model.layers.0", part): -t for name, t in tensors.items() if "rs.0" in name
    }
    save_file(tensors | extra, file)
    assert quantize("drafting", "out", "--format", format)[0] == 0
    written = load_file("out/model.safetensors")
    assert all(written[name].equal(tensor) for name, tensor in extra.items())
    assert_same_model(pm.load("out", "cpu"), pm.load("drafting", "cpu", format=format))
    if format == "int4":
        pattern = settings_of(Path("out"))["ignore"][-1].removeprefix("re:")
        assert {name for name in written if re.match(pattern, name)} == extra.keys()


def test_it_overwrites_only_by_force(quantize, model):
    assert quantize("dense", "out")[0] == 0
    status, _, err = quantize("dense", "out", "--format", "nf4")
    assert (status, err) == (1, "error: out is not empty; --force replaces the checkpoint in it\n")
    assert "in packmul's own format" in quantize("dense", "out", "--format", "nf4", "--force")[1]
    assert_same_model(pm.load("out", "cpu"), pm.quantize_model(model, "nf4"))
    assert "out is already quantized" in quantize("out", "again")[2]
    assert "Wrote again: int8" in quantize("out", "again", "--format", "int8")[1]


def test_a_head_alone_keeps_the_other_layers_of_a_quantized_model(quantize, model):
    assert quantize("dense", "out", "--format", "int3")[0] == 0
    status, out, err = quantize("out", "headed", "--head", "int8")
    assert status == 0, err
    assert out.startswith("Wrote headed: as stored, int8 head, ")
    assert_same_model(pm.load("headed", "cpu"), pm.quantize_model(model, "int3", head="int8"))
    assert "format is None, but group_size" in quantize("out", "b", "--head", "int8", "--zeros")[2]


def test_it_says_which_engines_take_the_folders_adapter(quantize, model):
    peft = pytest.importorskip("peft")
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained("dense")
    assert quantize("dense", "out", "--group-size", "32")[1].splitlines()[1] == (
        "Opens in: packmul, transformers after `pm.patch_transformers()`, "
        "vLLM (which ignores the adapter)"
    )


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


def test_weights_that_the_source_links_to_are_not_replaced(quantize, model, tmp_path):
    (tmp_path / "links").mkdir()
    for path in (tmp_path / "dense").iterdir():
        (tmp_path / "links" / path.name).symlink_to(path)
    status, _, error = quantize("links", "dense", "--force")
    assert status == 1
    assert "would be lost" in error
    assert tiny.logits(pm.load("dense", "cpu")).equal(tiny.logits(model))


@pytest.mark.parametrize(
    ("rules", "engines"),
    [
        ("down_proj=int8,int4", "packmul, transformers, vLLM"),
        ("v_proj=int8,int4", "packmul, transformers"),
        ("v_proj=nf4,int4", "packmul, transformers after `import packmul`"),
    ],
)
def test_rules_mix_formats(quantize, model, rules, engines):
    first, _ = rules.split(",")
    status, out, err = quantize("dense", "out", "--format", first, "--format", "*=int4")
    assert status == 0, err
    assert out.startswith(f"Wrote out: {rules}, ")
    assert f"Opens in: {engines}" in out.splitlines()
    pattern, format = first.split("=")
    expected = pm.quantize_model(model, {pattern: format, "*": "int4"})
    assert_same_model(pm.load("out", "cpu"), expected)


@pytest.mark.parametrize(
    "rules", ["=int8", "down_proj=", "down_proj=int8,", "int4,int8", "a=dense"]
)
def test_malformed_rules_are_refused(quantize, rules):
    status, _, err = quantize("dense", "out", "--format", rules)
    assert status == 1
    assert err.startswith(f"error: --format is {rules!r}")


def test_it_says_what_plain_int4_costs(quantize):
    assert "`packmul eval` measures it" in quantize("dense", "a")[2]
    assert "packmul eval" not in quantize("dense", "b", "--format", "int8")[2]


def test_it_calibrates_on_a_file_and_measures_static_scales(quantize, tmp_path):
    (text := tmp_path / "text").write_text(" ".join(tiny.WORDS * 2))
    options = ["--format", "nvfp4", "--activations", "nvfp4", "--calibration", "text"]
    status, out, err = quantize("dense", "out", *options)
    assert status == 0, err
    assert "nvfp4, calibrated" in out
    assert out.endswith("as compressed-tensors\nOpens in: packmul, transformers, vLLM\n")
    expected = pm.load("dense", "cpu", format="nvfp4", activations="nvfp4", calibration=text)
    assert_same_model(pm.load("out", "cpu"), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--calibration none", "--calibration is 'none', which cannot be read: No such file"),
        ("--calibration short", "--calibration short is too short: it has 2 tokens, and needs 64"),
        ("--activations fp8 --activation-scale static", "which needs --calibration to measure"),
    ],
)
def test_bad_calibration_is_refused(quantize, tmp_path, options, message):
    (tmp_path / "short").write_text("w1 w2")
    status, _, err = quantize("dense", "out", *options.split())
    assert status == 1
    assert message in err
    assert not (tmp_path / "out").exists()


def test_experts_in_static_fp8_get_the_scales_that_vllm_takes(quantize):
    tiny.build("mixtral", num_hidden_layers=1).save_pretrained("mixture")
    options = ["--format", "fp8", "--activations", "fp8", "--activation-scale", "0.25"]
    assert quantize("mixture", "out", *options)[1].endswith(", vLLM\n")
