"""Mixed recipes: a format for each pattern."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import packmul as pm
from packmul.nn.joint import Part
from tests.models import tiny
from tests.models.test_load import assert_same_model

RECIPE = {
    "layers.0.self_attn.v_proj": "nvfp4",
    "down_proj": "int8",
    "layers.1": "int3",
    "*": "int4",
}


def formats(model):
    """The format of each quantized weight, by its name within the blocks."""
    return {
        name.removeprefix("model.layers.").removesuffix(".weight"): w.format
        for name, w in tiny.unfused(model).named_parameters()
        if isinstance(w, pm.Weight)
    }


def test_the_first_match_wins():
    dense = tiny.build()
    model = pm.quantize_model(tiny.build(), RECIPE)
    for name in formats(model):
        format = "int8" if "down" in name else "int3" if name[0] == "1" else "int4"
        format = "nvfp4" if name == "0.self_attn.v_proj" else format
        expected = pm.quantize(dense.model.layers.get_submodule(name).weight, format)
        found = model.model.layers.get_submodule(name).weight
        assert found.dequantize().equal(expected.dequantize()), name
    assert len(formats(model)) == 14
    fused = [type(block.self_attn.q_proj) is Part for block in model.model.layers]
    assert fused == [False, True]


@pytest.mark.parametrize("architecture", ["llama", "mixtral"])
def test_every_door_gives_the_same_model_and_it_saves(architecture, tmp_path):
    tiny.build(architecture).save_pretrained(tmp_path / "dense")
    expected = pm.quantize_model(tiny.build(architecture), RECIPE)
    config = pm.PackmulConfig(RECIPE)
    pm.save(expected, tmp_path / "mixed")
    for model in (
        pm.load(tmp_path / "dense", "cpu", format=RECIPE),
        pm.load(tmp_path / "dense", format=RECIPE, device_map={"": "cpu"}),
        AutoModelForCausalLM.from_pretrained(tmp_path / "dense", quantization_config=config),
        pm.load(tmp_path / "mixed", "cpu"),
    ):
        assert formats(model) == formats(expected)
        assert tiny.logits(model).equal(tiny.logits(expected))


def test_the_projections_of_experts_may_differ():
    model = pm.quantize_model(tiny.build("mixtral", torch.float32), RECIPE)
    found = formats(model)
    assert (found["0.mlp.experts.gate_up"], found["0.mlp.experts.down"]) == ("int4", "int8")
    torch.testing.assert_close(tiny.logits(model), tiny.logits(tiny.dequantized(model)))


def test_layers_that_no_pattern_names_are_left_as_they_are(tmp_path):
    model = pm.quantize_model(tiny.build(), {"mlp": "int8"}, skip=["up_proj", "layers.0"])
    assert formats(model) == {"1.mlp.gate_proj": "int8", "1.mlp.down_proj": "int8"}
    pm.save(model, tmp_path)
    again = pm.load(tmp_path, "cpu", format={"down_proj": "int4"})
    assert formats(again) == {"1.mlp.gate_proj": "int8", "1.mlp.down_proj": "int4"}


def test_a_shared_weight_gets_the_first_pattern_that_names_any_of_its_layers():
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 32))
    model[1].weight = model[0].weight
    pm.quantize_model(model, {"1": "int8", "*": "int4"})
    assert formats(model) == {"0": "int8"}


def test_a_pattern_that_comes_too_late_is_pointed_out():
    with pytest.warns(UserWarning, match="'down_proj' to no effect"):
        model = pm.quantize_model(tiny.build(), {"*": "int4", "down_proj": "int8"})
    assert_same_model(model, pm.quantize_model(tiny.build(), "int4"))


@pytest.mark.parametrize(
    ("format", "error", "message"),
    [
        ({}, ValueError, "format is empty"),
        ({0: "int4"}, TypeError, "the key 0"),
        ({"q_proj": "int9"}, ValueError, "cannot quantize 'q_proj': format is 'int9'"),
        ({"dwon_proj": "int8", "*": "int4"}, ValueError, "'dwon_proj', which names no module"),
        ({"lm_head": "int8", "*": "int4"}, ValueError, "'lm_head', which names no layer"),
        ({"mlp.gate": "int8", "*": "int4"}, ValueError, "'mlp.gate', which names no layer"),
        ({"down_proj": "int8"}, ValueError, "only one projection of model.layers.0.mlp.experts"),
    ],
)
def test_a_bad_recipe_is_refused_and_changes_nothing(format, error, message):
    model = tiny.build("mixtral")
    with pytest.raises(error, match=message):
        pm.quantize_model(model, format)
    assert formats(model) == {}
