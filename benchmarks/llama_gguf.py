"""Writes a Llama as a GGUF file, for the benchmarks that need one."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor


def begin(path: Path, config: Any) -> gguf.GGUFWriter:
    """Returns a writer that holds the sizes of a transformers config."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    return writer


def finish(writer: gguf.GGUFWriter, config: Any, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Writes the file. The tensors have transformers' names, and bytes are blocks of Q4_K."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, tensor in tensors:
        kind = gguf.GGMLQuantizationType.Q4_K if tensor.dtype == torch.uint8 else None
        writer.add_tensor(names.get_name(name, (".weight",)), tensor.numpy(), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
