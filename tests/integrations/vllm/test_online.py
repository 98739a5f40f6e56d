"""`--quantization packmul`, for dense models."""

import contextlib
import pickle

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.model_executor.layers.linear import ColumnParallelLinear, ReplicatedLinear
from vllm.model_executor.models.deepseek_v2 import DeepSeekV2FusedQkvAProjLinear
from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM
from vllm.model_executor.models.utils import WeightsMapper
from vllm.utils.torch_utils import set_default_torch_dtype

import packmul as pm
from tests.checkpoints.folders import edit_tensors, normal
from tests.integrations.vllm import engine, folders

DOWN = "model.layers.0.mlp.down_proj"


def serve(folder, rank=0, ranks=1, **recipe):
    return engine.Served(
        folder, rank, ranks, quantization="packmul", additional_config={"packmul": recipe}
    )


def dense_names(model):
    layers = engine.linear_layers(model)
    return {m.prefix.rpartition(".")[2] for m in layers if m.weight.is_floating_point()}


@pytest.mark.parametrize("family", ["Llama", "Qwen3", "Phi3", "Qwen2Moe", "Qwen3Moe"])
def test_it_is_int4_unless_told_otherwise(family, tmp_path, logged):
    served = engine.Served(folders.dense(tmp_path, family), quantization="packmul")
    assert dense_names(served.model) <= {"gate", "shared_expert_gate"}
    assert ("gate" in dense_names(served.model)) == ("Moe" in family)
    assert all(layer.w2_weight.dtype == torch.uint8 for layer in engine.experts_of(served.model))
    assert "PackmulLinear serves int4, groups of 128, bfloat16 scales, symmetric" in logged
    served.assert_matches(pm.load(tmp_path, device="cpu", format="int4"))


@pytest.mark.parametrize(
    "recipe",
    [
        {"format": "int3", "group_size": 64, "symmetric": False},
        {"format": "fp8", "group_size": None, "activations": "fp8"},
        {"format": "nvfp4"},
    ],
)
@pytest.mark.parametrize("family", ["Qwen3Moe", "GptOss"])
def test_experts_in_other_formats(family, recipe, tmp_path):
    served = serve(folders.dense(tmp_path, family), **recipe)
    served.assert_experts_match(pm.load(tmp_path, device="cpu", **recipe))


@pytest.mark.parametrize("whole_experts", [False, True])
@pytest.mark.parametrize("family", ["Qwen3Moe", "GptOss"])
def test_two_ranks(family, whole_experts, tmp_path):
    folder = folders.dense(tmp_path, family, intermediate_size=256)
    options = {"ranks": 2, "quantization": "packmul", "enable_expert_parallel": whole_experts}
    first, second = (engine.Served(folder, rank, **options) for rank in range(2))
    first.assert_experts_match(pm.load(tmp_path, device="cpu", format="int4"), [second])


@pytest.mark.parametrize("family", ["Qwen3Moe", "GptOss"])
def test_dense_experts_take_no_memory_before_they_arrive(family, tmp_path):
    (layer,) = engine.experts_of(
        engine.build(folders.dense(tmp_path, family), quantization="packmul")
    )
    assert all(parameter.is_meta for parameter in layer.parameters(recurse=False))


@contextlib.contextmanager
def building(folder, rank=0, ranks=1):
    """Gives the `quant_config` for single layers, as a worker receives it."""
    config = pickle.loads(pickle.dumps(engine.configure(folder, quantization="packmul")))
    with (
        set_current_vllm_config(config),
        set_default_torch_dtype(torch.bfloat16),
        engine.as_rank(rank, ranks),
    ):
        yield config.quant_config


def assert_is_int4_of(layer, dense):
    x = normal(3, dense.shape[1], dtype=dense.dtype)
    assert engine.error(layer(x)[0], pm.linear(x, pm.quantize(dense, "int4"))) < 0.02


@pytest.mark.parametrize(
    ("kind", "prefix", "dtype", "is_dense"),
    [
        (ReplicatedLinear, "mlp.text_experts_gate", None, True),
        (ReplicatedLinear, "mlp.gate.wg", None, True),
        (GateLinear, "mlp.chooser", None, True),
        (ColumnParallelLinear, "mixer.dt_proj", None, True),
        (ColumnParallelLinear, "indexer.weights_proj", torch.float32, True),
        (ReplicatedLinear, "mlp.gate_proj", None, False),
        (ColumnParallelLinear, "attention.gate", None, False),
    ],
)
def test_what_needs_its_precision_stays_dense(kind, prefix, dtype, is_dense, tmp_path):
    with building(folders.dense(tmp_path)) as config:
        layer = kind(256, 8, params_dtype=dtype, quant_config=config, prefix=prefix)
    assert layer.weight.is_meta != is_dense


@pytest.mark.parametrize(
    ("family", "prefix", "is_dense"),
    [
        ("gemma4_unified", "embed_audio.embedding_projection", True),
        ("isaac", "vision_embedding.1", True),
        ("isaac", "vision_embedding.3", False),
        ("k2_horizon", "model.layers.0.self_attn.v_experts.2", True),
        ("kimi_k25", "vision_tower.encoder.blocks.0.wqkv", True),
        ("transformers", "model.multi_modal_projector.cross_attn.multihead_attn.out_proj", True),
        ("transformers", "model.vision_tower.head.attention.out_proj", True),
        ("transformers", "model.vision_tower.encoder.layers.0.self_attn.out_proj", False),
        ("gemma3_mm", "vision_tower.encoder.blocks.0.wqkv", False),
    ],
)
def test_a_weight_that_the_model_uses_stays_dense(
    family, prefix, is_dense, tmp_path, monkeypatch, logged
):
    with building(folders.dense(tmp_path, "Qwen3")) as config:
        monkeypatch.setattr(Qwen3ForCausalLM, "__module__", f"vllm.model_executor.models.{family}")
        layer = ReplicatedLinear(256, 8, quant_config=config, prefix=prefix)
    assert layer.weight.is_meta != is_dense
    assert any("the model's code uses its weight" in line for line in logged) == is_dense


def test_a_loader_that_mamba_has_swapped(tmp_path):
    dense = normal(64, 256, dtype=torch.bfloat16)
    with building(folders.dense(tmp_path), 1, 2) as config:
        layer = ColumnParallelLinear(256, 128, False, quant_config=config, prefix="mixer.in_proj")
        layer.weight.data[:] = dense  # as that loader does, unseen by vLLM
        layer.quant_method.process_weights_after_loading(layer)
    assert_is_int4_of(layer, dense)


def test_deepseeks_shortcut_for_a_dense_weight_is_off(tmp_path):
    dense = normal(128, 256, dtype=torch.bfloat16)
    with building(folders.dense(tmp_path)) as config:
        layer = DeepSeekV2FusedQkvAProjLinear(256, [64, 64], config, "fused_qkv_a_proj")
        assert layer._use_min_latency_gemm is False
        layer._use_min_latency_gemm = True  # as it is for DeepSeek V3's shape on Hopper
        for shard, rows in enumerate(dense.chunk(2)):
            layer.weight.weight_loader(layer.weight, rows, shard)
    assert_is_int4_of(layer, dense)


def test_lora_leaves_experts_dense(tmp_path, logged):
    folder = folders.dense(tmp_path, "Qwen3Moe")
    model = engine.build(folder, quantization="packmul", enable_lora=True)
    assert model.model.layers[0].self_attn.qkv_proj.weight.is_meta
    assert "PackmulExperts leaves experts dense: our experts lack LoRA" in logged


def test_layers_can_be_skipped(tmp_path):
    served = serve(folders.dense(tmp_path), skip=["k_proj", "mlp"])
    assert dense_names(served.model) == {"qkv_proj", "gate_up_proj", "down_proj"}


def test_skip_takes_the_checkpoints_names_too(tmp_path, monkeypatch):
    mapper = WeightsMapper(orig_to_new_prefix={"model.language_model.": "model."})
    monkeypatch.setattr(Qwen3ForCausalLM, "hf_to_vllm_mapper", mapper, raising=False)
    served = serve(folders.dense(tmp_path, "Qwen3"), skip=["model.language_model.layers.*.mlp"])
    assert dense_names(served.model) == {"gate_up_proj", "down_proj"}


@pytest.mark.parametrize("family", ["Llama", "Qwen3Moe"])
def test_an_update_is_quantized_too(family, tmp_path):
    served = serve(folders.dense(tmp_path, family))
    addresses = served.addresses()
    folders.dense(tmp_path, family, initializer_range=0.05)
    served.update()
    assert served.addresses() == addresses
    served.assert_matches(pm.load(tmp_path, device="cpu", format="int4"))


@pytest.mark.parametrize("start", ["auto", "dummy"])
@pytest.mark.parametrize("skip", [[], ["experts"]])
def test_an_update_reaches_the_experts_of_gpt_oss(skip, start, tmp_path, monkeypatch):
    def experts(served):
        return [*engine.experts_of(served.model)[0].parameters()]

    monkeypatch.setattr(UnquantizedFusedMoEMethod, "process_weights_after_loading", lambda *_: None)
    options = {"quantization": "packmul", "additional_config": {"packmul": {"skip": skip}}}
    served = engine.Served(folders.dense(tmp_path, "GptOss"), load_format=start, **options)
    served.config.load_config.load_format, addresses = "auto", served.addresses()
    for parameter in served.model.parameters():  # as after a sleep at level 2
        parameter.untyped_storage().fill_(0)
    folders.dense(tmp_path, "GptOss", initializer_range=0.05)
    served.update()
    assert served.addresses() == addresses
    assert all(map(torch.equal, experts(served), experts(engine.Served(tmp_path, **options))))


@pytest.mark.parametrize(
    ("recipe", "message"),
    [({"format": "int9"}, "format is 'int9'"), ({"bits": 4}, "some of format, group_size")],
)
def test_bad_settings(recipe, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        serve(folders.dense(tmp_path), **recipe)


def test_a_layer_that_was_not_loaded_is_refused(tmp_path):
    edit_tensors(folders.dense(tmp_path, "Qwen3"), {f"{DOWN}.weight": None})
    with pytest.raises(ValueError, match=f"{DOWN} is all zeros"):
        serve(tmp_path)
