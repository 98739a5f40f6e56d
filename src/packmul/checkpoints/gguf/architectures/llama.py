"""Llama, and the decoders that share its RMS norms and gated MLP."""

from typing import ClassVar

from packmul.checkpoints.gguf.architectures.base import SHARED_EXPERT, Architecture, Fields, Names
from packmul.checkpoints.gguf.container import TensorInfo
from packmul.checkpoints.gguf.entries import Restoration
from packmul.checkpoints.gguf.rope import LONG_FACTORS, SHORT_FACTORS, long_rope

_SIGMOID = 2  # among the gating functions


class _Dense(Architecture):
    may_see_later_tokens = True

    def fields(self) -> Fields:
        biases = {"attention_bias": self.has("attn_q.bias"), "mlp_bias": self.has("ffn_up.bias")}
        return self.dense_decoder() | biases


class Llama(_Dense):
    """This also reads Mistral and Mixtral, and DeciLM if all of its blocks are alike."""

    model_type = "llama"
    block_names: ClassVar[Names] = _Dense.block_names | {"ffn_gate_inp": "block_sparse_moe.gate"}
    experts, projections = "block_sparse_moe.experts", ("w1", "w3", "w2")

    def fields(self) -> Fields:
        if not self.hparams.get("expert_count"):
            return super().fields()
        return super().fields() | self.routing("num_local_experts") | {"model_type": "mixtral"}

    def restoration(self, own: str, info: TensorInfo) -> Restoration:
        """llama.cpp rotates adjacent pairs of a head; transformers pairs its two halves."""
        if own not in ("attn_q.weight", "attn_q.bias", "attn_k.weight", "attn_k.bias"):
            return Restoration()
        heads = self.heads if own.startswith("attn_q") else self.key_heads
        info.check_rows(2 * heads, heads)
        return Restoration(
            lambda rows: rows.unflatten(0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2)
        )


class Qwen2(_Dense):
    model_type = "qwen2"


class Qwen3(_Dense):
    model_type = "qwen3"


class Qwen3Moe(_Dense):
    model_type, experts = "qwen3_moe", "mlp.experts"
    block_names: ClassVar[Names] = _Dense.block_names | {"ffn_gate_inp": "mlp.gate"}

    def fields(self) -> Fields:
        return {
            **super().fields(),
            **self.routing("num_local_experts"),
            "moe_intermediate_size": self.expert_width(),
            "norm_topk_prob": True,  # llama.cpp always does, whatever the file says
        }


class Qwen2Moe(Architecture):
    model_type, experts = "qwen2_moe", "mlp.experts"
    block_names: ClassVar[Names] = Qwen3Moe.block_names | SHARED_EXPERT

    def fields(self) -> Fields:
        return {
            **self.dense_decoder(),
            **self.routing("num_experts"),
            "moe_intermediate_size": self.expert_width(),
            "shared_expert_intermediate_size": self.shared_expert_width(),
            "qkv_bias": self.has("attn_q.bias"),
            "norm_topk_prob": False,
        }


class MiniMaxM2(Architecture):
    model_type, has_partial_rope = "minimax_m2", True
    block_names: ClassVar[Names] = Llama.block_names | {
        "exp_probs_b.bias": "block_sparse_moe.e_score_correction_bias"
    }
    experts, projections = Llama.experts, Llama.projections

    def fields(self) -> Fields:
        self.hparams.require("expert_gating_func", _SIGMOID)
        return self.dense_decoder() | self.routing("num_local_experts")


class GptOss(Architecture):
    model_type, experts = "gpt_oss", "mlp.experts"
    block_names: ClassVar[Names] = Architecture.block_names | {
        "attn_sinks.weight": "self_attn.sinks",
        "post_attention_norm": "post_attention_layernorm",
        "ffn_gate_inp": "mlp.router",
    }

    def fields(self) -> Fields:
        hparams, rope = self.hparams, self.rope()
        hparams.require("rope.freq_base_swa", rope["rope_theta"])
        if rope["rope_type"] == "yarn":  # gpt-oss does not truncate, which early files leave unsaid
            rope["truncate"] = hparams.flag("rope.scaling.yarn_truncate", False)
        return {
            **self.decoder(),
            **self.routing("num_local_experts"),
            "rope_parameters": rope,
            "intermediate_size": hparams.size("expert_feed_forward_length"),
            "rms_norm_eps": self.epsilon,
            "sliding_window": hparams.size("attention.sliding_window"),
            "layer_types": self.layer_types(2),
            "attention_bias": self.has("attn_q.bias"),
        }


class Phi3(Architecture):
    model_type, has_partial_rope = "phi3", True
    block_names: ClassVar[Names] = Architecture.block_names | {
        "attn_qkv": "self_attn.qkv_proj",
        "ffn_up": "mlp.gate_up_proj",
    }
    rope_tensors = (SHORT_FACTORS, LONG_FACTORS)

    def fields(self) -> Fields:
        fields, original = self.dense_decoder(), "rope.scaling.original_context_length"
        context = self.hparams.size(original, fields["max_position_embeddings"])
        short, long = map(self.entry, self.rope_tensors)
        if short or long:
            fields["rope_parameters"] = long_rope(self.hparams, self.head_dim, short, long, context)
        return fields | {
            "original_max_position_embeddings": context,
            "sliding_window": self.window(),
        }
