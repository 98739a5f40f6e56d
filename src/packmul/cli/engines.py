"""What `packmul quantize` chooses so that other engines open its folder, and which ones do."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Size
from torch.nn import Module

from packmul.checkpoints import Checkpoint
from packmul.checkpoints.engines import (
    DENSE_HEADS_IN_VLLM,
    DENSE_IN_VLLM,
    FP8_BLOCK,
    GROUP_MULTIPLES,
    REFUSED_BY_VLLM,
    SIGLIP_MULTIPLE,
    cuts_a_block,
)
from packmul.checkpoints.merging import merged_layers
from packmul.checkpoints.writing import Written
from packmul.formats import ACTIVATION_GROUP, GroupSize
from packmul.models.conversion.layers import is_conv1d
from packmul.models.conversion.patterns import matches, parameters_named
from packmul.models.conversion.recipe import Recipe
from packmul.models.hf.configs import (
    config_file,
    empty_model,
    expert_count,
    model_class,
    naming_the_key,
    read_config,
)
from packmul.models.hf.loading import require_transformers
from packmul.nn import Linear

# In block FP8, the MLPs of Qwen2.5-VL's tower are 12% of the linear weights of its smallest model.
_MOST_LEFT_DENSE = 0.15


def usual_groups(format: object, keywords: dict[str, Any], checkpoint: Checkpoint) -> GroupSize:
    """vLLM's kernels for 8 bits on both sides take no other scales than these."""
    activations, scale = keywords["activations"], keywords["activation_scale"]
    if format not in ("int8", "fp8") or activations not in ("int8", "fp8"):
        return "auto"
    if scale != "group":
        is_static_fp8 = format == "fp8" and scale not in ("auto", "token")
        text = checkpoint.config.get("text_config")
        has_experts = expert_count(text if isinstance(text, dict) else checkpoint.config) > 0
        return "tensor" if is_static_fp8 and has_experts else None
    return (ACTIVATION_GROUP, ACTIVATION_GROUP) if format == "fp8" else "auto"


def dense_parts(
    format: str | dict[str, str], groups: GroupSize, skip: list[str], checkpoint: Checkpoint
) -> list[str]:
    """Returns the modules that would keep vLLM from the model if they were quantized.

    A rule that names nothing but such modules is obeyed. `groups` is None to ignore their sizes.
    """
    require_transformers()
    config, rules = read_config(checkpoint), format if isinstance(format, dict) else {"*": format}
    with naming_the_key(checkpoint.config, config_file(checkpoint)):
        model = empty_model(model_class(config), config)
    parts = [*_built_dense(model)]
    if groups is not None and not checkpoint.open().is_quantized:
        parts += _few_misfits(model, rules.get("*", ""), groups, (*skip, *parts))
    held = {part: {*model.get_submodule(part).parameters()} for part in parts}
    whole = set().union(*held.values())
    named = parameters_named(model, (rule for rule in rules if rule != "*")).values()
    wanted = set().union(*(each for each in named if each <= whole))
    return [part for part in parts if held[part].isdisjoint(wanted)]


def _built_dense(model: Any) -> Iterator[str]:
    patterns = DENSE_IN_VLLM.get(model.config.model_type, ())
    for name, module in model.named_modules():
        sizes = module.fc1.weight.shape if type(module).__name__ == "SiglipMLP" else ()
        if any(size % SIGLIP_MULTIPLE for size in sizes) or any(matches(name, p) for p in patterns):
            yield name


def _few_misfits(model: Module, format: str, groups: GroupSize, skip: tuple[str, ...]) -> list[str]:
    """Returns the layers whose sizes vLLM refuses in this format, if they are a small part."""
    is_block = isinstance(groups, tuple)
    if not (multiple := FP8_BLOCK if is_block else GROUP_MULTIPLES.get(format)):
        return []
    with warnings.catch_warnings(action="ignore"):  # as `load` gives them too
        layers, mixtures = Recipe(format, skip=skip).select(model)
    weights = {name: layer.get_parameter("weight") for name, layer in layers.items()}
    shapes = {name: w.shape[:: -1 if is_conv1d(layers[name]) else 1] for name, w in weights.items()}
    found = [
        name
        for names in merged_layers(shapes)
        if not _fits([shapes[name] for name in names], multiple, is_block)
        for name in names
    ]
    stacks = (stack for experts in mixtures.values() for stack in experts.weights.values())
    total = sum(weight.numel() for weight in (*weights.values(), *stacks))
    return found if sum(weights[n].numel() for n in found) <= _MOST_LEFT_DENSE * total else []


def _fits(shapes: list[Size], multiple: int, is_block: bool) -> bool:
    """Takes the layers that vLLM merges into one."""
    return not (shapes[0][1] % multiple or (is_block and cuts_a_block([n for n, _ in shapes])))


def that_open(written: Written, model: Any, has_adapter: bool) -> Iterator[str]:
    from packmul.models.hf.publishing import is_reordered_in_vllm

    yield "packmul"
    if not written.opens_in_transformers:
        yield "transformers after `import packmul`"
    else:  # PEFT takes no layer whose weight compressed-tensors has packed
        yield "transformers after `pm.patch_transformers()`" if has_adapter else "transformers"
    vllm = "vLLM (which ignores the adapter)" if has_adapter else "vLLM"
    if written.method in REFUSED_BY_VLLM.get(model.config.model_type, ()):
        return
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, Linear)}
    parts = tuple(f"{part}." for part in _built_dense(model))
    parts += ("lm_head.",) if model.config.model_type in DENSE_HEADS_IN_VLLM else ()
    is_reordered = any(is_reordered_in_vllm(model, name) for name in layers)
    if written.opens_in_vllm and not any(f"{name}.".startswith(parts) for name in layers):
        yield vllm
    elif written.method == "packmul" and _merges(layers) and not is_reordered:
        yield f"{vllm} where packmul is installed"


def _merges(layers: Mapping[str, Linear]) -> bool:
    """Tells whether the layers that vLLM joins into one weight have one format."""
    formats = {name: layer.weight._layout.scheme.format for name, layer in layers.items()}
    return all(len({formats[name] for name in names}) == 1 for names in merged_layers(formats))
