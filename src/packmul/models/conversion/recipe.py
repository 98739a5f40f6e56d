"""Says which of a model's layers and experts to quantize, and makes their weights."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any, Self, cast

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from packmul.checkpoints.merging import merged_layers
from packmul.formats import ActivationScale, Codebook, GroupSize, ZeroKind, get_activations
from packmul.formats.moments import Moments
from packmul.models.conversion.experts import Experts, holds_experts, routers_of
from packmul.models.conversion.layers import is_conv1d, is_grouped, only_multiplies, read_layers
from packmul.models.conversion.patterns import (
    Formats,
    check_patterns,
    matches,
    parameters_named,
)
from packmul.models.conversion.spared import adapters, language_heads, task_heads, trained_layers
from packmul.nn import Linear
from packmul.nn.base import change_class, keep_origin
from packmul.nn.variants import GroupedLinear
from packmul.ops.interleave import interleave
from packmul.weight import Weight
from packmul.weight.create import UNMEASURED, Measured, make_scheme, quantize_measured
from packmul.weight.streams import naming_expert


@dataclass(frozen=True)
class Recipe:
    """Says which layers to quantize, and how. It takes the arguments of `quantize_model`.

    A mixed recipe must be put `on` a model before it is used.
    """

    format: Formats
    group_size: GroupSize = "auto"
    symmetric: bool = True
    zero_kind: ZeroKind = "integer"
    scale_dtype: torch.dtype | None = None
    activations: str | None = None
    activation_scale: ActivationScale = "token"
    skip: tuple[str, ...] = ()
    assigned: Mapping[str, str | Codebook] = field(default_factory=dict)  # by parameter, if mixed

    def __post_init__(self) -> None:
        kind, _ = get_activations(self.activations, self.activation_scale)
        options = self.symmetric, self.zero_kind, self.scale_dtype, kind
        if not isinstance(self.format, Mapping):
            make_scheme(self.format, self.group_size, torch.float32, *options)
            return
        check_patterns(self.format)
        for pattern, format in self.format.items():
            with _naming(repr(pattern)):
                make_scheme(format, self.group_size, torch.float32, *options)

    def on(self, model: Module) -> Self:
        """Returns this recipe with a format for each weight of the model that a pattern names."""
        if not isinstance(self.format, Mapping):
            return self
        spared = self._left_alone(model)
        owners = {
            name: {*module.parameters(recurse=False)}
            for name, module in model.named_modules()
            if id(module) not in spared and (_is_plain_layer(module) or holds_experts(module))
        }
        eligible = {p for parameters in owners.values() for p in parameters}
        formats: dict[Tensor, str | Codebook] = {}
        for pattern, named in parameters_named(model, self.format).items():
            weights = {p for p in named & eligible if p.dim() > 1}
            if not weights and pattern != "*":
                raise ValueError(
                    f"format holds {pattern!r}, which names no layer that it can quantize: heads, "
                    "embeddings, routers and the modules in skip are left as they are. "
                    "A language model's head takes its format from head= or --head"
                )
            if weights and weights <= formats.keys() and pattern != "*":
                warnings.warn(
                    f"format holds {pattern!r} to no effect, as the first match wins and earlier "
                    "patterns name all of its layers",
                    stacklevel=3,
                )
            formats = dict.fromkeys(weights, self.format[pattern]) | formats
        for name, parameters in owners.items():
            if len({p in formats for p in parameters if p.dim() == 3}) > 1:
                raise ValueError(
                    f"format names only one projection of {name}; experts need a format for both"
                )
        names = model.named_parameters(remove_duplicate=False)
        return replace(self, assigned={name: formats[p] for name, p in names if p in formats})

    def format_of(self, name: str) -> str | Codebook:
        """Takes the name of a weight, such as `model.layers.0.mlp.down_proj.weight`."""
        return self.assigned[name] if isinstance(self.format, Mapping) else self.format

    def options(self, name: str) -> dict[str, Any]:
        """Returns `quantize`'s arguments for the weight of that name."""
        shared = {
            key: value for key, value in vars(self).items() if key not in ("skip", "assigned")
        }
        return shared | {"format": self.format_of(name)}

    def select(self, model: Module) -> tuple[dict[str, Module], dict[str, Experts]]:
        """Returns the linear layers and the experts to convert, each under its first name."""
        modules, spared = dict(model.named_modules()), self.spared(model)
        layers: dict[str, Module] = {}
        mixtures: dict[str, Experts] = {}
        unknown: dict[str, str] = {}  # by class
        for name, module in modules.items():
            if id(module) in spared:
                continue
            if _is_plain_layer(module):
                layers[name] = module
            elif holds_experts(module) and (experts := Experts.of(module)):
                mixtures[name] = experts
            elif holds_experts(module):
                unknown.setdefault(type(module).__name__, name)
        for kind, name in unknown.items():
            warnings.warn(
                f"{name or 'the model'} and any other {kind} stay dense: "
                "packmul cannot reproduce what those experts compute",
                stacklevel=3,
            )

        # A weight that anything else holds stays dense anyway, so quantizing would add a copy.
        uses: dict[Tensor, set[object]] = defaultdict(set)
        for name, module in modules.items():
            for own, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
                use: object = is_conv1d(module) if name in layers and own == "weight" else None
                uses[parameter].add((own, mixtures[name].arrangement) if name in mixtures else use)

        def are_free(*weights: Any) -> bool:
            return all(len(uses[weight]) == 1 for weight in weights)

        layers = {name: layer for name, layer in layers.items() if are_free(layer.weight)}
        mixtures = {name: m for name, m in mixtures.items() if are_free(*m.weights.values())}
        if not layers and not mixtures:
            warnings.warn("the model has no dense linear layer left to quantize", stacklevel=3)
        return layers, mixtures

    def batches(self, layers: Iterable[str]) -> list[list[str]]:
        """Sorts layers' names into those to quantize together, which then share a divisor.

        An engine keeps only one of NVFP4's divisors for the layers that it merges.
        """
        shares = {
            name: self.format_of(join(name, "weight")) == "nvfp4"
            and self.group_size in ("auto", 16)
            for name in layers
        }
        together = merged_layers(name for name in shares if shares[name])
        return together + [[name] for name in shares if not shares[name]]

    def quantize(self, matrices: Mapping[str, Tensor]) -> dict[str, Parameter]:
        """Takes one of the `batches`, as dense or quantized `[N, K]` matrices."""
        alike = defaultdict(list)
        for name, matrix in matrices.items():
            alike[matrix.shape[1], matrix.dtype, matrix.device].append(name)
        weights: dict[str, Tensor] = {}
        for names in alike.values():
            parts = [matrices[name] for name in names]
            with _naming(" with ".join(names)):
                if len(parts) == 1:
                    weights[names[0]] = self._matrix(names[0], parts[0])
                    continue
                dense = [p.dequantize() if isinstance(p, Weight) else p.detach() for p in parts]
                whole = self._matrix(names[0], torch.cat(dense))
            for name, (start, stop) in zip(
                names, pairwise(accumulate(map(len, parts), initial=0)), strict=True
            ):
                weights[name] = whole[start:stop].clone()
        return {name: Parameter(weight, requires_grad=False) for name, weight in weights.items()}

    def quantize_matrix(self, name: str, matrix: Tensor, measured: Measured = UNMEASURED) -> Weight:
        with _naming(name):
            return self._matrix(name, matrix, measured)

    def quantize_experts(
        self,
        name: str,
        experts: Iterable[tuple[Tensor, ...]],
        moments_of: Callable[[int], Moments | None] = lambda _: None,
    ) -> Parameter:
        """Takes one expert at a time: a matrix, or a gate and an up projection."""
        weights: list[Tensor] = []
        with _naming(name):
            for index, parts in enumerate(experts):
                with naming_expert(index, [1]):
                    weights.append(self._expert(name, parts, Measured(moments_of(index))))
        return Parameter(torch.stack(weights), requires_grad=False)

    def _expert(self, name: str, parts: tuple[Tensor, ...], measured: Measured) -> Weight:
        if len(parts) == 1:
            return self._matrix(name, parts[0], measured)
        # Other engines want one scale for both where there is one a tensor, but no shared blocks.
        if isinstance(self.group_size, tuple | list):
            return interleave(*(self._matrix(name, part, measured) for part in parts))
        return self._matrix(name, interleave(*parts), measured)

    def _matrix(self, name: str, dense: Tensor, measured: Measured = UNMEASURED) -> Weight:
        if dense.is_meta:
            raise ValueError("it is on the meta device, so it has no data")
        return quantize_measured(dense, measured, **self.options(name))

    def spared(self, model: Module) -> set[int]:
        """Returns the ids of the modules to leave alone."""
        spared = self._left_alone(model)
        if isinstance(self.format, Mapping):
            named = {model.get_submodule(name.rpartition(".")[0]) for name in self.assigned}
            spared |= {id(module) for module in model.modules() if module not in named}
        return spared

    def _left_alone(self, model: Module) -> set[int]:
        """Returns the ids of the modules that `skip` names, or that stay dense for their role."""
        modules = dict(model.named_modules(remove_duplicate=False))
        roots = [router for module in modules.values() for router in routers_of(module)]
        roots += read_layers(model)
        for pattern in self.skip:
            if not (named := [m for name, m in modules.items() if matches(name, pattern)]):
                raise ValueError(f"skip holds {pattern!r}, which names no module of the model")
            roots += named
        roots += [*language_heads(model), *task_heads(model), *adapters(model)]
        roots += trained_layers(filter(_is_plain_layer, model.modules()))
        return {id(inner) for root in roots for inner in root.modules()}


def matrix_of(layer: Module, dense: Tensor) -> Tensor:
    """Returns a layer's dense weight as `[N, K]`."""
    return dense.T if is_conv1d(layer) else dense


def convert_layer(layer: Module, weight: Tensor, batch_invariant: bool) -> None:
    if not isinstance(layer, torch.nn.Linear):
        keep_origin(layer)
    change_class(layer, GroupedLinear if is_grouped(layer) else Linear)
    cast(Linear | GroupedLinear, layer)._adopt(weight, batch_invariant)


def join(module: str, parameter: str) -> str:
    return f"{module}.{parameter}" if module else parameter


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise type(error)(f"cannot quantize {name}: {error}") from None


def _is_plain_layer(module: Module) -> bool:
    if not only_multiplies(module):
        return False
    # Pruning and weight_norm replace parameters with tensors that a hook recomputes.
    weight = module._parameters.get("weight")
    if weight is None or not ("bias" in module._parameters or is_grouped(module)):
        return False
    return not isinstance(weight, Weight) and weight.numel() > 0
