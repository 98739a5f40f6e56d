"""The quantizer that `torch._scaled_mm` needs in front of it, as one Triton kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def _quantize(x, codes, scales, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    """A program holds a whole row, so it reads each element once."""
    gdc_wait()
    gdc_launch_dependents()
    row, column = tl.program_id(0), tl.arange(0, COLUMNS)
    values = tl.load(x + row * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values)), 1e-12) / 448  # the largest e4m3
    tl.store(scales + row, scale)
    tl.store(codes + row * WIDTH + column, (values * (1 / scale)).to(tl.float8e4nv), column < WIDTH)


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns e4m3 codes `[M, K]`, and float32 scales `[M, 1]`."""
    rows, width = x.shape
    codes = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(rows, 1, dtype=torch.float32)
    columns = triton.next_power_of_2(width)
    # A few rows are soonest done by many threads. Many rows need several programs on an SM.
    each = 8 if rows <= 128 else 32
    warps = min(32, triton.cdiv(columns, 32 * each))
    _quantize[(rows,)](x, codes, scales, width, columns, num_warps=warps, launch_pdl=True)
    return codes, scales
