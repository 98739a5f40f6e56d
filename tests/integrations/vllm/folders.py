"""Whole checkpoints of one layer, whose MLP or experts are random numbers in some format.

Attention and the router stay dense, so that any two engines route each token alike.
"""

import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.checkpoints.folders import integers
from tests.integrations.vllm.schemes import SCHEMES

SIZES = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 256,
    "initializer_range": 0.06,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
LATENT = {"kv_lora_rank": 128, "q_lora_rank": None, "num_key_value_heads": 4}
FAMILIES = {
    "DeepseekV2": LATENT | {"first_k_dense_replace": 1},
    "Llama": {},
    "Gemma": {"tie_word_embeddings": True},
    "GraniteMoe": {"num_local_experts": 8, "num_experts_per_tok": 2},
    "MiniMaxM2": {
        "num_local_experts": 8,
        "rotary_dim": 64,
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
    },
    "Phi3": {},
    "Qwen2Moe": EXPERTS | {"shared_expert_intermediate_size": 256},
    "Qwen3": {},
    "Qwen3Moe": EXPERTS,
    "GptOss": {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 192},
}
EXPERT_SCHEMES = """
    gptq-4 gptq-8-channel awq w4 w4-zeros w8 fp8 fp8-tensor fp8-block plain-fp8-block modelopt-fp8
    mxfp4-a16 nvfp4 nvfp4-a16 modelopt-nvfp4
""".split()  # noqa: SIM905

_DENSE = ["lm_head", *(f"model.layers.0.self_attn.{name}_proj" for name in "qkvo")]
_LATENT = ["model.layers.0.self_attn.kv_a_proj_with_mqa"]
_ROUTERS = ["model.layers.0.mlp.gate", "model.layers.0.mlp.shared_expert_gate"]
_IGNORE_KEYS = {"compressed-tensors": "ignore", "modelopt": "ignore", "fp8": "ignored_layers"}


def dense(folder, family="Llama", **settings):
    kind = getattr(transformers, f"{family}ForCausalLM")
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = kind(kind.config_class(**SIZES | FAMILIES[family] | settings))
        for name, values in model.named_parameters():
            if name.endswith("bias"):
                torch.nn.init.normal_(values, std=0.5)
    model.bfloat16().save_pretrained(folder)
    return folder


def quantized(folder, name, family="Llama", seed=0, also=None, **settings):
    """`also` names one of the attention's projections."""
    scheme, projection = SCHEMES[name], re.compile(rf"(.*\.(mlp\..*_proj|{also}))\.weight")

    def replacement(key, tensor):
        if not (found := projection.fullmatch(key)):
            return {key: tensor}
        parts = scheme.tensors(*tensor.shape, seed + sum(key.encode()) * len(key))
        return {f"{found[1]}.{part}": values for part, values in parts.items()}

    key = _IGNORE_KEYS.get(scheme.settings["quant_method"], "modules_to_not_convert")
    skipped = {key: _DENSE + _ROUTERS * ("Moe" in family) + _LATENT * ("Deepseek" in family)}
    return _rewrite(dense(folder, family, **settings), replacement, scheme.settings | skipped)


def gpt_oss(folder, **sizes):
    """In MXFP4, as it is published."""

    def replacement(key, tensor):
        if not key.endswith("_proj"):
            return {key: tensor}
        experts, k, n = tensor.shape
        return {
            f"{key}_blocks": integers(256, experts, n, k // 32, 16, seed=n),
            f"{key}_scales": integers(3, experts, n, k // 32, seed=k) + 121,
        }

    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": skipped}
    return _rewrite(dense(folder, "GptOss", **sizes), replacement, settings)


def _rewrite(folder, replacement, settings):
    weights, config = folder / "model.safetensors", folder / "config.json"
    parts = [replacement(*item) for item in load_file(weights).items()]
    save_file({key: t.clone() for part in parts for key, t in part.items()}, weights)
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"quantization_config": settings})
    )
    return folder
