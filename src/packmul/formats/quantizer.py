"""Chooses scales, zero points and codes for the least squared error in each group."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from packmul.formats.numbers import IntegerFormat
from packmul.formats.scheme import Quantized, Scheme

# How many steps a group's extremes reach past the last code. Zero is the textbook scale; more
# clips the extremes for a finer step. Long rows of int4 want up to 8, short groups about 0.
_OVERSHOOTS = (0.0, -1.0, -0.5, 0.5, 1.0, -1.5, 1.5, -2.0, 2.0, 3.0, 4.0, 6.0, 8.0)
# The same unit, around the best scale so far.
_NUDGES = (-0.25, 0.25, -0.125, 0.125)


def quantize_rows(scheme: Scheme, dense: Tensor) -> Quantized:
    """Quantizes finite rows. Needs three float32 copies of them, so pass a block at a time."""
    count, k = dense.shape
    size = scheme.group_size or k
    # Zero is on every grid, so padding a short group adds no error.
    # Contiguous, as strides would change the order of the sums below, and so the choices.
    groups = pad(dense.float(), (0, -k % size)).contiguous().view(-1, size)
    search = _Search(scheme, groups)
    if scheme.has_zeros:
        _sweep_with_zeros(search)
    else:
        _sweep_symmetric(search)
    for nudge in _NUDGES:
        search.offer(search.scales * (1 + nudge / search.format.default_zero), search.zeros)
    for _ in range(2):
        search.offer(search.least_squares_scales(), search.zeros)

    codes = search.best_levels().add_(search.zeros).to(torch.uint8)
    # An empty group's stand-in scale would only widen the range that its row's scales span.
    scales = search.scales.masked_fill(search.peak == 0, 0).to(scheme.scale_dtype)
    zeros = search.zeros.to(torch.uint8).view(count, -1) if scheme.has_zeros else None
    return Quantized(codes.view(count, -1)[:, :k], scales.view(count, -1), zeros)


class _Search:
    """The best grid found so far for each row of `groups`. Grids are `[group, 1]` tensors."""

    def __init__(self, scheme: Scheme, groups: Tensor) -> None:
        assert isinstance(scheme.format, IntegerFormat)
        self.scheme, self.format, self.groups = scheme, scheme.format, groups
        self.low = groups.amin(1, keepdim=True).clamp(max=0)
        self.high = groups.amax(1, keepdim=True).clamp(min=0)
        self.peak = torch.maximum(self.high, -self.low)
        self.scales = torch.ones_like(self.peak)
        self.zeros = torch.full_like(self.peak, self.format.default_zero)
        self._errors = torch.full_like(self.peak, torch.inf)
        self._steps, self._levels = torch.empty_like(groups), torch.empty_like(groups)

    def offer(self, scales: Tensor, zeros: Tensor) -> None:
        """Keeps this grid for the groups that it serves better, with its scale as it is stored."""
        scales = self._stored(scales, zeros)
        self._round(scales, zeros)
        # Measured in steps and then relative to the peak, so that no square leaves float32.
        errors = torch.linalg.vector_norm(self._steps.sub_(self._levels), dim=1, keepdim=True)
        errors *= scales.abs() / self.peak
        better = errors < self._errors
        self._errors = errors.where(better, self._errors)
        self.scales = scales.where(better, self.scales)
        if self.scheme.has_zeros:
            self.zeros = zeros.where(better, self.zeros)

    def best_levels(self) -> Tensor:
        """`code - zero` on the best grids, in a buffer that the next call overwrites."""
        self._round(self.scales, self.zeros)
        return self._levels

    def least_squares_scales(self) -> Tensor:
        """The scales that best fit the present codes."""
        levels = self.best_levels()
        fit = self._steps.mul_(levels).sum(1, keepdim=True)
        return self.scales * (fit / levels.square_().sum(1, keepdim=True).clamp(min=1))

    def _round(self, scales: Tensor, zeros: Tensor) -> None:
        format = self.format
        torch.div(self.groups, scales, out=self._steps)
        torch.round(self._steps, out=self._levels)
        if self.scheme.has_zeros:
            self._levels.clamp_min_(-zeros).clamp_max_(format.max_code - zeros)
        else:
            self._levels.clamp_(-format.default_zero, format.max_code - format.default_zero)

    def _stored(self, scales: Tensor, zeros: Tensor) -> Tensor:
        """Rounds to the scales' dtype: never to zero, nor so high that a level overflows it."""
        format, info = self.format, torch.finfo(self.scheme.scale_dtype)
        size = scales.abs().clamp_(min=info.smallest_normal * info.eps)
        if self.scheme.has_zeros:
            reach = torch.maximum(zeros, format.max_code - zeros)
            size.clamp_max_(info.max * (1 - 2 * info.eps) / reach)
        else:
            size.clamp_(max=info.max / format.default_zero)
        return size.to(self.scheme.scale_dtype).float().copysign_(scales)


def _sweep_symmetric(search: _Search) -> None:
    # Levels run from -8 to 7, so the scale's sign is chosen to send the peak to the longer side.
    side = search.format.default_zero
    extreme = torch.where(search.high > -search.low, -search.peak, search.peak)
    for overshoot in _OVERSHOOTS:
        search.offer(extreme / (side + overshoot), search.zeros)
    # Where both sides reach about as far, the other sign sometimes wins.
    for overshoot in (-1.0, -0.5, 0.0):
        search.offer(-extreme / (side + overshoot), search.zeros)


def _sweep_with_zeros(search: _Search) -> None:
    top = search.scheme.format.max_code
    # Halved first, as the whole span may not fit float32.
    middle, radius = search.high / 2 + search.low / 2, search.high / 2 - search.low / 2
    for overshoot in _OVERSHOOTS:
        scales = radius / (top / 2 + overshoot / 2)
        search.offer(scales, (top / 2 - middle / scales).nan_to_num_().round_().clamp_(0, top))
    # Centring clips both ends alike; with an outlier at one end, a neighbouring zero is better.
    for shift in (-1, 1):
        search.offer(search.scales, (search.zeros + shift).clamp_(0, top))
