"""`load`: a Hugging Face model, from a quantized checkpoint or quantized while it is read."""

import os
from collections.abc import Iterable
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal

import torch

from packmul import runtime
from packmul.checkpoints import Checkpoint, Hub, Source
from packmul.checkpoints.contents import Contents
from packmul.checkpoints.devices import DeviceMap, get_device, main_device
from packmul.checkpoints.reading import ADAPTER_CONFIG
from packmul.checkpoints.unpacking import Choice, ScaleChoice, Unpacker
from packmul.formats import GroupSize, ZeroKind
from packmul.models import fusion, generating
from packmul.models.calibration.data import Calibration, Data
from packmul.models.conversion.head import DENSE, HeadFormat, check_head
from packmul.models.conversion.patterns import Formats, parse_skip
from packmul.models.conversion.recipe import Recipe
from packmul.models.hf.configs import (
    config_file,
    configure_generation,
    expert_count,
    model_class,
    naming_the_key,
    read_config,
)
from packmul.weight.checks import check_flag, check_float

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from transformers import PreTrainedModel


def load(
    source: str | os.PathLike[str],
    device: str | int | torch.device | None = None,
    *,
    format: Formats | None = None,
    group_size: GroupSize = "auto",
    symmetric: bool = True,
    zero_kind: ZeroKind = "integer",
    scale_dtype: torch.dtype | None = None,
    activations: str | None = "auto",
    activation_scale: ScaleChoice | Literal["static"] = "auto",
    skip: str | Iterable[str] = (),
    head: HeadFormat = None,
    calibration: "Data | None" = None,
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

    Rounding costs accuracy, and plain int4 costs a small model much. `packmul eval` measures it,
    and docs/quality.md says how to lose less.

    Args:
        source: A folder, a hub id, or a GGUF file.
        device: The default is the current GPU if there is one, else the CPU.
        format: As for `quantize_model`. None leaves the model as it is stored. Of a quantized
            model, it quantizes the quantized layers again, which adds to their error, and no
            others.
        group_size, symmetric, zero_kind, scale_dtype: As for `quantize`.
        activations, activation_scale: As for `load_weights`. With a format, "auto" is 16 bits.
        skip, batch_invariant, fuse: As for `quantize_model`.
        head: As for `quantize_model`, and needs no `format`. None leaves the head and the embedding
            as they are stored, packed or not, and `"dense"` dequantizes them.
        calibration: As for `quantize_model`, of a dense checkpoint. It allows an `activation_scale`
            of "static", which "auto" then means for nvfp4, as other engines know no other.
        dtype: The default is the checkpoint's, but bfloat16 in place of float32 on a GPU.
        group: Ranks that all make this call, such as `torch.distributed.group.WORLD`. Each keeps
            its shard, as after `parallelize`, and none ever holds the whole model.
        fused_all_reduce: As for `parallelize`.
        attn_implementation: As for `from_pretrained`, such as "eager" or "sdpa".
        device_map, max_memory, offload_folder: As for `from_pretrained`, in place of `device`.
        revision, token, cache_dir, subfolder, local_files_only: As for `from_pretrained`.
    """
    is_unsaid = isinstance(activation_scale, str) and activation_scale == "auto"
    if calibration is not None and activations == "nvfp4" and is_unsaid:
        activation_scale = "static"
    data, activation_scale = Calibration.parse(calibration, activations, activation_scale)
    if data is not None and format is None:
        raise ValueError("format is None, but calibration needs one")
    if data is not None and group is not None:
        raise ValueError(
            "calibration and group are both given; calibrate in one process, save the model, and "
            "let the ranks load that"
        )
    recipe, choice = None, Choice.parse(activations, activation_scale)
    if format is not None:
        options = group_size, symmetric, zero_kind, scale_dtype
        recipe = Recipe(format, *options, *choice.keywords(), parse_skip(skip))
    elif skip or (group_size, symmetric, zero_kind, scale_dtype) != ("auto", True, "integer", None):
        raise ValueError(
            "format is None, but group_size, symmetric, zero_kind, scale_dtype and skip need one"
        )
    check_head(head, DENSE)
    packs_head = head not in (None, DENSE)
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
    if device_map is not None and find_spec("accelerate") is None:
        raise ImportError("a device_map needs accelerate: pip install accelerate")
    device = get_device(device) if device_map is None else main_device(device_map)
    on_gpu = runtime.gpu_for(device) is not None
    if dtype is not None:
        check_float("dtype", dtype)
    require_transformers()
    from packmul.models.hf.streaming import Job, build_model

    hub = Hub(revision, token, cache_dir, subfolder, local_files_only)
    checkpoint = Checkpoint(Source.at(source, hub))
    config = read_config(checkpoint)
    _check_adapter(checkpoint, is_sharded=group is not None)
    _check_experts(checkpoint)
    kind, contents = model_class(config), checkpoint.open()
    if recipe is None and not contents.is_quantized:
        asked = {"activations": choice.kind, "batch_invariant": batch_invariant and not packs_head}
        for argument, value in (asked | {"fused_all_reduce": fused_all_reduce}).items():
            if value:
                raise ValueError(f"{checkpoint.source} is dense, so {argument} needs a format")
    if data is not None:
        data = _prepare(data, checkpoint, contents, config)
    if dtype is None:
        dtype = default_dtype(checkpoint, contents, device)
    elif on_gpu and dtype == torch.float32 and (recipe or packs_head or contents.is_quantized):
        raise TypeError(f"dtype is {dtype}; on a GPU it must be torch.float16 or torch.bfloat16")
    if any(map(contents.is_packed_head, contents.items)):
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    unpacker = Unpacker(contents, dtype, device, choice)
    sharing = group, fused_all_reduce
    job = Job(str(checkpoint.source), unpacker, recipe, batch_invariant, *sharing, head, data)
    placing: dict[str, Any] = {"max_memory": max_memory, "offload_folder": offload_folder}
    placing = {} if device_map is None else placing | {"device_map": device_map}
    with naming_the_key(checkpoint.config, config_file(checkpoint)):
        model = build_model(kind, config, job, attn_implementation, **placing)
    if fuse:
        fusion.fuse(model)
    if checkpoint.adapter:
        _apply_adapter(model, checkpoint)
    contents.warn(checkpoint.source, activations=not choice.forced and recipe is None)
    model.name_or_path = model.config.name_or_path = str(checkpoint.source)
    if model.can_generate():
        configure_generation(model, checkpoint)
        generating.adopt(model)
    return model


def _prepare(
    calibration: Calibration, checkpoint: Checkpoint, contents: Contents, config: Any
) -> Calibration:
    from packmul.models.engine.generation import load_tokenizer

    if contents.is_quantized:
        raise ValueError(
            f"{checkpoint.source} is already quantized, and calibration needs the dense model"
        )
    return calibration.tokenized(partial(load_tokenizer, checkpoint, config), config)


def _check_adapter(checkpoint: Checkpoint, is_sharded: bool) -> None:
    """Raises what it can before any weight is read."""
    situation = f"{checkpoint.source} holds an adapter, in {ADAPTER_CONFIG}"
    if checkpoint.adapter and is_sharded:
        raise ValueError(f"{situation}, and shards take none; load it without a group")
    if checkpoint.adapter and find_spec("peft") is None:
        raise ImportError(f"{situation}, which needs PEFT: pip install peft")


def _apply_adapter(model: Any, checkpoint: Checkpoint) -> None:
    """Puts the adapter from a model's own folder on it, as `from_pretrained` does."""
    from peft import PeftConfig

    path = checkpoint.source.require(ADAPTER_CONFIG)
    tensors = {name: entry.read() for name, entry in checkpoint.adapter.items()}
    try:
        config = PeftConfig.from_pretrained(str(path.parent))
        report = model.load_adapter(peft_config=config, adapter_state_dict=tensors)
    except Exception as error:  # each kind of adapter fails in its own way
        raise ValueError(f"cannot apply the adapter of {path}: {error}") from error
    if unused := sorted(report.unexpected_keys):
        raise ValueError(f"the adapter of {path} has {unused[0]}, for which the model has no place")
    if missing := sorted(report.missing_keys):
        raise ValueError(f"the adapter of {path} lacks {missing[0]}")


def default_dtype(checkpoint: Checkpoint, contents: Contents, device: torch.device) -> torch.dtype:
    dtype = checkpoint.stored_dtype(contents) if checkpoint.gguf is None else torch.bfloat16
    on_gpu = runtime.gpu_for(device) is not None
    return torch.bfloat16 if on_gpu and dtype == torch.float32 else dtype


def _check_experts(checkpoint: Checkpoint) -> None:
    """compressed-tensors can leave each layer its own number of experts; transformers cannot."""
    for settings in checkpoint.stated_settings:
        sparsity = settings.section("moe_sparsity_config")
        text = checkpoint.config.get("text_config")
        count = expert_count(text if isinstance(text, dict) else checkpoint.config)
        is_uniform = all(kept in (None, count) for kept in sparsity.items("num_experts"))
        if sparsity.fields and not (sparsity.get("method") == "prune" and is_uniform):
            settings.refuse("moe_sparsity_config", f"packmul builds {count} whole experts a layer")


def require_transformers() -> None:
    if find_spec("transformers") is None:
        raise ImportError("loading a model needs transformers: pip install 'transformers>=5.17'")
