"""A config that is absurd or impossible is refused, with its file and its key."""

import json
from unittest import mock

import pytest
import transformers

import packmul as pm
from packmul.models.hf.configs import check_config
from tests.checkpoints.folders import edit_config, edit_settings
from tests.models import tiny
from tests.models.test_load import assert_same_model


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000; the limit is 1,024"),
        ({"n_layer": 1025}, "n_layer is 1025"),
        ({"decoder_layers": 1025}, "decoder_layers is 1025"),
        ({"vision_config": {"depths": [2, 10**9]}}, r"vision_config\.depths is 1000000000"),
        ({"text_config": {"n_routed_experts": 10**6}}, r"text_config\.n_routed_experts is"),
        ({"num_labels": 10**9}, "num_labels is 1000000000; the limit is 1,048,576"),
        ({"num_attention_heads": 10**9}, "num_attention_heads is 1000000000"),
        ({"vocab_size": 10**12}, "vocab_size is 1000000000000; the limit is 16,777,216"),
        ({"max_position_embeddings": 10**12}, "max_position_embeddings is 1000000000000"),
        ({"num_hidden_layers": 0}, "num_hidden_layers is 0; it must be positive"),
        ({"num_attention_heads": -2}, "num_attention_heads is -2; it must be positive"),
        ({"rms_norm_eps": -1.0}, "rms_norm_eps is -1.0"),
        ({"rope_parameters": {"rope_theta": 0}}, r"rope_parameters\.rope_theta is 0"),
        ({"rope_scaling": {"type": "linear", "factor": 0}}, r"rope_scaling\.factor is 0"),
        ({"architectures": 5}, "architectures is 5; it must be a list"),
        ({"num_experts": 4, "num_experts_per_tok": 5}, "num_experts_per_tok is 5; .* from 1 to 4"),
    ],
)
def test_it_is_refused_before_transformers_sees_it(tmp_path, changes, message):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3"} | changes))
    with (
        mock.patch.object(transformers.AutoConfig, "from_pretrained") as parser,
        pytest.raises(ValueError, match=rf"config\.json: {message}"),
    ):
        pm.load(tmp_path, "cpu")
    parser.assert_not_called()


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize(
    ("architecture", "key", "value"),
    [
        ("llama", "num_attention_heads", 0),
        ("llama", "num_key_value_heads", 0),
        ("llama", "hidden_size", 0),
        ("llama", "intermediate_size", -1),
        ("llama", "vocab_size", 0),
        ("llama", "hidden_act", "swish2"),
        ("llama", "pad_token_id", 64),
        ("gpt2", "n_head", 0),
        ("gpt2", "activation_function", "swish2"),
        ("mixtral", "num_local_experts", 0),
    ],
)
def test_the_key_that_makes_a_model_impossible_is_named(tmp_path, architecture, key, value):
    tiny.build(architecture).save_pretrained(tmp_path)
    edit_config(tmp_path, **{key: value})
    with pytest.raises(ValueError, match=rf"config\.json: {key} is {value!r}"):
        pm.load(tmp_path, "cpu")


def test_tables_that_no_file_holds_have_a_limit(tmp_path):
    config = transformers.GPTJConfig(vocab_size=8, n_embd=16, n_layer=1, n_head=2, rotary_dim=8)
    transformers.GPTJModel(config).save_pretrained(tmp_path)
    edit_config(tmp_path, n_positions=2**30)
    with pytest.raises(ValueError, match=r"bytes of buffers, such as .*embed_positions"):
        pm.load(tmp_path, "cpu")


def test_a_size_of_zero_may_stand_for_an_absent_part(tmp_path):
    model = tiny.build("qwen3_moe", intermediate_size=0)
    model.save_pretrained(tmp_path)
    assert_same_model(pm.load(tmp_path, "cpu"), model)
    check_config({"label2id": {"layers": 2000}}, "config.json")


def test_experts_that_were_pruned_or_replaced_are_named(tmp_path):
    model = pm.quantize_model(tiny.build("mixtral"), "int4", group_size=32)
    pm.save(model, tmp_path)
    edit_settings(tmp_path, moe_sparsity_config={"method": "prune", "num_experts": [4, 4]})
    assert_same_model(pm.load(tmp_path, "cpu"), model)
    for method, counts in (("prune", [4, 3]), ("novice", [4, 4])):
        edit_settings(tmp_path, moe_sparsity_config={"method": method, "num_experts": counts})
        with pytest.raises(ValueError, match=r"moe_sparsity_config is .*4 whole experts a layer"):
            pm.load(tmp_path, "cpu")


def test_a_config_may_name_its_weights(tmp_path):
    (model := tiny.build()).save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "ema.safetensors")
    tiny.build(initializer_range=0.1).save_pretrained(tmp_path)
    edit_config(tmp_path, transformers_weights="ema.safetensors")
    assert_same_model(pm.load(tmp_path, "cpu"), model)
    edit_config(tmp_path, transformers_weights="../ema.safetensors")
    with pytest.raises(ValueError, match=r"transformers_weights is .* in the same folder"):
        pm.load(tmp_path, "cpu")
