"""FP8 as DeepSeek and Qwen publish it: `weight`, times a `weight_scale_inv` for each block."""

import torch

from packmul.checkpoints.contents import Contents
from packmul.checkpoints.readers import common
from packmul.checkpoints.readers.common import Grid
from packmul.checkpoints.settings import Settings
from packmul.checkpoints.tensors import Tensors
from packmul.formats import ACTIVATION_GROUP, FLOAT_DTYPES, Activations


def read(settings: Settings, tensors: Tensors, contents: Contents) -> None:
    settings.choice("expert_dtype", among=["fp8"], default="fp8")
    # Edge blocks may be partial, so their size cannot be told from the shapes.
    block = settings.block("weight_block_size") if settings.get("weight_block_size") else None
    kind = _activations(settings, block, contents)
    for suffix in (".weight_scale_inv", ".weight_scale"):
        for module in tensors.modules_with(suffix):
            codes = tensors.take(f"{module}.weight", *common.FP8_FORMATS, dims=2)
            scales = tensors.take(module + suffix, *FLOAT_DTYPES, *common.E8M0_DTYPES)
            n, k = codes.shape
            grid = Grid(n, k, *block) if block else Grid(n, k, None, None)
            format = common.FP8_FORMATS[codes.dtype]
            packed = common.float_weight(format, codes, grid, scales)
            contents.items[codes.name] = common.with_activations(
                packed, kind, module, tensors, contents
            )
    common.drop_runtime_scales(tensors, contents)


def _activations(
    settings: Settings, block: tuple[int, int] | None, contents: Contents
) -> Activations | None:
    """Dynamic ones share a scale over the width of a block."""
    scheme = str(settings.get("activation_scheme") or "dynamic").lower()
    if scheme == "static":
        return Activations(torch.float8_e4m3fn, "static")
    if scheme == "dynamic" and (block is None or block[1] == ACTIVATION_GROUP):
        return Activations(torch.float8_e4m3fn, "token" if block is None else "group")
    contents.note_activations()
    return None
