"""The MXFP4 experts of gpt-oss.

NAME_blocks  uint8 [E, N, K / 32, 16]
NAME_scales  E8M0  [E, N, K / 32]
"""

import torch

from packmul.checkpoints.contents import Contents, PackedExperts
from packmul.checkpoints.readers.common import E8M0_DTYPES, Grid, float_weight
from packmul.checkpoints.settings import Settings
from packmul.checkpoints.tensors import Tensors
from packmul.formats import FORMATS


def read(settings: Settings, tensors: Tensors, contents: Contents) -> None:
    for name in tensors.modules_with("_blocks"):
        blocks = tensors.take(f"{name}_blocks", torch.uint8, dims=4)
        count, n, groups, _ = blocks.shape
        blocks.check_shape([count, n, groups, 16], cause="MXFP4")
        scales = tensors.take(f"{name}_scales", *E8M0_DTYPES)
        scales.check_shape([count, n, groups], cause=blocks.name)
        grid = Grid(n, 32 * groups, 1, 32)
        experts = [
            float_weight(FORMATS["mxfp4"], blocks.expert(e), grid, scales.expert(e))
            for e in range(count)
        ]
        contents.items[name] = PackedExperts(blocks, experts)
