"""`PackmulConfig`: quantizing in transformers' own `from_pretrained`."""

from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from packmul.checkpoints.readers.native import METHOD, SETTINGS
from packmul.formats import ActivationScale, Codebook, GroupSize, ZeroKind
from packmul.models import fusion
from packmul.models.conversion.quantize import Recipe, parse_skip
from packmul.models.hf.packing import Packer
from packmul.weight.checks import check_flag


@register_quantization_config(METHOD)
class PackmulConfig(QuantizationConfigMixin):
    """Makes `from_pretrained` quantize a dense checkpoint. It takes `quantize_model`'s options."""

    def __init__(
        self,
        format: str | Codebook = "int4",
        *,
        group_size: GroupSize = "auto",
        symmetric: bool = True,
        zero_kind: ZeroKind = "integer",
        scale_dtype: torch.dtype | None = None,
        activations: str | None = None,
        activation_scale: ActivationScale = "token",
        skip: str | Iterable[str] = (),
        batch_invariant: bool = False,
        fuse: bool = True,
    ) -> None:
        self.quant_method = METHOD  # type: ignore[assignment]
        self.format, self.group_size, self.symmetric = format, group_size, symmetric
        self.zero_kind, self.scale_dtype = zero_kind, scale_dtype
        self.activations, self.activation_scale = activations, activation_scale
        self.skip, self.batch_invariant, self.fuse = parse_skip(skip), batch_invariant, fuse
        self._recipe()

    def _recipe(self) -> Recipe:
        check_flag("batch_invariant", self.batch_invariant)
        check_flag("fuse", self.fuse)
        options = self.group_size, self.symmetric, self.zero_kind, self.scale_dtype
        rounding = self.activations, self.activation_scale
        return Recipe(self.format, *options, *rounding, parse_skip(self.skip))

    def to_dict(self) -> dict[str, Any]:
        """Returns config.json's part. Each saved weight's own header says what it is."""
        return dict(SETTINGS)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], *_: Any, **__: Any) -> Self:
        if "version" in config_dict:
            raise ValueError("these are a saved checkpoint's settings, and name no format")
        return cls(**{key: value for key, value in config_dict.items() if key != "quant_method"})

    def __repr__(self) -> str:
        settings = (f"{k}={value!r}" for k, value in vars(self).items() if k != "quant_method")
        return f"PackmulConfig({', '.join(settings)})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PackmulConfig) and vars(self) == vars(other)


@register_quantizer(METHOD)
class _Quantizer(Packer):
    quantization_config: PackmulConfig

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return self.is_selected(param_name)

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return self.packed_element_size() if self.is_selected(param_name) else param.element_size()

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        self.shapes = {name: values.shape for name, values in model.named_parameters()}
        self.recipe = self.quantization_config._recipe()
        self.error: Exception | None = None
        layers, mixtures = self.recipe.select(model)
        self.select(model, layers, mixtures)
        self.expect(self.recipe, layers)

    def take(self, name: str, value: Tensor) -> Tensor:
        # Another dtype means that the model insists on float32 for this layer.
        if not self.is_selected(name) or value.dtype != self.dtype:
            return value
        try:
            if self.error is None:
                self.pack(name, value, value.device)
        except Exception as error:  # the loader would bury it in a report
            self.error = error
        return value.new_zeros(()).expand(value.shape)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        if self.error is not None:
            raise self.error
        # With a quantizer, the loader checks no shapes.
        for name, values in model.named_parameters():
            if values.shape != (shape := self.shapes.get(name, values.shape)):
                raise ValueError(
                    f"{name} has shape {list(values.shape)}, but the model needs {list(shape)}. "
                    "Open a quantized checkpoint with packmul.load. For ignore_mismatched_sizes, "
                    "load without PackmulConfig, and then call packmul.quantize_model"
                )
        self.install(model, self.quantization_config.batch_invariant)
        self.select(model, {}, {})
        self.dispatch(model)
        if self.quantization_config.fuse:
            fusion.fuse(model)
        return model
