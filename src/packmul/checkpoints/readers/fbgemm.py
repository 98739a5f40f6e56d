"""Meta's `fbgemm_fp8`, with a scale for each row of a weight and for each token.

weight        e4m3 [N, K]
weight_scale  [N, 1]
"""

import torch

from packmul.checkpoints.contents import Contents
from packmul.checkpoints.readers import common
from packmul.checkpoints.settings import Settings
from packmul.checkpoints.tensors import Tensors
from packmul.formats import FORMATS, Activations

_USUAL_BOUND = 1200.0  # transformers' default


def read(settings: Settings, tensors: Tensors, contents: Contents) -> None:
    contents.note_unclipped(settings.get("activation_scale_ub") or _USUAL_BOUND)
    tensors.drop(".input_scale_ub")
    for module in tensors.modules_with(".weight_scale"):
        codes = tensors.take(f"{module}.weight", torch.float8_e4m3fn, dims=2)
        scales = tensors.take_float(f"{module}.weight_scale")
        grid = common.Grid(codes.shape[0], codes.shape[1], 1, None)
        packed = common.float_weight(FORMATS["fp8"], codes, grid, scales)
        common.add_weight(module, packed, Activations.named("fp8", "token"), tensors, contents)
