"""Block-scaled matrices whose products are exact in float32, decoded without ptxsim's help."""

from typing import NamedTuple

import torch
from triton.tools.mxfp import MXFP4Tensor

_FP8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


class Scaled(NamedTuple):
    codes: torch.Tensor
    scales: torch.Tensor
    values: torch.Tensor  # float64


def scaled_matrix(rows: int, k: int, element: str, block: int, seed: int) -> Scaled:
    """Blocks of 32 have ue8m0 scales, and blocks of 16 have e4m3."""
    generator = torch.Generator().manual_seed(seed)
    nibbles = MXFP4Tensor(size=(rows, k))
    nibbles.data = torch.randint(16, (rows, k), generator=generator, dtype=torch.uint8)
    values = nibbles.to(torch.float32)
    codes = nibbles.to_packed_tensor(1) if element == "e2m1" else values.to(_FP8[element])
    steps = torch.randint(4, (rows, k // block), generator=generator)
    if block == 32:
        factors, scales = 2.0 ** (steps - 2), (steps + 125).to(torch.uint8)
    else:
        factors = (steps + 1) / 2
        scales = factors.to(torch.float8_e4m3fn)
    return Scaled(codes, scales, values.double() * factors.repeat_interleave(block, 1))


def in_blocks(scales: torch.Tensor) -> torch.Tensor:
    """As `tcgen05.cp` wants them: 128 rows by 4 scales in each 512 bytes."""
    tiles = scales.reshape(len(scales) // 128, 4, 32, -1, 4)
    return tiles.permute(0, 3, 2, 1, 4).reshape(len(tiles), -1, 2, 256)
