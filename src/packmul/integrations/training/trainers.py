"""What accelerate, Trainer and TRL do to a model, where packed weights need something else."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import Module

from packmul.integrations.importing import Function, starts_with, when_imported, wrap
from packmul.models.fusion import unfuse
from packmul.models.generating import mix_precision
from packmul.nn import Linear
from packmul.nn.base import has_packed_weights
from packmul.nn.joint import Part
from packmul.weight import Weight

# TRL's losses that never call the head, but multiply by pieces of its weight.
_LOSSES = {
    "chunked_divergence": "ChunkedDivergenceFunction",
    "chunked_logprob": "ChunkedLogProbFunction",
}
_PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16}


def install() -> None:
    when_imported("accelerate.accelerator", _wrap_accelerator)
    when_imported("transformers.trainer", _wrap_trainer)
    when_imported("trl.models.activation_offloading", _wrap_offloader)
    for name, function in _LOSSES.items():
        when_imported(f"trl.kernels.{name}", partial(_wrap_loss, function))


def _wrap_accelerator(module: ModuleType) -> None:
    if starts_with(module.Accelerator, "prepare", "self"):
        wrap(module.Accelerator, "prepare", _preparing)
    if starts_with(module.Accelerator, "prepare_model", "self", "model"):
        wrap(module.Accelerator, "prepare_model", _mixing)


def _wrap_trainer(module: ModuleType) -> None:
    if starts_with(module.Trainer, "train", "self"):
        wrap(module.Trainer, "train", _training)


def _wrap_offloader(module: ModuleType) -> None:
    offloader = getattr(module, "OffloadActivations", None)
    if starts_with(offloader, "update_model_params", "self", "model"):
        wrap(offloader, "update_model_params", _sparing)


def _wrap_loss(name: str, module: ModuleType) -> None:
    if starts_with(function := getattr(module, name, None), "forward", "ctx"):
        wrap(function, "forward", _scoring)  # torch.compile would bypass a wrapper of `apply`


def _scoring(forward: Function, ctx: Any, *arguments: Any) -> Any:
    return forward(ctx, *(a.dequantize() if isinstance(a, Weight) else a for a in arguments))


def _sparing(update: Function, offloader: Any, model: Module) -> None:
    """TRL takes a saved tensor for an activation, unless it lies in a parameter's storage."""
    update(offloader, model)
    weights = (w for w in model.parameters() if isinstance(w, Weight))
    for part in (part for w in weights for part in w._inner().values()):
        offloader.param_storages.add(part.untyped_storage().data_ptr())


def _training(train: Function, trainer: Any, *arguments: Any, **options: Any) -> Any:
    """Raises now what saving would, once the work is done."""
    if getattr(trainer, "is_fsdp_enabled", False) and has_packed_weights(model := trainer.model):
        is_bare = hasattr(model, "save_pretrained") and not getattr(model, "peft_config", None)
        if is_bare and "FULL" in str(trainer.accelerator.state.fsdp_plugin.state_dict_type):
            raise ValueError(
                "the model has no adapter, and Trainer cannot save packed weights that FSDP has "
                "sharded; train an adapter, with other layers in its modules_to_save, or use DDP"
            )
    return train(trainer, *arguments, **options)


def _mixing(prepare: Function, accelerator: Any, model: Module, *more: Any, **rest: Any) -> Any:
    if (dtype := _PRECISIONS.get(accelerator.mixed_precision)) and has_packed_weights(model):
        mix_precision(model, dtype)
    return prepare(accelerator, model, *more, **rest)


def _preparing(prepare: Function, accelerator: Any, *objects: Any, **options: Any) -> Any:
    models = [each for each in objects if isinstance(each, Module) and has_packed_weights(each)]
    if not (models and getattr(accelerator, "is_fsdp2", False)):
        return prepare(accelerator, *objects, **options)
    plugin = accelerator.state.fsdp_plugin
    from_first_rank = plugin.cpu_ram_efficient_loading
    for model in models:
        _unfuse(model, [each for each in objects if isinstance(each, torch.optim.Optimizer)])
        if from_first_rank:
            _broadcast_dense(model, accelerator.device)
    # With it, accelerate would shard an empty model, but a weight's values decide its layout.
    plugin.cpu_ram_efficient_loading = False
    try:
        prepared = prepare(accelerator, *objects, **options)
    finally:
        plugin.cpu_ram_efficient_loading = from_first_rank
    for model in models:
        _gather_head_early(model)
    return prepared


def _gather_head_early(model: Any) -> None:
    """FSDP gathers a head that is sharded alone when it is called, which TRL's losses never do."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    if isinstance(head, Linear) and (gather := getattr(head, "unshard", None)):
        model.get_input_embeddings().register_forward_hook(lambda *_: gather())


def _unfuse(model: Module, optimizers: Sequence[torch.optim.Optimizer]) -> None:
    """Lets accelerate's policy shard any module by itself, and lets any bias train."""
    heirs = defaultdict(list)
    for part in (module for module in model.modules() if isinstance(module, Part)):
        for name, values in part.joint.named_parameters():
            heirs[values].append((part, name))
    unfuse(model)
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        group["params"] = [
            new
            for old in group["params"]
            for new in [getattr(part, name) for part, name in heirs[old]] or [old]
        ]


@torch.no_grad()
def _broadcast_dense(model: Module, device: torch.device) -> None:
    """The other ranks may not have read these. Sharding sends them the packed weights."""
    for values in (*model.parameters(), *model.buffers()):
        if not isinstance(values, Weight):
            sent = values.to(device).contiguous()
            dist.broadcast(sent, 0)
            values.copy_(sent)
