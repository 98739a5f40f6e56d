"""T5, its gated successors, and UMT5, in which every block has its own bias of positions."""

import re
from typing import ClassVar

from packmul.checkpoints.gguf.architectures.base import Architecture, Fields, Names, look_up

_IN_BLOCK = re.compile(r"(enc|dec)\.blk\.([0-9]{1,9})\.(.+)")
_STACKS = {"enc": "encoder", "dec": "decoder"}
_ATTENTION = {
    "attn_norm": "layer.0.layer_norm",
    "attn_rel_b": "layer.0.SelfAttention.relative_attention_bias",
    **{f"attn_{own}": f"layer.0.SelfAttention.{own}" for own in "qkvo"},
    "cross_attn_norm": "layer.1.layer_norm",
    **{f"cross_attn_{own}": f"layer.1.EncDecAttention.{own}" for own in "qkvo"},
}


class T5(Architecture):
    model_type, rope_tensors = "t5", ()
    head: ClassVar[str] = "ForConditionalGeneration"
    names: ClassVar[Names] = {
        "token_embd": "shared",
        "output": "lm_head",
        **{f"{own}.output_norm": f"{stack}.final_layer_norm" for own, stack in _STACKS.items()},
    }

    @property
    def is_gated(self) -> bool:
        return "enc.blk.0.ffn_gate.weight" in self.tensors

    def fields(self) -> Fields:
        hparams, is_umt5 = self.hparams, "enc.blk.1.attn_rel_b.weight" in self.tensors
        hparams.require("attention.head_count_kv", self.heads)
        padding = hparams.general.integer("tokenizer.ggml.padding_token_id", default=0)
        start = hparams.integer("decoder_start_token_id", default=padding)
        return {
            "model_type": "umt5" if is_umt5 else "t5",
            "architectures": [("UMT5" if is_umt5 else "T5") + self.head],
            "d_model": self.width,
            "d_ff": hparams.size("feed_forward_length"),
            "d_kv": self.head_dim,
            "num_heads": self.heads,
            "num_layers": self.layers,
            "num_decoder_layers": hparams.size("decoder_block_count", self.layers),
            "layer_norm_epsilon": self.epsilon,
            "relative_attention_num_buckets": hparams.size("attention.relative_buckets_count"),
            "feed_forward_proj": "gated-gelu" if self.is_gated else "relu",
            "pad_token_id": padding,
            "decoder_start_token_id": start,
        }

    def is_unused(self, name: str) -> bool:
        return name.endswith(".cross_attn_rel_b.weight")

    def translate(self, name: str) -> str | None:
        if (match := _IN_BLOCK.fullmatch(name)) is None:
            return look_up(self.names, name)
        layer = f"layer.{1 if match[1] == 'enc' else 2}"
        mlp = {
            "ffn_norm": f"{layer}.layer_norm",
            "ffn_gate": f"{layer}.DenseReluDense.wi_0",
            "ffn_up": f"{layer}.DenseReluDense.{'wi_1' if self.is_gated else 'wi'}",
            "ffn_down": f"{layer}.DenseReluDense.wo",
        }
        found = look_up(_ATTENTION | mlp, match[3])
        return found and f"{_STACKS[match[1]]}.block.{match[2]}.{found}"


class T5Encoder(T5):
    head, may_see_later_tokens = "EncoderModel", True

    def is_unused(self, name: str) -> bool:
        return name == "output.weight"

    def fields(self) -> Fields:
        return super().fields() | {"tie_word_embeddings": True}
