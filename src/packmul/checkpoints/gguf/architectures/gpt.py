"""Decoders with LayerNorm: GPT-2, BLOOM, Falcon, StarCoder 2, StableLM and Nemotron."""

import re
from typing import ClassVar

import torch
from torch import Tensor

from packmul.checkpoints.gguf.architectures.base import Architecture, Fields, Names
from packmul.checkpoints.gguf.container import TensorInfo
from packmul.checkpoints.gguf.entries import Restoration


class _LayerNormed(Architecture):
    epsilon_key = "attention.layer_norm_epsilon"


class Gpt2(_LayerNormed):
    model_type, blocks, rope_tensors = "gpt2", "transformer.h", ()
    names: ClassVar[Names] = Architecture.names | {
        "token_embd": "transformer.wte",
        "position_embd": "transformer.wpe",
        "output_norm": "transformer.ln_f",
    }
    block_names: ClassVar[Names] = {
        "attn_norm": "ln_1",
        "attn_qkv": "attn.c_attn",
        "attn_output": "attn.c_proj",
        "ffn_norm": "ln_2",
        "ffn_up": "mlp.c_fc",
        "ffn_down": "mlp.c_proj",
    }

    def fields(self) -> Fields:
        return {
            "n_embd": self.width,
            "n_layer": self.layers,
            "n_head": self.heads,
            "n_inner": self.hparams.size("feed_forward_length"),
            "n_positions": self.hparams.size("context_length"),
            "layer_norm_epsilon": self.epsilon,
        }

    def restoration(self, own: str, info: TensorInfo) -> Restoration:
        is_conv1d = own.partition(".")[0] in self.block_names and len(info.shape) == 2
        return Restoration(is_transposed=is_conv1d)


class Bloom(_LayerNormed):
    model_type, blocks = "bloom", "transformer.h"
    rope_tensors: ClassVar[tuple[str, ...]] = ()
    names: ClassVar[Names] = Architecture.names | {
        "token_embd": "transformer.word_embeddings",
        "token_embd_norm": "transformer.word_embeddings_layernorm",
        "output_norm": "transformer.ln_f",
    }
    block_names: ClassVar[Names] = {
        "attn_norm": "input_layernorm",
        "attn_qkv": "self_attention.query_key_value",
        "attn_output": "self_attention.dense",
        "ffn_norm": "post_attention_layernorm",
        "ffn_up": "mlp.dense_h_to_4h",
        "ffn_down": "mlp.dense_4h_to_h",
    }

    def fields(self) -> Fields:
        self.hparams.require("attention.head_count_kv", self.heads)
        return {
            "hidden_size": self.width,
            "n_layer": self.layers,
            "n_head": self.heads,
            "layer_norm_epsilon": self.epsilon,
        }

    def restoration(self, own: str, info: TensorInfo) -> Restoration:
        """The file has all queries first. transformers has each key and value after its queries."""
        if own not in ("attn_qkv.weight", "attn_qkv.bias"):
            return Restoration()
        heads, keys = self.heads, self.key_heads
        info.check_rows(heads + 2 * keys, heads)

        def by_key(rows: Tensor) -> Tensor:
            parts = rows.unflatten(0, (heads + 2 * keys, -1)).split([heads, keys, keys])
            return torch.cat([part.unflatten(0, (keys, -1)) for part in parts], 1).flatten(0, 2)

        return Restoration(by_key)


class Falcon(Bloom):
    model_type, rope_tensors = "falcon", Architecture.rope_tensors

    @property
    def has_two_norms(self) -> bool:
        return "blk.0.attn_norm_2.weight" in self.tensors

    def fields(self) -> Fields:
        self.hparams.require("attention.key_length", self.width // self.heads)
        return {
            "hidden_size": self.width,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_kv_heads": self.key_heads,
            "ffn_hidden_size": self.hparams.size("feed_forward_length"),
            "max_position_embeddings": self.hparams.size("context_length"),
            "layer_norm_epsilon": self.epsilon,
            "rope_parameters": self.rope(),
            "new_decoder_architecture": self.has_two_norms or self.key_heads > 1,
            "num_ln_in_parallel_attn": 2 if self.has_two_norms else 1,
        }

    def translate(self, name: str) -> str | None:
        if self.has_two_norms and (match := re.fullmatch(r"blk(.+)attn_norm(_2)?(\.\w+)", name)):
            return f"{self.blocks}{match[1]}{'ln_attn' if match[2] else 'ln_mlp'}{match[3]}"
        return super().translate(name)


class Starcoder2(_LayerNormed):
    model_type = "starcoder2"
    block_names: ClassVar[Names] = Architecture.block_names | {
        "ffn_up": "mlp.c_fc",
        "ffn_down": "mlp.c_proj",
    }

    def fields(self) -> Fields:
        return self.dense_decoder("norm_epsilon") | {
            "use_bias": self.has("attn_output.bias"),
            "sliding_window": self.window(),
        }


class StableLm(_LayerNormed):
    model_type, has_partial_rope = "stablelm", True

    def fields(self) -> Fields:
        # llama.cpp goes by the tensors: its converter's `use_parallel_residual` may be a guess.
        return self.dense_decoder("layer_norm_eps") | {
            "use_qkv_bias": self.has("attn_q.bias"),
            "qk_layernorm": self.has("attn_q_norm.0.weight"),
            "use_parallel_residual": not self.has("ffn_norm.weight"),
        }

    def slices(self, module: str, block: int) -> dict[str, int]:
        """In transformers, each head has a norm of its own."""
        if module not in ("attn_q_norm", "attn_k_norm"):
            return super().slices(module, block)
        heads = self.heads if module == "attn_q_norm" else self.key_heads
        return {f"{module}.{head}": 1 for head in range(heads)}

    def translate(self, name: str) -> str | None:
        if match := re.fullmatch(r"blk(.+)attn_([qk])_norm(\.[0-9]+\.weight)", name):
            return f"{self.blocks}{match[1]}self_attn.{match[2]}_layernorm.norms{match[3]}"
        return super().translate(name)

    def restoration(self, own: str, info: TensorInfo) -> Restoration:
        is_head_norm = own.startswith(("attn_q_norm.", "attn_k_norm."))
        return Restoration(values=torch.flatten if is_head_norm else None)


class Nemotron(_LayerNormed):
    model_type, has_partial_rope, adds_one_to_norms = "nemotron", True, True

    def fields(self) -> Fields:
        return self.dense_decoder("norm_eps") | {
            "attention_bias": self.has("attn_q.bias"),
            "mlp_bias": self.has("ffn_up.bias"),
        }
