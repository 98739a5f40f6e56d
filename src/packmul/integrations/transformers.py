"""Adds two quantization methods to transformers' own `from_pretrained`.

`PackmulConfig` quantizes a dense checkpoint, and `StoredConfig` reads a quantized one like `load`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import Any, Self, cast

import torch
from torch import Tensor
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from packmul.checkpoints import Checkpoint, Source
from packmul.checkpoints.contents import Contents
from packmul.checkpoints.readers.native import METHOD, SETTINGS
from packmul.checkpoints.reading import QUANTIZATION_KEYS
from packmul.checkpoints.unpacking import Choice, Unpacker
from packmul.formats import ActivationScale, GroupSize, ZeroKind
from packmul.models import fusion
from packmul.models.conversion.head import HeadFormat, Heads, check_head
from packmul.models.conversion.patterns import Formats, parse_skip
from packmul.models.conversion.recipe import Recipe
from packmul.models.hf.deferred import AbortError
from packmul.models.hf.packing import Packer
from packmul.models.hf.streaming import Carrier, Job, Streamer, stand_ins
from packmul.weight.checks import check_flag

_STORED_METHOD = "packmul-stored"


@register_quantization_config(METHOD)
@dataclass
class PackmulConfig(QuantizationConfigMixin):
    """Makes `from_pretrained` quantize a dense checkpoint.

    It takes the options of `quantize_model`, except `calibration`.
    """

    quant_method: Any = field(init=False, repr=False)
    format: Formats = "int4"
    _: KW_ONLY
    group_size: GroupSize = "auto"
    symmetric: bool = True
    zero_kind: ZeroKind = "integer"
    scale_dtype: torch.dtype | None = None
    activations: str | None = None
    activation_scale: ActivationScale = "token"
    skip: str | Iterable[str] = ()
    head: HeadFormat = None
    batch_invariant: bool = False
    fuse: bool = True

    def __post_init__(self) -> None:
        self.quant_method, self.skip = METHOD, parse_skip(self.skip)
        self._recipe()

    def _recipe(self) -> Recipe:
        check_head(self.head)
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


@register_quantizer(METHOD)
class _Quantizer(Packer):
    quantization_config: PackmulConfig

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return self.is_selected(param_name)

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        is_packed = self.is_selected(param_name)
        return self.packed_element_size(param_name) if is_packed else param.element_size()

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        self.shapes = {name: values.shape for name, values in model.named_parameters()}
        self.recipe = self.quantization_config._recipe().on(model)
        self.heads = Heads(model, self.quantization_config.head, self.recipe.skip)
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
        self.pack_heads(self.heads, self.quantization_config.batch_invariant, None)
        del self.heads
        self.select(model, {}, {})
        self.dispatch(model)
        if self.quantization_config.fuse:
            fusion.fuse(model)
        return model


@register_quantization_config(_STORED_METHOD)
class StoredConfig(Carrier):
    """Has no settings, as the checkpoint says what each weight is.

    That is the `opened` one, or else the one whose files transformers has found.
    """

    def __init__(self, opened: tuple[Source, Contents] | None = None) -> None:
        self.quant_method, self.opened = _STORED_METHOD, opened

    def clear(self, config: Any) -> None:
        """Removes the settings that transformers would hand to the producer's package."""
        for key in (*QUANTIZATION_KEYS, "transformers_weights"):
            vars(config).pop(key, None)
        for name in config.sub_configs:
            if (inner := getattr(config, name, None)) is not None:
                self.clear(inner)


@register_quantizer(_STORED_METHOD)
class _Reader(Streamer):
    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Sequence[str] | None = None, **_: Any
    ) -> None:
        files = [Path(file) for file in checkpoint_files or ()]
        source, contents = cast(StoredConfig, self.quantization_config).opened or _open(files)
        for name in [*model.all_tied_weights_keys]:
            if contents.is_packed_head(name):
                del model.all_tied_weights_keys[name]
                for config in (model.config, model.config.get_text_config()):
                    config.tie_word_embeddings = False
        unpacker = Unpacker(contents, self.dtype, torch.device("cpu"), Choice())
        job = Job(str(source), unpacker, recipe=None, batch_invariant=False)
        self.unread: Any = stand_ins(type(model), model.config, job)
        self.start(model, job)

    def load_with_packmul(self, load: Callable[..., Any], state_dict: Any, load_config: Any) -> Any:
        """Runs transformers' loader on the stand-ins. Any later call is for an adapter."""
        if self.unread is None:
            return load(state_dict, replace(load_config, hf_quantizer=None))
        unread, self.unread = self.unread, None
        try:
            return super().load_with_packmul(load, unread, load_config)
        except AbortError as abort:
            raise abort.error from None

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        self.finish(model)
        fusion.fuse(model)
        self.unpacker.contents.warn(self.job.source, activations=True)
        return model


def _open(files: Sequence[Path]) -> tuple[Source, Contents]:
    if not files:
        raise ValueError("the config is that of a quantized checkpoint, which needs its own files")
    source = Source(str(files[0].parent), files[0].name if len(files) == 1 else None)
    contents = Checkpoint(source).open()
    if {item.origin.path.name for item in contents.items.values()} - {file.name for file in files}:
        raise ValueError(f"{files[0]} is a shard of a variant; packmul reads only the main shards")
    return source, contents
