"""`quantize_model`: finds a model's linear layers and experts, and converts them in place."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any, Self, TypeVar, cast

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from packmul.checkpoints.merging import merged_layers
from packmul.formats import ActivationScale, Codebook, GroupSize, ZeroKind, get_activations
from packmul.models import fusion
from packmul.models.conversion.experts import Experts, adapt_blocks, holds_experts, routers_of
from packmul.models.conversion.head import HeadFormat, Heads, check_head
from packmul.models.conversion.layers import is_conv1d, is_grouped, only_multiplies, read_layers
from packmul.models.conversion.patterns import (
    Formats,
    check_patterns,
    matches,
    parameters_named,
    parse_skip,
)
from packmul.models.conversion.spared import adapters, language_heads, task_heads, trained_layers
from packmul.nn import Linear
from packmul.nn.base import change_class
from packmul.nn.parallel import check_whole
from packmul.nn.variants import GroupedLinear
from packmul.ops.interleave import interleave
from packmul.weight import Weight, quantize
from packmul.weight.checks import check_flag, check_model
from packmul.weight.create import make_scheme
from packmul.weight.streams import naming_expert

Model = TypeVar("Model", bound=Module)


def quantize_model(
    model: Model,
    format: Formats,
    *,
    group_size: GroupSize = "auto",
    symmetric: bool = True,
    zero_kind: ZeroKind = "integer",
    scale_dtype: torch.dtype | None = None,
    activations: str | None = None,
    activation_scale: ActivationScale = "token",
    skip: str | Iterable[str] = (),
    head: HeadFormat = None,
    batch_invariant: bool = False,
    fuse: bool = True,
) -> Model:
    """Turns the model's linear layers into `Linear` and its experts into `MoE`, in place.

    Heads, adapters, routers, layers tied to an embedding, layers whose weight another module reads,
    and subclasses of `torch.nn.Linear` that do more than multiply stay dense. So do the layers that
    still train in a model that is mostly frozen. It returns the model, which is unchanged if this
    raises.

    Rounding costs accuracy, and plain int4 costs a small model much. `packmul eval` measures it,
    and docs/quality.md says how to lose less.

    Args:
        model: Any module.
        format: As for `quantize`, or a mixed recipe such as `{"down_proj": "int8", "*": "int4"}`.
            Its keys are like the names in `skip`. A layer gets the format of the first that names
            it, and stays dense if none does.
        group_size, symmetric, zero_kind, scale_dtype: As for `quantize`.
        activations, activation_scale: As for `quantize`.
        skip: Names of modules to leave dense, with all that they contain. A name may be the last
            parts of a full one (`"mlp.down_proj"`), and may hold shell wildcards (`"layers.0.*"`).
        head: A format, such as `"int8"`, for a language model's head, which otherwise stays dense.
            An embedding that is tied to it then looks its rows up in the same packed weight.
        batch_invariant: Gives a token the same bits in any batch.
        fuse: In transformers' Llama-style blocks, runs q, k and v as one matmul, and gate and up
            with their activation as another.
    """
    check_model(model)
    options = group_size, symmetric, zero_kind, scale_dtype, activations, activation_scale
    recipe = Recipe(format, *options, parse_skip(skip))
    check_head(head)
    check_flag("batch_invariant", batch_invariant)
    check_flag("fuse", fuse)
    check_whole(model, "quantized")
    recipe = recipe.on(model)
    layers, mixtures = recipe.select(model)
    heads = Heads(model, head, recipe.skip)
    # Every weight is made before any layer changes. Layers that shared one still do.
    made: dict[Tensor, Parameter] = {}
    for names in recipe.batches(layers):
        fresh = {join(n, "weight"): layers[n] for n in names if layers[n].weight not in made}
        matrices = {n: matrix_of(layer, cast(Tensor, layer.weight)) for n, layer in fresh.items()}
        for name, weight in recipe.quantize(matrices).items():
            made[cast(Tensor, fresh[name].weight)] = weight
    for name, experts in mixtures.items():
        for own, dense in experts.weights.items():
            if dense not in made:
                parts = (experts.arrangement.matrices(own, each) for each in dense.detach())
                made[dense] = recipe.quantize_experts(join(name, own), parts)
    for layer, packed in [(layer, heads.quantize(layer)) for layer in heads.names]:
        heads.install(layer, packed, batch_invariant)
    for layer in layers.values():
        convert_layer(layer, made[cast(Tensor, layer.weight)], batch_invariant)
    for experts in mixtures.values():
        gate_up, down = (made[dense] for dense in experts.weights.values())
        experts.convert(gate_up, down, batch_invariant)
    adapt_blocks(model)
    if fuse:
        fusion.fuse(model)
    return model


@dataclass(frozen=True)
class Recipe:
    """Says which layers to quantize, and how. It takes the arguments of `quantize_model`.

    A mixed recipe must be put `on` a model before it is used.
    """

    format: Formats
    group_size: GroupSize
    symmetric: bool
    zero_kind: ZeroKind
    scale_dtype: torch.dtype | None
    activations: str | None
    activation_scale: ActivationScale
    skip: tuple[str, ...]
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
                    "embeddings, routers and the modules in skip are left as they are"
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

    def requantize(self, name: str, weight: Tensor) -> Weight:
        with _naming(name):
            return self._matrix(name, weight)

    def quantize_experts(self, name: str, experts: Iterable[tuple[Tensor, ...]]) -> Parameter:
        """Takes one expert at a time: a matrix, or a gate and an up projection."""
        weights: list[Tensor] = []
        with _naming(name):
            for index, parts in enumerate(experts):
                with naming_expert(index, [1]):
                    weights.append(self._expert(name, parts))
        return Parameter(torch.stack(weights), requires_grad=False)

    def _expert(self, name: str, parts: tuple[Tensor, ...]) -> Weight:
        if len(parts) == 1:
            return self._matrix(name, parts[0])
        # Other engines want one scale for both where there is one a tensor, but no shared blocks.
        if isinstance(self.group_size, tuple | list):
            return interleave(*(self._matrix(name, part) for part in parts))
        return self._matrix(name, interleave(*parts))

    def _matrix(self, name: str, dense: Tensor) -> Weight:
        if dense.is_meta:
            raise ValueError("it is on the meta device, so it has no data")
        return quantize(dense, **self.options(name))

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
    change_class(layer, GroupedLinear if is_grouped(layer) else Linear)
    cast(Linear | GroupedLinear, layer)._adopt(weight, batch_invariant)


def describe_activations(model: Module) -> str | None:
    """Says what the model's quantized weights round their inputs to, if any of them does."""
    weights = (w for _, w in model.named_parameters(remove_duplicate=False))  # fused ones too
    kinds = Counter(w._layout.scheme.activations for w in weights if isinstance(w, Weight))
    if not any(kinds):
        return None
    if len(kinds) == 1:
        return str(next(iter(kinds)))
    return ", ".join(
        f"{kind or '16-bit activations'} for {count} of {kinds.total()} weights"
        for kind, count in kinds.most_common()
    )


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
