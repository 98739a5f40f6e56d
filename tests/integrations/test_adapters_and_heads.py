"""What fine-tuning trains stays dense, whether it came before the quantization or after."""

import copy

import peft
import pytest
import torch
import transformers
from torch import nn

import packmul as pm
from tests.checkpoints import gguf_models
from tests.models import tiny
from tests.models.tiny import IDS

F32 = torch.float32
TARGETS = {"target_modules": ["q_proj", "up_proj"]}


pytestmark = pytest.mark.filterwarnings("ignore:The PEFT config", "ignore:target_parameters")


@pytest.fixture(autouse=True)
def seed():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield


def packed(model):
    return [name for name, module in model.named_modules() if isinstance(module, pm.Linear)]


def adapt(model, config):
    """Most adapters start with a factor of 0, which would leave the other without a gradient."""
    torch.manual_seed(1)
    model = peft.get_peft_model(model, config)
    for values in model.parameters():
        if values.requires_grad:
            values.data += 0.02 * torch.randn_like(values)
    return model


def gradients(model):
    torch.manual_seed(2)
    model.train()(input_ids=IDS, use_cache=False).logits.float().sin().sum().backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_trains_like(model, dense):
    found, wanted = gradients(model), gradients(dense)
    assert wanted
    assert found.keys() == wanted.keys()
    ours, theirs = (
        torch.cat([each[name].flatten() for name in wanted]) for each in (found, wanted)
    )
    assert (ours - theirs).norm() < 0.05 * theirs.norm()


def task_model(architecture, task):
    config = tiny.build(architecture, F32, pad_token_id=0).config
    return getattr(transformers, f"AutoModelFor{task}").from_config(config).eval()


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(target_modules=["q_proj", "lm_head"]),
        peft.AdaLoraConfig(total_step=10, **TARGETS),
        peft.OFTConfig(oft_block_size=16, **TARGETS),
        peft.IA3Config(feedforward_modules=["up_proj"], **TARGETS),
        peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
        peft.PrefixTuningConfig(
            task_type="CAUSAL_LM", num_virtual_tokens=2, prefix_projection=True
        ),
    ],
    ids=lambda config: config.peft_type.value,
)
@pytest.mark.parametrize("adapted_first", [True, False])
@pytest.mark.filterwarnings("ignore:Position ids are not supported")
def test_an_adapter_trains_in_either_order(config, adapted_first):
    dense = adapt(tiny.build(dtype=F32), copy.deepcopy(config))
    if adapted_first:
        model = pm.quantize_model(copy.deepcopy(dense).requires_grad_(False), "int8")
        for name, values in dense.named_parameters():
            if values.requires_grad:
                model.get_parameter(name).requires_grad_()
    else:
        model = adapt(pm.quantize_model(tiny.build(dtype=F32), "int8"), copy.deepcopy(config))
    assert len(packed(model)) == 14
    assert_trains_like(model, dense)


@pytest.mark.parametrize(
    ("architecture", "options", "count"),
    [
        ("llama", {"use_dora": True, **TARGETS}, 14),
        ("qwen3_moe", {"target_modules": "all-linear"}, 10),
    ],
)
@pytest.mark.filterwarnings("error:.*stay dense")
def test_dora_and_adapters_on_experts_may_come_first(architecture, options, count):
    dense = adapt(tiny.build(architecture, F32), peft.LoraConfig(**options))
    model = pm.quantize_model(copy.deepcopy(dense), "int8")
    assert sum(isinstance(module, pm.Linear | pm.MoE) for module in model.modules()) == count
    assert_trains_like(model, dense)


def test_an_adapter_that_reads_a_weight_keeps_it_dense():
    config = peft.LoraConfig(target_modules=[], target_parameters=["q_proj.weight"])
    dense = adapt(tiny.build(dtype=F32), config)
    with pytest.warns(UserWarning, match="stay dense: it needs their weights"):
        model = pm.quantize_model(copy.deepcopy(dense), "int8")
    assert len(packed(model)) == 12
    assert_trains_like(model, dense)


def test_modules_to_save_stay_dense_or_become_so():
    config = peft.LoraConfig(modules_to_save=["gate_proj", "lm_head", "embed_tokens"], **TARGETS)
    model = tiny.build(dtype=F32, tie_word_embeddings=True)
    dense = adapt(copy.deepcopy(model), config)
    assert_trains_like(pm.quantize_model(copy.deepcopy(dense), "int8"), dense)
    dense.zero_grad()
    assert_trains_like(adapt(pm.quantize_model(model, "int8", head="int8"), config), dense)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj"], "trainable_token_indices": [3, 14]},
        {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True},
        {"target_modules": ["lm_head"]},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings", "ignore:Setting `save_embedding")
def test_a_packed_head_takes_the_dense_model_s_adapter(options, tmp_path):
    model = pm.quantize_model(tiny.build(dtype=F32, tie_word_embeddings=True), "int8", head="int8")
    dense = adapt(tiny.dequantized(model), peft.LoraConfig(**options))
    dense.save_pretrained(tmp_path)
    model = peft.PeftModel.from_pretrained(model, tmp_path, is_trainable=True)
    torch.testing.assert_close(tiny.logits(model), tiny.logits(dense))
    assert_trains_like(model, dense)


def with_packed_head(tied=True):
    return pm.quantize_model(tiny.build(dtype=F32, tie_word_embeddings=tied), "int8", head="int4")


def through_transformers(model, folder):
    model.load_adapter(str(folder))
    return model


@pytest.mark.parametrize("load", [peft.PeftModel.from_pretrained, through_transformers])
@pytest.mark.parametrize(("tied", "target"), [(True, "embed_tokens"), (False, "lm_head")])
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings", "ignore:Setting `save_embedding")
def test_an_adapter_s_file_holds_a_packed_head_as_a_dense_one(tied, target, load, tmp_path):
    ours, theirs = (
        adapt(model, peft.LoraConfig(target_modules=[target]))
        for model in (with_packed_head(tied), tiny.dequantized(with_packed_head(tied)))
    )
    ours.save_pretrained(tmp_path)
    torch.testing.assert_close(*map(peft.get_peft_model_state_dict, (ours, theirs)))
    load(model := with_packed_head(tied), tmp_path)
    assert tiny.logits(model).equal(tiny.logits(ours))
    assert isinstance(model.lm_head.weight, pm.Weight)

    theirs.get_submodule(f"model.{'model.' * tied}{target}").weight.data *= 2  # as training may
    theirs.save_pretrained(tmp_path)
    found, wanted = (
        load(m, tmp_path) for m in (with_packed_head(tied), ours.unload().dequantize())
    )
    torch.testing.assert_close(tiny.logits(found), tiny.logits(wanted))


@pytest.mark.parametrize("targets", [["embed_tokens"], ["embed_tokens", "lm_head"]], ids=str)
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_a_merge_unties_a_packed_head_for_good(targets):
    model = adapt(with_packed_head(), peft.LoraConfig(target_modules=targets))
    wanted = tiny.logits(model)
    model.merge_adapter()
    (model := model.unload()).tie_weights()
    model.resize_token_embeddings(wanted.shape[-1] + 2, mean_resizing=False)
    torch.testing.assert_close(tiny.logits(model)[..., :-2], wanted)


@pytest.mark.filterwarnings("ignore:Could not find a config file")
def test_an_adapter_s_file_holds_the_new_rows_of_a_gguf_model(tmp_path):
    """They are random, and PEFT finds no config.json that would tell it of them."""
    gguf_models.export(tiny.build(dtype=F32), file := tmp_path / "model.gguf")

    def resized():
        model = pm.load(file, "cpu", dtype=F32)
        model.resize_token_embeddings(70, mean_resizing=False)
        return model

    model = adapt(resized(), peft.LoraConfig(**TARGETS))
    model.save_pretrained(tmp_path / "adapter")
    found = peft.PeftModel.from_pretrained(resized(), tmp_path / "adapter")
    assert tiny.logits(found).equal(tiny.logits(model))
    assert len(peft.get_peft_model_state_dict(model, save_embedding_layers=False)) == 8


def test_a_layer_that_ln_tuning_names_becomes_dense():
    config, model = peft.LNTuningConfig(**TARGETS), with_packed_head()
    dense = adapt(tiny.dequantized(model), copy.deepcopy(config))
    assert_trains_like(adapt(model, config), dense)


class Bottleneck(nn.Module):
    def __init__(self, names):
        super().__init__()
        self.base = nn.Linear(64, 64).requires_grad_(names[0] == "lora_A")
        for name, shape in zip(names, [(64, 4), (4, 64)], strict=True):
            self.add_module(name, nn.Linear(*shape))


@pytest.mark.parametrize("names", [("lora_A", "lora_B"), ("shrink", "expand")], ids=str)
def test_an_adapter_of_one_s_own_is_known_by_its_name_or_its_frozen_base(names):
    assert packed(pm.quantize_model(Bottleneck(names), "int4")) == ["base"]


def test_a_model_with_a_few_frozen_layers_is_quantized_whole():
    model = tiny.build()
    model.model.layers[0].self_attn.requires_grad_(False)
    assert len(packed(pm.quantize_model(model, "int4"))) == 14


@pytest.mark.parametrize(
    ("architecture", "task"),
    [
        ("llama", "TokenClassification"),
        ("llama", "QuestionAnswering"),
        ("gpt2", "SequenceClassification"),
        ("bert", "MultipleChoice"),
        ("t5", "SequenceClassification"),
    ],
)
def test_only_a_task_s_head_stays_dense(architecture, task):
    model = task_model(architecture, task)
    body = packed(pm.quantize_model(copy.deepcopy(model.base_model), "int4"))
    assert packed(pm.quantize_model(model, "int4")) == [
        f"{model.base_model_prefix}.{name}" for name in body
    ]


def test_the_head_of_one_s_own_reward_model_stays_dense():
    def head():
        return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))

    parts = {"policy": tiny.build(), "reward": head(), "others": nn.ModuleList([head(), head()])}
    parts["tower"] = nn.Sequential(nn.TransformerEncoderLayer(64, 2, 64))
    pm.quantize_model(nn.ModuleDict(parts), "int4")
    assert [len(packed(part)) for part in parts.values()] == [14, 0, 0, 2]


@pytest.mark.parametrize("way", ["load", "PackmulConfig"])
def test_a_stored_classifier_trains(tmp_path, way):
    dense = task_model("llama", "SequenceClassification")
    dense.save_pretrained(tmp_path)
    if way == "load":
        model = pm.load(tmp_path, "cpu", format="int8")
    else:
        model = type(dense).from_pretrained(tmp_path, quantization_config=pm.PackmulConfig("int8"))
    config = peft.LoraConfig(task_type="SEQ_CLS", **TARGETS)
    assert_trains_like(adapt(model, config), adapt(dense, config))


def test_a_head_that_was_stored_quantized_trains(tmp_path):
    model = pm.quantize_model(task_model("llama", "SequenceClassification"), "int8")
    pm.save(model, tmp_path / "dense")
    values = pm.quantize_model(model.score, "int8").weight.dequantize()
    pm.save(model, tmp_path / "packed")
    found, wanted = (pm.load(tmp_path / name, "cpu") for name in ("packed", "dense"))
    assert found.score.weight.equal(values)
    config = peft.LoraConfig(task_type="SEQ_CLS", **TARGETS)
    assert_trains_like(adapt(found, config), adapt(wanted, config))


def test_a_reward_model_starts_from_a_language_model_with_a_packed_head(tmp_path):
    pm.save(base := pm.quantize_model(tiny.build(dtype=F32), "nf4", head="int8"), tmp_path)
    kind = transformers.AutoModelForSequenceClassification
    model = kind.from_pretrained(tmp_path, num_labels=1, dtype=F32)
    wanted = model.score(base.model(IDS).last_hidden_state[:, -1])
    torch.testing.assert_close(model(IDS).logits, wanted)
    assert len(packed(model)) == 14
