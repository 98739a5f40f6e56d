"""Files that the producers wrote themselves."""

import json
import re
import warnings
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import packmul as pm
from tests import reference
from tests.checkpoints import folders
from tests.checkpoints.samples import (
    DOWN,
    EXPECTED,
    MODELS,
    NAMES,
    assert_as_its_producer_decodes,
    assert_whole_as_its_producer_decodes,
    sample,
    whole,
)
from tests.models import tiny
from tests.models.test_load import assert_same_model

pytestmark = folders.ignore_activations

SAFETENSORS = [name for name in NAMES if not name.startswith("gguf")]
ACTIVATIONS = {
    "auto-round-mxfp4": "mxfp4 activations with a scale for each 32 (a power of two, by floor)",
    "ct-fp8-block": "fp8 activations with a scale for each 128",
    "ct-fp8-dynamic": "fp8 activations with a scale for each token",
    "ct-w8a8-int": "int8 activations with a scale for each token",
    "modelopt-nvfp4": "nvfp4 activations with a scale for each 16 under a static scale",
}
SAMPLES_AND_WHOLE_MODELS = pytest.mark.parametrize(
    ("name", "find", "assert_exact"),
    [pytest.param(name, sample, assert_as_its_producer_decodes, id=name) for name in NAMES]
    + [
        pytest.param(name, whole, assert_whole_as_its_producer_decodes, id=f"whole-{name}")
        for name in MODELS
    ],
)


@SAMPLES_AND_WHOLE_MODELS
def test_weights_are_exactly_the_producers(name, find, assert_exact):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        weights = pm.load_weights(find(name))
    assert_exact(weights, name)
    assert not caught
    kinds = {str(w._layout.scheme.activations) for w in weights.values() if type(w) is pm.Weight}
    assert kinds == {ACTIVATIONS.get(name, "None")}


def test_the_samples_are_cut_from_the_whole_models(tmp_path):
    pytest.importorskip("gguf")
    from tests.checkpoints.cut import cut

    for name in MODELS:
        assert cut(whole(name), tmp_path / name) == EXPECTED[name]
        made, held = (
            {path.name: path.read_bytes() for path in folder.iterdir()}
            for folder in (tmp_path / name, sample(name))
        )
        assert made == held, name


@pytest.mark.parametrize("name", MODELS)
def test_a_whole_model_computes_as_its_dequantized_self(name):
    model = pm.load(whole(name), "cpu", dtype=torch.float32, activations=None)
    weights = dict(tiny.unfused(model).named_parameters(remove_duplicate=False))
    assert_whole_as_its_producer_decodes(weights, name)
    twin = transformers.LlamaForCausalLM(model.config).float().eval()
    twin.load_state_dict(
        {
            k: w.dequantize(torch.float32) if isinstance(w, pm.Weight) else w
            for k, w in weights.items()
        }
    )
    torch.testing.assert_close(tiny.logits(model), tiny.logits(twin), rtol=0, atol=1e-4)


@SAMPLES_AND_WHOLE_MODELS
def test_weights_run_on_the_gpu(cuda, name, find, assert_exact):
    weights = pm.load_weights(find(name), cuda, activations=None)
    assert_exact(weights, name)
    for key, w in weights.items():
        if isinstance(w, pm.Weight) and key.startswith("model.layers.0."):
            x = reference.normal(5, w.shape[1], dtype=torch.bfloat16)
            reference.assert_close(pm.linear(x.to(cuda), w), x, w.dequantize(torch.float64).cpu())


@pytest.mark.parametrize("name", SAFETENSORS)
def test_a_model_computes_with_them_and_saves_them_without_loss(name, tmp_path):
    n, k = EXPECTED[name][f"{DOWN}.weight"]["shape"]
    sizes = {"hidden_size": n, "intermediate_size": k, "num_attention_heads": 4}
    dense = tiny.build(dtype=torch.float32, num_hidden_layers=1, **sizes)
    folder = folders.copy(name, tmp_path)
    settings, weights = folders.settings_of(folder), pm.load_weights(folder)
    rest = {key: value for key, value in dense.state_dict().items() if key not in weights}
    folders.edit_tensors(folder, rest)
    dense.config.save_pretrained(folder)
    folders.edit_config(folder, quantization_config=settings)

    model = pm.load(folder, "cpu", activations=None)
    assert isinstance(model.get_submodule(DOWN), pm.Linear)
    assert_as_its_producer_decodes(dict(tiny.unfused(model).named_parameters()), name)
    twin = transformers.LlamaForCausalLM(dense.config).eval()
    twin.load_state_dict(rest | {key: w.dequantize(torch.float32) for key, w in weights.items()})
    torch.testing.assert_close(tiny.logits(model), tiny.logits(twin), rtol=0, atol=1e-4)

    pm.save(model, tmp_path / "saved")
    assert_as_its_producer_decodes(pm.load_weights(tmp_path / "saved"), name)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("gptq-3bit", "int3, groups of 128, float16 scales, symmetric"),
        ("awq-gemm-4bit", "int4, groups of 128, float16 scales, zero points"),
        ("bnb-nf4", "nf4, groups of 64, float32 scales"),
        ("ct-mxfp4a16", "mxfp4, groups of 32, float8_e8m0fnu scales"),
    ],
)
def test_scales_stay_as_stored_and_default_zeros_are_dropped(name, text):
    assert text in repr(pm.load_weights(sample(name))[f"{DOWN}.weight"])


@pytest.mark.parametrize(
    ("architecture", "name"),
    [
        ("mixtral", "awq-gemm-4bit"),
        ("mixtral", "bnb-nf4-dq"),
        ("mixtral", "ct-w8a8-int"),
        ("mixtral", "gptq-4bit-actorder"),
        ("qwen3_moe", "ct-fp8-block"),
        ("qwen3_moe", "ct-nvfp4a16"),
        ("qwen3_moe", "ct-w4a16-asym"),
        ("qwen3_moe", "gptq-4bit-asym-v1"),
        ("qwen3_moe", "modelopt-nvfp4"),
    ],
)
def test_their_layers_serve_as_experts(architecture, name, tmp_path):
    """The MLPs of the producer's two layers become the two experts of one."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_local_experts": 2}
    sizes |= {"num_hidden_layers": 1, "moe_intermediate_size": 512}
    tiny.build(architecture, torch.float32, **sizes).save_pretrained(tmp_path)
    block, roles = "mlp", {role: role for role in ("gate_proj", "up_proj", "down_proj")}
    if architecture == "mixtral":
        block, roles = "block_sparse_moe", dict(zip(roles, ["w1", "w3", "w2"], strict=True))
    changes = {key: None for key in load_file(tmp_path / "model.safetensors") if "experts" in key}
    for key, tensor in load_file(whole(name) / "model.safetensors").items():
        if match := re.fullmatch(r"model\.layers\.(\d)\.mlp\.(\w+)\.(.*)", key):
            expert, role, part = match.groups()
            changes[f"model.layers.0.{block}.experts.{expert}.{roles[role]}.{part}"] = tensor
    folders.edit_tensors(tmp_path, changes)
    folders.edit_config(tmp_path, quantization_config=folders.settings_of(whole(name)))

    model = pm.load(tmp_path, "cpu")
    pm.save(model, tmp_path / "saved")
    assert_same_model(pm.load(tmp_path / "saved", "cpu"), model)
    experts, weights = model.model.layers[0].mlp.experts, pm.load_weights(tmp_path)
    gate_up, down = experts.gate_up.dequantize(), experts.down.dequantize()
    for role, found in zip(roles.values(), [gate_up[:, 0::2], gate_up[:, 1::2], down], strict=True):
        keys = [f"model.layers.0.{block}.experts.{e}.{role}.weight" for e in range(2)]
        assert found.equal(torch.stack([weights[key].dequantize() for key in keys]))
    assert str(experts.down._layout.scheme.activations) == ACTIVATIONS.get(name, "None")


def shout(value, keep_keys=False):
    """Upper case and unknown keys throughout. Names of modules are not the config's to respell."""
    if not isinstance(value, dict):
        return value.upper() if isinstance(value, str) else value
    loud = {k if keep_keys else k.upper(): shout(v, k == "dynamic") for k, v in value.items()}
    return loud if keep_keys or not loud or "GROUP_0" in loud else loud | {"Comment": "mine"}


@pytest.mark.parametrize("name", SAFETENSORS)
def test_a_config_as_people_save_it_reads_as_the_clean_one(name, tmp_path):
    folder = folders.copy(name, tmp_path)
    for path in folder.glob("*.json"):
        text = json.dumps(shout(json.loads(path.read_text())), indent=2)
        path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert_as_its_producer_decodes(pm.load_weights(folder), name)


@pytest.mark.parametrize("name", ["gptq-3bit", "modelopt-nvfp4", "awq-gemm-4bit"])
def test_settings_may_be_in_the_producers_own_file_alone(name, tmp_path):
    folder = folders.copy(name, tmp_path)
    folders.edit_config(folder, quantization_config=None)
    if name.startswith("awq"):
        old = {"zero_point": True, "q_group_size": 128, "w_bit": 4, "version": "GEMM"}
        (folder / "quant_config.json").write_text(json.dumps(old))
    assert_as_its_producer_decodes(pm.load_weights(folder), name)


def test_gptqs_own_file_outranks_config_json(tmp_path):
    folder = folders.copy("gptq-3bit", tmp_path)
    folders.edit_config(folder, quantization_config={"quant_method": "gptq", "bits": 8})
    assert_as_its_producer_decodes(pm.load_weights(folder), "gptq-3bit")


def test_a_weight_may_span_shards_and_other_files_are_not_read(tmp_path):
    folder = folders.copy("gptq-4bit-asym-v1", tmp_path)
    tensors = load_file(folder / "model.safetensors")
    files = {name: f"part{index % 3}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({k: v for k, v in tensors.items() if files[k] == file}, folder / file)
    (folder / "model.safetensors").unlink()
    (folder / "stray.safetensors").write_bytes(b"not a checkpoint")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert_as_its_producer_decodes(pm.load_weights(folder), "gptq-4bit-asym-v1")


@pytest.mark.parametrize("file", ["ct-w8a16/model.safetensors", "gguf-k-quants/model.gguf"])
def test_the_source_may_be_a_file(file):
    name, _, leaf = file.partition("/")
    assert_as_its_producer_decodes(pm.load_weights(sample(name) / leaf), name)


@pytest.mark.parametrize("source", ["someone/gptq-3bit", "someone/gguf-k-quants/model.gguf"])
def test_the_source_may_be_on_the_hub(source):
    folder = sample(source.split("/")[1])

    def cached_file(repository, name, **_):
        path = folder / name
        return str(path) if path.exists() else None

    with mock.patch("transformers.utils.hub.cached_file", cached_file):
        assert_as_its_producer_decodes(pm.load_weights(source), source.split("/")[1])
