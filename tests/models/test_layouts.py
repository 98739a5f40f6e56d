"""A checkpoint loads whatever layout its experts have, and whatever its producer called things."""

import pytest
import torch
from safetensors.torch import load_file

import packmul as pm
from packmul.checkpoints.spellings import spellings
from packmul.formats.bits import pack_bits
from packmul.weight.regrouping import widened
from tests.checkpoints import folders
from tests.checkpoints.folders import integers, normal
from tests.models import families
from tests.models.test_families import assert_close, logits

FP8 = {"quant_method": "fp8", "weight_block_size": [16, 16]}
# In each, one of the two matrices is square.
SIZES = {
    "qwen3_moe": {},
    "gpt_oss": {},
    "llama4_text": {"intermediate_size": 32},
    "gemma4_text": {"moe_intermediate_size": 64},
}


def in_fp8(matrix):
    """Returns codes and scales for blocks of 16 x 16, and rounds `matrix` to their product."""
    scales = 0.5 ** integers(3, len(matrix) // 16, matrix.shape[1] // 16, seed=len(matrix)).float()
    spread = torch.kron(scales, torch.ones(16, 16))
    codes = (matrix / spread).to(torch.float8_e4m3fn)
    matrix.copy_(codes.float() * spread)
    return {"weight": codes, "weight_scale_inv": scales}


def as_it_is(matrix):
    return {"weight": matrix}


def write(folder, family, layout, encode):
    """Returns the dense model, after storing its experts in that layout."""
    model, tensors = families.build(family, **SIZES[family]).requires_grad_(False), {}
    ((path, experts),) = [(n, m) for n, m in model.named_modules() if n.endswith(".experts")]
    is_turned, alternates = family in ("gpt_oss", "llama4_text"), family == "gpt_oss"
    for name, values in experts.named_parameters():
        own, is_bias = name.removesuffix("_bias"), name.endswith("_bias")
        values.copy_(0.1 * normal(*values.shape, seed=len(name)))
        each = values.mT if is_turned and not is_bias else values
        parts = {own: each}
        if layout == "apart" and own == "gate_up_proj":
            halves = (each[:, 0::2], each[:, 1::2]) if alternates else each.chunk(2, 1)
            parts = dict(zip(("gate_proj", "up_proj"), halves, strict=True))
        for part, matrices in parts.items():
            stored = [{"bias": m} if is_bias else encode(m) for m in matrices]
            if layout in ("apart", "together"):
                for e, expert in enumerate(stored):
                    tensors |= {f"{path}.{e}.{part}.{key}": t for key, t in expert.items()}
                continue
            for key in stored[0]:
                stack = torch.stack([s[key] for s in stored])
                suffix = "_bias" if is_bias else key.removeprefix("weight")
                turns = layout == "k by n" and not is_bias
                tensors[f"{path}.{part}{suffix}"] = stack.mT if turns else stack
    model.save_pretrained(folder)
    old = [name for name in load_file(folder / "model.safetensors") if ".experts." in name]
    copies = {name: tensor.clone() for name, tensor in tensors.items()}
    folders.edit_tensors(folder, dict.fromkeys(old) | copies)
    if encode is not as_it_is:
        folders.edit_config(folder, quantization_config=FP8)
    return model


def has_packed_experts(model):
    return any(isinstance(module, pm.MoE) for module in model.modules())


@pytest.mark.parametrize("layout", ["apart", "together", "n by k", "k by n"])
@pytest.mark.parametrize("family", SIZES)
def test_experts_load_from_any_layout(tmp_path, family, layout):
    dense = write(tmp_path / "fp8", family, layout, in_fp8)
    model = pm.load(tmp_path / "fp8", "cpu", activations=None)
    assert has_packed_experts(model)
    assert_close(logits(model), logits(dense))

    dense = write(tmp_path / "dense", family, layout, as_it_is)
    assert logits(pm.load(tmp_path / "dense", "cpu")).equal(logits(dense))
    model = pm.load(tmp_path / "dense", "cpu", format="int4")
    assert logits(model).equal(logits(pm.quantize_model(dense, "int4")))


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text"])
def test_a_layer_with_some_dense_experts_is_dequantized(tmp_path, family):
    encoders = iter([in_fp8, as_it_is] * 6)
    dense = write(tmp_path, family, "apart", lambda matrix: next(encoders)(matrix))
    with pytest.warns(UserWarning, match="both dense and quantized experts"):
        assert logits(pm.load(tmp_path, "cpu", activations=None)).equal(logits(dense))


@pytest.mark.parametrize(
    ("change", "message"),
    [("1.up_proj", r"lacks .*experts\.1\.up_proj\.weight"), ("4.up_proj", "no place in the model")],
)
def test_an_expert_too_few_or_too_many_is_named(tmp_path, change, message):
    write(tmp_path, "gemma4_text", "apart", as_it_is)
    value = None if change[0] == "1" else normal(64, 64)
    folders.edit_tensors(tmp_path, {f"model.layers.0.experts.{change}.weight": value})
    with pytest.raises(ValueError, match=message):
        pm.load(tmp_path, "cpu")


def test_modelopts_stacks_are_packed_along_their_rows(tmp_path):
    """For Llama 4 it quantizes `[E, N, K]`, and then transposes the bytes and their scales."""
    tensors, expected = {}, {}
    for own, (n, k) in {"gate_up_proj": (64, 48), "down_proj": (48, 32)}.items():
        codes, name = integers(16, 2, n, k, seed=n), f"mlp.experts.{own}"
        scales = (1 + integers(8, 2, n, k // 16).float()).to(torch.float8_e4m3fn)
        tensors[name] = torch.stack([pack_bits(each, 4) for each in codes]).mT
        tensors[f"{name}_weight_scale"] = scales.mT
        tensors[f"{name}_weight_scale_2"] = torch.tensor(0.25)
        magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes.long() % 8]
        values = magnitudes * (1 - 2 * (codes >= 8).float())
        expected[own] = 0.25 * values * scales.float().repeat_interleave(16, -1)
    settings = {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"}
    weights = pm.load_weights(folders.write(tmp_path, settings, tensors))
    for own, values in expected.items():
        folders.assert_equal(weights[f"mlp.experts.1.{own}.weight"], values[1])


@pytest.mark.parametrize("unreached", [None, 0.0, torch.inf, torch.nan])
def test_an_expert_that_calibration_never_reached_takes_the_others_scale(tmp_path, unreached):
    def encode(matrix):
        codes = matrix.to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale": torch.ones(()), "input_scale": torch.tensor(0.02)}

    write(tmp_path, "qwen3_moe", "apart", encode)
    folders.edit_config(tmp_path, quantization_config={"quant_algo": "FP8"})
    expected = pm.load(tmp_path, "cpu")
    names = [f"model.layers.0.mlp.experts.0.{p}_proj.input_scale" for p in ("gate", "up", "down")]
    scales = {name: None if unreached is None else torch.tensor(unreached) for name in names}
    folders.edit_tensors(tmp_path, scales)
    assert "static" in repr(expected)
    assert logits(pm.load(tmp_path, "cpu")).equal(logits(expected))


@pytest.mark.parametrize(
    "other",
    [
        {"format": "int4", "group_size": 16},
        {"format": "int4", "group_size": None},
        {"format": "int8", "group_size": 32},
        {"format": "int2", "group_size": 64, "symmetric": False},
        {"format": "int4", "group_size": 32, "scale_dtype": torch.float16},
    ],
    ids=str,
)
def test_weights_that_differ_take_one_scheme_without_loss(other):
    dense = normal(16, 64, dtype=torch.bfloat16)
    weights = [pm.quantize(dense, "int4", group_size=32), pm.quantize(dense, **other)]
    expected = pm.interleave(*(w.dequantize(torch.float64).float() for w in weights))
    folders.assert_equal(pm.interleave(*widened(weights)), expected)


def test_experts_and_their_projections_may_differ_in_group_size_and_bits(tmp_path):
    kinds, groups = iter([(4, 16), (4, 32), (8, 32), (4, 32), (4, 16), (4, 32)]), {}

    def encode(matrix):
        (bits, size), (n, k) = next(kinds), matrix.shape
        codes, scales = integers(1 << bits, n, k, seed=size), 0.5**bits * normal(n, k // size)
        matrix.copy_((codes.float() - 2 ** (bits - 1)) * scales.repeat_interleave(size, 1))
        groups[len(groups)] = {"num_bits": bits, "strategy": "group", "group_size": size}
        words, shape = pack_bits(codes, bits).view(torch.int32), torch.tensor([n, k])
        return {"weight_packed": words, "weight_scale": scales, "weight_shape": shape}

    dense = write(tmp_path, "qwen3_moe", "apart", encode)
    names = [f"re:.*{e}.{part}_proj" for part in ("gate", "up", "down") for e in range(2)]
    named = {name: {"targets": [name], "weights": groups[i]} for i, name in enumerate(names)}
    settings = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    folders.edit_config(tmp_path, quantization_config=settings | {"config_groups": named})
    model = pm.load(tmp_path, "cpu")
    assert has_packed_experts(model)
    assert_close(logits(model), logits(dense))


@pytest.mark.parametrize(
    ("published", "own"),
    [
        ("language_model.model.layers.0.mlp.up_proj", "model.language_model.layers.0.mlp.up_proj"),
        ("model.layers.0.mlp.up_proj", "model.language_model.layers.0.mlp.up_proj"),
        ("visual.blocks.0.attn.qkv", "model.visual.blocks.0.attn.qkv"),
        ("language_model.lm_head", "lm_head"),
        ("vision_tower.vision_model.encoder.layers.0", "model.vision_tower.encoder.layers.0"),
        ("model.layers.0.block_sparse_moe.experts.1.w3", "model.layers.0.mlp.experts.1.up_proj"),
    ],
)
def test_a_module_is_known_by_its_older_and_newer_names(published, own):
    assert own in spellings(published)
    assert published in spellings(own)


def test_targets_may_use_another_name_than_the_file(tmp_path):
    model = pm.quantize_model(families.build("mixtral"), "int4", group_size=32, skip="self_attn")
    pm.save(model, tmp_path)
    groups = folders.settings_of(tmp_path)["config_groups"]
    groups["group_0"]["targets"] = [r"re:.*\.mlp\.experts\.\d+\.(gate|up|down)_proj$"]
    folders.edit_settings(tmp_path, config_groups=groups)
    assert logits(pm.load(tmp_path, "cpu")).equal(logits(model))


def test_a_pattern_that_fits_the_files_names_is_tried_on_no_others(tmp_path):
    model = families.build("mixtral")
    pm.quantize_model(model.model.layers[0].self_attn, "int8", group_size=32)
    pm.save(pm.quantize_model(model, "int4", group_size=32), tmp_path)
    groups = folders.settings_of(tmp_path)["config_groups"]
    for group in groups.values():
        group["targets"] = ["re:.*_proj$" if group["weights"]["num_bits"] == 8 else "Linear"]
    folders.edit_settings(tmp_path, config_groups=groups)
    assert logits(pm.load(tmp_path, "cpu")).equal(logits(model))


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "gptq", "dynamic": {r"+:model\.language_model\..*": {"bits": 8}}},
        {"quant_method": "auto-round", "extra_config": {"model.language_model.up": {"bits": 8}}},
    ],
)
def test_a_layers_own_settings_may_use_another_name_than_the_file(tmp_path, settings):
    codes, module = integers(256, 16, 32), "language_model.model.up"
    zeros = torch.full((1, 16), 127, dtype=torch.uint8)
    tensors = {"qweight": codes.view(torch.int32).T, "qzeros": zeros.view(torch.int32)}
    tensors["scales"] = torch.ones(1, 16, dtype=torch.float16)
    usual = {"bits": 4, "group_size": 32, "sym": True, "packing_format": "auto_round:auto_gptq"}
    folders.write(tmp_path, usual | settings, {f"{module}.{k}": t for k, t in tensors.items()})
    folders.assert_equal(pm.load_weights(tmp_path)[f"{module}.weight"], codes.float() - 128)


@pytest.mark.parametrize(
    "changes",
    [{"model_type": "kimi_k2", "auto_map": {"AutoModel": "own.Model"}}, {"model_type": "renamed"}],
)
def test_a_model_type_may_be_an_alias(tmp_path, changes):
    model = families.build("deepseek_v3")
    model.save_pretrained(tmp_path)
    folders.edit_config(tmp_path, **changes)
    assert logits(pm.load(tmp_path, "cpu")).equal(logits(model))
