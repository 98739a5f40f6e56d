"""FP8 as DeepSeek and Qwen publish it: `weight`, times a `weight_scale_inv` for each block."""

from packmul.checkpoints.contents import Contents
from packmul.checkpoints.readers import common
from packmul.checkpoints.readers.common import Grid
from packmul.checkpoints.settings import Settings
from packmul.checkpoints.tensors import Tensors
from packmul.formats import FLOAT_DTYPES


def read(settings: Settings, tensors: Tensors, contents: Contents) -> None:
    settings.choice("expert_dtype", among=["fp8"], default="fp8")
    contents.note_activations()
    common.drop_runtime_scales(tensors, contents)
    # Edge blocks may be partial, so their size cannot be told from the shapes.
    block = settings.block("weight_block_size") if settings.get("weight_block_size") else None
    for suffix in (".weight_scale_inv", ".weight_scale"):
        for module in tensors.modules_with(suffix):
            codes = tensors.take(f"{module}.weight", *common.FP8_FORMATS, dims=2)
            scales = tensors.take(module + suffix, *FLOAT_DTYPES, *common.E8M0_DTYPES)
            n, k = codes.shape
            grid = Grid(n, k, *block) if block else Grid(n, k, None, None)
            format = common.FP8_FORMATS[codes.dtype]
            contents.items[codes.name] = common.float_weight(format, codes, grid, scales)
