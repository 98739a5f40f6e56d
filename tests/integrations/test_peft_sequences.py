"""Steps that each work alone also work after one another, as they do on the dense twin."""

import peft
import pytest
import torch

import packmul as pm
from tests.integrations.test_peft import F32, adapt, seed  # noqa: F401
from tests.models import tiny
from tests.models.test_families import assert_close
from tests.models.tiny import IDS, logits


def pair(family, **options):
    model = pm.quantize_model(tiny.build(family, F32), "int8", group_size=32, **options)
    return model, tiny.dequantized(model)


def test_a_merge_keeps_a_tie_that_assigning_a_state_has_loosened(tmp_path):
    model = adapt(pair("gpt2")[0], ["c_attn"])
    model.load_state_dict(model.state_dict(), assign=True)
    (merged := model.merge_and_unload()).save_pretrained(tmp_path)
    assert merged.config.tie_word_embeddings
    assert_close(logits(type(merged).from_pretrained(tmp_path)), logits(merged.eval()))


@pytest.mark.parametrize("target", ["attn.c_proj", "c_attn"])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_dora_joins_an_adapter_that_was_made_for_a_conv1d(target):
    def with_dora(model):
        torch.manual_seed(2)
        config = peft.LoraConfig(target_modules=[target], use_dora=True, init_lora_weights=False)
        model.add_adapter("dora", config)
        model.set_adapter("dora")
        return model.eval()

    rounded = pair("gpt2")[1]
    model = pm.quantize_model(adapt(tiny.build("gpt2", F32), [target]), "int8", group_size=32)
    assert_close(logits(with_dora(model)), logits(with_dora(adapt(rounded, [target]))))


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_a_conv1d_under_an_adapter_gets_its_own_layout_back(use_dora):
    model, twin = (adapt(each, use_dora=use_dora).eval() for each in pair("gpt2"))
    model.dequantize()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert_close(logits(model), logits(twin))
    assert_close(logits(model.merge_and_unload()), logits(twin))


@pytest.mark.parametrize(
    ("family", "options", "change"),
    [
        ("llama", {}, lambda model: model.dequantize()),
        ("llama", {"fuse": False}, lambda model: model.dequantize()),
        ("mixtral", {"skip": "self_attn"}, lambda model: model.dequantize()),
        ("gpt2", {"head": "int8"}, lambda model: model.resize_token_embeddings(200)),
    ],
)
def test_an_optimizer_from_before_does_not_leave_dense_weights_untrained(family, options, change):
    model = pair(family, **options)[0]
    outdated = torch.optim.SGD(model.parameters(), lr=0.1)
    change(model)
    model(IDS, labels=IDS).loss.backward()
    with pytest.raises(RuntimeError, match="holds a weight that was replaced"):
        outdated.step()
    before = logits(model)
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert not logits(model).equal(before)


def test_a_fused_layer_that_was_given_its_own_weight_still_moves():
    config = peft.IA3Config(target_modules=["q_proj"], feedforward_modules=[])
    before = logits(model := pair("llama")[0])
    model = peft.get_peft_model(model, config).unload().to(torch.bfloat16)
    assert {values.dtype for values in model.parameters()} == {torch.bfloat16}
    assert (logits(model) - before).norm() < 0.05 * before.norm()


@pytest.mark.filterwarnings("ignore:.*bias")
def test_an_earlier_adapters_biases_are_freed_for_a_later_one():
    def trained(model):
        model.add_adapter("later", peft.LoraConfig(target_modules=["q_proj"]))
        return sorted(name for name, values in model.named_parameters() if values.requires_grad)

    model, twin = (adapt(tiny.build("gpt_oss", F32), ["o_proj"], bias="lora_only") for _ in "ab")
    assert trained(pm.quantize_model(model, "int8", group_size=32)) == trained(twin)


@pytest.mark.parametrize(
    "options",
    [{"targets": ["c_attn"], "modules_to_save": ["wte"]}, {"targets": ["wte"], "use_dora": True}],
    ids=["modules_to_save", "dora"],
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:.*tie")
def test_a_packed_head_can_be_tied_to_an_embedding_that_has_become_dense(options):
    model, twin = (adapt(each, **options).eval() for each in pair("gpt2", head="int8"))
    for each in (model, twin):
        each.tie_weights()
    assert_close(logits(model), logits(twin))


def test_tying_leaves_a_packed_pair_packed():
    (model := pair("gpt2", head="int8")[0]).tie_weights()
    assert type(model.lm_head.weight) is pm.Weight
    assert model.lm_head.weight is model.get_input_embeddings().weight
    model.lm_head = torch.nn.Identity()
    model.tie_weights()
    assert model.lm_head.weight is model.get_input_embeddings().weight
