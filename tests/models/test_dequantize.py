"""`model.dequantize()` and `resize_token_embeddings` give what the dense model has."""

import copy
import pickle

import pytest
import torch
import transformers
from accelerate import cpu_offload

import packmul as pm
from tests.models import families, tiny
from tests.models.test_families import assert_close, logits, with_ternary_weights

F32 = torch.float32


def packed(model):
    return [name for name, values in model.named_parameters() if isinstance(values, pm.Weight)]


@pytest.mark.parametrize(
    "family", ["qwen2", "gpt2", "mixtral", "gpt_oss", "llama4_text", "jetmoe", "gemma4_text"]
)
def test_the_dense_model_comes_back_and_can_be_quantized_again(family):
    with_ternary_weights(dense := families.build(family))
    model = pickle.loads(pickle.dumps(pm.quantize_model(copy.deepcopy(dense), "int8")))
    names = packed(model)
    assert model.dequantize() is model
    assert [*map(type, model.modules())] == [*map(type, dense.modules())]
    assert [*model.state_dict()] == [*dense.state_dict()]
    torch.testing.assert_close(model.state_dict(), dense.state_dict(), rtol=0, atol=0)
    assert all(values.requires_grad for values in model.parameters())
    assert logits(model).equal(logits(dense))
    assert packed(pm.quantize_model(model, "int8")) == names
    assert_close(logits(model), logits(dense))


@pytest.mark.parametrize("family", ["gpt2", "mixtral", "gpt_oss", "llama4_text", "jetmoe"])
def test_no_key_of_the_dense_state_is_skipped(family):
    state = (model := families.build(family)).state_dict()
    lost = state.keys() - pm.quantize_model(model, "int8").state_dict().keys()
    assert lost
    for key in lost:
        with pytest.raises(RuntimeError, match="the state has a dense layer's key"):
            model.load_state_dict({key: state[key]}, strict=False)


@pytest.mark.parametrize("way", ["load", "PackmulConfig"])
def test_a_mixed_recipe_with_a_tied_head_saves_as_a_dense_model(way, tmp_path):
    tiny.build("qwen3_moe", tie_word_embeddings=True).save_pretrained(tmp_path)
    options = {"format": {"o_proj": "int8", "experts": "nf4", "*": "int4"}, "head": "int8"}
    load = transformers.AutoModelForCausalLM.from_pretrained
    if way == "load":
        model = pm.load(tmp_path, "cpu", **options)
    else:
        model = load(tmp_path, quantization_config=pm.PackmulConfig(**options))
    wanted = logits(tiny.dequantized(model))
    with pytest.raises(TypeError, match=r"dtype is torch\.int8"):
        model.dequantize(torch.int8)
    model.dequantize(dtype=F32).save_pretrained(tmp_path / "dense")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert "quantization_config" not in (tmp_path / "dense/config.json").read_text()
    assert_close(logits(load(tmp_path / "dense")), wanted)


def test_a_gpu_layout_gives_its_values(simulate):
    simulate("sm_90")
    model = pm.quantize_model(tiny.build("mixtral"), "fp8", group_size=(128, 128))
    wanted = tiny.dequantized(model).state_dict()
    torch.testing.assert_close(model.dequantize(F32).state_dict(), wanted, rtol=0, atol=0)


def test_what_cannot_be_dequantized_raises_and_changes_nothing():
    with pytest.raises(ValueError, match="first quantize your model"):
        tiny.build().dequantize()
    model = pm.quantize_model(tiny.build(), "int4")
    model.extra = pm.MoE.from_dense(torch.ones(2, 64, 64), torch.ones(2, 64, 32), "int4")
    names = packed(model)
    with pytest.raises(NotImplementedError, match="extra was not made from a module of"):
        model.dequantize()
    assert packed(model) == names
    del model.extra
    with pytest.raises(ValueError, match="q_proj is on the meta device"):
        cpu_offload(model, "cpu").dequantize()


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(("sizes", "rows"), [((67,), 67), ((None, 48), 96), ((40,), 40)], ids=str)
@pytest.mark.filterwarnings("ignore:the model has no dense linear layer left")
def test_resizing_keeps_the_old_logits(tied, sizes, rows, tmp_path):
    model = tiny.family("Gemma2", tie_word_embeddings=tied)
    before = logits(pm.quantize_model(model, "int4", head="int8"))
    assert model.resize_token_embeddings(64).num_embeddings == 64
    with pytest.raises(ValueError, match="new_num_tokens is -1; it must be a positive"):
        model.resize_token_embeddings(-1)
    assert type(model.lm_head) is pm.Linear
    assert model.resize_token_embeddings(*sizes).num_embeddings == rows
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    assert len(packed(model)) == 4
    pm.save(model, tmp_path)
    after = logits(pm.load(tmp_path, "cpu"))
    assert after.shape[-1] == rows
    assert_close(after[..., :64], before[..., :rows])
    assert type(pm.quantize_model(model, "int4", head="int8").lm_head) is pm.Linear
