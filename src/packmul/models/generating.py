"""`generate`: packmul's loop, in place of transformers' own for greedy and sampled decoding.

transformers withholds the streamer, the tokenizer and the assistant from a `custom_generate`. So
`calling` takes `generate` out of such a call, and notes that it was asked for. transformers then
prepares everything as usual, and the call of its own loop comes to `sampling`.
integrations/pretrained.py puts these wrappers in place.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from packmul import runtime
from packmul.weight import Weight

DECODER = "_packmul_decoder"
"""This attribute of a model holds what its calls keep for one another."""
_LOADED = "_packmul_loaded"
_PRECISION = "_packmul_precision"

_asked_of: ContextVar[object] = ContextVar("asked_of", default=None)


def generate(model: Any, input_ids: Tensor, generation_config: Any = None, **arguments: Any) -> Any:
    """Decodes with packmul's loop, as in `model.generate(ids, custom_generate=pm.generate)`.

    Models and options that it has no fast way for go to transformers' own loop. On a GPU, a model
    from `load` or with quantized layers uses it unasked. See docs/generation.md.
    """
    from transformers.generation.utils import GENERATION_MODES_MAPPING

    if not hasattr(generation_config, "_eos_token_tensor"):
        raise TypeError("transformers calls this: use model.generate(custom_generate=pm.generate)")
    mode = generation_config.get_generation_mode()
    if (method := GENERATION_MODES_MAPPING[mode]) not in ("_sample", "_beam_search"):
        raise ValueError(f"{mode.value} needs pm.generate itself as custom_generate, unwrapped")
    with _asking(model):
        loop = getattr(type(model), method)
        return loop(model, input_ids, generation_config=generation_config, **arguments)


@contextmanager
def _asking(model: Module) -> Iterator[None]:
    token = _asked_of.set(model)
    try:
        yield
    finally:
        _asked_of.reset(token)


def sampling(theirs: Callable[..., Any], model: Any, *inputs: Any, **arguments: Any) -> Any:
    """Takes a call of transformers' greedy or sampling loop, which is `theirs`."""
    if len(inputs) == 1 and (_asked_of.get() is model or _is_ours_on_a_gpu(model)):
        from packmul.models.engine.loop import decode

        if (result := decode(model, *inputs, **arguments)) is not None:
            return result
    return theirs(model, *inputs, **arguments)


def adopt(model: Module) -> None:
    """Makes even a dense model use the loop unasked."""
    vars(model)[_LOADED] = True


def mix_precision(model: Module, dtype: torch.dtype) -> None:
    """Notes the dtype of the autocast that a trainer puts around the model's `forward`."""
    for module in model.modules():
        if hasattr(module, "generate"):
            vars(module)[_PRECISION] = dtype


def release(model: Module) -> None:
    """Frees the caches and graphs that earlier calls have left on a model, or on its parts."""
    for module in model.modules():
        if (decoder := vars(module).get(DECODER)) is not None:
            decoder.release()


def applying(apply: Callable[..., Any], model: Module, *arguments: Any, **options: Any) -> Any:
    """Follows `to` and its like, so that a model which leaves a GPU leaves nothing behind."""
    result = apply(model, *arguments, **options)
    if (decoder := vars(model).get(DECODER)) is not None:
        decoder.refresh(model)
    return result


def calling(theirs: Callable[..., Any], model: Module, *arguments: Any, **options: Any) -> Any:
    """Takes a call of transformers' `generate`, which is `theirs`."""
    with _autocast(model):
        if options.get("custom_generate") is not generate:
            return theirs(model, *arguments, **options)
        with _asking(model):
            return theirs(model, *arguments, **options | {"custom_generate": None})


def _autocast(model: Any) -> AbstractContextManager[object]:
    """PEFT's `generate` bypasses that `forward`, and a GPU's kernels take no float32."""
    if (dtype := vars(model).get(_PRECISION)) is None or model.dtype != torch.float32:
        return nullcontext()
    devices = (p.device for p in model.parameters() if isinstance(p, Weight))
    device = next(filter(runtime.gpu_for, devices), None)
    if device is None or torch.is_autocast_enabled(device.type):
        return nullcontext()
    return torch.autocast(device.type, dtype)


def _is_ours_on_a_gpu(model: Any) -> bool:
    if not (isinstance(model, Module) and any(p.is_cuda for p in model.parameters())):
        return False
    return _LOADED in vars(model) or any(isinstance(p, Weight) for p in model.parameters())
