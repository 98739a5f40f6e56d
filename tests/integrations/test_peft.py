"""PEFT's LoRA on quantized models, against the same adapters on their dequantized twins."""

import functools
import re
import runpy

import peft
import pytest
import torch
import transformers
from huggingface_hub import constants

import packmul as pm
from tests import pages
from tests.models import tiny
from tests.models.tiny import IDS, logits

F32, BF16 = torch.float32, torch.bfloat16
each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


@pytest.fixture(autouse=True)
def seed():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Of a dense model whose q, k and v have biases."""
    path = tmp_path_factory.mktemp("dense")
    tiny.build("qwen2", num_key_value_heads=1).save_pretrained(path)
    return path


@pytest.fixture(params=["load", "unfused", "quantize_model", "PackmulConfig"])
def make(request, folder):
    def quantized(dtype=F32):
        if request.param in ("load", "unfused"):
            return pm.load(folder, "cpu", format="int4", dtype=dtype, fuse=request.param == "load")
        load = transformers.AutoModelForCausalLM.from_pretrained
        if request.param == "PackmulConfig":
            return load(folder, dtype=dtype, quantization_config=pm.PackmulConfig("int4"))
        pm.quantize_model(model := load(folder, dtype=dtype), "int4")
        return model

    return quantized


def adapt(model, targets="all-linear", lora_alpha=0.5, **options):
    """The adapters start from seeded values, about as large as the weights."""
    torch.manual_seed(1)
    config = peft.LoraConfig(
        r=4, lora_alpha=lora_alpha, target_modules=targets, init_lora_weights=False, **options
    )
    return peft.get_peft_model(model, config)


def gradients(model):
    ids = IDS.to(model.device)
    model.train().zero_grad()
    model(ids, labels=ids, use_cache=False).loss.backward()
    return {name: p.grad.cpu() for name, p in model.named_parameters() if p.requires_grad}


def adapt_with_twin(model, targets="all-linear"):
    twin = adapt(tiny.dequantized(model), targets)
    model = adapt(model, targets)
    peft.set_peft_model_state_dict(model, peft.get_peft_model_state_dict(twin))
    return model, twin


def assert_gradients(found, wanted, tolerance=1e-4):
    assert found.keys() == wanted.keys()
    for name, each in wanted.items():
        assert (found[name] - each).norm() < tolerance * each.norm(), name


@pytest.mark.parametrize(
    ("targets", "count"), [("all-linear", 7), (["q_proj", "v_proj"], 2), (["up_proj"], 1)], ids=str
)
def test_adapters_get_the_gradients_of_the_dense_model(make, targets, count):
    model, twin = adapt_with_twin(make(), targets)
    torch.testing.assert_close(logits(model), logits(twin))
    assert_gradients(found := gradients(model), gradients(twin))
    assert len(found) == 2 * 2 * count


@pytest.mark.parametrize("architecture", ["gpt2", "mixtral"])
def test_other_architectures(architecture):
    pm.quantize_model(model := tiny.build(architecture, F32), "int4")
    targets = ["c_attn"] if architecture == "gpt2" else ["q_proj", "o_proj"]
    before = logits(model)
    model = adapt(model, targets)
    assert all(each.norm() > 0 for each in gradients(model).values())
    with model.eval().disable_adapter():
        torch.testing.assert_close(logits(model), before)


@each_device
@pytest.mark.parametrize("widened", [True, False])
def test_adapters_on_a_16_bit_model(folder, device, widened):
    model = pm.load(folder, device, format="int4")
    twin = adapt(tiny.dequantized(model))
    model = peft.get_peft_model(model, twin.peft_config["default"], autocast_adapter_dtype=widened)
    peft.set_peft_model_state_dict(model, peft.get_peft_model_state_dict(twin))
    found = gradients(model)
    assert {each.dtype for each in found.values()} == {F32 if widened else BF16}
    assert_gradients(found, gradients(twin), 0.05)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(make, reentrant):
    model = adapt(make(), ["k_proj", "gate_proj"])
    wanted, calls = gradients(model), []
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    model.get_base_model().model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    assert_gradients(gradients(model), wanted)
    assert len(calls) == 2


@each_device
def test_prepare_model_for_kbit_training(folder, device):
    """It widens the model to float32, which a GPU's kernels take only under autocast."""
    model = peft.prepare_model_for_kbit_training(pm.load(folder, device, format="int4"))
    model, twin = adapt_with_twin(model)
    with torch.autocast(device, BF16):
        found = gradients(model)
    assert_gradients(found, gradients(twin), 0.05)


def test_trainer(make, tmp_path):
    model = adapt(make(BF16), lora_alpha=8)
    options = {"max_steps": 4, "learning_rate": 1e-2, "save_steps": 4, "logging_steps": 1}
    arguments = transformers.TrainingArguments(
        tmp_path, use_cpu=True, bf16=True, report_to="none", disable_tqdm=True, **options
    )
    data = [{"input_ids": IDS[0], "labels": IDS[0]}] * 2
    (trainer := transformers.Trainer(model, arguments, train_dataset=data)).train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < losses[0] - 0.1
    saved = peft.PeftModel.from_pretrained(make(BF16), tmp_path / "checkpoint-4")
    torch.testing.assert_close(*map(peft.get_peft_model_state_dict, (saved, model)), rtol=0, atol=0)


def test_data_parallel_names_the_remedy():
    wrapper = torch.nn.DataParallel(pm.Linear.from_dense(torch.nn.Linear(64, 8), "int4"))
    with pytest.raises(NotImplementedError, match="launch with torchrun"):
        wrapper.replicate(wrapper.module, [0, 1])


def test_saving_and_loading_an_adapter(make, tmp_path):
    model = adapt(make())
    model.save_pretrained(tmp_path)
    assert logits(peft.PeftModel.from_pretrained(make(), tmp_path)).equal(logits(model))


def test_generating_with_and_without_the_adapter(make):
    before = logits(base := make())
    model, twin = adapt_with_twin(base)
    found, wanted = (
        each.generate(IDS, max_new_tokens=6, do_sample=False) for each in (model, twin)
    )
    assert found.equal(wanted)
    assert not logits(model).allclose(before, atol=1e-2)
    with model.disable_adapter():
        torch.testing.assert_close(logits(model), before)
    torch.testing.assert_close(logits(model.unload()), before)


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("safe", [False, True])
def test_merging_makes_the_adapted_layers_dense(make, safe, dora, tmp_path):
    """The adapter is far smaller than a step between codes, so rounding would lose it."""
    before = logits(model := make())
    model = adapt(model, ["q_proj", "up_proj", "down_proj"], lora_alpha=0.01, use_dora=dora)
    wanted = logits(model)
    merged = model.merge_and_unload(safe_merge=safe)
    assert (logits(merged) - wanted).norm() < 0.01 * (wanted - before).norm()
    layer = merged.model.layers[1]
    assert [type(m) for m in layer.self_attn.children()] == [torch.nn.Linear, *[pm.Linear] * 3]
    assert type(layer.mlp.down_proj) is torch.nn.Linear
    pm.save(merged, tmp_path)
    torch.testing.assert_close(logits(pm.load(tmp_path, "cpu", dtype=F32)), logits(merged))


def test_a_model_that_merging_leaves_dense_is_saved_as_such(make, tmp_path):
    merged = adapt(make()).merge_and_unload()
    merged.save_pretrained(tmp_path)
    assert "quantization_config" not in (tmp_path / "config.json").read_text()
    assert logits(type(merged).from_pretrained(tmp_path)).equal(logits(merged.dequantize()))


def test_merging_one_adapter_and_unmerging_it(folder):
    before = logits(model := pm.load(folder, "cpu", format="int4", dtype=F32))
    model = adapt(model, ["v_proj"])
    model.add_adapter("other", peft.LoraConfig(target_modules=["o_proj"]))
    wanted = logits(model)
    model.merge_adapter(["default"])
    torch.testing.assert_close(logits(model), wanted)
    assert type(model.get_base_model().model.layers[0].self_attn.o_proj.base_layer) is pm.Linear
    with model.disable_adapter():
        torch.testing.assert_close(logits(model), before)


@pytest.mark.parametrize(
    "config",
    [
        peft.LoHaConfig(target_modules=["k_proj"], init_weights=False),
        peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[], init_ia3_weights=False),
        peft.OFTConfig(target_modules=["gate_proj"], oft_block_size=16, init_weights=False),
        peft.LoraConfig(target_modules=["embed_tokens", "lm_head"], init_lora_weights=False),
    ],
    ids=lambda config: config.peft_type.value,
)
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_merging_other_adapters(config, tmp_path):
    model = tiny.build("qwen2", F32, num_key_value_heads=1, tie_word_embeddings=True)
    model = peft.get_peft_model(pm.quantize_model(model, "int4", head="int8"), config)
    wanted = logits(model)
    pm.save(model.merge_and_unload(), tmp_path)
    found = logits(pm.load(tmp_path, "cpu", dtype=F32))
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("adapted_first", [False, True])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_merging_into_transposed_layers(adapted_first):
    model = tiny.build("gpt2", F32)
    if not adapted_first:
        pm.quantize_model(model, "int4")
    model = adapt(model, ["c_proj"], fan_in_fan_out=True)
    if adapted_first:
        pm.quantize_model(model, "int4")
    wanted = logits(model)
    model.merge_adapter()
    torch.testing.assert_close(logits(model), wanted)
    torch.testing.assert_close(logits(merged := model.merge_and_unload()), wanted)
    assert type(merged.transformer.h[0].attn.c_proj) is transformers.pytorch_utils.Conv1D


@each_device
@pytest.mark.parametrize("dropout", [0.0, 1e-9])
def test_dora_gets_the_gradients_of_the_dense_model(folder, device, dropout):
    model = pm.load(folder, device, format="int4", dtype=F32 if device == "cpu" else BF16)
    twin = adapt(tiny.dequantized(model), use_dora=True, lora_dropout=dropout)
    model = adapt(model, use_dora=True, lora_dropout=dropout)
    peft.set_peft_model_state_dict(model, peft.get_peft_model_state_dict(twin))
    assert_gradients(gradients(model), gradients(twin), 1e-4 if device == "cpu" else 0.1)
    assert sum(isinstance(module, pm.Linear) for module in model.modules()) == 14


@pytest.mark.sim
@pytest.mark.parametrize("target", ["v_proj", "o_proj"])
def test_dora_under_torch_compile(simulate, target):
    """It reads the weight, of a fused layer or a plain one."""
    simulate("sm_90")
    model = pm.quantize_model(tiny.build(num_hidden_layers=1), "int4")
    twin = adapt(tiny.dequantized(model), [target], use_dora=True)
    model = adapt(model, [target], use_dora=True)
    layer = getattr(model.get_base_model().model.layers[0].self_attn, target)
    layer.compile(backend="aot_eager", fullgraph=target == "o_proj")
    assert_gradients(gradients(model), gradients(twin), 0.05)


@pytest.mark.parametrize("start", ["pissa", "olora"])
def test_starts_that_rewrite_the_weight_are_refused_and_harm_nothing(folder, start):
    before = logits(model := pm.load(folder, "cpu", format="int4"))
    with pytest.raises(NotImplementedError, match=r"does not support.*dequantize\(\)"):
        peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=start))
    assert logits(model).equal(before)


@pytest.mark.parametrize(("bias", "fuse"), [("all", False), ("lora_only", True)])
@pytest.mark.filterwarnings("ignore:.*bias")
def test_biases_go_on_training_after_a_merge(folder, bias, fuse):
    def trained(model):
        model = adapt(model, ["v_proj"], bias=bias)
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
        for _ in range(2):
            optimizer.zero_grad()
            model(IDS, labels=IDS).loss.backward()
            optimizer.step()
            model.merge_adapter()
            model.unmerge_adapter()
        return peft.get_peft_model_state_dict(model)

    model = pm.load(folder, "cpu", format="int4", dtype=F32, fuse=fuse)
    wanted = trained(tiny.dequantized(model))
    torch.testing.assert_close(trained(model), wanted)
    assert sum(name.endswith("bias") for name in wanted) == (6 if bias == "all" else 2)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("qwen2", {"target_modules": ["v_proj"]}),
        ("gpt_oss", {"target_modules": [], "target_parameters": ["mlp.experts.down_proj"]}),
    ],
)
def test_an_optimizer_that_a_merge_has_outdated_does_not_step(family, targets):
    def all_biases():
        return [p for name, p in model.named_parameters() if name.endswith("bias")]

    model = pm.quantize_model(tiny.build(family, F32, num_key_value_heads=1), "int4", group_size=32)
    model = peft.get_peft_model(model, peft.LoraConfig(**targets))
    outdated = torch.optim.SGD([bias.requires_grad_() for bias in all_biases()], lr=0.1)
    model.merge_adapter()
    model.unmerge_adapter()
    biases = all_biases()
    model(IDS, labels=IDS).loss.backward()
    before = torch.cat([bias.detach().flatten() for bias in biases])
    with pytest.raises(RuntimeError, match="holds a bias that was replaced"):
        outdated.step()
    torch.optim.SGD(biases, lr=0.1).step()
    wanted = before - 0.1 * torch.cat([bias.grad.flatten() for bias in biases])
    torch.testing.assert_close(torch.cat([bias.flatten() for bias in biases]), wanted)


@pytest.mark.filterwarnings("ignore:.*bias")
def test_a_shared_bias_goes_on_training_when_one_layer_has_left(folder):
    def stepped(model):
        model = adapt(model, ["q_proj"], bias="all", modules_to_save=["k_proj"])
        gradients(model)
        torch.optim.SGD(model.parameters(), lr=1.0).step()
        return logits(model)

    model = pm.load(folder, "cpu", format="int4", dtype=F32)
    wanted = stepped(tiny.dequantized(model))
    torch.testing.assert_close(stepped(model), wanted)


@pytest.mark.filterwarnings("ignore:.*bias")
def test_an_optimizer_that_unfusing_has_outdated_does_not_step(folder):
    model = pm.load(folder, "cpu", format="int4", dtype=F32)
    outdated = torch.optim.SGD(model.parameters(), lr=0.1)
    gradients(adapt(model, ["v_proj"], bias="lora_only"))
    with pytest.raises(RuntimeError, match="holds a bias that was replaced"):
        outdated.step()


def test_an_optimizer_from_before_experts_biases_were_interleaved_does_not_step():
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_local_experts": 4, "vocab_size": 8}
    config = transformers.OpenAIPrivacyFilterConfig(
        **sizes, num_hidden_layers=1, pad_token_id=None, eos_token_id=None
    )
    model = transformers.OpenAIPrivacyFilterModel(config)
    biases = [p for name, p in model.named_parameters() if name.endswith("_proj_bias")]
    outdated = torch.optim.SGD(biases, lr=0.1)
    pm.quantize_model(model, "int4")
    with pytest.raises(RuntimeError, match="holds a bias that was replaced"):
        outdated.step()


@pytest.mark.parametrize("thaws", [False, True])
def test_an_optimizer_from_before_fusing_or_thawing_does_not_step(thaws):
    model = tiny.build("qwen2", F32, num_key_value_heads=1)
    if thaws:
        pm.quantize_model(model, "int4").requires_grad_(False)
    outdated = torch.optim.SGD([p for p in model.parameters() if p.dim() == 1], lr=0.1)
    if thaws:
        model.dequantize()
        outdated.step()  # the new biases are frozen too, so it misses nothing
        model.requires_grad_()
    else:
        pm.quantize_model(model, "int4")
    with pytest.raises(RuntimeError, match="holds a bias that was replaced"):
        outdated.step()


def test_fused_layers_train_all_biases_as_one_parameter(folder):
    """Otherwise the state of an optimizer that an earlier release saved would not fit."""
    model = adapt(pm.load(folder, "cpu", format="int4", dtype=F32), ["v_proj"], bias="all")
    assert sum(p.requires_grad and p.dim() == 1 for p in model.parameters()) == 2


@pytest.mark.parametrize("target", ["q_proj", "o_proj"])
def test_glora_asks_for_dense_targets(folder, target):
    before = logits(model := pm.load(folder, "cpu", format="int4", dtype=F32))
    config = peft.GloraConfig(target_modules=[target])
    with pytest.raises(NotImplementedError, match=r"GLoRA computes with .* dense with skip="):
        peft.get_peft_model(model, config)
    assert logits(model).equal(before)
    model = pm.load(folder, "cpu", format="int4", dtype=F32, skip=target)
    wanted = logits(model)
    torch.testing.assert_close(logits(peft.get_peft_model(model, config)), wanted)


def test_the_page(monkeypatch, folder, tmp_path):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    training, experts, merging, _ = pages.examples("docs/finetuning.md")
    exec(experts, {"peft": peft})
    exec(training, names := {"checkpoint": folder, "ids": IDS, "adapter_folder": tmp_path})
    model = names["model"].float()
    for name, values in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(values, std=0.1)
    wanted = logits(model)
    monkeypatch.chdir(tmp_path)
    exec(merging, names)
    torch.testing.assert_close(logits(names["merged"]), wanted, rtol=0, atol=0.02)
    assert type(pm.load("merged", "cpu").model.layers[0].self_attn.o_proj) is pm.Linear


@each_device
@pytest.mark.skipif(constants.HF_HUB_OFFLINE, reason="it downloads a model, and the hub is off")
def test_the_example(pytestconfig, monkeypatch, capsys, device):
    monkeypatch.setattr("torch.cuda.is_available", lambda: device == "cuda")
    if device == "cpu":  # without instructions for bfloat16, torch's backward pass takes most of it
        monkeypatch.setattr(pm, "load", functools.partial(pm.load, dtype=torch.float32))
    runpy.run_path(str(pytestconfig.rootpath / "examples" / "lora.py"), run_name="__main__")
    before, after = map(float, re.findall(r"Loss \w+: (\S+)", capsys.readouterr().out))
    assert after < before / 4
