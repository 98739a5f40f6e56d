"""Weights that are stored dense beside their scales, and that their producer rounds as it runs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from packmul.checkpoints.contents import Matrix, Packed
from packmul.checkpoints.readers import common
from packmul.checkpoints.readers.common import Grid
from packmul.checkpoints.tensors import Entry
from packmul.formats import FORMATS, Format, IntegerFormat, Quantized, Scheme, decode
from packmul.formats.grids import grid_for
from packmul.layouts.base import row_ranges

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Rounding:
    """`round(dense / scale + zero)`, where the scale may first be divided by a global one."""

    format: Format
    dense: Entry
    grid: Grid
    scales: Entry
    points: Entry | None = None  # signed
    divisor: Entry | None = None
    g_idx: Entry | None = None
    is_pending: bool = True  # False if the dense values were computed from codes

    def packed(self) -> Packed:
        return Packed(self.dense, self._open)

    def changes_nothing(self) -> bool:
        """Says whether the dense values are their codes', as nearly as their dtype allows."""
        matrix, precision = self._open(), torch.finfo(self.dense.dtype)
        for span in row_ranges(matrix.n, matrix.k, _CPU):
            rows, dense = matrix.rows(span), self.dense.read(span).float()
            if matrix.g_idx is not None:
                order = matrix.g_idx.argsort(stable=True)
                rows, dense = rows._replace(codes=rows.codes[:, order]), dense[:, order]
            tiniest = precision.tiny * precision.eps
            if not decode(matrix.scheme, rows).allclose(dense, precision.eps, tiniest):
                return False
        return True

    def _open(self) -> Matrix:
        grid, format, stored = self.grid, self.format, self.scales.read()
        if stored.dtype == torch.uint8:
            stored = stored.view(torch.float8_e8m0fnu)
        scales = grid.spread(stored)
        divisor = None if self.divisor is None else self.divisor.read().view(1, 1)
        points = None if self.points is None else grid.spread(self.points.read())
        g_idx = None if self.g_idx is None else common.column_groups(self.g_idx, grid)
        in_order = torch.arange(grid.k, device=_CPU) // (grid.width or grid.k)
        groups = in_order if g_idx is None else g_idx

        def steps(span: slice) -> Tensor:
            dense, scale = self.dense.read(span), scales[span]
            if not dense.isfinite().all():
                raise ValueError("it holds a value that is not finite")
            # The producer divides in the stored dtypes, and their rounding decides some codes.
            dense = dense if self.is_pending else dense.float()
            scale = scale.to(dense.dtype) if scale.itemsize == 1 else scale
            values = dense / (scale if divisor is None else scale / divisor)[:, groups]
            if points is not None:
                values += points[span][:, groups].to(dense.dtype)
            return values.float().nan_to_num_(0.0)

        if isinstance(format, IntegerFormat):
            middle = format.default_zero

            def codes(span: slice) -> Tensor:
                return steps(span).clamp_(-middle, middle - 1).round_().add_(middle).byte()

            zeros = None if points is None else common.unsigned(points, format.bits)
            return common.integer_matrix(format.bits, grid, codes, scales, zeros, self.g_idx)
        kept = _narrowest(scales, format)
        if kept.dtype != format.usual_scale_dtype and divisor is None:
            format = FORMATS[f"fp{format.bits}"]
        scheme = Scheme(format, grid.width, kept.dtype, False)
        levels, unused = grid_for(scheme, _CPU), torch.empty(0, device=_CPU)

        def rows(span: slice) -> Quantized:
            values = steps(span)
            return Quantized(levels.codes(levels.round(values, unused, values), unused), kept[span])

        matrix = Matrix(scheme, grid.n, grid.k, rows)
        return matrix if divisor is None else matrix.with_outer(divisor, divides=True)


def _narrowest(scales: Tensor, format: Format) -> Tensor:
    """Scales of one byte are stored in the model's dtype until they are compressed."""
    if format.usual_scale_dtype is None:
        return scales
    narrow = scales.to(format.usual_scale_dtype)
    return narrow if narrow.float().equal(scales.float()) else scales
