"""Every refusal names the file and the cause."""

import json

import pytest
import torch

import packmul as pm
from packmul.checkpoints import settings, source
from tests.checkpoints import folders
from tests.checkpoints.samples import DOWN

pytestmark = folders.ignore_activations

GPTQ, ORDERED, PACKED = "gptq-3bit", "gptq-4bit-actorder", "ct-w4a16-asym"


def first(value):
    def change(tensor):
        tensor.view(-1)[0] = value
        return tensor

    return change


def first_byte(value):
    return lambda tensor: first(value)(tensor.view(torch.uint8)).view(tensor.dtype)


def group(targets=("Linear",), **weights):
    arguments = {"num_bits": 4, "group_size": 128, "symmetric": False} | weights
    return {"config_groups": {"g": {"targets": list(targets), "weights": arguments}}}


@pytest.mark.parametrize(
    ("name", "part", "change", "message"),
    [
        (GPTQ, "scales", None, f"lacks the tensor {DOWN}.scales"),
        (GPTQ, "qweight", None, "is part of a quantized weight, but another of its tensors is"),
        (GPTQ, "scales", lambda t: t[:3], r"shape \[3, 64\], but the config calls for \[4, 64\]"),
        (GPTQ, "scales", first(torch.nan), r"scales\[0, 0\] is nan"),
        (GPTQ, "qweight", torch.Tensor.float, "is float32; it must be int32"),
        (GPTQ, "qweight", torch.flatten, "it must have 2 dimensions"),
        (ORDERED, "g_idx", None, f"lacks the tensor {DOWN}.g_idx"),
        (ORDERED, "g_idx", first(4), "g_idx holds 4; it must be from 0 to 3"),
        (ORDERED, "g_idx", first(-1), "g_idx holds -1"),
        (ORDERED, "g_idx", torch.zeros_like, "puts 512 columns in group 0; it must be 128"),
        (ORDERED, "g_idx", lambda t: t[:256], r"g_idx in .* has shape \[256\]"),
        ("awq-gemm-4bit", "qzeros", None, "lacks the tensor .*qzeros"),
        (PACKED, "weight_zero_point", None, "lacks the tensor .*weight_zero_point"),
        (PACKED, "weight_scale", None, "another of its tensors is missing"),
        (PACKED, "weight_shape", lambda t: t * 2**40, "weight_packed in .* has shape"),
        (PACKED, "weight_shape", torch.neg, "both must be positive"),
        ("ct-fp8-dynamic", "weight_scale", None, "stored as float8_e4m3fn, is part of a quantized"),
        ("ct-fp8-dynamic", "weight", first_byte(0x7F), "stands for NaN or Inf"),
        ("ct-mxfp4a16", "weight_scale", first(255), r"scales\[0, 0\] is nan"),
        ("ct-nvfp4a16", "weight_global_scale", first(0), "holds 0; it divides"),
        ("modelopt-nvfp4", "weight_scale_2", None, "lacks the tensor .*weight_scale_2"),
        ("modelopt-nvfp4", "pre_quant_scale", torch.ones(512), "pre_quant_scale, a scale for each"),
        ("bnb-nf4", "weight.absmax", lambda t: t[1:], "but its quant_state calls for"),
        ("bnb-nf4", "weight.quant_state.bitsandbytes__nf4", first(0xFF), "is not valid JSON"),
        ("bnb-nf4-dq", "weight.nested_absmax", None, "lacks the tensor .*nested_absmax"),
    ],
)
def test_a_bad_tensor(tmp_path, name, part, change, message):
    folder = folders.copy(name, tmp_path)
    folders.edit_tensors(folder, {f"{DOWN}.{part}": change})
    with pytest.raises(ValueError, match=message) as error:
        pm.load_weights(folder)
    assert str(folder / "model.safetensors") in str(error.value)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (
            GPTQ,
            {"quant_method": "hqq"},
            'quant_method is "hqq"; packmul implements auto-round, awq',
        ),
        (GPTQ, {"checkpoint_format": "marlin"}, '"marlin"; packmul implements gptq, gptq_v2'),
        (GPTQ, {"bits": 5}, "bits is 5; packmul implements 2, 3, 4, 8"),
        (GPTQ, {"bits": None}, "bits is missing"),
        (GPTQ, {"group_size": 24}, "group_size is 24; packmul implements multiples of 16"),
        (GPTQ, {"group_size": "128"}, "it must be a whole number"),
        (GPTQ, {"desc_act": "no", "sym": "no"}, "it must be true or false"),
        (GPTQ, {"dynamic": ["a"]}, "dynamic is .*; it must be a JSON object"),
        (GPTQ, {"dynamic": {"-:.*down": {}}}, "leaves .*down_proj unquantized"),
        (GPTQ, {"dynamic": {"+:(": {}}}, "the invalid pattern"),
        (GPTQ, {"dynamic": {"(a{99}b){99}": {}}}, "repeats too often"),
        (GPTQ, {"dynamic": {"a" * 5000: {}}}, "a pattern of 5,000 characters"),
        (GPTQ, {"dynamic": {f"a{i}": {} for i in range(4097)}}, "4,097 patterns; the limit is"),
        ("awq-gemm-4bit", {"version": "GEMV"}, '"GEMV"; packmul implements gemm'),
        ("bnb-nf4", {"load_in_8bit": True}, "does not describe it"),
        ("modelopt-nvfp4", {"quant_algo": "W4A8_AWQ"}, '"W4A8_AWQ"; packmul implements nvfp4'),
        (PACKED, {"transform_config": {"block_size": 32}}, "does not rotate activations"),
        (PACKED, {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config.format"),
        (PACKED, {"ignore": ["re:.*mlp"]}, "ignores .*down_proj, but it has a weight_scale"),
        (PACKED, {"ignore": "lm_head"}, "it must be a list of names"),
        (PACKED, group(targets=["re:down"]), "no config group .* targets .*down_proj"),
        (PACKED, group(strategy="attn_head"), "config_groups.g.weights.strategy is"),
        (PACKED, group() | {"format": "marlin-24"}, '"marlin-24"; packmul implements pack-'),
        (PACKED, {"quant_method": "fp8", "expert_dtype": "int4"}, 'expert_dtype is "int4"'),
        (PACKED, {"quant_method": "fp8", "weight_block_size": [128]}, "two positive whole numbers"),
        (PACKED, {"quant_method": "bitnet", "use_rms_norm": True}, "a norm inside the layer"),
        (PACKED, {"quant_method": "packmul", "version": 2}, "version is 2; packmul implements 1"),
    ],
)
def test_bad_settings(tmp_path, name, changes, message):
    folder = folders.copy(name, tmp_path)
    folders.edit_settings(folder, **changes)
    with pytest.raises(ValueError, match=message) as error:
        pm.load_weights(folder)
    assert str(folder / "config.json") in str(error.value)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        (GPTQ, {"bits": 4}),
        (GPTQ, {"group_size": 64}),
        (GPTQ, {"quant_method": "awq", "bits": 4, "checkpoint_format": None, "format": None}),
        ("awq-gemm-4bit", {"quant_method": "gptq"}),
        (PACKED, group(num_bits=8)),
        (PACKED, group(group_size=-1)),
    ],
)
def test_shapes_that_contradict_the_settings(tmp_path, name, changes):
    folder = folders.copy(name, tmp_path)
    folders.edit_settings(folder, **changes)
    with pytest.raises(ValueError, match=r"model\.safetensors has shape .*config.* calls for"):
        pm.load_weights(folder)


def test_a_pattern_that_backtracks_without_end_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr(settings, "MATCH_SECONDS", 0.01)
    folder = folders.copy(GPTQ, tmp_path)
    folders.edit_settings(folder, dynamic={r"(.|.|\w|\S)*\1\1\1": {}})
    with pytest.raises(ValueError, match=rf"takes more than 0\.01 s to match {DOWN}"):
        pm.load_weights(folder)


def test_an_oversized_config_is_not_read(tmp_path):
    with (tmp_path / "config.json").open("wb") as file:
        file.truncate(source.MAX_CONFIG_BYTES + 1)
    with pytest.raises(ValueError, match=r"config\.json has 16,777,217 bytes; the limit is"):
        pm.load_weights(tmp_path)


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        ("part.safetensors", r"part\.safetensors lacks absent, which .*index\.json puts there"),
        ("a/../../part.safetensors", "outside the folder"),
        ("..\\part.safetensors", "outside the folder"),
        ("{folder}/part.safetensors", "outside the folder"),
    ],
)
def test_a_bad_index(tmp_path, shard, message):
    folder = folders.copy(GPTQ, tmp_path)
    (folder / "model.safetensors").rename(folder / "part.safetensors")
    index = {"weight_map": {"absent": shard.format(folder=folder)}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ValueError, match=message):
        pm.load_weights(folder)


def test_a_pickle_is_not_opened(tmp_path):
    torch.save({"a.weight": torch.ones(2, 2)}, tmp_path / "pytorch_model.bin")
    with pytest.raises(OSError, match="packmul reads only safetensors and GGUF"):
        pm.load_weights(tmp_path / "pytorch_model.bin")
