"""A packed head or embedding in an adapter's file.

PEFT saves those layers whole if they have an adapter, or have been resized. The file holds their
dense values, as it does for any model, so that it fits the dense one too.
"""

from collections.abc import Mapping

from torch import Tensor
from torch.nn import Embedding, Module

from packmul.models.conversion.dense import make_dense, was_quantized
from packmul.models.conversion.head import holders_of
from packmul.models.conversion.spared import language_heads
from packmul.models.hf.editing import RESIZED
from packmul.nn.base import QuantizedModule
from packmul.weight import Weight
from packmul.weight.state import PARTS


def packed_ends(model: Module) -> dict[str, Weight]:
    """Returns the packed weights of heads and embeddings, under each of their names."""
    weights = model.named_parameters(remove_duplicate=False)
    if not (packed := {name: w for name, w in weights if isinstance(w, Weight)}):
        return {}
    ends = [*language_heads(model), *(m for m in model.modules() if isinstance(m, Embedding))]
    held = {id(w) for end in ends for w in end.parameters()}
    return {name: w for name, w in packed.items() if id(w) in held}


def outgrew_checkpoint(model: Module) -> bool:
    """PEFT tells that a model was resized from its config.json, but a GGUF file has none."""
    config = getattr(model, "config", None)
    if not (getattr(config, "name_or_path", None) and hasattr(config, "vocab_size")):
        return False
    return was_quantized(model) and any(RESIZED in vars(module) for module in model.modules())


def make_portable(model: Module, state: dict[str, Tensor]) -> None:
    """Replaces what an adapter's state holds of packed weights."""
    for name, w in packed_ends(model).items():
        if [state.pop(key) for part in PARTS if (key := f"{name}_{part}") in state]:
            state[name] = w.dequantize().cpu()
    # Under FSDP a packed head is bytes that no other model could load, and the base has it.
    for name, layer in model.named_modules(remove_duplicate=False):
        if isinstance(layer, QuantizedModule) and layer.under_fsdp:
            state.pop(f"{name}.weight", None)


def make_room(model: Module, state: Mapping[str, Tensor], prefix: str = "") -> dict[str, Tensor]:
    """Makes dense the layers that `state` changes, and returns it without those that stay packed.

    Its keys may have `prefix` before the model's own names.
    """
    ends = packed_ends(model)
    found = {key: ends[name] for key in state if (name := key.removeprefix(prefix)) in ends}
    changed = {id(w): w for key, w in found.items() if not _has_values(w, state[key])}
    for w in changed.values():
        make_dense(model, [*holders_of(model, w)])
    same = {key for key, w in found.items() if id(w) not in changed}
    return {key: values for key, values in state.items() if key not in same}


def _has_values(w: Weight, values: Tensor) -> bool:
    return not w.is_meta and w.dequantize(values.dtype).to(values.device).equal(values)
