"""Packs a language model's head, and the embeddings that are tied to it."""

from collections.abc import Container, Iterable, Iterator
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from packmul.formats import FORMATS, Codebook, get_format
from packmul.models.conversion.layers import only_looks_up, only_multiplies, read_layers
from packmul.models.conversion.patterns import matches
from packmul.models.conversion.spared import language_heads
from packmul.nn import Linear
from packmul.nn.base import change_class
from packmul.nn.embedding import convert_embedding
from packmul.weight import Weight, quantize

HeadFormat = str | Codebook | None
DENSE = "dense"  # asks `load` to dequantize a stored head and embedding


def check_head(head: object, *others: str) -> None:
    names = (*FORMATS, *others)
    if not (head is None or isinstance(head, Codebook) or (type(head) is str and head in names)):
        raise ValueError(
            f"head is {head!r}; it must be None, a Codebook, or one of {', '.join(names)}"
        )


class Heads:
    """Finds the heads to pack in a model, which may be a skeleton, and raises if it cannot."""

    def __init__(self, model: Module, format: HeadFormat, skip: Iterable[str] = ()) -> None:
        self._model, self.format = model, format
        self.names: dict[Module, str] = {}
        if format in (None, DENSE):
            return
        modules = dict(model.named_modules(remove_duplicate=False))
        skipped = [m for name, m in modules.items() if any(matches(name, p) for p in skip)]
        self._skipped = {inner for module in skipped for inner in module.modules()}
        self._read, heads = {*read_layers(model)}, {*language_heads(model)}
        self.names = {module: name for name, module in model.named_modules() if module in heads}
        if not self.names:
            raise ValueError(
                f"head is {format!r}, but {type(model).__name__} has no language model's head, "
                "which get_output_embeddings() would return"
            )
        for head, name in self.names.items():
            if head in self._skipped:
                raise ValueError(f"head is {format!r}, but skip keeps {name} dense")
            if not (type(head) is Linear or is_plain_linear(head)) or head in self._read:
                raise ValueError(
                    f"head is {format!r}, but {name} cannot be packed: this {type(head).__name__} "
                    "does more than multiply, or another module computes with its weight"
                )

    def quantize(self, head: Module, device: torch.device | None = None) -> Tensor:
        """Returns the head's packed weight. Its input stays in 16 bits."""
        weight, format = cast(Tensor, head.weight), cast(str | Codebook, self.format)
        if isinstance(weight, Weight) and weight._layout.scheme.format == get_format(format):
            return weight
        try:
            if weight.is_meta:
                raise ValueError("it is on the meta device, so it has no data")
            return quantize(weight.detach().to(device), format)
        except (TypeError, ValueError) as error:
            raise type(error)(f"cannot quantize {self.names[head]}.weight: {error}") from None

    def install(self, head: Module, weight: Tensor, batch_invariant: bool) -> None:
        """If anything that shares the head's weight needs it dense, the head alone changes."""
        holders = [*holders_of(self._model, cast(Tensor, head.weight))]
        if self._skipped.isdisjoint(holders) and can_share(holders, self._read):
            share(holders, weight, batch_invariant)
        else:
            share([head], weight, batch_invariant)
            _untie(self._model, f"{self.names[head]}.weight")


def holders_of(model: Module, weight: Tensor) -> Iterator[Module]:
    return (m for m in model.modules() if any(p is weight for p in m._parameters.values()))


def is_plain_linear(module: Module) -> bool:
    has_parameters = {"weight", "bias"} <= module._parameters.keys()
    return isinstance(module, torch.nn.Linear) and has_parameters and only_multiplies(module)


def can_share(modules: Iterable[Module], read: Container[Module]) -> bool:
    """Tells whether all of these can do their work with one packed weight."""
    return all(
        module not in read
        and (only_looks_up(module) or type(module) is Linear or is_plain_linear(module))
        for module in modules
    )


def share(modules: Iterable[Module], weight: Tensor, batch_invariant: bool) -> None:
    """Gives embeddings and heads one packed weight, in place of their own."""
    shared = weight if isinstance(weight, Parameter) else Parameter(weight, False)
    for module in modules:
        if isinstance(module, torch.nn.Embedding):
            convert_embedding(module, shared)
        else:
            change_class(module, Linear)
            cast(Linear, module)._adopt(shared, batch_invariant)


def untie_parted(model: Any) -> None:
    """Follows a merge, which gives a tied head or embedding a weight of its own."""
    weights = model.named_parameters(remove_duplicate=False)
    held = {name.replace(".base_layer", ""): weight for name, weight in weights}
    for name, source in [*getattr(model, "all_tied_weights_keys", {}).items()]:
        if name in held and source in held and not _are_one(held[name], held[source]):
            _untie(model, name)


def _are_one(a: Tensor, b: Tensor) -> bool:
    """`load_state_dict(assign=True)` makes two parameters of one storage."""
    return a is b or (type(a) is type(b) is Parameter and not a.is_meta and a.is_set_to(b))


def _untie(model: Any, name: str) -> None:
    """Keeps transformers' `tie_weights` from giving the head the dense weight again."""
    # The setting ties an encoder's embedding to a decoder's too, which must stay so.
    if [*getattr(model, "all_tied_weights_keys", ())] == [name]:
        model.all_tied_weights_keys.clear()
        for config in (model.config, model.config.get_text_config(decoder=True)):
            config.tie_word_embeddings = False
