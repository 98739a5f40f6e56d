"""Which of the compressed-tensors folders that packmul writes other engines read as it does."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from packmul.checkpoints.merging import is_expert, merged_layers

Group = Mapping[str, Any]  # one of `config_groups`, without its targets

GUARD = {"transformers_weights": "import_packmul_first.safetensors"}
"""No such file exists, so naming it in config.json keeps transformers from making up weights."""

FP8_BLOCK = 128
PACKED_LAYOUTS = frozenset({"pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized"})
FP8_LAYOUTS = frozenset({"float-quantized", "mxfp8-quantized"})
LAYOUTS = PACKED_LAYOUTS | FP8_LAYOUTS | {"int-quantized"}

_PROJECTOR = "multi_modal_projector"
DENSE_IN_VLLM = {
    "audioflamingo3": ("audio_tower", _PROJECTOR),
    "bert": ("pooler",),
    "blip-2": ("qformer", "language_projection"),
    "gemma3n": ("altup", "audio_tower", "vision_tower", "embed_audio", "embed_vision"),
    "gemma3n_text": ("altup",),
    "granite_speech": ("model.encoder", "projector"),
    "granite_speech_plus": ("model.encoder", "projector"),
    "internvl": ("vision_tower", _PROJECTOR),
    "llama4": ("vision_model", _PROJECTOR),
    "llava_next_video": (_PROJECTOR,),
    "llava_onevision": (_PROJECTOR,),
    "minicpmv4_6": ("merger", "vit_merger"),
    "mistral3": (_PROJECTOR,),
    "paddleocr_vl": ("projector", "visual.*.mlp"),
    "paligemma": (_PROJECTOR,),
    "qwen2_5_omni_thinker": ("audio_tower",),
    "qwen2_audio": ("audio_tower", _PROJECTOR),
}
"""By `model_type`, patterns for the parts that vLLM needs dense whatever the config says."""

DENSE_HEADS_IN_VLLM = frozenset(
    {"exaone_moe", "falcon_h1", "mamba2", "opt", "qwen3_next", "zamba2"}
)
"""The types of model whose head vLLM builds dense."""

SIGLIP_MULTIPLE = 64
"""vLLM also builds SigLIP's MLPs dense unless this divides their sizes. The usual one is 4304."""

REFUSED_BY_VLLM = {
    **dict.fromkeys(["bloom", "hrm_text"], ("compressed-tensors", "packmul")),
    "falcon": ("packmul",),
}
"""By `model_type`, the methods that vLLM's loader fails on.

It cannot sort the rows of `query_key_value`, or merge the projections that HRM is saved with.
"""

REORDERED_IN_VLLM = {"llama4_text": ("q_proj", "k_proj")}
"""By the language model's type, the layers whose rows vLLM's loader puts in another order.

It moves the codes and scales of compressed-tensors, but not zero points, and fails on blocks.
"""

_GEMMA_3N = {r"(?=altup_projections|per_layer_model_projection)": "self_decoder."}
_GLM = {r"\.qkv$": ".qkv_proj"}
RENAMED_IN_VLLM = {
    **dict.fromkeys(["gemma3n", "gemma3n_text"], _GEMMA_3N),
    **dict.fromkeys(["glm4v", "glm4v_moe", "glm_ocr"], _GLM),
    # It takes a name with this ending for a stack's, and changes it. A pattern does without it.
    "gpt_oss": {r"^(.*\.experts\.0)\.down_proj$": r"re:\1.*"},
    "whisper": {r"\.fc(?=[12]$)": ".mlp.fc", r"^model(.*\.layers\.[0-9]+)": r"\1.layers"},
}
"""By `model_type`, the substitutions that give the name by which vLLM looks a layer up."""

_INTEGERS = [f"int{bits}" for bits in range(2, 9)]
GROUP_MULTIPLES = dict.fromkeys([*_INTEGERS, "mxfp4", "mxfp8"], 32) | {"nvfp4": 16}
"""vLLM serves these formats in their usual groups if K is a multiple of this."""


def transformers_reads(
    groups: Mapping[str, Group], layouts: frozenset[str], columns: Mapping[str, int]
) -> bool:
    """`layouts` are those in which it finds the weights of this architecture."""
    return _reads_experts(groups) and all(
        group["format"] in layouts and (is_expert(module) or _rounds_inputs(group, columns[module]))
        for module, group in groups.items()
    )


def _rounds_inputs(group: Group, k: int) -> bool:
    """It fails in the first call if the last group of activations is short."""
    return not k % (group.get("input_activations", {}).get("group_size") or 1)


def _reads_experts(groups: Mapping[str, Group]) -> bool:
    """It decodes all experts by one group, from their codes and one level of plain scales."""
    found = [group for module, group in groups.items() if is_expert(module)]
    if not found or any(group != found[0] for group in found):
        return not found
    weights, layout = found[0]["weights"], found[0]["format"]
    # It leaves their inputs in 16 bits, which is close only to inputs of 8.
    if found[0].get("input_activations", {}).get("num_bits") == 4:
        return False
    if layout == "float-quantized":
        return weights["strategy"] in ("tensor", "channel")
    return weights["symmetric"] and layout in ("pack-quantized", "mxfp4-pack-quantized")


def cuts_a_block(rows: Sequence[int]) -> bool:
    """Says whether layers with so many rows would share a block of FP8 once they are merged."""
    return any(count % FP8_BLOCK for count in rows[:-1])


def vllm_serves(
    groups: Mapping[str, Group],
    dense_layers: Iterable[str],
    rows: Mapping[str, Sequence[int]],
    reordered: set[str],
) -> bool:
    """Says whether vLLM has a scheme for every layer. Where it has none, it raises.

    `rows` counts those of each part into which it cuts a layer.
    """
    for modules in merged_layers([*groups, *dense_layers], across_experts=True):
        if any(groups.get(module) != groups.get(modules[0]) for module in modules):
            return False
    in_blocks = (module for module in groups if groups[module]["weights"]["strategy"] == "block")
    for modules in merged_layers(in_blocks):
        counts = [count for module in modules for count in rows[module]]
        if cuts_a_block(counts) or reordered.intersection(modules):
            return False
    experts = [module for module in groups if is_expert(module)]
    blocks = {(module.rsplit(".", 2)[0], str(groups[module])) for module in experts}
    return len(blocks) == len(dict(blocks)) and all(
        _has_scheme(group, is_expert(module)) for module, group in groups.items()
    )


def _has_scheme(group: Group, for_experts: bool) -> bool:
    weights, inputs, layout = group["weights"], group.get("input_activations"), group["format"]
    scales, input_scales = weights["strategy"], inputs and inputs["strategy"]
    if layout == "pack-quantized":
        rounds_well = not inputs or (inputs["type"] == "int" and inputs["dynamic"])
        has_kernel = weights["num_bits"] > 1 and weights["group_size"] in (None, 32, 64, 128)
        return bool(has_kernel and rounds_well and not (inputs and for_experts))
    if layout == "int-quantized":
        return not for_experts or input_scales == "token"
    if layout != "float-quantized":
        return True
    if scales == "block":
        return input_scales == "group" or not (for_experts or input_scales == "tensor")
    if for_experts:
        return (scales, input_scales) in (("tensor", "tensor"), ("channel", "token"))
    return bool(scales != "group")
