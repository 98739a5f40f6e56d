"""`load`: a Hugging Face model, from a quantized checkpoint or quantized while it is read."""

import json
import os
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import torch

from packmul import runtime
from packmul.checkpoints import Checkpoint, Hub, Source
from packmul.checkpoints.contents import Contents
from packmul.checkpoints.devices import DeviceMap, main_device
from packmul.checkpoints.devices import get_device as get_device
from packmul.checkpoints.reading import QUANTIZATION_KEYS
from packmul.checkpoints.unpacking import Choice, ScaleChoice, Unpacker
from packmul.formats import Codebook, GroupSize, ZeroKind
from packmul.models import fusion
from packmul.models.conversion.quantize import Recipe, parse_skip
from packmul.models.hf.aliases import known_type
from packmul.models.hf.configs import check_config, expert_count, naming_the_key
from packmul.models.hf.stored_adapter import apply_adapter, check_adapter
from packmul.weight.checks import check_flag, check_float

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from transformers import PreTrainedConfig, PreTrainedModel


def load(
    source: str | os.PathLike[str],
    device: str | int | torch.device | None = None,
    *,
    format: str | Codebook | None = None,
    group_size: GroupSize = "auto",
    symmetric: bool = True,
    zero_kind: ZeroKind = "integer",
    scale_dtype: torch.dtype | None = None,
    activations: str | None = "auto",
    activation_scale: ScaleChoice = "auto",
    skip: str | Iterable[str] = (),
    batch_invariant: bool = False,
    fuse: bool = True,
    dtype: torch.dtype | None = None,
    group: "ProcessGroup | None" = None,
    fused_all_reduce: bool = False,
    attn_implementation: str | None = None,
    device_map: DeviceMap | None = None,
    max_memory: dict[int | str, int | str] | None = None,
    offload_folder: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    subfolder: str | None = None,
    local_files_only: bool = False,
) -> "PreTrainedModel":
    """Loads a transformers model, as it is stored or as `format` says.

    It reads only safetensors and GGUF, a layer at a time, and runs no code that comes with a model.

    Args:
        source: A folder, a hub id, or a GGUF file.
        device: The default is the current GPU if there is one, else the CPU.
        format: As for `quantize`. None leaves the model as it is stored. Of a quantized model, it
            quantizes the quantized layers again, which adds to their error, and no others.
        group_size, symmetric, zero_kind, scale_dtype: As for `quantize`.
        activations, activation_scale: As for `load_weights`. With a format, "auto" is 16 bits.
        skip, batch_invariant, fuse: As for `quantize_model`.
        dtype: The default is the checkpoint's, but bfloat16 in place of float32 on a GPU.
        group: Ranks that all make this call, such as `torch.distributed.group.WORLD`. Each keeps
            its shard, as after `parallelize`, and none ever holds the whole model.
        fused_all_reduce: As for `parallelize`.
        attn_implementation: As for `from_pretrained`, such as "eager" or "sdpa".
        device_map, max_memory, offload_folder: As for `from_pretrained`, in place of `device`.
        revision, token, cache_dir, subfolder, local_files_only: As for `from_pretrained`.
    """
    recipe, choice = None, Choice.parse(activations, activation_scale)
    if format is not None:
        options = group_size, symmetric, zero_kind, scale_dtype
        recipe = Recipe(format, *options, *choice.keywords(), parse_skip(skip))
    elif skip or (group_size, symmetric, zero_kind, scale_dtype) != ("auto", True, "integer", None):
        raise ValueError(
            "format is None, but group_size, symmetric, zero_kind, scale_dtype and skip need one"
        )
    check_flag("batch_invariant", batch_invariant)
    check_flag("fuse", fuse)
    check_flag("fused_all_reduce", fused_all_reduce)
    if fused_all_reduce and group is None:
        raise ValueError("fused_all_reduce is True, but group is None; it needs the ranks")
    if device_map is None and (max_memory, offload_folder) != (None, None):
        raise ValueError("device_map is None, but max_memory and offload_folder need one")
    if device_map is not None and (device, group) != (None, None):
        other = "group" if device is None else "device"
        raise ValueError(f"device_map and {other} are both given; choose one")
    device = get_device(device) if device_map is None else main_device(device_map)
    on_gpu = runtime.gpu_for(device) is not None
    if dtype is not None:
        check_float("dtype", dtype)
    require_transformers()
    from packmul.models.hf.streaming import Job, build_model

    hub = Hub(revision, token, cache_dir, subfolder, local_files_only)
    checkpoint = Checkpoint(Source.at(source, hub))
    config = read_config(checkpoint)
    check_adapter(checkpoint, is_sharded=group is not None)
    _check_experts(checkpoint)
    kind, contents = model_class(config), checkpoint.open()
    _check_runnable(checkpoint, contents, recipe, batch_invariant, choice)
    if fused_all_reduce and recipe is None and not contents.is_quantized:
        raise ValueError(f"{checkpoint.source} is dense, so fused_all_reduce needs a format")
    if dtype is None:
        dtype = default_dtype(checkpoint, contents, device)
    elif on_gpu and dtype == torch.float32 and (recipe or contents.is_quantized):
        raise TypeError(f"dtype is {dtype}; on a GPU it must be torch.float16 or torch.bfloat16")
    if any(map(contents.is_packed_head, contents.items)):
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    unpacker = Unpacker(contents, dtype, device, choice)
    job = Job(str(checkpoint.source), unpacker, recipe, batch_invariant, group, fused_all_reduce)
    with naming_the_key(checkpoint.config, _config_file(checkpoint)):
        placing = {
            "device_map": device_map,
            "max_memory": max_memory,
            "offload_folder": offload_folder,
        }
        placing = {} if device_map is None else placing
        model = build_model(kind, config, job, attn_implementation, **placing)
    if fuse:
        fusion.fuse(model)
    if checkpoint.adapter:
        apply_adapter(model, checkpoint)
    contents.warn(checkpoint.source, activations=not choice.forced and recipe is None)
    model.name_or_path = model.config.name_or_path = str(checkpoint.source)
    if model.can_generate():
        configure_generation(model, checkpoint)
    return model


def default_dtype(checkpoint: Checkpoint, contents: Contents, device: torch.device) -> torch.dtype:
    dtype = checkpoint.stored_dtype(contents) if checkpoint.gguf is None else torch.bfloat16
    on_gpu = runtime.gpu_for(device) is not None
    return torch.bfloat16 if on_gpu and dtype == torch.float32 else dtype


def configure_generation(model: Any, checkpoint: Checkpoint) -> None:
    from transformers import GenerationConfig

    own = model.generation_config
    if checkpoint.source.find("generation_config.json"):
        settings = checkpoint.source.read_json("generation_config.json")
        model.generation_config = GenerationConfig.from_dict(settings)
    elif checkpoint.gguf is None:  # older models keep those settings in config.json
        fields = _without_quantization(checkpoint.config)
        model.generation_config = GenerationConfig.from_model_config(fields)
        model.generation_config.update(defaults_only=True, **own.to_diff_dict())
    if checkpoint.gguf is not None:
        found = model.generation_config
        ends = _union(found.eos_token_id, own.eos_token_id)
        found.eos_token_id = ends if len(ends) > 1 else next(iter(ends), None)
        suppressed = _union(found.suppress_tokens, checkpoint.gguf.suppressed_tokens())
        found.suppress_tokens = suppressed or None


def _union(*groups: int | list[int] | None) -> list[int]:
    lists = [group if isinstance(group, list) else [group] for group in groups]
    return [*dict.fromkeys(token for tokens in lists for token in tokens if token is not None)]


def _check_runnable(
    checkpoint: Checkpoint,
    contents: Contents,
    recipe: Recipe | None,
    batch_invariant: bool,
    choice: Choice,
) -> None:
    if (batch_invariant or choice.kind) and recipe is None and not contents.is_quantized:
        argument = "activations" if choice.kind else "batch_invariant"
        raise ValueError(f"{checkpoint.source} is dense, so {argument} needs a format")


def _check_experts(checkpoint: Checkpoint) -> None:
    """compressed-tensors can leave each layer its own number of experts; transformers cannot."""
    for settings in checkpoint.stated_settings:
        sparsity, text = (
            settings.section("moe_sparsity_config"),
            checkpoint.config.get("text_config"),
        )
        count = expert_count(text if isinstance(text, dict) else checkpoint.config)
        is_uniform = all(kept in (None, count) for kept in sparsity.items("num_experts"))
        if sparsity.fields and not (sparsity.get("method") == "prune" and is_uniform):
            settings.refuse("moe_sparsity_config", f"packmul builds {count} whole experts a layer")


def _config_file(checkpoint: Checkpoint) -> str:
    gguf = checkpoint.gguf
    return os.path.join(checkpoint.source.place, "config.json") if gguf is None else str(gguf.path)


def require_transformers() -> None:
    if find_spec("transformers") is None:
        raise ImportError("loading a model needs transformers: pip install 'transformers>=5.17'")


def read_config(checkpoint: Checkpoint) -> "PreTrainedConfig":
    from transformers import CONFIG_MAPPING, AutoConfig

    if not (fields := _without_quantization(checkpoint.config)):
        checkpoint.source.require("config.json")
    model_type = str(fields.get("model_type"))
    fields["model_type"] = model_type if model_type in CONFIG_MAPPING else model_type.lower()
    if fields["model_type"] not in CONFIG_MAPPING:
        fields["model_type"] = known_type(fields)
    if fields["model_type"] is None:
        raise ValueError(
            f"config.json of {checkpoint.source} has model_type {model_type!r}, which this "
            "transformers does not know; packmul never runs a model's own code"
        )
    fields.pop("transformers_weights", None)  # which is about these files, and not the model
    check_config(fields, file := _config_file(checkpoint))
    # AutoConfig's rules apply only to files, and it cannot read one that starts with a BOM.
    with TemporaryDirectory() as folder, naming_the_key(fields, file):
        Path(folder, "config.json").write_text(json.dumps(fields))
        try:
            config: PreTrainedConfig = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # each architecture validates in its own way
            raise ValueError(f"config.json of {checkpoint.source} is invalid: {error}") from error
    config.name_or_path = str(checkpoint.source)
    return config


def _without_quantization(fields: dict[str, Any]) -> dict[str, Any]:
    """transformers would hand those settings to the producer's package."""
    return {
        key: _without_quantization(value) if isinstance(value, dict) else value
        for key, value in fields.items()
        if key.lower() not in QUANTIZATION_KEYS
    }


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
