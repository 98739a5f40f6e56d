"""Which of the compressed-tensors folders that packmul writes other engines read as it does."""

from collections.abc import Iterable, Mapping
from typing import Any

from packmul.checkpoints.merging import is_expert, merged_layers

Group = Mapping[str, Any]  # one of `config_groups`, without its targets

GUARD = {"transformers_weights": "import_packmul_first.safetensors"}
"""No such file exists, so naming it in config.json keeps transformers from making up weights."""

PACKED_LAYOUTS = frozenset({"pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized"})
FP8_LAYOUTS = frozenset({"float-quantized", "mxfp8-quantized"})
LAYOUTS = PACKED_LAYOUTS | FP8_LAYOUTS | {"int-quantized"}

DENSE_IN_VLLM = {
    "BertForSequenceClassification": ("pooler",),
    "InternVLForConditionalGeneration": ("vision_tower", "multi_modal_projector"),
    "Llama4ForConditionalGeneration": ("vision_model", "multi_modal_projector"),
    "Mistral3ForConditionalGeneration": ("multi_modal_projector",),
}
"""vLLM builds these parts dense whatever the config says, and so cannot load them quantized."""


def transformers_reads(groups: Mapping[str, Group], layouts: frozenset[str]) -> bool:
    """`layouts` are those in which it finds the weights of this architecture."""
    return all(group["format"] in layouts for group in groups.values()) and _reads_experts(groups)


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


def vllm_serves(groups: Mapping[str, Group], dense_layers: Iterable[str]) -> bool:
    """Says whether vLLM has a scheme for every layer. Where it has none, it raises."""
    for modules in merged_layers([*groups, *dense_layers], across_experts=True):
        if any(groups.get(module) != groups.get(modules[0]) for module in modules):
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
