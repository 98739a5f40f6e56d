"""The settings that make a tiny instance of each family of language models."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from packmul.models.families import FAMILIES

SIZES = {
    "vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1,
    "num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 64,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.1,
}  # fmt: skip
HEAD = {"head_dim": 32}
MIXTURE = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
ROUTED = MIXTURE | {
    "n_routed_experts": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 0,
}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16}

DENSE = {
    "llama": {}, "mistral": {}, "qwen2": {}, "qwen3": HEAD, "gemma": HEAD, "gemma2": HEAD,
    "gemma3_text": HEAD, "phi": {}, "phi3": {}, "olmo2": {}, "granite": {}, "cohere": {},
    "starcoder2": {}, "stablelm": {}, "gpt_neox": {}, "bloom": {},
    "gptj": {"rotary_dim": 16}, "opt": {"ffn_dim": 64, "word_embed_proj_dim": 64},
}  # fmt: skip
CONV1D = {"gpt2": {}, "openai-gpt": {}}
EXPERTS = {
    "mixtral": MIXTURE | {"num_local_experts": 2},
    "qwen2_moe": MIXTURE | {"num_experts": 2, "shared_expert_intermediate_size": 32},
    "qwen3_moe": MIXTURE | {"num_experts": 2},
    "olmoe": MIXTURE | {"num_experts": 2},
    "glm4_moe": ROUTED | HEAD,
    "deepseek_v3": ROUTED | LATENT | {"v_head_dim": 32},
    "llama4_text": HEAD | {"num_local_experts": 4, "intermediate_size_mlp": 64},
}
STACKED = {
    "gpt_oss": MIXTURE | HEAD | {"num_local_experts": 2},
    "granitemoe": MIXTURE | {"num_local_experts": 2},
}

FOUR = MIXTURE | {"num_experts": 4}
TWO_LAYERS = {"num_hidden_layers": 2}
DELTA = HEAD | TWO_LAYERS | {
    "layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 16,
    "linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
}  # fmt: skip
SHARED = {"shared_expert_intermediate_size": 32}
MAMBA2 = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_chunk_size": 8}
OTHERS = {
    "apertus": {}, "arcee": {}, "cohere2": {}, "ernie4_5": HEAD, "exaone4": {}, "glm4": HEAD,
    "helium": HEAD, "olmo3": {}, "seed_oss": HEAD, "smollm3": {}, "persimmon": {},
    "gpt_bigcode": {}, "mpt": {}, "falcon": {},
    "lfm2": TWO_LAYERS | {"layer_types": ["conv", "full_attention"]},
    "mamba": {"state_size": 4}, "falcon_mamba": {"state_size": 4},
    "mamba2": {"num_heads": 4, "head_dim": 32, "n_groups": 1, "state_size": 16, "chunk_size": 8},
    "bamba": MAMBA2 | TWO_LAYERS | {"attn_layer_indices": [1]},
    "falcon_h1": MAMBA2 | {"mamba_d_ssm": 128},
    "jamba": FOUR | TWO_LAYERS | {"attn_layer_period": 2, "attn_layer_offset": 1},
    "qwen3_next": DELTA | FOUR | SHARED, "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": DELTA | FOUR | SHARED,
    "jetmoe": MIXTURE | {"num_local_experts": 4, "kv_channels": 16, "num_attention_heads": 4},
    "phimoe": MIXTURE | {"num_local_experts": 4},
    "minimax_m2": MIXTURE | HEAD | {"num_local_experts": 4},
    "ernie4_5_moe": MIXTURE | {"moe_num_experts": 4, "moe_k": 2, "moe_layer_start_index": 0},
    "gemma4_text": FOUR | HEAD | {
        "enable_moe_block": True, "top_k_experts": 2, "global_head_dim": 32,
        "hidden_size_per_layer_input": 0,
    },
}  # fmt: skip
ALL = DENSE | CONV1D | EXPERTS | STACKED | OTHERS


def build(family: str, dtype: torch.dtype = torch.float32, **changes: object):
    config = AutoConfig.for_model(family, **SIZES | ALL.get(family, {}) | changes)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def with_trait(trait: str) -> list[str]:
    """The names in packmul's own table whose rows have it."""
    return [name for name, family in FAMILIES.items() if getattr(family, trait)]
