"""Lists what packmul has to be told about each family of models.

A *family* is an architecture of transformers, named by the prefix that its classes share: "Qwen3"
is `Qwen3ForCausalLM`, `Qwen3Attention` and `Qwen3MLP`. A row states what that code does, where
neither shapes nor a probe can tell. Code that comes with a checkpoint belongs to no family,
whatever its classes are called.

A family without a row still loads and runs. Its linear layers are quantized, and so are experts
with transformers' usual interface. Gated MLPs are fused in any family, as fusion.py and gating.py
probe their code. Tests run a tiny model of each row that fuses, decodes or shards.
"""

from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Layer:
    """Says how a decoder layer differs from Llama's, beyond what its attributes tell."""

    norms: Literal["before", "after", "around"] = "before"
    """Where its attention and its MLP have their RMSNorms."""

    gain_offset: float = 0.0
    """Its norms add this to their weights."""

    norms_all_heads: bool = False
    """`q_norm` and `k_norm` take all heads together."""

    caps_scores: bool = False
    """Its attention applies `attn_logit_softcapping`. Gemma 3 has that, and ignores it."""

    window_in_config: bool = False
    """Its attention takes `sliding_window` from the config, and has none of its own."""

    experts: str | None = None
    """This ends the name of a class that calls a `TopKRouter` and its `experts`, and no more."""


@dataclass(frozen=True)
class Family:
    merges_qkv: bool = False
    """Its attention gives `hidden_states` unchanged to `q_proj`, `k_proj` and `v_proj`. If it did
    not, the results would be right, but each projection would multiply for all three."""

    decodes: bool = False
    """The engine can run it. `model.model` has `layers`, `rotary_emb` and `norm`; keys and values
    are its only state; and each `self_attn` tells its attention backend all of its rules."""

    layer: Layer | None = None
    """The engine's fused step can run its decoder layers, which are like this."""

    window_in_mask: bool = False
    """Its sliding window may reach only the mask, and not the backend. The engine builds no mask,
    so it leaves such a model to transformers if any layer slides."""

    shards_attention: bool = False
    """Its attention treats each head by itself, so ranks can divide the heads."""

    shards_mlp: bool = False
    """Its MLP treats each intermediate channel by itself. transformers' own plans are no guide:
    they cut Gemma 3n's MLP, which takes statistics over all channels, and lack gpt-oss's heads."""

    experts: Literal["declared", "undeclared", "batched", "grouped", "flat"] = "declared"
    """How its experts, if it has any, are stored and called:

    declared     by transformers' experts interface, whose flags give the layout
    undeclared   likewise, but without the flags: `[E, N, K]`, with gate above up
    batched      `[E, K, N]`, with gate before up; each expert is given equally many rows
    grouped      a `ParallelExperts` for each projection, which is given rows sorted by expert
    flat         gate, up and down are 2-D, one expert below another; they stay dense
    """

    norms_widen: bool = False
    """Its norms are kept in float32, and in transformers 5.17 they return that too. The next layer
    needs the model's dtype, so loading rounds their results to it, as later releases do."""

    aliases: tuple[str, ...] = ()
    """Each is a `model_type` whose checkpoints come with a copy of this family's code."""


_SHARDS = Family(shards_attention=True, shards_mlp=True)
_LIKE_LLAMA = replace(_SHARDS, merges_qkv=True, decodes=True, layer=Layer())

FAMILIES = {
    "Arcee": _SHARDS,
    "Cohere": replace(_LIKE_LLAMA, layer=None),
    "Cohere2": _SHARDS,
    "Dbrx": Family(experts="flat"),
    "DeepseekV3": Family(shards_mlp=True, aliases=("kimi_k2",)),
    "DeepseekV4": Family(norms_widen=True),
    "Dots1": _SHARDS,
    "Ernie4_5": _SHARDS,
    "Ernie4_5_Moe": _SHARDS,
    "Exaone4": _SHARDS,
    "Gemma": replace(_LIKE_LLAMA, layer=Layer(gain_offset=1)),
    "Gemma2": replace(_LIKE_LLAMA, layer=Layer("around", gain_offset=1, caps_scores=True)),
    "Gemma3": replace(_LIKE_LLAMA, layer=Layer("around", gain_offset=1)),
    "Glm": _SHARDS,
    "Glm4": _SHARDS,
    "Glm4Moe": _SHARDS,
    "GptOss": replace(_LIKE_LLAMA, layer=Layer(experts="MLP")),
    "Granite": _LIKE_LLAMA,
    "GraniteMoe": _SHARDS,
    "Helium": _SHARDS,
    "JetMoe": Family(experts="grouped"),
    "Llama": _LIKE_LLAMA,
    "Llama4Text": Family(experts="batched"),
    "LongcatFlash": Family(experts="undeclared"),
    "Ministral": _LIKE_LLAMA,
    "Mistral": replace(_LIKE_LLAMA, layer=Layer(window_in_config=True)),
    "Mixtral": replace(_LIKE_LLAMA, layer=Layer(window_in_config=True, experts="SparseMoeBlock")),
    "Nemotron": _SHARDS,
    "Olmo": _SHARDS,
    "Olmo2": replace(
        _LIKE_LLAMA, shards_attention=False, layer=Layer("after", norms_all_heads=True)
    ),
    "Olmo3": Family(shards_mlp=True),
    "Phi3": Family(shards_mlp=True),
    "Qwen2": _LIKE_LLAMA,
    "Qwen2Moe": replace(_LIKE_LLAMA, window_in_mask=True),
    "Qwen3": _LIKE_LLAMA,
    "Qwen3Moe": replace(_LIKE_LLAMA, layer=Layer(experts="SparseMoeBlock")),
    "SeedOss": _SHARDS,
    "SmolLM3": replace(_LIKE_LLAMA, window_in_mask=True),
}
_UNKNOWN = Family()


def family_of(kind: type, role: str) -> Family:
    """Returns the row for a class in a role such as "Attention", or one that claims nothing."""
    if not kind.__module__.startswith("transformers.") or not kind.__name__.endswith(role):
        return _UNKNOWN
    return FAMILIES.get(kind.__name__.removesuffix(role), _UNKNOWN)
