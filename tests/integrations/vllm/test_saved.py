"""What packmul saves gives our logits in vLLM, wherever `packmul quantize` says that it opens."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import transformers
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod

import packmul as pm
from packmul.models.hf.saving import write_model
from tests.checkpoints.folders import normal
from tests.integrations.vllm import engine, folders
from tests.models import tiny


def saved(folder, architecture="llama", **options):
    sizes = {
        "hidden_size": 256,
        "intermediate_size": 256,
        "num_hidden_layers": 1,
        "vocab_size": 512,
    }
    if architecture != "llama":  # every token takes every expert, so no rounding tips the router
        sizes |= {"moe_intermediate_size": 128, "num_local_experts": 2}
    model = tiny.build(architecture, **sizes, initializer_range=0.05)
    # The layers that vLLM merges then call for different scales.
    model.model.layers[0].self_attn.v_proj.weight.data *= 0.3
    if architecture == "llama":
        model.model.layers[0].mlp.up_proj.weight.data *= 3
    return model, write_model(pm.quantize_model(model, **options), folder, folder)


@pytest.mark.parametrize(
    "options",
    [
        {"format": "int4"},
        {"format": "int4", "activations": "int8"},
        {"format": "int8", "activations": "int8"},
        {"format": "int8", "activations": "int8", "group_size": None},
        {"format": "int8", "activations": "int8", "activation_scale": "group"},
        {"format": "fp8", "group_size": "tensor"},
        {"format": "fp8", "activations": "fp8"},
        {"format": "fp8", "activations": "fp8", "group_size": "tensor", "activation_scale": 0.05},
        {
            "format": "fp8",
            "activations": "fp8",
            "group_size": (128, 128),
            "activation_scale": "group",
        },
        {"format": "nvfp4"},
        {"format": {"down_proj": "int8", "o_proj": "int5", "mlp": "fp8", "*": "int3"}},
        {"architecture": "qwen3_moe", "format": {"experts": "int4", "*": "int8"}},
        {"architecture": "qwen3_moe", "format": "int4"},
        {"architecture": "qwen3_moe", "format": "nvfp4"},
        {"architecture": "qwen3_moe", "format": "fp8", "activations": "fp8"},
    ],
    ids=str,
)
def test_it_gives_our_logits(tmp_path, options):
    model, written = saved(tmp_path, **options)
    assert written.opens_in_vllm
    with torch.inference_mode():
        expected = model(engine.TOKENS[None]).logits[0].float()
    found, share = engine.Served(tmp_path).logits(), 0.05 if "activations" in options else 0.02
    assert (found - expected).norm() < share * expected.norm()


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"format": "int1"}, ValueError),
        ({"format": {"v_proj": "int8", "*": "int4"}}, AssertionError),
        ({"architecture": "qwen3_moe", "format": "fp8"}, ValueError),
        ({"format": "int4", "skip": "v_proj"}, ValueError),
        ({"format": "fp8", "group_size": 128}, AttributeError),
        ({"format": "fp8", "group_size": 128, "activations": "fp8"}, NotImplementedError),
    ],
    ids=str,
)
def test_it_raises_for_the_rest(tmp_path, options, error):
    assert not saved(tmp_path, **options)[1].opens_in_vllm
    with pytest.raises(error):
        engine.Served(tmp_path)


@pytest.mark.parametrize("format", ["int4", "int8"])
def test_it_reads_a_packed_head(tmp_path, format):
    model, written = saved(tmp_path, format=format, head="int8")
    assert written.opens_in_vllm
    head, x = engine.Served(tmp_path).model.lm_head, normal(3, 256, dtype=torch.bfloat16)
    assert engine.error(head.quant_method.apply(head, x), model.lm_head(x)) < 0.02


@pytest.mark.parametrize("family", ["Qwen3Moe", "MiniMaxM2", "GraniteMoe", "GptOss"])
def test_it_builds_skipped_experts_dense(tmp_path, family):
    dense = folders.dense(tmp_path / "dense", family, num_experts_per_tok=2)
    pm.save(pm.load(dense, "cpu", format="int4", skip="experts"), tmp_path / "ours")
    with mock.patch.object(UnquantizedFusedMoEMethod, "process_weights_after_loading"):
        found, expected = (engine.Served(path).model for path in (tmp_path / "ours", dense))
    (found,), (expected,) = engine.experts_of(found), engine.experts_of(expected)
    assert found.w13_weight.equal(expected.w13_weight)


@pytest.mark.parametrize(("states", "opens"), [(128, True), (64, False)])
def test_no_block_may_span_two_parts_of_a_mixers_projection(tmp_path, states, opens):
    sizes = {"hidden_size": 256, "num_heads": 8, "head_dim": 64, "n_groups": 1, "vocab_size": 512}
    config = transformers.Mamba2Config(**sizes, state_size=states, num_hidden_layers=1)
    model = transformers.Mamba2ForCausalLM(config).bfloat16()
    pm.quantize_model(model, "fp8", group_size=(128, 128))
    assert write_model(model, tmp_path, tmp_path).opens_in_vllm == opens
    with nullcontext() if opens else pytest.raises(ValueError, match="not divisible"):
        engine.Served(tmp_path)


def test_it_finds_the_names_of_whispers_layers(tmp_path):
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
    config = transformers.WhisperConfig(d_model=192, **sizes)
    model = transformers.WhisperForConditionalGeneration(config).bfloat16()
    pm.save(pm.quantize_model(model, {"fc1": "int8", "*": "int4"}, skip="encoder"), tmp_path)
    layers = engine.linear_layers(engine.build(tmp_path))
    assert all(hasattr(layer, "weight_packed") == ("decoder" in layer.prefix) for layer in layers)


def test_a_mixed_recipe_finds_the_experts_that_it_names_otherwise(tmp_path):
    dense = folders.dense(tmp_path / "dense", "MiniMaxM2", num_experts_per_tok=2)
    model = pm.load(dense, "cpu", format={"experts": "int4", "*": "int8"})
    pm.save(model, tmp_path / "ours")
    engine.Served(tmp_path / "ours").assert_experts_match(model)


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
@pytest.mark.parametrize(("name", "groups"), [("fp8", "tensor"), ("nvfp4", "auto")])
def test_it_reads_the_static_scales_of_calibration(tmp_path, architecture, name, groups):
    options = {"format": name, "group_size": groups, "activations": name}
    options |= {"activation_scale": "static", "calibration": torch.arange(512).view(8, 64)}
    model, written = saved(tmp_path, architecture, **options)
    assert (written.method, written.opens_in_vllm) == ("compressed-tensors", True)
    # Before Blackwell, vLLM leaves NVFP4's activations in 16 bits.
    ours = pm.load(tmp_path, "cpu", activations=None if name == "nvfp4" else "auto")
    with torch.inference_mode():
        expected = ours(engine.TOKENS[None]).logits[0].float()
    assert (engine.Served(tmp_path).logits() - expected).norm() < 0.05 * expected.norm()
    if (architecture, name) == ("llama", "nvfp4"):
        layer = engine.Served(tmp_path, sm=100).model.model.layers[0].self_attn.qkv_proj
        own, x = model.model.layers[0].self_attn, normal(3, 256, dtype=torch.bfloat16)
        expected = torch.cat([own.q_proj(x), own.k_proj(x), own.v_proj(x)], 1)
        assert engine.error(layer.quant_method.apply(layer, x), expected) < 0.02
