"""The methods of a transformers model that need dense weights. Each takes the original first.

integrations/pretrained.py puts these wrappers in place.
"""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import torch

from packmul.models.conversion.dense import make_dense, was_quantized
from packmul.models.conversion.head import holders_of
from packmul.nn.base import QuantizedModule, check_gathered
from packmul.weight import Weight
from packmul.weight.tensor import check_dtype

RESIZED = "_packmul_resized"
"""This attribute marks a head or an embedding whose rows are no longer those of its checkpoint."""


def resizing(
    resize: Callable[..., Any],
    model: Any,
    new_num_tokens: Any = None,
    pad_to_multiple_of: Any = None,
    *arguments: Any,
    **options: Any,
) -> Any:
    """Makes a packed head or embedding dense first: the old rows stay, and new ones can train."""
    if was_quantized(model):
        check_gathered(model, "resized")
        layers: list[torch.nn.Module] = []
        for end in (model.get_input_embeddings(), model.get_output_embeddings()):
            if isinstance(weight := getattr(end, "weight", None), Weight):
                rows: Any = len(weight) if new_num_tokens is None else new_num_tokens
                if not isinstance(rows, Integral) or int(rows) < 1:
                    raise ValueError(
                        f"new_num_tokens is {rows!r}; it must be a positive whole number"
                    )
                if int(rows) + -int(rows) % (pad_to_multiple_of or 1) != len(weight):
                    layers += holders_of(model, weight)
        make_dense(model, layers, trains=not _has_adapters(model))
    before = _vocabulary(model)
    result = resize(model, new_num_tokens, pad_to_multiple_of, *arguments, **options)
    if _vocabulary(model) != before:
        for end in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
            vars(end)[RESIZED] = True
    return result


def _vocabulary(model: Any) -> int | None:
    return getattr(model.get_input_embeddings(), "num_embeddings", None)


def tying(
    tie: Callable[..., Any], model: Any, missing_keys: object = None, *more: Any, **rest: Any
) -> Any:
    """Makes a packed layer dense before it gets a dense weight. Loading passes `missing_keys`."""
    if missing_keys is None and was_quantized(model):
        for names in model.get_expanded_tied_weights_keys(all_submodels=True).items():
            paths = (name.rpartition(".") for name in names)
            target, source = (getattr(model.get_submodule(m), own, None) for m, _, own in paths)
            if isinstance(target, Weight) and not isinstance(source, Weight):
                make_dense(model, [*holders_of(model, target)])
    return tie(model, missing_keys, *more, **rest)


def dequantizing(
    dequantize: Callable[..., Any], model: Any, *arguments: Any, **options: Any
) -> Any:
    return (_dequantize if was_quantized(model) else dequantize)(model, *arguments, **options)


def _dequantize(model: Any, dtype: torch.dtype | None = None) -> Any:
    """With a dtype, the parameters that had the model's take it too, so that the model runs."""
    former = model.dtype
    if dtype is not None:
        check_dtype(dtype)
    make_dense(model, trains=not _has_adapters(model), dtype=dtype)
    if dtype is not None:
        for values in model.parameters():
            if values.dtype == former:
                values.data = values.data.to(dtype)
        model.config.dtype = dtype
    forget_quantizer(model)
    return model


def forget_quantizer(model: Any) -> None:
    """Makes a model of `PackmulConfig` save as a dense one, once it has no packed weight left."""
    quantizer = getattr(model, "hf_quantizer", None)
    is_packed = any(isinstance(module, QuantizedModule) for module in model.modules())
    if hasattr(quantizer, "load_with_packmul") and not is_packed:
        from packmul.models.hf.renaming import remove_quantizer  # which imports transformers

        remove_quantizer(quantizer, model)


def _has_adapters(model: Any) -> bool:
    return bool(getattr(model, "peft_config", None))
