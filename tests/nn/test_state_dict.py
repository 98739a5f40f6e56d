import pytest
import safetensors.torch
import torch

import packmul as pm
from packmul.nn.joint import join
from tests.weight.samples import each_kind, on_each_device, randn, sample, values_of


def model_of(s, device="cpu", seed=0):
    bias = randn(len(s.codes), seed=seed).to(device)
    return torch.nn.Sequential(pm.Linear(s.pack(device), bias))


@on_each_device
@each_kind
def test_a_state_passes_through_safetensors_whatever_the_models_dtype(target, kind):
    new = sample(20, 100, **kind, seed=1)
    state = model_of(new, target.device, seed=1).float().state_dict()
    parts = ["header", "codes", "scales"] + ["zeros"] * kind["zeros"]
    assert list(state) == [*(f"0.weight_{part}" for part in parts), "0.bias"]

    model = model_of(sample(20, 100, **kind), target.device)
    model.load_state_dict(safetensors.torch.load(safetensors.torch.save(state)))
    assert values_of(model[0].weight).equal(new.values)
    assert model[0].bias.cpu().equal(randn(20, seed=1))


@on_each_device
@each_kind
@pytest.mark.parametrize("assign", [False, True])
def test_a_module_takes_back_what_was_saved_of_it(target, kind, assign, tmp_path):
    new = sample(20, 100, **kind, seed=1)
    pm.save(model_of(new, target.device, seed=1), tmp_path)
    model = model_of(sample(20, 100, **kind), target.device)
    model.load_state_dict(state := pm.load_weights(tmp_path, target.device), assign=assign)
    assert sorted(state) == ["0.bias", "0.weight"]
    assert model[0].weight.device == state["0.weight"].device
    assert values_of(model[0].weight).equal(new.values)
    assert model[0].bias.cpu().equal(randn(20, seed=1))


@pytest.mark.parametrize("scale", [0.5, 0.25])
@pytest.mark.parametrize("assign", [False, True])
def test_fused_layers_and_experts_take_weights_too(scale, assign, tmp_path):
    def build(seed, scale):
        options = {"activations": "fp8", "activation_scale": scale}
        weights = [pm.quantize(randn(16, 32, seed=seed + i), "fp8", **options) for i in range(2)]
        join(layers := [pm.Linear(w) for w in weights])
        stacks = randn(2, 32, 32, seed=seed), randn(2, 32, 16, seed=seed)
        return torch.nn.ModuleList([*layers, pm.MoE.from_dense(*stacks, "int4")])

    pm.save(saved := build(0, 0.5), tmp_path)
    (model := build(2, scale)).load_state_dict(pm.load_weights(tmp_path), assign=assign)
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)


@on_each_device
def test_a_skeleton_on_the_meta_device_can_be_filled(target):
    s = sample(20, 100, seed=1)
    model = model_of(sample(20, 100)).to("meta").to_empty(device=target.device)
    assert not values_of(model[0].weight).any()
    model.load_state_dict(model_of(s).state_dict())
    assert values_of(model[0].weight).equal(s.values)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_assign_takes_the_states_format(device):
    s, model = sample(20, 100, "int8", 32, zeros=True), model_of(sample(20, 100), device)
    model.load_state_dict(model_of(s).state_dict(), assign=True)
    assert values_of(model[0].weight).equal(s.values)


def test_a_layer_made_in_inference_mode_loads_there():
    s = sample(20, 100, seed=1)
    with torch.inference_mode():
        model = model_of(sample(20, 100))
        model.load_state_dict(model_of(s).state_dict())
    assert values_of(model[0].weight).equal(s.values)


def test_missing_and_unexpected_keys_are_reported():
    model = model_of(sample(8, 32, zeros=True))
    report = model.load_state_dict({"0.bias": torch.ones(8), "0.weight_order": 1}, strict=False)
    assert report.missing_keys == [f"0.weight_{p}" for p in ("header", "codes", "scales", "zeros")]
    assert report.unexpected_keys == ["0.weight_order"]
    assert (model[0].bias == 1).all()


def test_a_hook_may_rename_keys():
    def drop_prefix(layer, state, *_):
        for key in list(state):
            state[key.replace("0.old_", "0.")] = state.pop(key)
        calls.append(layer)

    s, model, calls = sample(8, 32, seed=1), model_of(sample(8, 32)), []
    model[0].register_load_state_dict_pre_hook(drop_prefix)
    for _ in range(2):
        model.load_state_dict(model_of(s)[0].state_dict(prefix="0.old_"))
    assert values_of(model[0].weight).equal(s.values)
    assert calls == [model[0]] * 2


def changed(**changes):
    state = model_of(sample(8, 128, seed=1), seed=1).state_dict()
    state.update({f"0.{name}": value for name, value in changes.items()})
    return {key: value for key, value in state.items() if value is not None}


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (model_of(sample(8, 256)).state_dict(), r"cannot load 0.weight: the source is \[8, 256\]"),
        (model_of(sample(8, 128, "int8")).state_dict(), "int8.*it must match.*int4"),
        (model_of(sample(8, 128), "meta").state_dict(), "on the meta device"),
        (torch.nn.Sequential(torch.nn.Linear(128, 8)).state_dict(), "load it before quantizing"),
        (changed(weight_header=None), "0.weight_header is missing"),
        (changed(weight_codes="codes"), "0.weight_codes is a str"),
        (changed(weight_scales=randn(8, 1) / 0), r"0.weight_scales\[0, 0\] is -?inf"),
        (changed(bias=torch.zeros(9)), "size mismatch for 0.bias"),
    ],
)
def test_a_state_that_does_not_fit_leaves_the_layer_alone(state, message):
    s = sample(8, 128, seed=2)
    model = model_of(s, seed=2)
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict(state, strict=False)
    assert values_of(model[0].weight).equal(s.values)
    assert model[0].bias.equal(randn(8, seed=2))


def test_a_bias_is_not_dropped_silently():
    w = sample(8, 32).pack()
    with pytest.raises(RuntimeError, match="the state has a bias, and the layer has none"):
        pm.Linear(w).load_state_dict(pm.Linear(w, randn(8)).state_dict(), strict=False)
