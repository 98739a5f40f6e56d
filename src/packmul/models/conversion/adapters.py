"""Finds the layers that fine-tuning needs dense: adapters, and whatever else it trains."""

import re
import warnings
from collections.abc import Iterable, Iterator

from torch.nn import Module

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
                if any(values.dim() > 1 for values in child.parameters()):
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
    """LoRA's variants, such as DoRA, read the weight, and so does LoRA on a bare parameter."""
    method = type(wrapper).__module__.removeprefix("peft.tuners.").partition(".")[0]
    reads = vars(wrapper).get("lora_variant") or "parameter_name" in vars(wrapper)
    return method in _CALLING_METHODS and not reads
