"""Rounds numbers to a format's values. All is in *steps*: numbers divided by their scale."""

from abc import ABC, abstractmethod
from itertools import pairwise

import torch
from torch import Tensor

from packmul.formats.numbers import FloatFormat, Format, IntegerFormat
from packmul.formats.scheme import Scheme

_FLOAT32_EXPONENT = 0x7F800000
_CELLS = 1024  # so that their tables stay in L1


class Grid(ABC):
    @abstractmethod
    def round(self, steps: Tensor, zeros: Tensor, out: Tensor) -> Tensor:
        """Writes the nearest level of each step to `out`. `zeros` has one zero point a row."""

    @abstractmethod
    def codes(self, levels: Tensor, zeros: Tensor) -> Tensor:
        """Returns the codes of these levels, which it may overwrite."""


def grid_for(scheme: Scheme, device: torch.device) -> Grid:
    if isinstance(scheme.format, IntegerFormat):
        return _Integers(scheme.format, scheme.has_zeros, scheme.zero_kind == "integer")
    if isinstance(scheme.format, FloatFormat):
        return _Floats(scheme.format, device)
    if device.type == "cpu" and _is_spaced(scheme.format):
        return _SpacedTable(scheme.format, device)
    return _Table(scheme.format, device)


class _Integers(Grid):
    def __init__(self, format: IntegerFormat, has_zeros: bool, whole_zeros: bool) -> None:
        self._format, self._has_zeros, self._whole_zeros = format, has_zeros, whole_zeros

    def round(self, steps: Tensor, zeros: Tensor, out: Tensor) -> Tensor:
        top, middle = self._format.max_code, self._format.default_zero
        if not self._whole_zeros:
            return torch.add(steps, zeros, out=out).round_().clamp_(0, top).sub_(zeros)
        torch.round(steps, out=out)
        if self._has_zeros:
            return out.clamp_min_(-zeros).clamp_max_(top - zeros)
        return out.clamp_(-middle, top - middle)

    def codes(self, levels: Tensor, zeros: Tensor) -> Tensor:
        return levels.add_(zeros).round_().clamp_(0, self._format.max_code).to(torch.uint8)


class _Floats(Grid):
    def __init__(self, format: FloatFormat, device: torch.device) -> None:
        self._format = format
        finite = (1 << format.bits - 1) - format.reserved
        self._sizes = format.table_on(device, torch.float32)[:finite]

    def round(self, steps: Tensor, zeros: Tensor, out: Tensor) -> Tensor:
        format = self._format
        torch.clamp(steps, -format.largest, format.largest, out=out)
        spacing = (out.view(torch.int32) & _FLOAT32_EXPONENT).view(torch.float32)
        spacing.clamp_(min=2.0 ** (1 - format.exponent_bias)).mul_(2.0**-format.mantissa_bits)
        return out.div_(spacing).round_().mul_(spacing)

    def codes(self, levels: Tensor, zeros: Tensor) -> Tensor:
        signs = (levels < 0).to(torch.uint8) << self._format.bits - 1
        return torch.bucketize(levels.abs_(), self._sizes, out_int32=True).to(torch.uint8) | signs


class _Table(Grid):
    def __init__(self, format: Format, device: torch.device) -> None:
        self._values, codes = format.table_on(device, torch.float32).sort(stable=True)
        self._codes = codes.to(torch.uint8)
        self._midpoints = self._values[:-1] / 2 + self._values[1:] / 2

    def round(self, steps: Tensor, zeros: Tensor, out: Tensor) -> Tensor:
        ranks = torch.bucketize(steps.flatten(), self._midpoints, out_int32=True)
        torch.index_select(self._values, 0, ranks, out=out.view(-1))
        return out

    def codes(self, levels: Tensor, zeros: Tensor) -> Tensor:
        ranks = torch.bucketize(levels.flatten(), self._values, out_int32=True)
        return self._codes.index_select(0, ranks).view(levels.shape)


class _SpacedTable(_Table):
    """Gives the same levels without a binary search, whose branches a CPU cannot predict.

    The table's range is cut into equal cells, none of which holds two midpoints. A step's cell and
    its side of that cell's midpoint then tell its level.
    """

    def __init__(self, format: Format, device: torch.device) -> None:
        super().__init__(format, device)
        self._largest = format.largest
        every = torch.arange(_CELLS + 1, dtype=torch.int32, device=device)
        below = torch.bucketize(every, self._cells(self._midpoints))
        above = (below + 1).clamp_(max=len(self._midpoints))
        self._next_midpoints = self._midpoints[above - 1]
        ranks = torch.stack([below, above], 1).flatten()
        self._levels, self._side_codes = self._values[ranks], self._codes[ranks]

    def round(self, steps: Tensor, zeros: Tensor, out: Tensor) -> Tensor:
        torch.index_select(self._levels, 0, self._sides(steps.flatten()), out=out.view(-1))
        return out

    def codes(self, levels: Tensor, zeros: Tensor) -> Tensor:
        return self._side_codes.index_select(0, self._sides(levels.flatten())).view(levels.shape)

    def _sides(self, steps: Tensor) -> Tensor:
        """Returns twice each step's cell, plus one if it is above the next midpoint."""
        cells, midpoints = self._cells(steps), self._next_midpoints
        is_above = midpoints.index_select(0, cells).lt_(steps).int()
        return is_above.add_(cells, alpha=2)

    def _cells(self, steps: Tensor) -> Tensor:
        places = steps.mul(_CELLS / 2 / self._largest).add_(_CELLS / 2)
        return places.nan_to_num_(_CELLS).clamp_(0, _CELLS).int()


def _is_spaced(format: Format) -> bool:
    """Tells whether the values are two cells apart, and so near 1 that no factor overflows."""
    gap = min(high - low for low, high in pairwise(sorted(format.values)))
    return gap >= 4 * format.largest / _CELLS and 2.0**-64 < format.largest < 2.0**64
