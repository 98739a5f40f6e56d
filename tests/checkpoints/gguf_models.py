"""Writes a tiny model as llama.cpp's converter would."""

from pathlib import Path

import pytest
import torch

from tests.checkpoints.folders import write_gguf


@torch.no_grad()
def export(model, path: Path, metadata: dict | None = None, **options) -> None:
    """Stores matrices as Q8_0, and rounds those of `model` to the same values."""
    gguf = pytest.importorskip("gguf")
    config, q8_0, tensors = model.config, gguf.GGMLQuantizationType.Q8_0, {}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], 2)
    head_dim = model.model.layers[0].self_attn.head_dim
    for name, values in model.named_parameters():
        if values.dim() == 1:
            values += torch.linspace(0, 0.3, len(values))
        else:
            values.copy_(torch.tensor(gguf.dequantize(gguf.quantize(values.numpy(), q8_0), q8_0)))
        if config.model_type == "llama" and ("q_proj" in name or "k_proj" in name):
            rows = torch.arange(len(values))
            within = rows % head_dim
            values = values[rows - within + within // 2 + within % 2 * head_dim // 2]
        data = values.numpy()
        stored = data if data.ndim == 1 else (gguf.quantize(data, q8_0), "Q8_0")
        tensors[names.get_name(name, (".weight", ".bias"))] = stored
    theta = config.rope_parameters["rope_theta"]
    if config.rope_parameters["rope_type"] == "llama3":
        plain = theta ** -(torch.arange(0, head_dim, 2) / head_dim)
        tensors["rope_freqs.weight"] = (plain / model.model.rotary_emb.inv_freq).numpy()
    sizes = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(theta),
    }
    write_gguf(path, tensors, sizes | (metadata or {}), config.model_type, **options)
