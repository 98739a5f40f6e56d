"""What accelerate does around FSDP2, and TRL around a model's head."""

from collections import defaultdict
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module

from packmul.integrations.importing import Function, starts_with, when_imported, wrap
from packmul.models.fusion import unfuse
from packmul.nn.joint import Part
from packmul.weight import Weight


def install() -> None:
    when_imported("accelerate.accelerator", _wrap_accelerator)
    when_imported("trl.kernels.chunked_logprob", _wrap_loss)


def _wrap_accelerator(module: ModuleType) -> None:
    if starts_with(module.Accelerator, "prepare", "self"):
        wrap(module.Accelerator, "prepare", _preparing)


def _wrap_loss(module: ModuleType) -> None:
    function = getattr(module, "ChunkedLogProbFunction", None)
    if starts_with(function, "forward", "ctx", "hidden", "weight"):
        wrap(function, "apply", _scoring)


def _scoring(apply: Function, kind: type, hidden: Tensor, weight: Tensor, *more: Any) -> Any:
    """TRL never calls the head, but multiplies by pieces of its weight."""
    return apply(kind, hidden, weight.dequantize() if isinstance(weight, Weight) else weight, *more)


def _preparing(prepare: Function, accelerator: Any, *objects: Any, **options: Any) -> Any:
    models = [each for each in objects if isinstance(each, Module) and _is_packed(each)]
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
        return prepare(accelerator, *objects, **options)
    finally:
        plugin.cpu_ram_efficient_loading = from_first_rank


def _is_packed(model: Module) -> bool:
    return any(isinstance(values, Weight) for values in model.parameters())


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
