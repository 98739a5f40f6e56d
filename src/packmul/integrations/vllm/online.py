"""`--quantization packmul` for a dense model: quantizes each layer as soon as it has loaded."""

import re
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from packmul.formats import get_format
from packmul.integrations.vllm import experts, internals, methods, policy
from packmul.integrations.vllm.rows import in_turns
from packmul.models.conversion.patterns import matches, parse_skip
from packmul.models.conversion.recipe import Recipe
from packmul.weight import Weight
from packmul.weight.checks import HALF_DTYPES
from packmul.weight.stacking import stack_in_chunks

_SECTION = "packmul"
_DEFAULTS: dict[str, Any] = {
    "format": "int4",
    "group_size": "auto",
    "symmetric": True,
    "zero_kind": "integer",
    "activations": None,
    "activation_scale": "token",
    "skip": (),
}
_ROUTER_OR_HEAD = re.compile(r"(^|[._])(gate|router|score|classifier)($|\.)")


class OnlineLinearMethod(methods.LinearMethod):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.recipe = recipe

    def create_weights(self, layer: Any, *sizes: Any, **attributes: Any) -> None:
        # vLLM would not see the weight arrive, so it must exist from the start.
        if internals.swaps_loader(layer):
            self.dense_device = None
        super().create_weights(layer, *sizes, **attributes)
        if self.dense_device == "meta":
            internals.initialize_online_processing(layer)

    def pack(self, layer: Any, interleaves: bool) -> Weight:
        return _quantize(self.recipe, layer.prefix, layer.weight.data, interleaves)


class OnlineExpertsMethod(methods.ExpertsMethod):
    bias_device: str | None = "meta"

    def __init__(self, config: Any, recipe: Recipe) -> None:
        super().__init__(config)
        self.recipe = recipe

    def create_weights(self, layer: Any, *sizes: Any, **attributes: Any) -> None:
        super().create_weights(layer, *sizes, **attributes)
        internals.initialize_online_processing(layer)

    def pack(self, layer: Any, stage: str, interleaves: bool) -> Weight:
        dense, recipe = getattr(layer, f"{stage}_weight").data, self.recipe
        name = f"{layer.layer_name}.{stage}"
        shares_scales = recipe.group_size == "tensor" or isinstance(recipe.group_size, tuple)
        if shares_scales or get_format(recipe.format).usual_scale_dtype == torch.float8_e4m3fn:
            return _quantize(recipe, name, dense, interleaves)

        def tall(chunk: slice) -> Weight:
            rows = in_turns(dense[chunk]) if interleaves else dense[chunk]
            return _quantize(recipe, name, rows.flatten(0, 1), interleaves=False)

        return stack_in_chunks(len(dense), *self.experts.shapes[stage], tall)


def method_for(config: Any, layer: Module, prefix: str) -> Any:
    """None leaves a layer dense. A linear layer needs a method even so."""
    if not isinstance(layer, internals.LinearBase | internals.RoutedExperts):
        return None
    recipe = _recipe()
    if (reason := policy.objection()) is not None:
        raise ValueError(f"packmul cannot quantize this model: {reason}")
    is_skipped = any(
        matches(name, pattern) or matches(name, f"{pattern}.*")
        for name in methods.names_of(config, prefix)
        for pattern in (*recipe.skip, *config.renamed(recipe.skip))
    )
    if isinstance(layer, internals.LinearBase):
        if is_skipped or _needs_precision(layer, prefix) or methods.must_be_dense(prefix):
            return internals.UnquantizedLinearMethod()
        return OnlineLinearMethod(recipe)
    if (reason := experts.objection(layer.moe_config)) is not None:
        policy.log("%s leaves experts dense: %s", experts.NAME, reason)
    return None if is_skipped or reason else OnlineExpertsMethod(layer.moe_config, recipe)


def _needs_precision(layer: Any, prefix: str) -> bool:
    """Is true of routers, heads, Mamba's time step and float32 layers, which are all small."""
    if isinstance(layer, internals.GateLinear) or layer.params_dtype not in HALF_DTYPES:
        return True
    if isinstance(layer, internals.ReplicatedLinear) and _ROUTER_OR_HEAD.search(prefix):
        return True
    return prefix.endswith(".dt_proj")


def _recipe() -> Recipe:
    """Reads the options from vLLM's `--additional-config`."""
    given = internals.get_current_vllm_config().additional_config.get(_SECTION, {})
    if not isinstance(given, dict) or given.keys() - _DEFAULTS.keys():
        raise ValueError(
            f"--additional-config has {given!r} for {_SECTION}; it must be an object with some of "
            f"{', '.join(_DEFAULTS)}"
        )
    options = _DEFAULTS | given
    get_format(options["format"])  # vLLM merges layers, so it takes no mixed recipe
    if isinstance(size := options["group_size"], list):
        options["group_size"] = tuple(size)
    options["skip"] = parse_skip(options["skip"])
    return Recipe(**options, scale_dtype=None)


def _quantize(recipe: Recipe, name: str, dense: Tensor, interleaves: bool) -> Weight:
    # vLLM makes up zeros for a layer of which its loader has seen nothing.
    if not dense.any():
        raise ValueError(
            f"{name} is all zeros, so it was probably not loaded. To keep it dense, name it under "
            f"skip in --additional-config"
        )
    return recipe.quantize_matrix(name, in_turns(dense) if interleaves else dense)
