"""Rounds activations to 8 bits on a GPU, in a kernel that the matmul overlaps."""

import torch
from torch import Tensor

from packmul.formats import Activations
from packmul.kernels.quantize.rows import (
    QUANTIZING,
    VECTOR_VALUES,
    quantize_program,
    quantize_shape,
)
from packmul.ops import calls
from packmul.ops.strides import padded
from packmul.runtime import Gpu


def quantize_rows(
    gpu: Gpu,
    x: Tensor,
    m: int,
    k: int,
    pitch: int,
    activations: Activations,
    static_scale: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """As in formats/activations.py, for aligned rows. The codes are padded to be aligned too."""
    key = gpu, activations, x.dtype, m, k
    if (launch := calls.find(key)) is None:
        program, shape = quantize_program(x.dtype, activations), quantize_shape(gpu.hardware, m, k)
        launch = calls.keep(key, calls.helper(gpu, program, shape))

    columns, device = padded(k, 1), x.device
    codes = torch.empty(m, columns, dtype=activations.dtype, device=device)
    # The matmul fetches the scales of many tokens for one group at a time.
    shape_of_scales = m, activations.groups(k)
    scales = torch.empty_strided(shape_of_scales, (1, m), dtype=torch.float32, device=device)
    static = 0 if static_scale is None else static_scale.data_ptr()
    addresses = x.data_ptr(), codes.data_ptr(), scales.data_ptr(), static
    vectors = -(-k // VECTOR_VALUES), columns // VECTOR_VALUES
    launch(QUANTIZING.pack(*addresses, pitch, columns, *vectors))
    return codes, scales
