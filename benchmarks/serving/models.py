"""The models that are timed. They have real shapes and random weights."""

import json
from pathlib import Path
from typing import Any

import torch

_LLAMA = {  # Llama-3-8B
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
_QWEN = {  # half of Qwen3-30B-A3B's layers, so that several engines fit one card
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_hidden_layers": 24,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
}
_OSS = {  # half of gpt-oss-20b's
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "num_hidden_layers": 12,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
}


def _compressed(format: str, weights: dict[str, Any], inputs: Any = None) -> dict[str, Any]:
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": {"all": group},
        "ignore": ["lm_head", "re:.*mlp.gate$"],
    }


def _groups(size: int, strategy: str = "group") -> dict[str, Any]:
    return {"strategy": strategy, "group_size": size}


_INT4, _INT8, _FP4, _FP8 = (
    {"type": kind, "num_bits": bits, "symmetric": True}
    for kind in ("int", "float")
    for bits in (4, 8)
)
_ROWS, _TOKENS = {"strategy": "channel"}, {"strategy": "token", "dynamic": True}
_BLOCKS = {"strategy": "block", "block_structure": [128, 128]}
_MX = _groups(32) | {"scale_dtype": "torch.uint8"}

SMALL_VOCABULARY = 4096

FAMILIES = {"llama": _LLAMA, "qwen": _QWEN, "oss": _OSS}
FORMATS = {
    "bf16": None,
    "int4": _compressed("pack-quantized", _INT4 | _groups(128)),
    "int4zeros": _compressed("pack-quantized", _INT4 | _groups(128) | {"symmetric": False}),
    "int4g32": _compressed("pack-quantized", _INT4 | _groups(32)),
    "int4rows": _compressed("pack-quantized", _INT4 | _ROWS),
    "int4a8": _compressed("pack-quantized", _INT4 | _groups(128), _FP8 | _TOKENS),
    "int8a16": _compressed("pack-quantized", _INT8 | _groups(128)),
    "int8a16rows": _compressed("pack-quantized", _INT8 | _ROWS),
    "int8": _compressed("int-quantized", _INT8 | _ROWS, _INT8 | _TOKENS),
    "fp8": _compressed("float-quantized", _FP8 | _BLOCKS, _FP8 | _groups(128) | {"dynamic": True}),
    "fp8rows": _compressed("float-quantized", _FP8 | _ROWS, _FP8 | _TOKENS),
    "fp8a16": _compressed("float-quantized", _FP8 | _ROWS),
    "mxfp4": _compressed("mxfp4-pack-quantized", _FP4 | _MX),
    "mxfp4experts": {"quant_method": "mxfp4"},
    "mxfp8": _compressed("mxfp8-quantized", _FP8 | _MX, _FP8 | _MX | {"dynamic": True}),
    "nvfp4": _compressed("nvfp4-pack-quantized", _FP4 | _groups(16, "tensor_group")),
}


def write_config(model: str, folder: Path, layers: int | None) -> int:
    """`model` is such as "llama-int4". Returns the bytes of KV cache that a token takes."""
    family, format = model.split("-")
    config = FAMILIES[family] | {"max_position_embeddings": 8192, "dtype": "bfloat16"}
    if FORMATS[format] is not None:
        config["quantization_config"] = FORMATS[format]
    if layers is not None:  # the head would outweigh them
        config |= {"num_hidden_layers": layers, "vocab_size": SMALL_VOCABULARY}
    (folder / "config.json").write_text(json.dumps(config))
    head = config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])
    return 4 * config["num_hidden_layers"] * config["num_key_value_heads"] * head


def randomize(tensor: torch.Tensor, name: str = "") -> None:
    """vLLM's own dummy weights have no packed codes, and are too small to route tokens apart."""
    data = tensor.data
    if "global_scale" in name:
        data.fill_(1000)
    elif "scale" in name and data.dtype == torch.uint8:  # exponents
        data.random_(114, 117)
    elif "scale" in name and data.itemsize == 1:
        data.copy_(torch.empty_like(data, dtype=torch.bfloat16).uniform_(0.5, 1))
    elif "scale" in name:  # those in float32 belong to 8-bit codes
        data.uniform_(0.5, 1).mul_(2e-5 if data.itemsize == 4 else 5e-4)
    elif not data.is_floating_point():
        data.view(torch.uint8).random_(0, 256)
    elif data.itemsize == 1:
        data.copy_(torch.empty_like(data, dtype=torch.bfloat16).normal_(std=64).clamp_(-448, 448))
    elif data.dim() == 1:
        data.fill_(1)
    else:  # a large embedding keeps tokens distinct through the layers
        data.normal_(std=1 if len(data) >= SMALL_VOCABULARY else 0.02)
