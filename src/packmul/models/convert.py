"""`quantize_model`: finds a model's linear layers, and converts them in place."""

import warnings
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TypeVar, cast

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from packmul.formats import Codebook, GroupSize, ZeroKind
from packmul.nn import Linear
from packmul.weight import Weight, quantize
from packmul.weight.checks import check_flag
from packmul.weight.create import make_scheme

Model = TypeVar("Model", bound=Module)


def quantize_model(
    model: Model,
    format: str | Codebook,
    *,
    group_size: GroupSize = "auto",
    symmetric: bool = True,
    zero_kind: ZeroKind = "integer",
    scale_dtype: torch.dtype | None = None,
    skip: str | Iterable[str] = (),
    batch_invariant: bool = False,
) -> Model:
    """Turns the model's linear layers into `Linear`, in place, and returns it.

    A language model's head, layers tied to an embedding, and subclasses of `torch.nn.Linear` stay
    dense. If this raises, the model is unchanged.

    Args:
        model: Any module.
        format, group_size, symmetric, zero_kind, scale_dtype: As for `quantize`.
        skip: Names of modules to leave dense, with all that they contain. A name may be the last
            parts of a full one (`"mlp.down_proj"`), and may hold shell wildcards (`"layers.0.*"`).
        batch_invariant: Gives a token the same bits in any batch.
    """
    if not isinstance(model, Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    recipe = Recipe.parse(
        format, group_size, symmetric, skip, batch_invariant, zero_kind, scale_dtype
    )
    layers = recipe.select(model)
    # Every weight is made before any layer changes. Layers that shared one still do.
    weights: dict[int, Parameter] = {}
    for name, layer in layers.items():
        if id(layer.weight) not in weights:
            weights[id(layer.weight)] = recipe.quantize(name, layer, cast(Tensor, layer.weight))
    for layer, weight in [(layer, weights[id(layer.weight)]) for layer in layers.values()]:
        recipe.convert(layer, weight)
    return model


@dataclass(frozen=True)
class Recipe:
    """Which layers to quantize, and how."""

    format: str | Codebook
    group_size: GroupSize
    symmetric: bool
    skip: tuple[str, ...]
    batch_invariant: bool
    zero_kind: ZeroKind
    scale_dtype: torch.dtype | None

    @staticmethod
    def parse(
        format: str | Codebook,
        group_size: GroupSize,
        symmetric: bool,
        skip: str | Iterable[str],
        batch_invariant: bool,
        zero_kind: ZeroKind = "integer",
        scale_dtype: torch.dtype | None = None,
    ) -> "Recipe":
        make_scheme(format, group_size, torch.float32, symmetric, zero_kind, scale_dtype)
        check_flag("batch_invariant", batch_invariant)
        single = isinstance(skip, str) or not isinstance(skip, Iterable)
        patterns = (cast(str, skip),) if single else tuple(skip)
        if not all(isinstance(pattern, str) for pattern in patterns):
            raise TypeError(f"skip is {skip!r}; it must be a module's name, or a list of names")
        return Recipe(
            format, group_size, symmetric, patterns, batch_invariant, zero_kind, scale_dtype
        )

    def select(self, model: Module) -> dict[str, Module]:
        """The layers to convert, each under its first name."""
        modules = dict(model.named_modules(remove_duplicate=False))
        spared = {id(_head(module)) for module in modules.values()}
        for pattern in self.skip:
            named = [m for name, m in modules.items() if _matches(name, pattern)]
            if not named:
                raise ValueError(f"skip holds {pattern!r}, which names no module of the model")
            spared.update(id(inner) for module in named for inner in module.modules())

        # A weight that anything else holds stays dense anyway, so quantizing would add a copy.
        kinds = defaultdict(set)
        for module in modules.values():
            chosen = _is_plain_layer(module) and id(module) not in spared
            for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
                kinds[id(parameter)].add(type(module) if chosen and name == "weight" else None)
        layers = {
            name: module
            for name, module in model.named_modules()
            if _is_plain_layer(module) and kinds[id(module.weight)] == {type(module)}
        }
        if not layers:
            warnings.warn("the model has no dense linear layer left to quantize", stacklevel=3)
        return layers

    def quantize(self, name: str, layer: Module, dense: Tensor) -> Parameter:
        try:
            if dense.is_meta:
                raise ValueError("it is on the meta device, so it has no data")
            matrix = dense.T if _is_conv1d(layer) else dense
            weight = quantize(
                matrix,
                self.format,
                group_size=self.group_size,
                symmetric=self.symmetric,
                zero_kind=self.zero_kind,
                scale_dtype=self.scale_dtype,
            )
        except (TypeError, ValueError) as error:
            place = f"{name}.weight" if name else "weight"
            raise type(error)(f"cannot quantize {place}: {error}") from None
        return Parameter(weight, requires_grad=False)

    def convert(self, layer: Module, weight: Parameter) -> None:
        # Changing the class, not the object, keeps hooks and every reference to the layer.
        layer.__class__ = Linear
        cast(Linear, layer)._adopt(weight, self.batch_invariant)


def _is_plain_layer(module: Module) -> bool:
    """A subclass may compute anything, and MultiheadAttention reads its own one's weight."""
    if type(module) is not torch.nn.Linear and not _is_conv1d(module):
        return False
    # Pruning and weight_norm replace parameters with tensors that a hook recomputes.
    weight = module._parameters.get("weight")
    if weight is None or "bias" not in module._parameters:
        return False
    return not isinstance(weight, Weight) and weight.numel() > 0


def _is_conv1d(module: Module) -> bool:
    """GPT-2's linear layer, whose weight is `[K, N]`."""
    kind = type(module)
    return kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")


def _head(model: Module) -> object:
    """The layer that makes a transformers model's logits, where errors cost the most."""
    getter = getattr(model, "get_output_embeddings", None)
    return getter() if callable(getter) else None


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")
