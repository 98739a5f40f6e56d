"""Each architecture's file gives the model that it was converted from."""

import re
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
import torch

import packmul as pm
from packmul.checkpoints import Checkpoint, Source
from packmul.models.engine.generation import Prompter
from tests.checkpoints.folders import assert_equal, write_gguf
from tests.checkpoints.gguf_families import FAMILIES, assert_loads_as, build
from tests.checkpoints.test_gguf_types import random_matrix

gguf = pytest.importorskip("gguf")

OFFSET_NORMS = ("gemma2", "gemma3", "nemotron", "qwen35", "qwen35moe")
# The gguf package's table knows these tensors under other names.
RESPELLINGS = {
    r"_proj_bias$": "_proj.bias",
    r"dt_bias$": "dt_proj.bias",
    r"(_proj|sinks|layer_scalar)$": r"\1.weight",
    r"mlp.e_score_correction_bias": "block_sparse_moe.e_score_correction.bias",
    r"router.scale": "router.proj.scale",
    r"router.per_expert_scale": "experts.down_proj.scale",
    r"norms\.\d+\.": "",
}


def tiled(size, start=0):
    """Returns the order in which a file has 6 heads of values, for 2 of keys."""
    heads = [torch.arange(size) + start + size * head for head in (0, 3, 1, 4, 2, 5)]
    return torch.cat([torch.arange(start), *heads])


def converted(family, name, values):
    """Changes a tensor's values as the converter does."""
    architecture = family.architecture
    if architecture in OFFSET_NORMS and re.search(r"(?<!linear_attn\.)norm\.weight", name):
        return values + 1
    if architecture == "gpt2" and ".c_" in name:
        return values.t()
    if architecture == "gpt-oss" and values.dim() == 3:
        return values.mT
    if "query_key_value" in name:
        heads = values.unflatten(0, (family.metadata["attention.head_count_kv"], -1, 16))
        parts = heads[:, :-2], heads[:, -2:-1], heads[:, -1:]
        return torch.cat([part.flatten(0, 2) for part in parts])
    if "linear_attn.out_proj" in name:
        return values[:, tiled(32)]
    if "linear_attn" in name and "norm" not in name:
        start = 128 if len(values) > 192 else 0
        values = values[tiled((len(values) - start) // 6, start)]
    return -values.exp() if "A_log" in name else values.squeeze() if values.dim() > 1 else values


def tensors_of(family, model):
    (kind,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == family.architecture)
    table, found = gguf.get_tensor_name_map(kind, 6), defaultdict(list)
    for name, values in model.state_dict().items():
        is_copy = name == "lm_head.weight" or re.match("(en|de)coder.embed_tokens", name)
        if is_copy and values.data_ptr() == model.get_input_embeddings().weight.data_ptr():
            continue
        values = converted(family, name, values)
        for pattern, replacement in RESPELLINGS.items():
            name = re.sub(pattern, replacement, name)
        parts = {name: values}
        if "experts.gate_up_proj" in name and family.architecture != "gemma4":
            alternate = family.architecture == "gpt-oss"
            halves = (values[:, 0::2], values[:, 1::2]) if alternate else values.chunk(2, 1)
            parts = {
                name.replace("gate_up", own): halves[i] for i, own in enumerate(["gate", "up"])
            }
        for key, part in parts.items():
            spellings = key, key.removeprefix("transformer.")
            names = (table.get_name(each, (".weight", ".bias", ".scale")) for each in spellings)
            found[next(filter(None, names), key)].append(part)
    stacked = {name: torch.stack(parts) if parts[1:] else parts[0] for name, parts in found.items()}
    return stacked | family.tensors


def write(folder, family, tensors, **keys):
    stored = {}
    for name, values in tensors.items():
        data = stored[name] = values.contiguous().numpy()
        is_matrix = data.ndim > 1 and name.endswith("weight") and "ffn_gate_inp" not in name
        if is_matrix and data.shape[-1] % 32 == 0:
            stored[name] = gguf.quantize(data, gguf.GGMLQuantizationType.Q8_0), "Q8_0"
    return write_gguf(folder / "a.gguf", stored, family.metadata | keys, family.architecture)


def prepare(name):
    model = build(name)
    return FAMILIES[name], model, tensors_of(FAMILIES[name], model)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_file_gives_the_model_that_it_was_made_from(tmp_path, name):
    family, model, tensors = prepare(name)
    assert_loads_as(write(tmp_path, family, tensors), model)


@pytest.mark.parametrize(
    ("name", "joined"),
    [
        ("starcoder2", {"attn_qkv": ["attn_q", "attn_k", "attn_v"]}),
        ("gemma4-e2b", {"attn_qkv": ["attn_q", "attn_k", "attn_v"]}),
        (
            "qwen35moe",
            {
                "attn_qkv_gate": ["attn_qkv", "attn_gate"],
                "ssm_beta_alpha": ["ssm_beta", "ssm_alpha"],
                "attn_qkv": ["attn_q", "attn_k", "attn_v"],
                "ffn_gate_up_exps": ["ffn_gate_exps", "ffn_up_exps"],
            },
        ),
    ],
)
def test_layers_that_the_converter_joined_come_apart(tmp_path, name, joined):
    family, model, tensors = prepare(name)
    for whole, parts in joined.items():
        for last in [key for key in tensors if f".{parts[-1]}." in key]:
            pieces = [tensors.pop(last.replace(parts[-1], part)) for part in parts]
            tensors[last.replace(parts[-1], whole)] = torch.cat(pieces, int("exps" in whole))
    assert_loads_as(write(tmp_path, family, tensors), model)


def test_blocks_that_predict_further_tokens_are_left_out(tmp_path):
    family, model, tensors = prepare("qwen35")
    tensors["blk.2.nextn.eh_proj.weight"] = tensors["blk.2.attn_q.weight"] = torch.ones(64, 128)
    assert_loads_as(write(tmp_path, family, tensors, block_count=3, nextn_predict_layers=1), model)


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("kind", ["Q4_K", "Q3_K", "IQ4_XS", "TQ2_0", "MXFP4"])
def test_heads_of_values_move_across_blocks_and_stay_packed(tmp_path, kind, size):
    stored, values = random_matrix(kind, 128, 12 * size)
    keys = {"ssm.group_count": 4, "ssm.time_step_rank": 12, "ssm.state_size": size}
    keys["ssm.inner_size"] = 12 * size
    write_gguf(tmp_path / "a.gguf", {"blk.0.ssm_out.weight": (stored, kind)}, keys, "qwen35")
    (weight,) = pm.load_weights(tmp_path).values()
    heads = values.split(size, 1)
    assert_equal(weight, torch.cat([heads[key + 4 * i] for key in range(4) for i in range(3)], 1))
    assert size < 128 or weight.nbytes < 1.3 * stored.nbytes


@pytest.mark.parametrize(("name", "layers"), [("gemma2", 46), ("gemma3", 62)])
def test_gemma_27b_scales_scores_by_the_width_of_a_head(tmp_path, name, layers):
    tensors = {"token_embd.weight": torch.ones(64, 64)}
    path = write(tmp_path, FAMILIES[name], tensors, block_count=layers)
    config = Checkpoint(Source.at(path)).config
    assert config["query_pre_attn_scalar"] == 64 // 4


def test_gpt_oss_goes_on_after_its_reasoning(tmp_path):
    family, _, tensors = prepare("gpt-oss")
    words = {"tokenizer.ggml.tokens": ["a", "<|end|>", "<|return|>", "<|call|>"]}
    loaded = pm.load(write(tmp_path, family, tensors, **words), "cpu")
    assert loaded.generation_config.eos_token_id == [2, 3]


def test_the_tokenizer_of_a_gemma4_with_unequal_heads_is_read(tmp_path):
    family, _, tensors = prepare("gemma4-a4b")
    words = ["<pad>", "<eos>", "<bos>", "<unk>", "a", "b", "ab"]
    keys = {"model": "gemma4", "tokens": words, "merges": ["a b"], "scores": [0.0] * 7}
    keys |= {"token_type": [3] * 4 + [1] * 3, "bos_token_id": 2, "eos_token_id": 1}
    keys |= {"padding_token_id": 0, "unknown_token_id": 3}
    path = write(tmp_path, family, tensors, **{f"tokenizer.ggml.{k}": v for k, v in keys.items()})
    tokenizer = Prompter(Checkpoint(Source.at(path)), 4).tokenizer
    assert tokenizer.encode("aba", add_special_tokens=False) == [6, 4]


def test_deci_is_llama_if_its_blocks_are_alike(tmp_path):
    family, _, tensors = prepare("nemotron")
    tensors = {name: values for name, values in tensors.items() if "bias" not in name}
    tensors |= {f"blk.{block}.ffn_gate.weight": torch.ones(96, 64) for block in range(2)}
    family = replace(family, architecture="deci", keys={"attention.layer_norm_rms_epsilon": 1e-5})
    config = pm.load(write(tmp_path, family, tensors, feed_forward_length=[96, 96]), "cpu").config
    assert (config.model_type, config.intermediate_size) == ("llama", 96)
    with pytest.raises(ValueError, match=r"deci\.feed_forward_length is \[96, 0\].* are alike"):
        pm.load(write(tmp_path, family, tensors, feed_forward_length=[96, 0]), "cpu")


@pytest.mark.parametrize(
    ("name", "keys", "extra", "message"),
    [
        ("lfm2", {"attention.sliding_window": 8}, {}, "sliding_window is 8"),
        ("lfm2", {"attention.head_count_kv": [0, 2, 2]}, {}, "each of the 2 blocks needs"),
        ("mamba", {"attention.causal": False}, {}, "causal is false"),
        ("mamba", {}, {"blk.0.ssm_conv1d.weight": np.ones((128, 32))}, "it must be F32, F16"),
        ("minimax-m2", {"expert_gating_func": 1}, {}, "expert_gating_func is 1"),
        ("gemma2", {"rope.freq_base_swa": 5.0}, {}, "freq_base_swa is 5.0"),
        ("gemma2", {"rope.dimension_count": 16}, {}, "dimension_count is 16"),
        ("gemma3", {}, {"dense_2.weight": np.ones((4, 4))}, r"dense_2\.weight .* has no place"),
        ("gemma4-e2b", {}, {"rope_freqs.weight": np.full(32, 2)}, "proportional RoPE"),
        ("nemotron", {"rope.dimension_count": 18}, {}, "it must be even, and at most 16"),
        ("phi3", {}, {"rope_factors_long.weight": np.ones(8)}, "lacks the tensor rope_factors_sh"),
        ("phi3", {}, {"rope_freqs.weight": np.ones(8)}, r"rope_freqs\.weight .* has no place"),
        ("qwen35", {"ssm.group_count": 4}, {}, "it must divide the 6 heads of values"),
        ("qwen35", {"nextn_predict_layers": 2}, {}, "it must be less than block_count"),
        ("starcoder2", {}, {"blk.0.attn_qkv.bias": np.ones(9)}, "its metadata calls for 128"),
    ],
)
def test_what_transformers_cannot_compute_is_refused_by_name(tmp_path, name, keys, extra, message):
    family, _, tensors = prepare(name)
    tensors |= {key: torch.tensor(values).float() for key, values in extra.items()}
    with pytest.raises(ValueError, match=message) as error:
        pm.load(write(tmp_path, family, tensors, **keys), "cpu")
    assert "a.gguf" in str(error.value)
