"""Folders in packmul's own format."""

import json

import pytest
import torch

import packmul as pm
from packmul.integrations.vllm import internals, stand_ins
from tests.checkpoints.folders import integers, normal
from tests.integrations.vllm import engine, folders
from tests.models import tiny


def save(folder, family, format="nf4", **settings):
    model = pm.load(folders.dense(folder / "dense", family, **settings), "cpu", format=format)
    pm.save(model, folder / "ours", overwrite=True)
    config = json.loads((folder / "ours" / "config.json").read_text())
    assert config["quantization_config"]["quant_method"] == "packmul"
    return folder / "ours", model


def values(layer):
    return layer.quant_method.projection.home.weight(layer, torch.float32).dequantize()


@pytest.mark.parametrize("family", ["Llama", "Qwen3", "Gemma", "Phi3", "Qwen2Moe", "Qwen3Moe"])
def test_it_gives_our_logits(family, tmp_path):
    folder, model = save(tmp_path, family)
    served = engine.Served(folder)
    assert served.memory() < 1.05 * sum(p.nbytes for p in pm.load_weights(folder).values())
    served.assert_matches(model)


@pytest.mark.parametrize("family", ["Llama", "Qwen3"])
def test_each_rank_has_its_shards_exactly(family, tmp_path):
    folder, _ = save(tmp_path, family, num_key_value_heads=1)
    saved = {
        name.split(".")[-2]: w.dequantize(torch.float32)
        for name, w in pm.load_weights(folder).items()
        if isinstance(w, pm.Weight)
    }
    model = engine.Served(folder, 1, 2).model
    layers = {m.prefix.rpartition(".")[2]: values(m) for m in engine.linear_layers(model)}
    qkv = torch.cat([saved["q_proj"][128:], saved["k_proj"], saved["v_proj"]])
    assert layers["qkv_proj"].equal(qkv)
    gate_up = pm.interleave(saved["gate_proj"][128:], saved["up_proj"][128:])
    assert layers["gate_up_proj"].equal(gate_up)
    assert layers["down_proj"].equal(saved["down_proj"][:, 128:])


@pytest.mark.parametrize("whole_experts", [False, True])
@pytest.mark.parametrize("family", ["Qwen3Moe", "GptOss"])
def test_two_ranks_of_experts_add_up(family, whole_experts, tmp_path):
    folder, model = save(tmp_path, family)
    options = {"ranks": 2, "enable_expert_parallel": whole_experts}
    first, second = (engine.Served(folder, rank, **options) for rank in range(2))
    first.assert_experts_match(model, [second])


@pytest.mark.parametrize("family", ["GraniteMoe", "MiniMaxM2"])
def test_experts_that_vllm_names_otherwise(family, tmp_path):
    folder, model = save(tmp_path, family, num_experts_per_tok=2)
    (experts,) = (module for module in model.modules() if isinstance(module, pm.MoE))
    x, weights = normal(9, 256, dtype=torch.bfloat16), normal(9, 2).softmax(1)
    ids = integers(8, 9, 2, dtype=torch.int32)
    found = engine.Served(folder).routed(x, ids, weights)
    assert engine.error(found, experts(x, ids, weights)) < 0.04


def test_gpt2_whose_loader_transposes(tmp_path):
    model = tiny.build("gpt2", num_hidden_layers=1, vocab_size=512, activation_function="relu")
    pm.save(pm.quantize_model(model, "nf4"), tmp_path)
    engine.Served(tmp_path).assert_matches(model)


@pytest.mark.parametrize("family", ["Qwen3Moe", "GptOss"])
def test_what_save_pretrained_wrote(family, tmp_path):
    model = pm.load(folders.dense(tmp_path / "dense", family), "cpu", format="int4")
    model.save_pretrained(tmp_path / "ours")
    served = engine.Served(tmp_path / "ours")
    served.assert_experts_match(model)
    if family != "GptOss":  # these tests' attention has no sinks
        served.assert_matches(model)


@pytest.mark.parametrize("is_tied", [True, False])
def test_a_packed_head_gets_its_values(tmp_path, is_tied):
    dense = folders.dense(tmp_path / "dense", tie_word_embeddings=is_tied)
    pm.save(model := pm.load(dense, "cpu", format="nf4", head="int8"), tmp_path / "ours")
    served = engine.Served(tmp_path / "ours")
    assert served.model.lm_head.weight.equal(model.lm_head.weight.dequantize())
    served.assert_matches(model)


def test_an_update(tmp_path):
    served = engine.Served(save(tmp_path, "Qwen3Moe")[0])
    addresses = served.addresses()
    _, model = save(tmp_path, "Qwen3Moe", initializer_range=0.05)
    served.update()
    assert served.addresses() == addresses
    served.assert_matches(model)


def test_layers_that_vllm_renames_are_packed_too(tmp_path):
    """An embedding model's names lack the `model.` that vLLM's loader adds."""

    def save_backbone(**settings):
        dense = pm.load(folders.dense(tmp_path / "dense", "Qwen3", **settings), "cpu")
        backbone = pm.quantize_model(dense.model, "nf4", skip="o_proj")
        pm.save(backbone, tmp_path / "ours", overwrite=True)
        return backbone.layers[0]

    def assert_holds(saved):
        layer = served.model.model.layers[0]
        assert layer.self_attn.o_proj.weight.equal(saved.self_attn.o_proj.weight)
        qkv = torch.cat([getattr(saved.self_attn, f"{name}_proj").weight for name in "qkv"])
        assert values(layer.self_attn.qkv_proj).equal(qkv.dequantize(torch.float32))
        x = normal(3, 256, dtype=torch.bfloat16)
        assert engine.error(layer.mlp(x), saved.mlp(x)) < 0.04

    saved, overrides = save_backbone(), {"architectures": ["Qwen3ForCausalLM"]}
    served = engine.Served(tmp_path / "ours", runner="pooling", hf_overrides=overrides)
    assert_holds(saved)
    saved, addresses = save_backbone(initializer_range=0.05), served.addresses()
    served.update()
    assert served.addresses() == addresses
    assert_holds(saved)


def test_a_weight_that_the_model_uses_gets_its_values(tmp_path, monkeypatch):
    monkeypatch.setitem(internals._DENSE_LAYERS, "qwen3", ["o_proj"])
    folder, model = save(tmp_path, "Qwen3")
    found = engine.Served(folder).model.model.layers[0].self_attn.o_proj.weight
    assert found.equal(model.model.layers[0].self_attn.o_proj.weight.dequantize())


def test_dummy_weights_are_refused(tmp_path):
    with pytest.raises(ValueError, match="--load-format is dummy"):
        engine.Served(save(tmp_path, "Qwen3Moe")[0], load_format="dummy")


def test_stacked_experts_refuse_an_update(tmp_path):
    with pytest.raises(NotImplementedError, match="as one stack cannot be updated"):
        engine.Served(save(tmp_path, "GptOss")[0]).update()


@pytest.fixture
def weight():
    return pm.quantize(normal(64, 64), "int4", group_size=32)


@pytest.fixture
def stand_in(weight):
    return stand_ins.StandIn.of(stand_ins.Matrix("w", (64, 64), weight.to), torch.float32)


def test_a_dense_parameter_gets_the_values(weight, stand_in):
    assert torch.empty(64, 16).copy_(stand_in[16:32].T).equal(weight.dequantize()[16:32].T)
    assert (stand_in * 2).equal(weight.dequantize() * 2)


@pytest.mark.parametrize(
    "load",
    [
        lambda target, w: target.copy_(w.T),
        lambda target, w: target.copy_(w.T.contiguous()),
        lambda target, w: target.T.copy_(w),
        lambda target, w: target.copy_(w.flip(0)),
        lambda target, w: target[:32].copy_(w[:32]),
        lambda target, w: target.view(32, 128).copy_(w.view(32, 128)),
        lambda target, w: target.copy_(w.view(2, 32, 64).transpose(0, 1).reshape(64, 64)),
    ],
)
def test_a_loader_that_reorders_or_omits_is_refused(load, stand_in):
    def fill(target):
        load(target, stand_in)
        stand_ins.copies_into(target, "the layer")

    with pytest.raises(ValueError, match="reorders"):
        fill(torch.empty(64, 64, device="meta"))
