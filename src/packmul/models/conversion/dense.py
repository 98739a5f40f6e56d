"""Turns quantized layers back into the dense modules that they were, in place."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from packmul.models import fusion
from packmul.models.conversion.experts import Arrangement
from packmul.models.conversion.spared import is_from_peft
from packmul.nn import Linear, MoE
from packmul.nn.base import ORIGIN, Origin, QuantizedModule, change_class, check_gathered
from packmul.nn.embedding import PackedEmbedding
from packmul.nn.joint import Joint, Part
from packmul.nn.optimizers import note_replaced
from packmul.nn.parallel import check_whole
from packmul.nn.variants import GroupedLinear

_DEQUANTIZED = "_packmul_dequantized"


def make_dense(
    model: Module,
    layers: Iterable[Module] | None = None,
    *,
    trains: bool = False,
    dtype: torch.dtype | None = None,
) -> None:
    """Dequantizes these layers of the model, or all. Those that shared a weight still do."""
    chosen = {*(model.modules() if layers is None else layers)}
    found = {
        name: module
        for name, module in model.named_modules()
        if module in chosen and isinstance(module, QuantizedModule) and type(module) is not Joint
    }
    for name, layer in found.items():
        _check(name or "the layer", layer)
    made: dict[int, Parameter] = {}  # by the id of a weight, which is not kept alive

    for layer in found.values():
        if isinstance(layer, Part):
            layer.leave()
    # All weights exist by now, so none can take the id of one that has been freed.
    for layer in found.values():
        if isinstance(layer, MoE):
            _restore_experts(layer, lambda name, w: _experts(layer, name, w, trains, dtype))  # noqa: B023
        else:
            weight = cast(Any, layer).weight
            if id(weight) not in made:
                made[id(weight)] = Parameter(weight.dequantize(dtype), trains)
            note_replaced(weight, layer, "weight")
            _restore_layer(layer, made[id(weight)])
        vars(layer)[_DEQUANTIZED] = True
    settle(model)


def settle(model: Module) -> None:
    """Finishes the work of `make_dense` where that saw only a part of the model."""
    fusion.unfuse_remains(model)
    adapted = (m for m in model.modules() if is_from_peft(m) and "base_layer" in m._modules)
    wrappers = {wrapper.base_layer: wrapper for wrapper in adapted}
    for layer in model.modules():
        if type(layer) is torch.nn.Linear and ORIGIN in vars(layer):
            _restore_conv1d(layer, wrappers.get(layer))
    for block in model.modules():  # such as Llama 4's, which has a class for packed experts
        kind = getattr(type(block), "dense_class", None)
        if kind and not any(isinstance(inner, QuantizedModule) for inner in block.modules()):
            change_class(block, kind)


def was_quantized(model: Module) -> bool:
    """Tells whether the model has quantized layers, or has had some."""
    return any(isinstance(m, QuantizedModule) or _DEQUANTIZED in vars(m) for m in model.modules())


@contextmanager
def dense_outline(model: Module) -> Iterator[None]:
    """Meanwhile, experts have their dense class and parameters, but those hold no values."""
    mixtures = [m for m in model.modules() if isinstance(m, MoE) and ORIGIN in vars(m)]
    saved = [(module, type(module), dict(vars(module))) for module in mixtures]
    try:
        for module in mixtures:
            _restore_experts(module, lambda name, values: _outline(module, name, values))  # noqa: B023
        yield
    finally:
        for module, kind, members in saved:
            module.__class__ = kind
            vars(module).clear()
            vars(module).update(members)


def _check(name: str, layer: Module) -> None:
    check_whole(layer, "dequantized")
    check_gathered(layer, "dequantized")
    if any(values.is_meta for values in layer.parameters()):
        raise ValueError(
            f"{name} is on the meta device, so it has no data to dequantize; if it is offloaded, "
            "call accelerate.hooks.remove_hook_from_submodules(model) first"
        )
    if isinstance(layer, MoE | GroupedLinear) and ORIGIN not in vars(layer):
        raise NotImplementedError(
            f"{name} was not made from a module of transformers, so it has no dense form to "
            "return to; call dequantize() on its weights"
        )


def _restore_layer(layer: Module, weight: Parameter) -> None:
    if isinstance(layer, PackedEmbedding):
        kind = layer.dense_class
    else:
        kind = torch.nn.Linear if isinstance(layer, Linear) else vars(layer).pop(ORIGIN).kind
    change_class(layer, kind)
    layer._parameters["weight"] = weight
    vars(layer).pop("batch_invariant", None)


def _restore_conv1d(layer: torch.nn.Linear, wrapper: Module | None) -> None:
    """GPT-2's weights are `[K, N]`. An adapter that cannot be told so keeps its `Linear`."""
    if wrapper is not None:
        if "fan_in_fan_out" not in vars(wrapper):
            return
        for part in (vars(each) for each in wrapper.modules() if "fan_in_fan_out" in vars(each)):
            part["fan_in_fan_out"] = True
    layer.weight = Parameter(layer.weight.detach().T.contiguous(), layer.weight.requires_grad)
    change_class(layer, vars(layer).pop(ORIGIN).kind)


def _restore_experts(module: MoE, make: Callable[[str, Tensor], Parameter]) -> None:
    """`make` gets each parameter with its dense name. The module's tables are left unchanged."""
    origin: Origin = vars(module)[ORIGIN]
    made = {}
    for own, (weight, bias) in zip(_arrangement(module).names, MoE._BIAS_OF.items(), strict=True):
        for name, ours in {own: weight, f"{own}_bias": bias}.items():
            if (values := module._parameters[ours]) is not None:
                made[name] = make(name, values)
    for name in (ORIGIN, *origin.added):
        del vars(module)[name]
    parameters = {name: made.get(name) for name in origin.parameters}
    vars(module).update(origin.members, _parameters=parameters)
    vars(module).update(_modules=origin.modules | module._modules)
    change_class(module, origin.kind)


def _experts(
    module: MoE, name: str, values: Any, trains: bool, dtype: torch.dtype | None
) -> Parameter:
    restore = _arrangement(module).restore
    note_replaced(values, module, name)
    if values.dim() == 2:
        return Parameter(restore(name.removesuffix("_bias"), values.detach()), values.requires_grad)
    return Parameter(restore(name, values.dequantize(dtype)), trains)


def _outline(module: MoE, name: str, values: Tensor) -> Parameter:
    shape = _arrangement(module).shape(values.shape) if values.dim() == 3 else values.shape
    return Parameter(torch.zeros((), dtype=values.dtype, device=values.device).expand(shape), False)


def _arrangement(module: MoE) -> Arrangement:
    return cast(Arrangement, Arrangement.of(module))
