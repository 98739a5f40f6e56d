"""Finds the layers that stay dense for their role: heads, adapters, and whatever else is trained.

Rounding costs the most in a head, and fine-tuning trains it whole.
"""

import re
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, cast

from torch.nn import Module, ModuleList, Sequential

from packmul.models.conversion.layers import only_multiplies

# PEFT's methods that only call the layer that they wrap. The others also read its weight.
_CALLING_METHODS = {
    *("adalora", "beft", "boft", "c3a", "fourierft", "gralora", "hra", "ia3", "lily", "loha"),
    *("lokr", "lora", "oft", "pvera", "randlora", "road", "shadow", "unilora", "vblora", "vera"),
    "waveft",
}
_WRAPPED_MODELS = ("model", "base_model", "lora_model")
_LORA_FACTOR = re.compile(r"lora_(a|b|up|down)", re.IGNORECASE)


def adapters(model: Module) -> Iterator[Module]:
    """Yields all that PEFT has added or needs dense, and the factors of any other LoRA."""
    readers: dict[str, str] = {}  # by class
    for path, module in model.named_modules():
        for name, child in module.named_children():
            if _LORA_FACTOR.fullmatch(name):
                yield child
            elif not is_from_peft(module) or name in _WRAPPED_MODELS:
                continue
            elif name != "base_layer":
                yield child
            elif not only_calls_its_layer(module):
                if any(map(only_multiplies, child.modules())):
                    readers.setdefault(type(module).__name__, path)
                yield child
    for path in readers.values():
        warnings.warn(
            f"{path} and any other layer with such an adapter stay dense: it needs their weights",
            stacklevel=2,
        )


def trained_layers(layers: Iterable[Module]) -> list[Module]:
    """Returns the linear layers that were chosen for training, by freezing most of the weights."""
    weights = {layer: layer.get_parameter("weight") for layer in layers}
    trained = [layer for layer, weight in weights.items() if weight.requires_grad]
    total = sum(weight.numel() for weight in weights.values())
    return trained if 2 * sum(weights[layer].numel() for layer in trained) < total else []


def is_from_peft(module: Module) -> bool:
    return any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)


def only_calls_its_layer(wrapper: Module) -> bool:
    """Counts LoRA on experts and DoRA, which integrations/training/adapters.py serves.

    LoRA's other variants read the weight, and so does LoRA on any other bare parameter.
    """
    method = type(wrapper).__module__.removeprefix("peft.tuners.").partition(".")[0]
    if "parameter_name" in vars(wrapper):
        return bool(cast(Any, wrapper).get_param().dim() == 3)
    variants = {type(each).__name__ for each in vars(wrapper).get("lora_variant", {}).values()}
    if not vars(wrapper).get("fan_in_fan_out"):  # with it, DoRA expects a transposed weight
        variants.discard("DoraLinearVariant")
    return method in _CALLING_METHODS and not variants


def language_heads(model: Module) -> Iterator[Module]:
    """Yields the layers that make the logits of a transformers model's vocabulary."""
    for module in model.modules():
        getter = getattr(module, "get_output_embeddings", None)
        if callable(getter) and isinstance(head := getter(), Module):
            yield head


def task_heads(model: Module) -> Iterator[Module]:
    """Yields what a classifier, a reward model or the like puts beside a transformers model.

    Heads have no common name or class, and many are the user's own. So a head is any neighbour of
    such a model that is no network itself, and does not predict tokens.
    """
    vocabulary = {*language_heads(model)}
    for owner in model.modules():
        children = [*owner.children()]
        if len(children) < 2 or _is_backbone(owner):
            continue
        others = [child for child in children if not any(map(_is_pretrained, child.modules()))]
        if len(others) < len(children):
            for child in others:
                if not any(_is_stack(inner) or inner in vocabulary for inner in child.modules()):
                    yield child


def _is_pretrained(module: Module) -> bool:
    return hasattr(type(module), "base_model_prefix")


def _is_backbone(module: Module) -> bool:
    """A backbone's other parts feed the models in it, as LLaVA's projector does."""
    kind = type(module)
    if not kind.__module__.startswith("transformers."):
        return False
    return "For" not in kind.__name__ and getattr(module, "base_model", module) is module


def _is_stack(module: Module) -> bool:
    return isinstance(module, ModuleList | Sequential) and any(map(_is_block, module))


def _is_block(module: Module) -> bool:
    """A network's block has several weight matrices and a norm. A list of heads seldom has both."""
    has_norm = any("Norm" in type(inner).__name__ for inner in module.modules())
    return has_norm and sum(values.dim() > 1 for values in module.parameters()) > 1
