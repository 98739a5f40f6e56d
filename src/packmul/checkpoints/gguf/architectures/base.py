"""What architectures have in common. The defaults are those of a decoder with Llama's names."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

from packmul.checkpoints.gguf.container import TensorInfo
from packmul.checkpoints.gguf.entries import Restoration, entry_of
from packmul.checkpoints.gguf.hparams import Hparams
from packmul.checkpoints.gguf.rope import DIVISORS, rope_parameters
from packmul.checkpoints.gguf.tokens import token_fields
from packmul.checkpoints.tensors import Entry

Fields = dict[str, Any]
Names = dict[str, str]

SLIDING, FULL = "sliding_attention", "full_attention"
SHARED_EXPERT = {
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{own}_shexp": f"mlp.shared_expert.{own}_proj" for own in ("gate", "up", "down")},
}
_IN_BLOCK = re.compile(r"blk\.([0-9]{1,9})\.(.+)")
_RANKING = 4  # among the types of pooling


class Architecture:
    """Translates one family's keys into a config, and its tensors into Hugging Face's.

    `names` and `block_names` map GGUF's names, outside the blocks and inside one. A key is a whole
    tensor's name, or that of a module, whose tensors keep their `.weight` or `.bias`.
    """

    model_type: ClassVar[str]
    names: ClassVar[Names] = {
        "token_embd": "model.embed_tokens",
        "output_norm": "model.norm",
        "output": "lm_head",
    }
    blocks: ClassVar[str] = "model.layers"
    block_names: ClassVar[Names] = {
        "attn_norm": "input_layernorm",
        "attn_q": "self_attn.q_proj",
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "attn_output": "self_attn.o_proj",
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
        "ffn_norm": "post_attention_layernorm",
        "ffn_gate": "mlp.gate_proj",
        "ffn_up": "mlp.up_proj",
        "ffn_down": "mlp.down_proj",
    }
    # These name the module that holds a block's experts, and their three projections.
    experts: ClassVar[str | None] = None
    projections: ClassVar[tuple[str, str, str]] = ("gate_proj", "up_proj", "down_proj")
    rope_tensors: ClassVar[tuple[str, ...]] = (DIVISORS,)  # which go into the config
    has_partial_rope: ClassVar[bool] = False
    may_see_later_tokens: ClassVar[bool] = False
    epsilon_key: ClassVar[str] = "attention.layer_norm_rms_epsilon"
    adds_one_to_norms: ClassVar[bool] = False  # whether they multiply by `1 + weight`

    def __init__(self, hparams: Hparams, tensors: Mapping[str, TensorInfo]) -> None:
        self.hparams, self.tensors = hparams, tensors

    def fields(self) -> Fields:
        """Returns the fields of the config that differ between architectures."""
        raise NotImplementedError

    def restoration(self, own: str, info: TensorInfo) -> Restoration:
        """Tells how to undo the converter's changes. `own` is a name without its block."""
        if self.adds_one_to_norms and own.endswith("norm.weight"):
            return Restoration(values=lambda weights: weights.float() - 1)  # the converter adds 1
        is_shared_gate = own == "ffn_gate_inp_shexp.weight" and look_up(self.block_names, own)
        if is_shared_gate and len(info.shape) == 1:
            return Restoration(values=lambda vector: vector.reshape(1, -1))
        return Restoration()

    def slices(self, module: str, block: int) -> dict[str, int]:
        """Returns the modules that a merged one consists of, each with its count of rows."""
        if module != "attn_qkv" or module in self.block_names:
            return {}
        queries, keys = self.heads * self.head_dim, self.key_heads * self.head_dim
        return {"attn_q": queries, "attn_k": keys, "attn_v": keys}

    def is_unused(self, name: str) -> bool:
        """Tells whether llama.cpp, too, computes the next token without this tensor."""
        return False

    def translate(self, name: str) -> str | None:
        """Returns Hugging Face's name for a tensor, if it has one."""
        block, own = split_name(name)
        if block is None:
            return look_up(self.names, own)
        found = look_up(self.block_names, own)
        return found and f"{self.blocks}.{block}.{found}"

    def config(self) -> Fields:
        hparams = self.hparams
        if "token_embd.weight" not in self.tensors:
            raise ValueError(f"{hparams.file} lacks the tensor token_embd.weight")
        if hparams.get("pooling_type") == _RANKING:
            hparams.refuse("pooling_type", "that is a reranker, which packmul does not build")
        if self.experts is None:
            hparams.require("expert_count", 0)
        if not self.may_see_later_tokens:
            hparams.require("attention.causal", True)
        return {
            "model_type": self.model_type,
            "dtype": "bfloat16",
            "vocab_size": self.vocabulary,
            "tie_word_embeddings": "output.weight" not in self.tensors,
            "pad_token_id": None,
            **token_fields(hparams.general, self.vocabulary),
            **({} if hparams.flag("attention.causal", True) else {"is_causal": False}),
            **self.fields(),
        }

    @property
    def vocabulary(self) -> int:
        return self.tensors["token_embd.weight"].shape[0]

    @property
    def layers(self) -> int:
        self.hparams.require("nextn_predict_layers", 0)
        return self.hparams.size("block_count")

    @property
    def width(self) -> int:
        return self.hparams.size("embedding_length")

    @property
    def heads(self) -> int:
        return self.hparams.size("attention.head_count")

    @property
    def key_heads(self) -> int:
        count = self.hparams.size("attention.head_count_kv", self.heads)
        if self.heads % count:
            self.hparams.refuse("attention.head_count_kv", f"it must divide the {self.heads} heads")
        return count

    @property
    def head_dim(self) -> int:
        size = self.hparams.size("attention.key_length", self.width // self.heads)
        self.hparams.require("attention.value_length", size)
        return size

    @property
    def epsilon(self) -> float:
        return self.hparams.number(self.epsilon_key)

    def has(self, own: str) -> bool:
        """Tells whether any block has this tensor."""
        return any(name.endswith(f".{own}") for name in self.tensors)

    def entry(self, name: str) -> Entry | None:
        return entry_of(self.tensors[name]) if name in self.tensors else None

    def rope(self) -> Fields:
        divisors = self.entry(DIVISORS)
        return rope_parameters(self.hparams, self.head_dim, divisors, self.has_partial_rope)

    def decoder(self) -> Fields:
        """Returns the sizes under the names that most of transformers' decoders give them."""
        return {
            "hidden_size": self.width,
            "num_hidden_layers": self.layers,
            "max_position_embeddings": self.hparams.size("context_length"),
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.key_heads,
            "head_dim": self.head_dim,
            "rope_parameters": self.rope(),
        }

    def dense_decoder(self, epsilon_field: str = "rms_norm_eps") -> Fields:
        width = self.hparams.size("feed_forward_length")
        return self.decoder() | {"intermediate_size": width, epsilon_field: self.epsilon}

    def routing(self, count_field: str) -> Fields:
        hparams = self.hparams
        hparams.require("expert_group_count", 0, 1)
        count, top_k = hparams.size("expert_count"), hparams.size("expert_used_count")
        if top_k > count:
            hparams.refuse("expert_used_count", f"there are only {count} experts")
        return {count_field: count, "num_experts_per_tok": top_k}

    def expert_width(self) -> int:
        """Without a key for it, the dense width is divided among the chosen experts."""
        size, stated = self.hparams.size, self.hparams.optional_size("expert_feed_forward_length")
        return stated or size("feed_forward_length") // size("expert_used_count")

    def shared_expert_width(self) -> int:
        own = "expert_shared_feed_forward_length"
        return self.hparams.size(own if self.hparams.get(own) else "feed_forward_length")

    def window(self) -> int | None:
        """Returns the sliding window, for which 0 in the file means none."""
        return self.hparams.optional_size("attention.sliding_window") or None

    def layer_types(self, period: int) -> list[str]:
        """The file has a flag for each layer, or a period whose last layer does not slide."""
        name = "attention.sliding_window_pattern"
        if isinstance(self.hparams.get(name), list):
            return [SLIDING if slides else FULL for slides in self.hparams.per_block(name)]
        period = self.layers + 1 if self.hparams.get(name) == 0 else self.hparams.size(name, period)
        return [SLIDING if (layer + 1) % period else FULL for layer in range(self.layers)]


def split_name(name: str) -> tuple[int | None, str]:
    """Returns a tensor's block, if it is in one, and the rest of its name."""
    match = _IN_BLOCK.fullmatch(name)
    return (int(match[1]), match[2]) if match else (None, name)


def look_up(names: Names, name: str) -> str | None:
    module, _, own = name.rpartition(".")
    return names.get(name) or (f"{names[module]}.{own}" if module in names else None)
