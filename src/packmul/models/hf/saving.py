"""`save`: a model as a checkpoint that `load`, and if possible other engines, can open."""

import os
import sys
from pathlib import Path
from typing import Any

import torch
from torch.nn import Module

from packmul.checkpoints.companions import outdated
from packmul.checkpoints.staging import check_target, staged
from packmul.checkpoints.tensors import Entry
from packmul.checkpoints.writing import Listing, Piece, Written, write_checkpoint
from packmul.models.conversion.experts import routers_of
from packmul.models.hf.state import modules_of, state_of, unwrapped
from packmul.nn.base import check_gathered
from packmul.nn.embedding import PackedEmbedding
from packmul.nn.parallel import check_whole
from packmul.weight import Weight
from packmul.weight.checks import check_flag, check_model


def save(
    model: Module,
    folder: str | os.PathLike[str],
    *,
    tokenizer: Any = None,
    overwrite: bool = False,
) -> None:
    """Saves a model without loss: as compressed-tensors if that holds every weight exactly, and
    otherwise in packmul's own format. If this is interrupted, the folder holds what it held before,
    or the whole new checkpoint.

    Args:
        model: A transformers model, for `load`; or any module, for `load_weights`. It may be
            wrapped by `torch.compile`, `DataParallel` or `DistributedDataParallel`.
        folder: Where to save it. It is made if need be.
        tokenizer: A tokenizer or a processor of transformers, to save beside the model.
        overwrite: Replaces the checkpoint in a folder that is not empty. Other files stay.
    """
    check_model(model)
    if tokenizer is not None and not callable(getattr(tokenizer, "save_pretrained", None)):
        raise TypeError(
            f"tokenizer is a {type(tokenizer).__name__}; it must be a tokenizer or a processor of "
            "transformers, or None"
        )
    check_flag("overwrite", overwrite)
    target = check_target(folder, overwrite, "overwrite=True")
    with staged(target, outdated(target, tokenizer=tokenizer is not None, settings=False)) as stage:
        if tokenizer is not None:
            tokenizer.save_pretrained(stage)
        write_model(model, stage, target)


def write_model(
    model: Module, stage: Path, target: Path, carried: dict[str, list[Entry]] | None = None
) -> Written:
    """Writes into the `stage` of a save to `target`. `carried` is as in a `Listing`."""
    model = unwrapped(model)
    if getattr(model, "peft_config", None):
        raise ValueError("model has PEFT adapters; save them with PEFT, and the model without them")
    _check_quantizer(model)
    check_whole(model, "saved")
    check_gathered(model, "saved")
    tensors, modules = state_of(model), dict(modules_of(model))
    # Other engines' routers are linear layers, though transformers' are not.
    routers = {unwrapped(router) for module in modules.values() for router in routers_of(module)}
    dense_layers = {
        name
        for name, module in modules.items()
        if (isinstance(module, torch.nn.Linear) or module in routers)
        and not isinstance(tensors.get(f"{name}.weight"), Weight | Piece | None)
    }
    listing = Listing(tensors, dense_layers)
    transformers = sys.modules.get("transformers")
    if transformers is not None and isinstance(model, transformers.PreTrainedModel):
        from packmul.models.hf.publishing import as_published

        listing = as_published(model, listing)
        if model.can_generate():
            model.generation_config.to_json_file(stage / "generation_config.json")
    listing.has_packed_embedding = any(isinstance(m, PackedEmbedding) for m in modules.values())
    listing.carried = carried or {}
    # Without an index, vLLM reads every safetensors file in a folder.
    others = {path.name for folder in (stage, target) for path in folder.glob("*.safetensors")}
    others -= {str(name) for name in outdated(target, tokenizer=False, settings=False)}
    return write_checkpoint(stage, listing, needs_index=bool(others))


def _check_quantizer(model: Any) -> None:
    """Another library's codes would be saved without the settings that say what they mean."""
    quantizer = getattr(model, "hf_quantizer", None)
    settings = getattr(getattr(model, "config", None), "quantization_config", None)
    if not (quantizer is None or settings is None or hasattr(quantizer, "load_with_packmul")):
        raise ValueError(
            f"model has the layers of transformers' {type(quantizer).__name__}, and not packmul's; "
            "save it with save_pretrained, or open its checkpoint with packmul.load"
        )
