"""What llama.cpp reads from a file, beside its matrices, is applied or refused."""

import json
import math
import struct

import numpy as np
import pytest
import torch

import packmul as pm
from packmul.checkpoints.gguf import container
from tests.checkpoints.gguf_models import export
from tests.models import tiny

TYPE, FACTOR, GAIN = (f"rope.scaling.{name}" for name in ("type", "factor", "attn_factor"))
YARN = {TYPE: "yarn", FACTOR: 4.0, "rope.scaling.original_context_length": 16}
HF_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LINEAR = {"rope_type": "linear", "factor": 4.0}
YARN_GAIN = 1 + 0.1 * math.log(4)
ONES = np.ones(16, np.float32)


def build(architecture="llama", **settings):
    own = {"num_hidden_layers": 1, "num_key_value_heads": 1, "initializer_range": 0.2}
    return tiny.build(architecture, torch.float32, **own | settings)


def load(folder, model, metadata=None, extra=()):
    export(model, folder / "a.gguf", metadata, extra)
    return pm.load(folder / "a.gguf", "cpu", dtype=torch.float32)


def assert_same_logits(found, expected):
    torch.testing.assert_close(tiny.logits(found), tiny.logits(expected), rtol=0, atol=2e-4)


@pytest.mark.parametrize(
    ("metadata", "rope", "gain"),
    [
        ({"rope.scale_linear": 4.0}, LINEAR, 1),
        ({FACTOR: 4.0, "rope.scale_linear": 2.0}, LINEAR, 1),
        ({TYPE: "none", FACTOR: 4.0}, {}, 1),
        ({TYPE: "linear", FACTOR: 0.0}, {}, 1),
        ({GAIN: 1.5}, {}, 1.5),
        ({FACTOR: 4.0, GAIN: 1.5}, LINEAR, 1.5),
        (YARN | {GAIN: 1.5}, HF_YARN, 1.5),
        ({TYPE: "yarn", FACTOR: 4.0}, HF_YARN | {"original_max_position_embeddings": 64}, 1),
        (YARN | {"rope.scaling.yarn_attn_factor": 1.5}, HF_YARN | {"attention_factor": 1.5}, 1),
        (YARN | {"rope.scaling.yarn_attn_factor": 1 / YARN_GAIN}, HF_YARN, 1),
        (YARN | {"rope.scaling.yarn_beta_fast": 1.1}, HF_YARN | {"beta_fast": 1.1}, 1),
        (YARN | {"rope.scaling.yarn_beta_slow": 0.1}, HF_YARN | {"beta_slow": 0.1}, 1),
        (YARN | {"rope.scaling.yarn_truncate": False}, HF_YARN | {"truncate": False}, 1),
    ],
)
def test_rope_in_each_spelling(tmp_path, metadata, rope, gain):
    model = build(rope_parameters={"rope_type": "default", "rope_theta": 1e4} | rope)
    model.model.rotary_emb.attention_scaling *= gain
    assert_same_logits(load(tmp_path, model, metadata), model)


def test_stored_divisors_of_any_curve_combine_with_a_factor(tmp_path):
    model, divisors = build(), torch.linspace(3, 1, 16)
    model.model.rotary_emb.inv_freq /= 2 * divisors
    found = load(tmp_path, model, {FACTOR: 2.0}, {"rope_freqs.weight": divisors.numpy()})
    assert_same_logits(found, model)


def test_attention_may_see_later_tokens(tmp_path):
    model = build("qwen3", is_causal=False)
    assert not tiny.logits(model).allclose(tiny.logits(build("qwen3")), atol=0.1)
    assert_same_logits(load(tmp_path, model, {"attention.causal": False}), model)


def test_generation_stops_at_every_end_and_omits_suppressed_tokens(tmp_path):
    words, types = list(tiny.WORDS), [1] * len(tiny.WORDS)
    words[20:23] = "<|im_end|>", "</s>", "<|endoftext|>"
    keys = {"eos_token_id": 9, "eot_token_id": 4, "eom_token_id": 640, "fim_pad_token_id": 6}
    keys |= {"tokens": words, "token_type": types, "suppress_tokens": [7, 640]}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    found = load(tmp_path, build(), metadata).generation_config
    assert (found.eos_token_id, found.suppress_tokens) == ([9, 4, 6, 20, 22], [7])
    model, options = pm.load(tmp_path, "cpu"), {"return_dict_in_generate": True, "max_length": 6}
    answer = model.generate(tiny.IDS, custom_generate=pm.generate, output_scores=True, **options)
    assert answer.scores[0][0, 7] == -torch.inf
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": 1}))
    assert pm.load(tmp_path, "cpu").generation_config.eos_token_id == [1, 9, 4, 6, 20, 22]


def test_each_expert_has_a_scale_of_its_own(tmp_path):
    model, scales = build("qwen3_moe", norm_topk_prob=True), torch.tensor([0.5, 2, 1, 3])
    found = load(tmp_path, model, extra={"blk.0.ffn_down_exps.scale": scales.numpy()})
    model.model.layers[0].mlp.experts.down_proj.data *= scales[:, None, None]
    assert_same_logits(found, model)


@pytest.mark.parametrize(
    ("metadata", "extra", "message"),
    [
        ({"block_count": 2**32 - 1}, {}, "block_count is 4294967295; it must be from 1 to 1,024"),
        ({"expert_count": 2**31}, {}, "expert_count is 2147483648; it must be from 1 to 65,536"),
        ({"attention.key_length": 2**31}, {}, "key_length is 2147483648; it must be from 1 to"),
        ({"attention.head_count": 0}, {}, r"llama\.attention\.head_count is 0"),
        ({"attention.head_count_kv": 3}, {}, "head_count_kv is 3; it must divide the 2 heads"),
        ({"attention.value_length": 16}, {}, "value_length is 16; packmul implements only 32"),
        ({"expert_used_count": 5}, {}, "expert_used_count is 5; there are only 4 experts"),
        ({"expert_group_count": 2}, {}, "expert_group_count is 2"),
        ({"nextn_predict_layers": 1}, {}, "nextn_predict_layers is 1"),
        ({"pooling_type": 4}, {}, "pooling_type is 4; that is a reranker"),
        ({"prism.hadamard.version": 1}, {}, "does not rotate activations"),
        ({"rope.freq_base": 0.0}, {}, "freq_base is 0.0; it must be a positive number"),
        ({TYPE: "longrope"}, {}, 'type is "longrope"'),
        (YARN | {"rope.scaling.yarn_ext_factor": 0.5}, {}, "yarn_ext_factor is 0.5"),
        (YARN | {"rope.scaling.yarn_log_multiplier": 0.5}, {}, "yarn_log_multiplier is 0.5"),
        (YARN, {"rope_freqs.weight": ONES}, "cannot combine it with rope_freqs"),
        ({}, {"blk.0.attn_sinks.weight": ONES}, r"attn_sinks\.weight in .* has no place"),
        ({}, {"cls.output.weight": ONES}, r"cls\.output\.weight in .* has no place"),
        ({}, {"blk.0.attn_output.bias": ONES}, r"no place in the model for blk\.0\.attn_output"),
        ({}, {"blk.0.attn_norm.scale": ONES[:1]}, r"no place in the model for blk\.0\.attn_norm"),
        ({}, {"blk.0.attn_v.scale": ONES}, r"attn_v\.scale in .* has shape \[16\]"),
    ],
)
def test_what_is_not_applied_is_refused_by_name(tmp_path, metadata, extra, message):
    with pytest.raises(ValueError, match=message) as error:
        load(tmp_path, build("mixtral"), metadata, extra)
    assert "a.gguf" in str(error.value)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (struct.pack("<IIQ", 9, 8, container.MAX_ITEMS + 1), "a takes its arrays past 4,194,304"),
        (struct.pack("<IQ", 8, container.MAX_STRING_BYTES + 1), "a string of more than"),
    ],
)
def test_a_header_past_its_limits_is_not_read(tmp_path, value, message):
    with (tmp_path / "a.gguf").open("wb") as file:
        file.write(b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"a" + value)
        file.truncate(1 << 28)
    with pytest.raises(ValueError, match=message):
        pm.load_weights(tmp_path)
