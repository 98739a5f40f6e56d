"""Fused models compute with fewer matmuls, and otherwise behave as unfused ones."""

import copy
import io
from unittest import mock

import pytest
import torch
import transformers
from accelerate import dispatch_model
from accelerate.hooks import attach_execution_device_hook
from torch.nn.modules.module import register_module_forward_hook

import packmul as pm
from packmul.models import fusion
from packmul.models.sites import find_sites
from packmul.nn import joint
from tests.epilogues.checking import one_architecture
from tests.models import tiny
from tests.models.families import with_trait
from tests.reference import normal

BIASED = {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1}


@pytest.fixture(autouse=True)
def epilogues_on_the_cpu(request, monkeypatch):
    """So that tests without a target take the route of a GPU."""
    if "target" not in request.fixturenames:
        monkeypatch.setattr(fusion, "_gains_from_epilogues", lambda _: True)


def make(fuse=True, format="int4", dtype=torch.float32, shift=0.0, **keywords):
    model = tiny.build("llama", dtype, **BIASED)
    with torch.no_grad():
        for values in model.parameters():
            values += 0.02 * (torch.arange(values.numel()).view_as(values) + shift).sin()
    return pm.quantize_model(model, format, fuse=fuse, **keywords)


def assert_same_state(model, other):
    ours, theirs = model.state_dict(), other.state_dict()
    assert list(ours) == list(theirs)
    assert all(ours[name].equal(theirs[name]) for name in ours)


def assert_same_logits(model, other):
    torch.testing.assert_close(tiny.logits(model), tiny.logits(other), rtol=0, atol=2e-6)


def joint_matmuls(model):
    """The epilogue of each."""
    with mock.patch.object(joint, "linear", wraps=joint.linear) as spy:
        tiny.logits(model)
    return [call.kwargs["epilogue"] for call in spy.call_args_list]


@pytest.mark.parametrize("family", with_trait("merges_qkv"))
def test_each_family_multiplies_once_for_q_k_and_v(family):
    dense = tiny.family(family)
    model = pm.quantize_model(copy.deepcopy(dense), "int4")
    epilogues = joint_matmuls(model)
    has_mlp = family not in ("Mixtral", "Qwen3Moe", "GptOss")
    assert [epilogue is not None for epilogue in epilogues] == [False, True][: 1 + has_mlp]
    assert_same_logits(model, pm.quantize_model(dense, "int4", fuse=False))


@pytest.mark.parametrize(
    "keywords",
    [
        {"format": "int3", "symmetric": False, "group_size": 32},
        {"format": "nvfp4"},
        {"format": "fp8", "group_size": (128, 128)},
        {"format": "int8", "activations": "int8", "activation_scale": 0.05},
    ],
    ids=str,
)
def test_saving_undoes_the_fusion(tmp_path, keywords):
    model, plain = make(**keywords), make(fuse=False, **keywords)
    assert joint_matmuls(model) == [None, pm.swiglu] * 2
    assert_same_state(model, plain)
    pm.save(model, tmp_path / "fused")
    pm.save(plain, tmp_path / "plain")
    for path in (tmp_path / "plain").iterdir():
        assert (tmp_path / "fused" / path.name).read_bytes() == path.read_bytes()
    assert joint_matmuls(pm.load(tmp_path / "fused", "cpu")) == [None, pm.swiglu] * 2
    assert joint_matmuls(pm.load(tmp_path / "fused", "cpu", fuse=False)) == []


def test_the_kernels_run_a_fused_model(target):
    model = make(dtype=torch.bfloat16).to(target.device)
    expected = tiny.logits(tiny.dequantized(model))
    torch.testing.assert_close(tiny.logits(model).float(), expected, rtol=0, atol=0.02)
    assert model.model.layers[0].mlp.uses_epilogue() == (target.gpu is not None)
    if target.gpu is not None:
        sites = find_sites(model, None, None, (), False)
        kinds = {(site.weight.shape[0], site.epilogue) for site in sites}
        assert kinds == {(128, None), (192, pm.swiglu), (64, None)}


def test_there_is_one_copy_of_the_weights():
    model, plain = make(), make(fuse=False)
    assert sum(p.nbytes for p in model.parameters()) <= sum(p.nbytes for p in plain.parameters())
    assert model.num_parameters() == plain.num_parameters()


def test_loading_keeps_addresses_and_may_be_partial():
    model, other = make(), make(fuse=False, shift=1)
    weight = model.model.layers[0].mlp.up_proj.joint.weight
    address, state = weight._packed.data_ptr(), other.state_dict()
    some = {key: value for key, value in state.items() if "up_proj" in key or "k_proj" in key}
    plain = make(fuse=False)
    assert model.load_state_dict(some, strict=False) == plain.load_state_dict(some, strict=False)
    assert_same_state(model, plain)
    model.load_state_dict(state)
    assert_same_logits(model, other)
    assert weight._packed.data_ptr() == address
    assert joint_matmuls(model) == [None, pm.swiglu] * 2


def test_a_state_with_other_static_scales_loads():
    def static(scale, **keywords):
        return make(format="int8", activations="int8", activation_scale=scale, **keywords)

    model, other = static(0.1), static(0.05, shift=1)
    addresses = [p.data_ptr() for p in model.parameters()]
    model.load_state_dict(state := other.state_dict())
    assert_same_state(model, other)
    assert [p.data_ptr() for p in model.parameters()] == addresses
    assert joint_matmuls(model) == [None, pm.swiglu] * 2

    models, some = (
        (static(0.1), static(0.1, fuse=False)),
        {k: state[k] for k in state if "up_" in k},
    )
    for each in models:
        each.load_state_dict(some, strict=False)
    assert_same_state(*models)
    assert_same_logits(*models)


def test_one_part_saves_its_own_rows(tmp_path):
    pm.save(layer := make().model.layers[0].self_attn.k_proj, tmp_path)
    stored = pm.load_weights(tmp_path)
    assert stored.keys() == {"weight", "bias"}
    assert stored["weight"].dequantize().equal(layer.weight.dequantize())


def test_a_state_of_another_format_is_refused():
    with pytest.raises(RuntimeError, match=r"cannot load model.layers.0.self_attn.q_proj.weight"):
        make().load_state_dict(make(format="int8").state_dict())


def test_assigning_a_state_unfuses():
    model, other = make(), make(format="int8", shift=1)
    model.load_state_dict(other.state_dict(), assign=True)
    assert_same_logits(model, other)
    assert joint_matmuls(model) == []


@pytest.mark.parametrize("name", ["self_attn.k_proj", "mlp.up_proj"])
def test_writes_to_a_part_are_not_lost(name):
    models, path = (make(), make(fuse=False)), f"model.layers.1.{name}"
    new = make(shift=1).get_submodule(path)
    for model in models:
        with torch.no_grad():
            model.get_submodule(path).weight.copy_(new.weight)
            model.get_submodule(path).weight.data[:8].copy_(new.weight[8:16])
            model.get_submodule(path).bias.fill_(0.25)
    assert_same_state(*models)
    with pytest.raises(NotImplementedError, match="in a fused layer"):
        models[0].get_submodule(path).weight.data = new.weight
    with pytest.raises(NotImplementedError, match="requires_grad cannot be set"):
        models[0].get_submodule(path).bias.requires_grad_(False)
    for model in models:
        model.get_submodule(path).weight = torch.nn.Parameter(pm.quantize(new.weight, "nf4"), False)
    assert_same_state(*models)
    assert_same_logits(*models)


@pytest.mark.parametrize("name", ["self_attn.v_proj", "mlp.gate_proj", "mlp.act_fn"])
def test_hooks_see_and_change_what_they_did(name):
    models = make(), make(fuse=False)
    for model in models:
        layer = model.model.layers[0].get_submodule(name)
        layer.register_forward_hook(lambda _, x, y: y.view(-1).mul_(3).view_as(y))
        layer.register_forward_pre_hook(lambda _, x: x[0] + 1)
    assert_same_logits(*models)
    assert not tiny.logits(models[0]).allclose(tiny.logits(make()), atol=1e-3)


def add_lora(model, *targets):
    peft = pytest.importorskip("peft")
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=[*targets]), model)


def triple(x):
    x.data.mul_(3)  # which leaves no trace in its version


class Tripling(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        triple(x)
        return self.layer(x)


def write_before(block, name):
    block.get_submodule(name).register_forward_pre_hook(lambda _, x: triple(x[0]))


def write_after(block, name):
    block.get_submodule(name).register_forward_hook(lambda _, x, y: triple(x[0]))


def write_to_the_bias(block, name):
    block.get_submodule(name).register_forward_pre_hook(lambda layer, _: triple(layer.bias))


def write_in_a_method(block, name):
    layer = block.get_submodule(name)
    layer.forward = lambda x, old=layer.forward: triple(x) or old(x)


def write_in_a_wrapper(block, name):
    block.set_submodule(name, Tripling(block.get_submodule(name)))


def write_before_an_adapter(block, name):
    add_lora(block, name)
    write_before(block, name)


@pytest.mark.parametrize(
    "install",
    [
        *(write_before, write_after, write_to_the_bias),
        *(write_in_a_method, write_in_a_wrapper, write_before_an_adapter),
    ],
)
def test_code_between_the_projections_may_write_in_place(install):
    models = make(), make(fuse=False)
    for model in models:
        install(model.model.layers[0], "self_attn.k_proj")
        install(model.model.layers[1], "mlp.up_proj")
    with torch.inference_mode():
        assert_same_logits(*models)


def test_a_global_hook_may_write_in_place():
    def hook(layer, x, _):
        if isinstance(layer, pm.Linear):
            x[0].mul_(1.1)

    with register_module_forward_hook(hook):
        assert_same_logits(make(), make(fuse=False))


@pytest.mark.parametrize("register", ["register_forward_pre_hook", "register_forward_hook"])
def test_a_block_s_hooks_may_call_its_projections(register):
    def hook(block, _, keywords, *__):
        block.q_proj(x := keywords["hidden_states"])
        triple(x)
        values.append(block.v_proj(x))

    values, models = [], (make(), make(fuse=False))
    for model in models:
        getattr(model.model.layers[0].self_attn, register)(hook, with_kwargs=True)
    assert_same_logits(*models)
    torch.testing.assert_close(*values)


def test_backward_hooks_see_and_change_what_they_did():
    gradients = []
    for model in (make(), make(fuse=False)):
        first, second = model.model.layers
        first.self_attn.k_proj.register_full_backward_hook(lambda _, dx, __: (5 * dx[0],))
        second.mlp.up_proj.register_full_backward_pre_hook(lambda _, dy: (5 * dy[0],))
        model(tiny.IDS, labels=tiny.IDS).loss.backward()
        gradients.append(model.model.embed_tokens.weight.grad)
    torch.testing.assert_close(*gradients)
    with pytest.raises(NotImplementedError, match="takes no hook"):
        make().model.layers[0].mlp.up_proj.bias.register_hook(print)


def test_adapters_and_hooks_after_the_projections_keep_one_matmul():
    model = make()
    add_lora(model, "k_proj", "up_proj")
    for layer in model.model.layers:
        for module in (layer.self_attn, layer.self_attn.o_proj, layer.mlp.down_proj):
            module.register_forward_hook(lambda *_: None)
    assert len(joint_matmuls(model)) == 4


def test_freezing_a_layer_leaves_the_others_training():
    block = make().model.layers[0].self_attn
    block.q_proj.requires_grad_(False)
    trains = [layer.bias.requires_grad for layer in (block.q_proj, block.k_proj, block.v_proj)]
    assert trains == [False, True, True]


def test_a_part_works_by_itself():
    x, layers = torch.randn(3, 64), [make(fuse).model.layers[0].self_attn for fuse in (True, False)]
    layers[0].q_proj(x)
    x += 1
    torch.testing.assert_close(layers[0].k_proj(x), layers[1].k_proj(x))


def test_looking_at_a_part_s_weight_copies_nothing():
    layer = make().model.layers[0].mlp.up_proj
    with mock.patch("packmul.weight.slicing.assemble", side_effect=AssertionError):
        w = layer.weight
        assert (w.shape, w.dtype, w.device.type) == ((96, 64), torch.float32, "cpu")
        assert isinstance(w, pm.Weight)
        assert isinstance(w, torch.nn.Parameter)
    x = torch.randn(3, 64)
    torch.testing.assert_close(torch.nn.functional.linear(x, w, layer.bias), layer(x))


def test_layers_that_differ_stay_apart():
    model = make(fuse=False, skip=["0.self_attn.k_proj", "0.mlp.up_proj"])
    pm.quantize_model(model, "int8")
    assert joint_matmuls(model) == [None, pm.swiglu]  # those of layer 1


def test_an_mlp_that_does_more_is_left_alone():
    config = transformers.Gemma3nTextConfig(
        hidden_size=64, intermediate_size=96, num_hidden_layers=5, num_kv_shared_layers=0
    )
    mlp = transformers.models.gemma3n.modeling_gemma3n.Gemma3nTextMLP(config)
    assert type(pm.quantize_model(mlp, "int4").gate_proj) is pm.Linear


def test_copies_are_fused_and_independent():
    model, file = make(), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    twins = [copy.deepcopy(model), torch.load(file, weights_only=False)]
    model.load_state_dict(make(shift=1).state_dict())
    for twin in twins:
        assert isinstance(twin.model.layers[0].mlp, type(tiny.build().model.layers[0].mlp))
        assert joint_matmuls(twin) == [None, pm.swiglu] * 2
        assert_same_logits(twin, make())


@pytest.mark.parametrize("training", [False, True])
def test_gradients_are_those_of_the_unfused_model(training):
    gradients = []
    for model in (make(), make(fuse=False)):
        model.train(training)(tiny.IDS, labels=tiny.IDS).loss.backward()
        gradients.append(model.model.embed_tokens.weight.grad)
    torch.testing.assert_close(*gradients)


@one_architecture
def test_the_gate_stays_fused_in_training(target):
    model = make(dtype=torch.bfloat16).to(target.device).train()
    twin, ids = tiny.dequantized(model, torch.float64), tiny.IDS.to(target.device)
    with mock.patch.object(joint, "linear", wraps=joint.linear) as spy:
        model(ids, labels=ids).loss.backward()
    epilogues = [call.kwargs["epilogue"] for call in spy.call_args_list]
    assert epilogues == [None, None if target.gpu is None else pm.swiglu] * 2
    twin(tiny.IDS, labels=tiny.IDS).loss.backward()
    ours, exact = model.model.layers[0].mlp, twin.model.layers[0].mlp
    for found, wanted in [
        (model.model.embed_tokens.weight.grad, twin.model.embed_tokens.weight.grad),
        (ours.up_proj.joint.bias.grad[0::2], exact.gate_proj.bias.grad),
        (ours.up_proj.joint.bias.grad[1::2], exact.up_proj.bias.grad),
    ]:
        atol = 0.03 * wanted.abs().max().item()
        torch.testing.assert_close(found.cpu().double(), wanted, rtol=0, atol=atol)


def test_slices_give_their_gradients_back_in_one_piece(monkeypatch):
    monkeypatch.setattr(fusion, "_gains_from_epilogues", lambda _: False)
    gradients, x = [], normal(2, 3, 64, dtype=torch.float32).requires_grad_()
    for model in (make(), make(fuse=False)):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            gradients += torch.autograd.grad(model.model.layers[0].mlp(x).square().sum(), x)
        assert "aten::slice_backward" not in {event.name for event in profile.events()}
    torch.testing.assert_close(*gradients)


def test_a_compiled_model_is_one_graph_of_four_matmuls_a_layer():
    model, graphs = make(), []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    with torch.no_grad():
        found = torch.compile(model, backend=backend, fullgraph=True)(tiny.IDS, use_cache=False)
    torch.testing.assert_close(found.logits, tiny.logits(model))
    (graph,) = graphs
    assert sum("packmul" in str(node.target) for node in graph.graph.nodes) == 8


def test_accelerate_s_hooks_call_the_fused_code():
    model = tiny.build(dtype=torch.float32, num_key_value_heads=1)
    attach_execution_device_hook(model, "cpu")
    assert len(joint_matmuls(pm.quantize_model(model, "int4"))) == 4


def test_accelerate_dispatches_it():
    model = dispatch_model(make(), {"model": "cpu", "lm_head": "cpu"}, force_hooks=True)
    assert_same_logits(model, make())


def test_replaced_methods_swapped_layers_and_global_hooks_count():
    models = make(), make(fuse=False)
    for model in models:
        first, second = (layer.mlp for layer in model.model.layers)
        first.up_proj.forward = lambda x, old=first.up_proj.forward: 2 * old(x)
        second.gate_proj, second.up_proj = second.up_proj, second.gate_proj
    assert_same_logits(*models)
    with register_module_forward_hook(lambda m, _, y: 2 * y if isinstance(m, pm.Linear) else y):
        assert_same_logits(make(), make(fuse=False))


def test_warmup_prepares_the_plain_kernel_for_a_hooked_gate(simulate):
    simulate("sm_90")
    mlp = make(dtype=torch.bfloat16).model.layers[0].mlp
    mlp.up_proj.register_forward_hook(lambda *_: None)
    assert [site.epilogue for site in find_sites(mlp, None, None, (), False)] == [None, None]


def test_fuse_must_be_a_flag():
    with pytest.raises(TypeError, match="fuse is 'no'"):
        make(fuse="no")
