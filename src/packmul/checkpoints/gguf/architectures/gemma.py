"""Gemma 2, 3 and 4, of which a file holds the text model alone."""

from typing import ClassVar

import torch

from packmul.checkpoints.gguf.architectures.base import FULL, SLIDING, Architecture, Fields, Names
from packmul.checkpoints.gguf.rope import DIVISORS, rope_parameters

_UNROTATED = 1e20  # The converter stops a frequency with a divisor of 1e30.


class _Gemma(Architecture):
    block_names: ClassVar[Names] = Architecture.block_names | {
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    }

    def cap(self, name: str, default: float | None = None) -> float | None:
        """Returns a soft cap, or None if there is neither a stated one nor a default."""
        return self.hparams.number(name, default) if self.hparams.get(name) or default else None

    def sliding_rope(self) -> Fields:
        theta = self.hparams.number("rope.freq_base_swa", 1e4)
        return {"rope_type": "default", "rope_theta": theta}


class Gemma2(_Gemma):
    model_type, adds_one_to_norms = "gemma2", True
    layers_of_27b: ClassVar[int] = 46

    def shared_fields(self) -> Fields:
        # No key gives the scale of the scores. It is 256 in every published size but 27B.
        is_27b = self.layers == self.layers_of_27b
        return self.dense_decoder() | {
            "query_pre_attn_scalar": self.width // self.heads if is_27b else 256,
            "attention_bias": self.has("attn_q.bias"),
        }

    def fields(self) -> Fields:
        self.hparams.require("rope.freq_base_swa", self.rope()["rope_theta"])
        return self.shared_fields() | {
            "sliding_window": self.hparams.size("attention.sliding_window", 4096),
            "layer_types": self.layer_types(2),
            "attn_logit_softcapping": self.cap("attn_logit_softcapping", 50),
            "final_logit_softcapping": self.cap("final_logit_softcapping", 30),
        }


class Gemma3(Gemma2):
    model_type, layers_of_27b = "gemma3_text", 62

    def fields(self) -> Fields:
        window = self.window()
        return self.shared_fields() | {
            "sliding_window": window or self.hparams.size("context_length"),
            "layer_types": self.layer_types(6) if window else [FULL] * self.layers,
            "rope_parameters": {FULL: self.rope(), SLIDING: self.sliding_rope()},
            "final_logit_softcapping": self.cap("final_logit_softcapping"),
        }


class Gemma4(_Gemma):
    """Gemma 4's sliding and full layers have heads of different sizes, and perhaps counts."""

    model_type, experts = "gemma4_text", "experts"
    names: ClassVar[Names] = Architecture.names | {
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
    }
    block_names: ClassVar[Names] = _Gemma.block_names | {
        "layer_output_scale.weight": "layer_scalar",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "ffn_gate_inp.weight": "router.proj.weight",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
    }

    def fields(self) -> Fields:
        hparams, types = self.hparams, self.layer_types(6)
        if types[-1] != FULL:
            hparams.refuse("attention.sliding_window_pattern", "the last layer must not slide")
        head_dim = hparams.size("attention.key_length_swa")
        hparams.require("attention.value_length_swa", head_dim)
        hparams.require("rope.dimension_count_swa", head_dim)
        counts = dict(zip(types, hparams.per_block("attention.head_count_kv"), strict=True))
        per_layer = hparams.optional_size("embedding_length_per_layer_input")
        widths, table = hparams.per_block("feed_forward_length"), "per_layer_token_embd.weight"
        return {
            "hidden_size": self.width,
            "num_hidden_layers": self.layers,
            "max_position_embeddings": hparams.size("context_length"),
            "rms_norm_eps": self.epsilon,
            "final_logit_softcapping": self.cap("final_logit_softcapping"),
            "layer_types": types,
            "sliding_window": hparams.size("attention.sliding_window"),
            "rope_parameters": {FULL: self.rope(), SLIDING: self.sliding_rope()},
            "num_attention_heads": self.heads,
            "head_dim": head_dim,
            "global_head_dim": self.head_dim,
            "num_key_value_heads": counts.get(SLIDING, counts[FULL]),
            "num_global_key_value_heads": counts[FULL],
            "attention_k_eq_v": f"blk.{types.index(FULL)}.attn_v.weight" not in self.tensors,
            "num_kv_shared_layers": hparams.optional_size("attention.shared_kv_layers"),
            "intermediate_size": widths[0],
            "use_double_wide_mlp": widths[-1] != widths[0],
            "hidden_size_per_layer_input": per_layer,
            "vocab_size_per_layer_input": (
                self.tensors[table].shape[0] if table in self.tensors else self.vocabulary
            ),
            **self._mixture(),
        }

    def _mixture(self) -> Fields:
        if not self.has("ffn_gate_inp.weight"):
            return {}
        fields = self.routing("num_experts")
        fields["top_k_experts"] = fields.pop("num_experts_per_tok")
        return fields | {"enable_moe_block": True, "moe_intermediate_size": self.expert_width()}

    def rope(self) -> Fields:
        """Full layers rotate only their highest frequencies."""
        plain, pairs = rope_parameters(self.hparams, self.head_dim, None), self.head_dim // 2
        if (stored := self.entry(DIVISORS)) is None:
            raise ValueError(f"{self.hparams.file} lacks the tensor {DIVISORS}")
        divisors = stored.check_shape([pairs], cause="the metadata").read()
        rotating = int((divisors == 1).sum())
        if plain["rope_type"] != "default" or not torch.all(divisors[rotating:] > _UNROTATED):
            raise ValueError(f"{stored} and rope.scaling must make Gemma 4's proportional RoPE")
        return plain | {"rope_type": "proportional", "partial_rotary_factor": rotating / pairs}

    def slices(self, module: str, block: int) -> dict[str, int]:
        if module != "attn_qkv" or block >= self.layers:
            return {}
        slides = self.layer_types(6)[block] == SLIDING
        size = self.hparams.size("attention.key_length_swa") if slides else self.head_dim
        keys = self.hparams.per_block("attention.head_count_kv")[block] * size
        return {"attn_q": self.heads * size, "attn_k": keys, "attn_v": keys}
