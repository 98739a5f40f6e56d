"""Hooks into transformers' loader, so that each layer is packed as soon as it is read.

transformers knows how every architecture's tensors are named, merged and tied. It takes the hooks
below as a quantization method, and then reads one tensor at a time.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NoReturn, Self, cast

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import ConversionOps
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from packmul.checkpoints.contents import Contents, Packed, Plain
from packmul.checkpoints.heap import release_temporaries
from packmul.models.convert import Recipe
from packmul.nn import Linear

_METHOD = "packmul-load"


@dataclass(frozen=True)
class Job:
    contents: Contents
    recipe: Recipe | None  # for a dense checkpoint
    batch_invariant: bool
    dtype: torch.dtype
    device: torch.device


def build_model(kind: type[PreTrainedModel], config: PreTrainedConfig, job: Job) -> PreTrainedModel:
    items = job.contents.items
    try:
        model, report = cast(Any, kind).from_pretrained(
            None,
            config=config,
            state_dict={name: _Unread(item) for name, item in items.items()},
            dtype=job.dtype,
            quantization_config=_Settings(job),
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
        raise ValueError(
            f"{config.name_or_path} lacks {missing[0]}{more}, which {kind.__name__} needs"
        )
    _check_unused(items, report["unexpected_keys"])
    model.hf_quantizer.finish(model)
    return cast(PreTrainedModel, model.to(job.device))


def _check_unused(items: dict[str, Any], unused: Iterable[str]) -> None:
    """Some producers give every quantized layer a bias, which is harmless only if it is zero."""
    for name in sorted(unused):
        item, layer = items.get(name), items.get(f"{name.removesuffix('.bias')}.weight")
        if isinstance(item, Packed) or (
            isinstance(item, Plain) and isinstance(layer, Packed) and item.read().any()
        ):
            raise ValueError(f"config.json leaves no place in the model for {item.origin}")


class _AbortError(BaseException):
    """Carries an error out of the loader, which would log an Exception and read on."""

    def __init__(self, error: Exception) -> None:
        self.error = error


@dataclass(frozen=True)
class _Unread:
    """The loader indexes this when a tensor's turn has come."""

    item: Any

    def __getitem__(self, _: object) -> "Tensor | _Sealed":
        if isinstance(self.item, Packed):
            return _Sealed(self.item)
        try:
            return cast(Tensor, self.item.read())
        except Exception as error:
            raise _AbortError(error) from None


class _Sealed:
    """Carries a quantized matrix through the loader, which may rename it and nothing else."""

    def __init__(self, packed: Packed) -> None:
        self.packed = packed

    def to(self, **_: object) -> Self:
        return self

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self.refuse()

    @classmethod
    def __torch_function__(cls, _: Any, __: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        leaves = tree_leaves((args, kwargs))
        next(leaf for leaf in leaves if isinstance(leaf, cls)).refuse()

    def refuse(self) -> NoReturn:
        raise _AbortError(
            ValueError(
                f"{self.packed.origin} is quantized, and transformers merges or splits it, as it "
                "does experts. packmul cannot run that in a model yet; load_weights reads it"
            )
        )


@register_quantization_config(_METHOD)
class _Settings(QuantizationConfigMixin):
    def __init__(self, job: Job) -> None:
        self.quant_method = _METHOD  # type: ignore[assignment]
        self.job = job

    def __deepcopy__(self, _: object) -> Self:
        return self  # the job is as large as the checkpoint's list of tensors, and takes notes

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer, ConversionOps):
    quantization_config: _Settings
    is_trainable = True

    def is_serializable(self) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        self.job, self.model = self.quantization_config.job, model
        recipe = self.job.recipe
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

    def _take(self, name: str, value: Tensor | _Sealed) -> Tensor:
        if isinstance(value, _Sealed):
            return self._take_packed(name, value.packed)
        job, item = self.job, self.job.contents.items.get(name)
        _check_shape(item.origin if item else name, value.shape, self.shapes.get(name, value.shape))
        # Another dtype means that the model insists on float32 for this layer.
        if job.recipe is None or name not in self.layers or value.dtype != job.dtype:
            return value
        self.weights[name] = job.recipe.quantize(
            name.removesuffix(".weight"), self.layers[name], value.to(job.device)
        )
        release_temporaries(value.numel())
        # The layer stays an empty dense one until transformers has initialised and tied the rest.
        return value.to("meta")

    def _take_packed(self, name: str, packed: Packed) -> Tensor:
        job, shape = self.job, self.shapes[name]
        path, _, parameter = name.rpartition(".")
        layer = self.model.get_submodule(path)
        is_linear = type(layer) in (torch.nn.Linear, Conv1D) and parameter == "weight"
        weight = packed.read(job.dtype, job.device if is_linear else torch.device("cpu"))
        _check_shape(packed.origin, weight.shape, shape[::-1] if type(layer) is Conv1D else shape)
        if is_linear:
            self.layers[name], self.weights[name] = layer, Parameter(weight, requires_grad=False)
            return torch.empty(shape, dtype=job.dtype, device="meta")
        if not isinstance(layer, torch.nn.Embedding):
            job.contents.note(
                f"its {type(layer).__name__} layers compute in their own way, "
                "so their weights are dequantized"
            )
        return weight.dequantize()

    def finish(self, model: Any) -> None:
        """Installs the weights, and leaves an ordinary model, as `quantize_model` would."""
        for name, weight in self.weights.items():
            self.layers[name].__class__ = Linear
            cast(Linear, self.layers[name])._adopt(weight, self.job.batch_invariant)
        del self.model
        self.remove_quantization_config(model)  # type: ignore[no-untyped-call]
        for module in model.modules():
            vars(module).pop("is_quantized", None)


def _check_shape(tensor: object, found: torch.Size, expected: torch.Size) -> None:
    if found != expected:
        raise ValueError(
            f"{tensor} has shape {list(found)}, but config.json calls for {list(expected)}"
        )
