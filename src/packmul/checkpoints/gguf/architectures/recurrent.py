"""Decoders in which some or all layers keep a state: Mamba, LFM2 and Qwen 3.5."""

from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

from packmul.checkpoints.gguf.architectures.base import (
    FULL,
    SHARED_EXPERT,
    Architecture,
    Fields,
    Names,
    split_name,
)
from packmul.checkpoints.gguf.container import TensorInfo
from packmul.checkpoints.gguf.entries import Restoration


def _depthwise(kernels: Tensor) -> Tensor:
    return kernels.unsqueeze(1)


def _logarithm(decays: Tensor) -> Tensor:
    """The file has `-exp(A_log)`."""
    return (-decays.float()).log()


_STATE_VALUES = {"ssm_a": _logarithm, "ssm_conv1d.weight": _depthwise}


class Mamba(Architecture):
    model_type, blocks, rope_tensors = "mamba", "backbone.layers", ()
    names: ClassVar[Names] = Architecture.names | {
        "token_embd": "backbone.embeddings",
        "output_norm": "backbone.norm_f",
    }
    block_names: ClassVar[Names] = {
        "attn_norm": "norm",
        "ssm_a": "mixer.A_log",
        "ssm_d": "mixer.D",
        "ssm_conv1d": "mixer.conv1d",
        **{f"ssm_{own}": f"mixer.{own}_proj" for own in ("in", "x", "dt", "out")},
    }

    def fields(self) -> Fields:
        hparams = self.hparams
        hparams.require("ssm.inner_size", 2 * self.width)
        return {
            "model_type": "falcon_mamba" if hparams.flag("ssm.dt_b_c_rms", False) else "mamba",
            "hidden_size": self.width,
            "num_hidden_layers": self.layers,
            "layer_norm_epsilon": self.epsilon,
            "conv_kernel": hparams.size("ssm.conv_kernel"),
            "state_size": hparams.size("ssm.state_size"),
            "time_step_rank": hparams.size("ssm.time_step_rank"),
        }

    def restoration(self, own: str, info: TensorInfo) -> Restoration:
        return Restoration(values=_STATE_VALUES.get(own))


class Lfm2(Architecture):
    """In LFM2, a layer with no key heads is a short convolution."""

    model_type = "lfm2"
    names: ClassVar[Names] = Architecture.names | {
        "token_embd_norm": "model.embedding_norm",
        "output_norm": "model.embedding_norm",
    }
    block_names: ClassVar[Names] = Architecture.block_names | {
        "attn_norm": "operator_norm",
        "attn_output": "self_attn.out_proj",
        "attn_q_norm": "self_attn.q_layernorm",
        "attn_k_norm": "self_attn.k_layernorm",
        "ffn_norm": "ffn_norm",
        "ffn_gate": "feed_forward.w1",
        "ffn_up": "feed_forward.w3",
        "ffn_down": "feed_forward.w2",
        **{f"shortconv.{own}": f"conv.{own}" for own in ("conv", "in_proj", "out_proj")},
    }

    @property
    def key_heads(self) -> int:
        return max(1, *self.hparams.per_block("attention.head_count_kv"))

    def fields(self) -> Fields:
        hparams, counts = self.hparams, self.hparams.per_block("attention.head_count_kv")
        hparams.require("attention.sliding_window", 0)
        return self.dense_decoder("norm_eps") | {
            "block_auto_adjust_ff_dim": False,
            "layer_types": [FULL if count else "conv" for count in counts],
            "conv_L_cache": hparams.size("shortconv.l_cache"),
            "conv_bias": self.has("shortconv.in_proj.bias"),
        }

    def restoration(self, own: str, info: TensorInfo) -> Restoration:
        return Restoration(values=_depthwise if own == "shortconv.conv.weight" else None)


class Qwen35(Architecture):
    """Most layers are gated delta nets, in which each key head serves several value heads."""

    model_type, has_partial_rope, adds_one_to_norms = "qwen3_5_text", True, True
    block_names: ClassVar[Names] = Architecture.block_names | {
        "post_attention_norm": "post_attention_layernorm",
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_a": "linear_attn.A_log",
        "ssm_dt.bias": "linear_attn.dt_bias",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
    }

    @property
    def layers(self) -> int:
        """The file's count includes the blocks that predict further tokens."""
        hparams, further = self.hparams, "nextn_predict_layers"
        count = hparams.size("block_count") - hparams.optional_size(further)
        if count < 1:
            hparams.refuse(further, "it must be less than block_count")
        return count

    def is_unused(self, name: str) -> bool:
        block, _ = split_name(name)
        if block is None or not self.hparams.get("nextn_predict_layers"):
            return False
        return self.layers <= block < self.hparams.size("block_count")

    def is_linear(self, block: int) -> bool:
        if self.hparams.get("attention.recurrent_layers") is not None:
            return any(self.hparams.per_block("attention.recurrent_layers")[block : block + 1])
        return (block + 1) % self.hparams.size("full_attention_interval", 4) != 0

    def linear_sizes(self) -> tuple[int, int, int, int]:
        """Returns the count and the size of the key heads, and then of the value heads."""
        keys, values = map(self.hparams.size, ("ssm.group_count", "ssm.time_step_rank"))
        if values % keys:
            self.hparams.refuse("ssm.group_count", f"it must divide the {values} heads of values")
        value_dim = self.hparams.size("ssm.inner_size") // values
        return keys, self.hparams.size("ssm.state_size"), values, value_dim

    def mlp(self) -> Fields:
        return {"intermediate_size": self.hparams.size("feed_forward_length")}

    def fields(self) -> Fields:
        keys, key_dim, values, value_dim = self.linear_sizes()
        # The sections of M-RoPE make no difference to text, whose axes all have one position.
        return {
            **self.decoder(),
            **self.mlp(),
            "rms_norm_eps": self.epsilon,
            "attention_bias": self.has("attn_q.bias"),
            "layer_types": [
                "linear_attention" if self.is_linear(block) else FULL
                for block in range(self.layers)
            ],
            "linear_conv_kernel_dim": self.hparams.size("ssm.conv_kernel"),
            "linear_num_key_heads": keys,
            "linear_key_head_dim": key_dim,
            "linear_num_value_heads": values,
            "linear_value_head_dim": value_dim,
        }

    def slices(self, module: str, block: int) -> dict[str, int]:
        if module == "attn_qkv" and not self.is_linear(block):  # with a gate after each query
            queries, keys = 2 * self.heads * self.head_dim, self.key_heads * self.head_dim
            return {"attn_q": queries, "attn_k": keys, "attn_v": keys}
        if module not in ("attn_qkv_gate", "ssm_beta_alpha"):
            return {}
        keys, key_dim, values, value_dim = self.linear_sizes()
        if module == "ssm_beta_alpha":
            return {"ssm_beta": values, "ssm_alpha": values}
        width = values * value_dim
        return {"attn_qkv": 2 * keys * key_dim + width, "attn_gate": width}

    def restoration(self, own: str, info: TensorInfo) -> Restoration:
        if own == "ssm_norm.weight":
            return Restoration()
        if own.startswith(("attn_qkv.", "attn_gate.", "ssm_")):
            return replace(self._value_order(own, info), values=_STATE_VALUES.get(own))
        return super().restoration(own, info)

    def _value_order(self, own: str, info: TensorInfo) -> Restoration:
        """The file has each key's first value head, then each second; transformers goes by key."""
        keys, key_dim, values, value_dim = self.linear_sizes()
        if keys == values:
            return Restoration()
        start = 2 * keys * key_dim if own.startswith(("attn_qkv.", "ssm_conv1d.")) else 0

        def by_key(rows: Tensor) -> Tensor:
            heads = rows[start:].unflatten(0, (values // keys, keys, -1))
            return torch.cat([rows[:start], heads.transpose(0, 1).flatten(0, 2)])

        if own == "ssm_out.weight":
            replace(info, shape=info.shape[::-1]).check_rows(values * value_dim, values)
            return Restoration(columns=by_key, adjacent_columns=value_dim)
        info.check_rows(start + values * value_dim if start else values, values)
        return Restoration(by_key)


class Qwen35Moe(Qwen35):
    model_type, experts = "qwen3_5_moe_text", "mlp.experts"
    block_names: ClassVar[Names] = Qwen35.block_names | SHARED_EXPERT | {"ffn_gate_inp": "mlp.gate"}

    def mlp(self) -> Fields:
        return self.routing("num_experts") | {
            "moe_intermediate_size": self.expert_width(),
            "shared_expert_intermediate_size": self.shared_expert_width(),
        }
