"""Rounds a matrix a column at a time, so that each column makes up for the errors of the others.

The first sweep is GPTQ (Frantar et al., 2023), from the most important column to the least, and
with the groups left in place. A second rounds each column again, now that all errors are known.
"""

import torch
from torch import Tensor

from packmul.formats.grids import Grid
from packmul.formats.moments import Moments

_BLOCK = 64  # columns, which take the errors of all the others in one matmul


def round_with_feedback(
    grid: Grid, values: Tensor, scales: Tensor, zeros: Tensor, group_size: int, moments: Moments
) -> Tensor:
    """Returns the codes of `[rows, K]` values, whose scales and zeros are `[rows, groups]`."""
    # Everything is transposed, so that a column is contiguous.
    columns, groups = values.T[moments.order].contiguous(), moments.order // group_size
    scales, zeros = scales.T.contiguous(), zeros.T.contiguous()
    errors, codes = torch.zeros_like(columns), torch.empty_like(columns, dtype=torch.uint8)
    for couplings in (moments.factor.T, moments.hessian):
        for start in reversed(range(0, len(columns), _BLOCK)):
            block = slice(start, start + _BLOCK)
            # Row j has the share of each other column's error that column j should take on.
            shares = couplings[block] / couplings.diagonal()[block, None]
            within = shares[:, block].contiguous().clone().fill_diagonal_(0)
            shares[:, block] = 0
            wanted = torch.addmm(columns[block], shares, errors)
            grids = scales[groups[block]], zeros[groups[block]]
            levels = _round_block(grid, columns[block], wanted, within, *grids, errors[block])
            codes[block] = grid.codes(levels, grids[1])
    return codes[moments.order.argsort()].T.contiguous()


def _round_block(
    grid: Grid,
    columns: Tensor,
    wanted: Tensor,
    shares: Tensor,
    scales: Tensor,
    zeros: Tensor,
    errors: Tensor,
) -> Tensor:
    """Returns the levels, and updates `errors`. On a GPU its time is that of the launches."""
    levels, by_row = torch.empty_like(wanted), errors.T
    divisors = scales.masked_fill(scales == 0, torch.inf)
    each = zip(columns, wanted, shares, scales, divisors, zeros, levels, errors, strict=True)
    for column, steps, share, scale, divisor, zero, level, error in reversed([*each]):
        grid.round(steps.addmv_(by_row, share).div_(divisor), zero, level)
        torch.addcmul(column, level, scale, value=-1, out=error)
    return levels
