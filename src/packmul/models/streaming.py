"""Hooks into transformers' loader, so that each layer is quantized as soon as it is read.

transformers knows how every architecture's tensors are named, merged and tied. It takes the hooks
below as a quantization method, and then reads one tensor at a time.
"""

from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import ConversionOps
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from packmul.models.convert import Recipe

_METHOD = "packmul-load"


def build_model(
    kind: type[PreTrainedModel],
    config: PreTrainedConfig,
    tensors: dict[str, Any],
    recipe: Recipe | None,
    dtype: torch.dtype,
    device: torch.device,
) -> PreTrainedModel:
    try:
        model, report = cast(Any, kind).from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            dtype=dtype,
            quantization_config=_Settings(recipe, dtype, device),
            output_loading_info=True,
            # By default, either could make transformers fetch code from the hub.
            use_kernels=False,
            attn_implementation=None,
        )
    except _AbortError as abort:
        raise abort.error from None
    # transformers would carry on with random values. Encoders are often saved without a pooler.
    if missing := sorted(key for key in report["missing_keys"] if "pooler" not in key.split(".")):
        more = f" and {len(missing) - 1} more tensors" if len(missing) > 1 else ""
        raise ValueError(f"the checkpoint lacks {missing[0]}{more}, which {kind.__name__} needs")
    model.hf_quantizer.finish(model)
    return cast(PreTrainedModel, model.to(device))


class _AbortError(BaseException):
    """Carries an error out of the loader, which would log an Exception and read on."""

    def __init__(self, error: Exception) -> None:
        self.error = error


@register_quantization_config(_METHOD)
class _Settings(QuantizationConfigMixin):
    def __init__(self, recipe: Recipe | None, dtype: torch.dtype, device: torch.device) -> None:
        self.quant_method = _METHOD  # type: ignore[assignment]
        self.recipe, self.dtype, self.device = recipe, dtype, device

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer, ConversionOps):
    quantization_config: _Settings
    is_trainable = True

    def is_serializable(self) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        recipe = self.quantization_config.recipe
        # The skeleton is not tied yet, so `select` cannot see which weights will be shared.
        tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        layers = recipe.select(model) if recipe else {}
        self.layers: dict[str, Module] = {
            f"{name}.weight": layer
            for name, layer in layers.items()
            if f"{name}.weight" not in tied
        }
        self.shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        self.weights: dict[str, Parameter] = {}

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return True  # so that `convert` sees every tensor

    def get_quantize_ops(self) -> ConversionOps:
        return self

    def convert(self, input_dict: dict[str, Any], *_: Any, **__: Any) -> dict[str, Any]:
        try:
            return {
                name: self._take(name, value[0] if isinstance(value, list) else value)
                for name, value in input_dict.items()
            }
        except Exception as error:
            raise _AbortError(error) from None

    def _take(self, name: str, tensor: Tensor) -> Tensor:
        settings, shape = self.quantization_config, self.shapes.get(name, tensor.shape)
        if tensor.shape != shape:
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}, but config.json calls for {list(shape)}"
            )
        # Another dtype means that the model insists on float32 for this layer.
        if settings.recipe is None or name not in self.layers or tensor.dtype != settings.dtype:
            return tensor
        self.weights[name] = settings.recipe.quantize(
            name.removesuffix(".weight"), self.layers[name], tensor.to(settings.device)
        )
        # The layer stays an empty dense one until transformers has initialised and tied the rest.
        return tensor.to("meta")

    def finish(self, model: Any) -> None:
        """Installs the weights, and leaves an ordinary model, as `quantize_model` would."""
        if recipe := self.quantization_config.recipe:
            for name, weight in self.weights.items():
                recipe.convert(self.layers[name], weight)
        self.remove_quantization_config(model)  # type: ignore[no-untyped-call]
        for module in model.modules():
            vars(module).pop("is_quantized", None)
