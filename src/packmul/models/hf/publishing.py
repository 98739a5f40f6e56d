"""Gives a transformers model the names that its family is published with, and a config."""

import copy
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import Module
from transformers.core_model_loading import revert_weight_conversion
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

from packmul.checkpoints.engines import (
    FP8_LAYOUTS,
    GUARD,
    LAYOUTS,
    PACKED_LAYOUTS,
    RENAMED_IN_VLLM,
    REORDERED_IN_VLLM,
)
from packmul.checkpoints.writing import Listing, Piece
from packmul.models.conversion.experts import DOWN, Arrangement, holds_experts
from packmul.models.hf.renaming import Conversions
from packmul.models.hf.state import Tensors, modules_of
from packmul.nn import Linear, MoE
from packmul.nn.variants import BatchedMoE
from packmul.weight import Weight
from packmul.weight.state import PARTS


def as_published(model: Any, own: Listing) -> Listing:
    """Translates `own`, which has the model's own names, to the published ones."""
    tensors, modules = dict(own.tensors), dict(modules_of(model))
    stacks = _take_experts(model, tensors)
    experts = {key: piece for pieces in stacks.values() for key, piece in pieces.items()}
    tensors = _without_ties(model, tensors)
    published, keys = _renamed(model, tensors) or (tensors, {name: name for name in tensors})
    stored = {
        name: keys[f"{name}.weight"].removesuffix(".weight")
        for name in modules
        if f"{name}.weight" in keys
    }
    quantized = {stored[name]: name for name in stored if isinstance(modules[name], Linear)}
    # GPT-2's Conv1D keeps its attributes when it is quantized.
    transposed = {key for key, name in quantized.items() if "nf" in vars(modules[name])}
    layouts = LAYOUTS
    ties_head = _is_head_untied(model) and len(_configured_ties(model)) > 1
    is_rebuilt = ties_head or _replaces_modules(modules.values())
    if transposed or is_rebuilt or not _finds_parts(model, quantized):
        layouts = frozenset()
    elif any(key.endswith(".weight") for key in published.keys() - keys.values()):
        layouts = FP8_LAYOUTS  # it takes whatever it merges to be quantized, dense experts too
    elif quantized and not _initialises_without(model, quantized.values()):
        layouts -= PACKED_LAYOUTS
    # Engines match either a layer's name in the model or its name in the file.
    dense = {*own.dense_layers, *_dense_experts(model)}
    dense |= {stored[name] for name in own.dense_layers & stored.keys()}
    aliases = {key: _in_vllm(model, name) for key, name in quantized.items()}
    return Listing(
        published | experts,
        dense | {_in_vllm(model, name) for name in dense},
        _config(model),
        aliases=aliases | _first_experts(stacks),
        has_published_names=published is not tensors,
        transformers_layouts=layouts,
        transposed=transposed,
        reordered={key for key, name in quantized.items() if is_reordered_in_vllm(model, name)},
        merged={key: rows for key, name in quantized.items() if (rows := _mixer_rows(model, name))},
    )


def _in_vllm(model: Any, layer: str) -> str:
    for pattern, replacement in RENAMED_IN_VLLM.get(model.config.model_type, {}).items():
        layer = re.sub(pattern, replacement, layer)
    return layer


def is_reordered_in_vllm(model: Any, layer: str) -> bool:
    family = model.config.get_text_config().model_type
    return layer.endswith(REORDERED_IN_VLLM.get(family, ()))


def _mixer_rows(model: Any, layer: str) -> list[int]:
    """Counts the rows of the gate, x, B, C and dt, if this is the `in_proj` of a Mamba-2 mixer."""
    path, _, name = layer.rpartition(".")
    if name != "in_proj" or not hasattr(mixer := model.get_submodule(path), "n_groups"):
        return []
    inner, states = mixer.intermediate_size, mixer.n_groups * mixer.ssm_state_size
    return [inner, inner, states, states, mixer.num_heads]


def is_cut_for_publishing(model: Any) -> bool:
    """Tells whether transformers would cut or join a quantized layer to publish it."""
    layers = [f"{name}.weight" for name, layer in modules_of(model) if isinstance(layer, Linear)]
    rules = [rule.reverse_transform() for rule in Conversions(model).converters]
    return any(rule.rename_source_key(name)[1] for rule in rules for name in layers)


def untie(config: Any, model: Any) -> None:
    """Tells `config` if the head has become a layer of its own, or readers would tie it again."""
    # The setting ties an encoder's embedding to a decoder's too, which must stay so.
    if _is_head_untied(model) and len(_configured_ties(model)) == 1:
        for part in (config, config.get_text_config(decoder=True)):
            if getattr(part, "tie_word_embeddings", False):
                part.tie_word_embeddings = False


def _configured_ties(model: Any) -> dict[str, str]:
    """Returns those that a reader would make, which loading may have dropped from the model."""
    return dict(model.get_expanded_tied_weights_keys(all_submodels=True))


def _is_head_untied(model: Any) -> bool:
    """Tells whether the config ties a head that is quantized."""
    head = model.get_output_embeddings()
    names = (f"{name}.weight" for name, module in modules_of(model) if module is head)
    ties = _configured_ties(model).keys() - _packed_ties(model)
    return isinstance(head, Linear) and any(name in ties for name in names)


def repeated_keys(model: Any) -> set[str]:
    """Returns the keys under which a state dict repeats a packed weight that loading ties again."""
    return {f"{name}_{part}" for name in _packed_ties(model) for part in PARTS}


def _packed_ties(model: Any) -> set[str]:
    """Names the parameters that still are the packed weight that the config ties them to."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    return {
        name
        for name, source in model.all_tied_weights_keys.items()
        if isinstance(weights.get(name), Weight) and weights[name] is weights.get(source)
    }


def _replaces_modules(modules: Iterable[Module]) -> bool:
    """For compressed-tensors, transformers replaces some modules, such as Llama 4's experts."""
    patches: Any = MODULES_TO_PATCH_FOR_QUANTIZATION
    methods = (patches.get(type(m).__name__, {}).get("quantization_methods", ()) for m in modules)
    return any("compressed-tensors" in each for each in methods)


def _initialises_without(model: Any, layers: Iterable[str]) -> bool:
    """Some families' initialisers ask for `weight`, which compressed-tensors' layers lack."""
    try:
        with torch.device("meta"):
            skeleton = type(model)(copy.deepcopy(model.config))
            modules = dict(skeleton.named_modules(remove_duplicate=False))
            for name in layers:
                modules[name]._parameters.pop("weight", None)
            for module in modules.values():
                module._is_hf_initialized = False
            skeleton.initialize_weights()
    except Exception as error:  # a class may need more than its config, or values to start from
        return not (isinstance(error, AttributeError) and "'weight'" in str(error))
    return True


def _finds_parts(model: Any, layers: Mapping[str, str]) -> bool:
    """Tells whether transformers' loader takes each part of a weight to its layer unchanged."""
    conversions = Conversions(model)
    parts = ("weight", "weight_packed", "weight_scale")
    wanted = {f"{key}.{p}": f"{name}.{p}" for key, name in layers.items() for p in parts}
    own = dict.fromkeys(wanted.values(), True)
    for key, name in wanted.items():
        found, converter = conversions.rename(key, own)
        # A key that the model has is not renamed to one that it lacks.
        if (found, converter) != (name, None) and (key != name or found in own):
            return False
    return True


def _config(model: Any) -> dict[str, Any]:
    config = copy.deepcopy(model.config)
    config.dtype, config.architectures = model.dtype, [type(model).__name__]
    untie(config, model)
    fields: dict[str, Any] = json.loads(config.to_json_string())
    return {key: fields[key] for key in fields if key not in ("quantization_config", *GUARD)}


def _without_ties(model: Any, tensors: Tensors) -> Tensors:
    ties = _configured_ties(model)
    return {
        name: tensor
        for name, tensor in tensors.items()
        if name not in ties or ties[name] == name or tensors.get(ties[name]) is not tensor
    }


def _first_experts(stacks: Mapping[str, Tensors]) -> dict[str, str]:
    """vLLM looks up a layer's first expert, and for MiniMax-M2 under the path in the model."""
    return {
        key.removesuffix(".weight"): f"{path}.0.{key.split('.')[-2]}"
        for path, pieces in stacks.items()
        for key, piece in pieces.items()
        if isinstance(piece, Piece) and piece.expert == 0
    }


def _dense_experts(model: Any) -> Iterator[str]:
    """Names the first of each layer's dense experts, which vLLM would take to be quantized."""
    for path, module in modules_of(model):
        if not holds_experts(module) or (arrangement := Arrangement.of(module)) is None:
            continue
        pieces: Tensors = {}
        for own in arrangement.names:
            stack = getattr(module, own)
            pieces |= _published_experts(model, f"{path}.{own}", stack, arrangement.parts(own))
        names = _first_experts({path: pieces})
        yield from (*names, *names.values())
        if not names:  # they are published as stacks
            yield from (f"{path}.0.{own}_proj" for own in ("gate", "up", "down"))


def _take_experts(model: Any, tensors: Tensors) -> dict[str, Tensors]:
    """Removes the weights of each `MoE`, and gives its biases transformers' names and order."""
    stacks: dict[str, Tensors] = {}
    for path, module in modules_of(model):
        if not isinstance(module, MoE) or (arrangement := Arrangement.of(module)) is None:
            continue
        taken = stacks[path] = {}
        for (ours, bias), own in zip(module._BIAS_OF.items(), arrangement.names, strict=True):
            weight = cast(Weight, tensors.pop(f"{path}.{ours}"))
            if isinstance(module, BatchedMoE):
                taken |= _one_by_one(model, path, own, weight)
            else:
                taken |= _published_experts(model, f"{path}.{own}", weight, arrangement.parts(own))
            if isinstance(values := tensors.pop(f"{path}.{bias}", None), Tensor):
                tensors[f"{path}.{own}_bias"] = arrangement.restore(own, values.detach())
    return stacks


def _one_by_one(model: Any, path: str, own: str, weight: Weight) -> Mapping[str, Tensor | Piece]:
    """Llama 4 is published stacked, but other engines read its quantized experts as MLPs."""
    names = [own] if own == DOWN else ["gate_proj", "up_proj"]
    (stored,) = revert_weight_conversion(model, {f"{path}.{own}": torch.empty(0)})
    path = stored.removesuffix(f".{own}")
    return {
        f"{path}.{expert}.{name}.weight": Piece(weight, slice(part, None, len(names)), expert)
        for expert in range(len(weight))
        for part, name in enumerate(names)
    }


def _published_experts(
    model: Any, name: str, weight: Weight, parts: int
) -> Mapping[str, Tensor | Piece]:
    """Returns a matrix for each expert and projection if they are published so, else the whole.

    A small tensor of distinct numbers goes through transformers' conversion, and shows what went
    where.
    """
    cells = torch.arange(len(weight) * parts * 6, device="cpu").view(-1, 2, 3)
    whole = cells.view(len(weight), -1, 3)
    try:
        published = revert_weight_conversion(model, {name: whole})
    except (AttributeError, IndexError, RuntimeError, ValueError):  # it needs the dense parameter
        return {name: weight}
    if len(published) == 1 and next(iter(published.values())) is whole:
        return dict.fromkeys(published, weight)
    places = {key: int(cell.min()) // 6 for key, cell in published.items() if cell.shape == (2, 3)}
    if sorted(places.values()) != [*range(len(cells))] or not all(
        key in places and cell.equal(cells[places[key]]) for key, cell in published.items()
    ):
        return {name: weight}
    return {
        key: Piece(weight, slice(place % parts, None, parts), place // parts)
        for key, place in places.items()
    }


def _renamed(model: Any, tensors: Tensors) -> tuple[Tensors, dict[str, str]] | None:
    """Undoes the renaming and merging that transformers does while it loads.

    It also returns the new name of each tensor that is only renamed. It returns None if a quantized
    weight would be cut or joined; the model's own names load too.
    """
    stand_ins = {
        name: torch.empty(tensor.shape, device="meta")
        if isinstance(tensor, Weight | Piece)
        else tensor.detach()
        for name, tensor in tensors.items()
    }
    names = {stand_in: name for name, stand_in in stand_ins.items()}
    published = revert_weight_conversion(model, stand_ins)
    if any(tensor.is_meta and tensor not in names for tensor in published.values()):
        return None
    return (
        {key: tensors[names[t]] if t in names else t for key, t in published.items()},
        {names[t]: key for key, t in published.items() if t in names},
    )
