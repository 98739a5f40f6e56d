"""`DistributedDataParallel` starts by giving all ranks the first one's parameters.

It joins them into flat tensors for that, which a packed weight cannot be part of. So those are
sent apart, as the bytes that they consist of. `DataParallel` joins them too, and is refused.
"""

from collections.abc import Collection, Sequence
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import Module

from packmul.integrations.importing import Function, starts_with, when_imported, wrap
from packmul.nn.base import has_packed_weights
from packmul.weight import Weight
from packmul.weight.create import assemble
from packmul.weight.storage import publish


def install() -> None:
    when_imported("torch.nn.parallel.distributed", _wrap)
    if starts_with(torch.nn.DataParallel, "replicate", "self", "module"):
        wrap(torch.nn.DataParallel, "replicate", _replicating)


def _wrap(ddp: ModuleType) -> None:
    parameters = "module", "process_group", "broadcast_bucket_size", "src"
    if starts_with(ddp, "_sync_module_states", *parameters, "params_and_buffers_to_ignore"):
        wrap(ddp, "_sync_module_states", _syncing)


def _replicating(replicate: Function, wrapper: Any, module: Module, *more: Any, **rest: Any) -> Any:
    if has_packed_weights(module):
        raise NotImplementedError(
            "DataParallel, which Trainer uses if it sees several GPUs, cannot copy packed weights; "
            "launch with torchrun, or choose one GPU with CUDA_VISIBLE_DEVICES"
        )
    return replicate(wrapper, module, *more, **rest)


def _syncing(
    sync: Function,
    module: Module,
    process_group: Any,
    broadcast_bucket_size: int,
    src: int,
    params_and_buffers_to_ignore: Collection[str],
    *more: Any,
    **rest: Any,
) -> Any:
    ignored = {*params_and_buffers_to_ignore}
    found = module.named_parameters()
    weights = {name: w for name, w in found if isinstance(w, Weight) and name not in ignored}
    if weights:
        broadcast([*weights.values()], process_group, src)
    return sync(
        module, process_group, broadcast_bucket_size, src, ignored | {*weights}, *more, **rest
    )


def broadcast(weights: Sequence[Weight], group: Any, source: int = 0) -> None:
    """Gives the group's ranks the values that one of them has. Each keeps its device's layout."""
    outlines: list[Any] = [_outline(w) for w in weights]
    dist.broadcast_object_list(outlines, group=group, device=weights[0].device, group_src=source)
    for w, outline in zip(weights, outlines, strict=True):
        context, shape, parts = outline
        if shape != w.shape:
            raise ValueError(f"this rank has {w!r}, where rank {source}'s is {list(shape)}")
        # Other values can have another layout, and even another size.
        inner = w._inner()
        if not (fits := outline == _outline(w)):
            inner = {n: torch.empty(s, dtype=t, device=w.device) for n, (s, t) in parts.items()}
        for part in inner.values():
            dist.broadcast(part, group=group, group_src=source)
        if fits:
            publish(w._packed, w._layout)
        else:
            theirs = Weight.__tensor_unflatten__(inner, context, shape, None)
            w.data = assemble(theirs._source(), w.dtype, w.device)


def _outline(w: Weight) -> tuple[Any, ...]:
    parts = {name: (part.shape, part.dtype) for name, part in w._inner().items()}
    return w.__tensor_flatten__()[1], w.shape, parts
