"""Families of transformers are packed, saved and loaded, however their layers are written."""

import copy
import pickle
import re

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import packmul as pm
from packmul.models.conversion.experts import Arrangement
from packmul.models.families import FAMILIES, Family, family_of
from packmul.nn.variants import BatchedMoE, NormedMoE
from tests.checkpoints import folders
from tests.checkpoints.folders import normal
from tests.models import families, tiny
from tests.models.test_save_and_load import quantize_to_fp8

LLAMA4_EXPERTS = "model.layers.0.feed_forward.experts"


@torch.no_grad()
def logits(model):
    return model(tiny.IDS, use_cache=False).logits


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def packed_share(model):
    blocks = [p for name, p in model.named_parameters() if re.search(r"\.[0-9]+\.", name)]
    return sum(p.numel() for p in blocks if isinstance(p, pm.Weight)) / sum(
        map(torch.numel, blocks)
    )


def with_ternary_weights(model):
    """int8 holds them exactly, so the dense model itself is the reference."""
    for seed, (name, values) in enumerate(model.named_parameters()):
        if values.dim() > 1 and re.search(r"\.[0-9]+\.", name) and "A_log" not in name:
            values.data = (folders.integers(3, *values.shape, seed=seed).float() - 1) * 127 / 1024
    return model


def needs(family):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers lacks {family}")


def assert_round_trip(model, folder):
    expected = logits(with_ternary_weights(model))
    model.save_pretrained(folder / "dense")
    pm.quantize_model(model, "int8", group_size=None)
    pm.save(model, folder / "packed")
    loaded = pm.load(folder / "packed", "cpu")
    streamed = pm.load(folder / "dense", "cpu", format="int8", group_size=None)
    assert packed_share(loaded) == packed_share(streamed) == packed_share(model) >= 0.85
    assert_close(logits(model), expected)
    assert logits(loaded).equal(logits(model))
    assert logits(streamed).equal(logits(model))


def test_there_are_enough_families():
    assert len(families.ALL.keys() & transformers.CONFIG_MAPPING.keys()) >= 50


@pytest.mark.parametrize("family", families.ALL)
def test_a_family_is_packed_saved_and_loaded(family, tmp_path):
    assert_round_trip(families.build(family), tmp_path)


def test_float32_norms_give_our_layers_the_models_dtype(tmp_path):
    kinds = {"layer_types": ["heavily_compressed_attention"], "mlp_layer_types": ["moe"]}
    sizes = {"q_lora_rank": 32, "o_lora_rank": 32, "o_groups": 2, "num_key_value_heads": 1}
    dense = families.build("deepseek_v4", **families.ROUTED, **families.HEAD, **kinds, **sizes)
    dense.save_pretrained(tmp_path)
    model, seen = pm.load(tmp_path, "cpu", format="int8", dtype=torch.bfloat16), set()
    assert model.model.norm.weight.dtype == torch.float32
    for module in model.modules():
        if isinstance(module, pm.Linear | pm.MoE):
            module.register_forward_pre_hook(lambda _, inputs: seen.add(inputs[0].dtype))
    errors = (logits(model) - logits(dense)).norm(dim=-1) / logits(dense).norm(dim=-1)
    assert seen == {torch.bfloat16}
    assert errors.median() < 0.04


def test_longcats_experts_are_packed_but_not_those_that_compute_nothing(tmp_path):
    sizes = {"num_layers": 1, "num_hidden_layers": 2, "ffn_hidden_size": 64, "v_head_dim": 32}
    sizes |= {"n_routed_experts": 4, "zero_expert_num": 2, "moe_topk": 3, "head_dim": 16}
    model = families.build("longcat_flash", expert_ffn_hidden_size=32, **sizes, **families.LATENT)
    if Arrangement.of(model.model.layers[0].mlp.experts) is None:
        pytest.skip("this transformers keeps both kinds of expert in one tensor")
    assert_round_trip(model, tmp_path)


def test_experts_with_a_norm_after_them_are_packed(tmp_path):
    needs("ergo")
    model = families.build("ergo", **families.FOUR, **families.HEAD, num_dense_blocks=0)
    assert_round_trip(model, tmp_path)
    assert any(type(module) is NormedMoE for module in model.modules())
    assert logits(pickle.loads(pickle.dumps(model))).equal(logits(model))


def test_dbrxs_experts_stay_dense_with_a_warning():
    from transformers.models.dbrx.modeling_dbrx import DbrxExperts

    sizes = {"hidden_size": 16, "ffn_hidden_size": 16, "moe_num_experts": 2, "ffn_act_fn": {}}
    model = nn.Sequential(DbrxExperts(transformers.PreTrainedConfig(**sizes)), nn.Linear(16, 16))
    with pytest.warns(UserWarning, match="any other DbrxExperts stay dense"):
        pm.quantize_model(model, "int4")


def test_a_soft_capped_gate_is_packed():
    needs("inkling2_text")
    from transformers.models.inkling2.modeling_inkling2 import Inkling2Experts

    sizes = {"hidden_size": 32, "moe_intermediate_size": 32, "n_routed_experts": 2}
    caps = {"mlp_gate_softcap": 0.5, "mlp_up_softcap": 0.75}
    block = nn.Sequential(Inkling2Experts(transformers.PreTrainedConfig(**sizes, **caps)))
    with_ternary_weights(nn.ModuleDict({"block": block}))
    arguments = normal(3, 32), torch.tensor([[0], [1], [1]]), torch.ones(3, 1)
    expected = block[0](*arguments)
    pm.quantize_model(block, "int8", group_size=None)
    assert type(block[0]) is pm.MoE
    assert_close(block[0](*arguments), expected)


@pytest.mark.parametrize("top_k", [1, 2])
def test_llama4_multiplies_only_for_the_chosen_experts(top_k, monkeypatch):
    dense = with_ternary_weights(families.build("llama4_text", num_experts_per_tok=top_k))
    dense.model.layers[0].feed_forward.router.weight.data = normal(4, 64)
    model, rows = pm.quantize_model(copy.deepcopy(dense), "int8", group_size=None), []
    each = BatchedMoE.each
    monkeypatch.setattr(BatchedMoE, "each", lambda *a: rows.append(a[2].numel()) or each(*a))
    assert_close(logits(model), logits(dense))
    model.get_submodule(LLAMA4_EXPERTS).register_forward_hook(lambda _, x, y: 2 * y)
    dense.get_submodule(LLAMA4_EXPERTS).register_forward_hook(lambda _, x, y: 2 * y)
    assert_close(logits(model), logits(dense))
    assert rows == [5 * top_k, 5 * 4]


@pytest.mark.parametrize("kind", ["global", "backward"])
def test_llama4s_experts_are_called_for_every_kind_of_hook(kind):
    model, seen = pm.quantize_model(families.build("llama4_text"), "int8"), []
    experts = model.get_submodule(LLAMA4_EXPERTS)
    register = {
        "global": nn.modules.module.register_module_forward_hook,
        "backward": experts.register_full_backward_hook,
    }[kind]
    with register(lambda module, *_: seen.append(module)):
        model(tiny.IDS).logits.sum().backward()
    assert seen.count(experts) == 1


@pytest.mark.parametrize("name", FAMILIES)
def test_each_row_of_the_table_names_a_class_of_transformers(name):
    kind = getattr(transformers, f"{name}Model")
    assert family_of(kind, "Model") is FAMILIES[name]
    assert family_of(kind, "Attention") == Family()
    assert family_of(type(kind.__name__, (kind,), {}), "Model") == Family()  # a model's own code


@pytest.mark.parametrize("family", ["llama4_text", "jetmoe", "mamba", "mamba2"])
def test_gradients_pass_through_in_training(family):
    dense = with_ternary_weights(families.build(family))
    model = pm.quantize_model(copy.deepcopy(dense), "int8", group_size=None)
    for each in (dense, model):
        each.train()(tiny.IDS, labels=tiny.IDS, use_cache=False).loss.backward()
    assert_close(*(each.get_input_embeddings().weight.grad for each in (model, dense)))


@pytest.mark.parametrize("family", ["llama4_text", "jetmoe"])
def test_other_experts_are_saved_by_transformers_and_pickled(family, tmp_path):
    model = pm.quantize_model(families.build(family), "int4")
    model.save_pretrained(tmp_path)
    for twin in (pm.load(tmp_path, "cpu"), pickle.loads(pickle.dumps(model))):
        assert logits(twin).equal(logits(model))


def test_rwkv_keeps_the_layers_that_it_rescales_dense():
    dense = with_ternary_weights(families.build("rwkv", num_hidden_layers=2, rescale_every=1))
    model = pm.quantize_model(copy.deepcopy(dense), "int8", group_size=None)
    kinds = [type(model.rwkv.blocks[1].attention.get_submodule(n)) for n in ("value", "output")]
    assert kinds == [pm.Linear, nn.Linear]
    assert_close(logits(model), logits(dense))


def test_a_stored_weight_that_the_model_reads_is_dequantized(tmp_path):
    dense = families.build("mamba", time_step_rank=16)
    quantize_to_fp8(dense, tmp_path, ("dt_proj.weight", "in_proj.weight"))
    with pytest.warns(UserWarning, match="computes with the weight of each dt_proj"):
        model = pm.load(tmp_path, "cpu", activations=None)
    mixer = model.backbone.layers[0].mixer
    assert (type(mixer.dt_proj), type(mixer.in_proj)) == (nn.Linear, pm.Linear)
    assert (logits(model) - logits(dense)).norm() < 0.05 * logits(dense).norm()


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("called", "linear", "typed", "turned", "summed"):
            self.add_module(name, nn.Linear(16, 16))

    def forward(self, x):
        x = functional.linear(self.called(x), self.linear.weight).to(self.typed.weight.dtype)
        return self.finish(x @ self.turned.weight.T)

    def finish(self, x):
        return torch.einsum("mk,nk->mn", x, self.summed.weight)


def test_any_module_that_reads_a_weight_keeps_it_dense():
    model = pm.quantize_model(Reader(), "int8")
    packed = [name for name, layer in model.named_children() if type(layer) is pm.Linear]
    assert (packed, model(normal(2, 16)).shape) == (["called", "linear", "typed"], (2, 16))


@pytest.mark.parametrize(
    ("members", "is_packed"),
    [
        ({}, True),
        ({"forward": lambda self, x: functional.linear(x, self.weight, self.bias)}, True),
        ({"forward": lambda self, x: 2 * functional.linear(x, self.weight, self.bias)}, False),
        ({"forward": lambda self, x: functional.linear(x, self.weight)}, False),
        ({"forward": lambda self, x: functional.linear(x.float(), self.weight, self.bias)}, False),
        ({"forward": lambda self, x, y=0: functional.linear(x, self.weight, self.bias) + y}, False),
        ({"merge": lambda self: None}, False),
    ],
)
def test_a_subclass_is_packed_if_it_only_multiplies(members, is_packed):
    model = nn.Sequential(type("Own", (nn.Linear,), members)(16, 16), nn.Linear(16, 16))
    assert (type(pm.quantize_model(model, "int8")[0]) is pm.Linear) == is_packed
