"""`load`: a Hugging Face model, quantized while it is read."""

import json
import os
from collections.abc import Iterable
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import torch

from packmul import runtime
from packmul.formats import GroupSize
from packmul.models.convert import Recipe
from packmul.models.files import Checkpoint
from packmul.weight.checks import check_float

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_STORED_DTYPES = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32}


def load(
    source: str | os.PathLike[str],
    device: str | int | torch.device | None = None,
    *,
    format: str | None = None,
    group_size: GroupSize = "auto",
    symmetric: bool = True,
    skip: str | Iterable[str] = (),
    batch_invariant: bool = False,
    dtype: torch.dtype | None = None,
) -> "PreTrainedModel":
    """Loads a dense transformers model, quantizing each layer as it is read.

    It reads only safetensors, and runs no code that comes with a model.

    Args:
        source: A folder or a hub id.
        device: The default is the current GPU if there is one, else the CPU.
        format: `"int4"` or `"int8"`. None leaves the model dense.
        group_size, symmetric, skip, batch_invariant: As for `quantize_model`.
        dtype: The default is the checkpoint's, but bfloat16 in place of float32 on a GPU.
    """
    recipe = None
    if format is not None:
        recipe = Recipe.parse(format, group_size, symmetric, skip, batch_invariant)
    elif skip or (group_size, symmetric, batch_invariant) != ("auto", True, False):
        raise ValueError(
            "format is None, but group_size, symmetric, skip and batch_invariant need a format"
        )
    device = get_device(device)
    on_gpu = runtime.gpu_for(device) is not None
    if dtype is not None:
        check_float("dtype", dtype)
        if recipe and on_gpu and dtype == torch.float32:
            raise TypeError(
                f"dtype is {dtype}; on a GPU it must be torch.float16 or torch.bfloat16"
            )
    require_transformers()
    from transformers import GenerationConfig

    from packmul.models.streaming import build_model

    checkpoint = Checkpoint.at(source)
    config = read_config(checkpoint)
    kind = model_class(config)
    with ExitStack() as stack:
        tensors = checkpoint.open_tensors(stack)
        _check_dense(checkpoint, tensors)
        if dtype is None:
            dtype = _stored_dtype(config, tensors)
            dtype = torch.bfloat16 if on_gpu and dtype == torch.float32 else dtype
        model = build_model(kind, config, tensors, recipe, dtype, device)
    model.name_or_path = model.config.name_or_path = checkpoint.source
    if model.can_generate() and checkpoint.find("generation_config.json"):
        settings = checkpoint.read_json("generation_config.json")
        model.generation_config = GenerationConfig.from_dict(settings)
    return model


def require_transformers() -> None:
    if find_spec("transformers") is None:
        raise ImportError("loading a model needs transformers: pip install 'transformers>=5.17'")


def get_device(device: str | int | torch.device | None) -> torch.device:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        parsed = torch.device(f"cuda:{device}" if isinstance(device, int) else device)
    except (RuntimeError, TypeError):
        parsed = None
    if parsed is None or parsed.type not in ("cpu", "cuda"):
        raise ValueError(f"device is {device!r}; it must be 'cpu', 'cuda' or 'cuda:N'")
    if parsed.type == "cuda" and (parsed.index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(f"device is {device!r}, but torch finds {count} GPUs; 'cpu' always works")
    return parsed


def read_config(checkpoint: Checkpoint) -> "PreTrainedConfig":
    from transformers import CONFIG_MAPPING, AutoConfig

    fields = checkpoint.read_json("config.json")
    model_type = fields.get("model_type")
    if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
        raise ValueError(
            f"config.json of {checkpoint.source} has model_type {model_type!r}, which this "
            "transformers does not know; packmul never runs a model's own code"
        )
    # AutoConfig's rules apply only to files, and it cannot read one that starts with a BOM.
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(fields))
        try:
            config: PreTrainedConfig = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # each architecture validates in its own way
            raise ValueError(f"config.json of {checkpoint.source} is invalid: {error}") from error
    config.name_or_path = checkpoint.source
    if any(getattr(c, "quantization_config", None) for c in (config, config.get_text_config())):
        raise ValueError(f"{checkpoint.source} is already quantized; packmul loads dense models")
    return config


def model_class(config: "PreTrainedConfig") -> type["PreTrainedModel"]:
    """The class that the checkpoint was saved from, or else the likeliest for its config."""
    import transformers

    for name in config.architectures or ():
        kind = getattr(transformers, str(name), None)
        if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
            return kind
    # Encoders have a causal class too, which their checkpoints do not fit.
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    causal = [] if is_encoder else [transformers.MODEL_FOR_CAUSAL_LM_MAPPING]
    for mapping in (*causal, transformers.MODEL_MAPPING):
        if isinstance(kind := mapping.get(type(config), None), type):
            return kind
    raise ValueError(f"config.json names no class of transformers: {config.architectures}")


def _check_dense(checkpoint: Checkpoint, tensors: dict[str, Any]) -> None:
    """transformers would cast quantized codes to floats, and drop their scales."""
    for name, tensor in tensors.items():
        if name.endswith(".weight_header"):
            raise ValueError(
                f"{checkpoint.source} holds a quantized model's state dict; load the dense model "
                "with the same format, and pass this state to its load_state_dict"
            )
        if name.endswith(".weight") and tensor.get_dtype() not in (*_STORED_DTYPES, "F64"):
            raise ValueError(
                f"{name} is stored as {tensor.get_dtype()}, so {checkpoint.source} is already "
                "quantized; packmul loads dense models"
            )


def _stored_dtype(config: "PreTrainedConfig", tensors: dict[str, Any]) -> torch.dtype:
    if isinstance(config.dtype, torch.dtype) and config.dtype in _STORED_DTYPES.values():
        return config.dtype
    matrices = (t.get_dtype() for t in tensors.values() if len(t.get_shape()) == 2)
    return next(filter(None, map(_STORED_DTYPES.get, matrices)), torch.float32)
