"""Chooses each group's scale and zero point for the least squared error."""

import torch
from torch import Tensor

from packmul.formats.grids import grid_for
from packmul.formats.numbers import FloatFormat, IntegerFormat
from packmul.formats.scheme import Scheme

# How many steps a group's extremes reach past the last code. Zero is the textbook scale; more
# clips the extremes for a finer step. Long rows of int4 want up to 8, short groups about 0.
_OVERSHOOTS = (0.0, -1.0, -0.5, 0.5, 1.0, -1.5, 1.5, -2.0, 2.0, 3.0, 4.0, 6.0, 8.0)
# The same unit, around the best scale so far.
_NUDGES = (-0.25, 0.25, -0.125, 0.125)
# For uneven values, multiples of the scale that sends the peak to the largest. Floats are sparsest
# at the top, so a larger scale can serve them better: 1.5 sends fp4's peak to 4 and not to 6.
_FLOAT_RATIOS = (1.0, 0.6, 0.75, 0.85, 0.92, 1.08, 1.17, 1.27, 1.38, 1.5)
_TABLE_RATIOS = (1.0, -1.0, 0.85, -0.85, 0.7, -0.7, 0.55, 1.2, -1.2)
_SMALL_TABLE_RATIOS = (-0.55, 0.4, -0.4, 0.3, -0.3)  # with few values, long rows clip much more
# An 8-bit scale moves further than any overshoot: e4m3 by up to an eighth, and e8m0 by doubling.
_COARSE_RATIOS = {torch.float8_e4m3fn: (1.0625, 1.125), torch.float8_e8m0fnu: (1, 2, 0.5, 0.25)}


def best_grids(
    scheme: Scheme, groups: Tensor, ceiling: float, weights: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Finds a float32 scale and zero point for each row of `groups` that the scheme can store.

    An offset is given as the zero point that it amounts to. No level passes `ceiling`, and a
    group of zeros gets the scale 0. `weights` multiply the errors before they are squared. They
    are at most 1, and their rows repeat down those of `groups`.
    """
    search, format = _Search(scheme, groups, ceiling, weights), scheme.format
    if scheme.scale_dtype != torch.float8_e8m0fnu:
        if not isinstance(format, IntegerFormat):
            _sweep_uneven(search)
        elif scheme.has_zeros:
            _sweep_with_zeros(search)
        else:
            _sweep_symmetric(search)
    if scheme.scale_dtype in _COARSE_RATIOS:
        _sweep_coarse(search)
    if scheme.scale_dtype != torch.float8_e8m0fnu:
        _refine(search)
    # An empty group's stand-in scale would only widen the range that its row's scales span.
    return search.scales.masked_fill(search.peak == 0, 0), search.zeros


class _Search:
    """The best grid found so far for each row of `groups`. Grids are `[group, 1]` tensors."""

    def __init__(
        self, scheme: Scheme, groups: Tensor, ceiling: float, weights: Tensor | None
    ) -> None:
        self.scheme, self._groups, self._ceiling, self._weights = scheme, groups, ceiling, weights
        self.low = groups.amin(1, keepdim=True).clamp(max=0)
        self.high = groups.amax(1, keepdim=True).clamp(min=0)
        self.peak = torch.maximum(self.high, -self.low)
        # Halved first, as the whole span may not fit float32.
        self.radius = self.high / 2 - self.low / 2
        self.scales = torch.ones_like(self.peak)
        middle = scheme.format.default_zero if isinstance(scheme.format, IntegerFormat) else 0
        self.zeros = torch.full_like(self.peak, middle)
        self._grid = grid_for(scheme, groups.device)
        self._errors = torch.full_like(self.peak, torch.inf)
        self._steps, self._levels = torch.empty_like(groups), torch.empty_like(groups)

    def offer(self, scales: Tensor, zeros: Tensor) -> None:
        """Keeps this grid, as it would be stored, for the groups that it serves better."""
        scales = self._stored_scales(scales, zeros)
        zeros = self._stored_zeros(scales, zeros)
        self._round(scales, zeros)
        # Measured in steps and then relative to the peak, so that no square leaves float32.
        misses = self._weigh(self._steps.sub_(self._levels))
        if not isinstance(self.scheme.format, IntegerFormat):
            misses /= self.scheme.format.largest
        errors = torch.linalg.vector_norm(misses, dim=1, keepdim=True)
        errors *= scales.abs() / self.peak
        better = errors < self._errors
        self._errors = errors.where(better, self._errors)
        self.scales = scales.where(better, self.scales)
        if self.scheme.has_zeros:
            self.zeros = zeros.where(better, self.zeros)

    def offer_centred(self, scales: Tensor) -> None:
        """Offers these scales with the zero points that clip both ends alike."""
        top = self.scheme.format.max_code
        zeros = (top / 2 - (self.high / 2 + self.low / 2) / scales).nan_to_num_()
        if self.scheme.zero_kind == "integer":
            zeros.round_()
        self.offer(scales, zeros.clamp_(0, top))

    def offer_least_squares(self) -> None:
        """Offers the grids that best fit the present codes."""
        self._round(self.scales, self.zeros)
        steps, levels = self._steps, self._levels
        if self.scheme.zero_kind == "integer":
            fit = self._weigh(steps).mul_(self._weigh(levels)).sum(1, keepdim=True)
            self.offer(self.scales * (fit / levels.square_().sum(1, keepdim=True)), self.zeros)
            return
        step, level = self._mean(steps), self._mean(levels)
        slope = self._weigh(steps).mul_(self._weigh(levels.sub_(level))).sum(1, keepdim=True)
        slope /= levels.square_().sum(1, keepdim=True)
        self.offer(self.scales * slope, self.zeros + level - step / slope)

    def _weigh(self, values: Tensor) -> Tensor:
        if self._weights is not None:
            values.view(-1, *self._weights.shape).mul_(self._weights)
        return values

    def _mean(self, values: Tensor) -> Tensor:
        if self._weights is None:
            return values.mean(1, keepdim=True)
        shares = self._weights.square()
        sums = (values.view(-1, *shares.shape) * shares).sum(2)
        return (sums / shares.sum(1)).view(-1, 1)

    def _round(self, scales: Tensor, zeros: Tensor) -> None:
        torch.div(self._groups, scales, out=self._steps)
        self._grid.round(self._steps, zeros, self._levels)

    def _stored_scales(self, scales: Tensor, zeros: Tensor) -> Tensor:
        """Rounds to the scales' dtype: never to zero, nor so high that a level overflows."""
        scheme, info = self.scheme, torch.finfo(self.scheme.scale_dtype)
        size, top = scales.abs(), scheme.format.max_code
        if scheme.has_zeros:
            size.clamp_max_(self._ceiling / torch.maximum(zeros, top - zeros))
        else:
            size.clamp_(max=min(self._ceiling / scheme.format.largest, info.max))
        if scheme.zero_kind == "offset":  # the product comes before the offset
            size.clamp_(max=torch.finfo(torch.float32).max / (top + 1))
        if scheme.scale_dtype == torch.float8_e8m0fnu:
            return size.double().log2_().floor_().clamp_(-127, 127).exp2_().float()
        size = size.clamp_(info.smallest_normal * info.eps, info.max).to(scheme.scale_dtype).float()
        return size.copysign_(scales)

    def _stored_zeros(self, scales: Tensor, zeros: Tensor) -> Tensor:
        dtype = self.scheme.scale_dtype
        if self.scheme.zero_kind == "offset":
            return (zeros * scales).to(dtype).float() / scales
        return zeros.to(dtype).float() if self.scheme.zero_kind == "float" else zeros


def _sweep_symmetric(search: _Search) -> None:
    # Levels run from -8 to 7, so the scale's sign is chosen to send the peak to the longer side.
    side = search.scheme.format.largest
    extreme = torch.where(search.high > -search.low, -search.peak, search.peak)
    for overshoot in _OVERSHOOTS:
        if side + overshoot > 0:
            search.offer(extreme / (side + overshoot), search.zeros)
    # Where both sides reach about as far, the other sign sometimes wins.
    for overshoot in (-1.0, -0.5, 0.0) if side > 1 else (0.0, 0.5, 1.0):
        search.offer(-extreme / (side + overshoot), search.zeros)


def _sweep_with_zeros(search: _Search) -> None:
    top = search.scheme.format.max_code
    for overshoot in _OVERSHOOTS:
        if top + overshoot > 0:
            search.offer_centred(search.radius / (top / 2 + overshoot / 2))
    # Centring clips both ends alike; with an outlier at one end, a neighbouring zero is better.
    unit = 1 if search.scheme.zero_kind == "integer" else 0.25
    for shift in (-unit, unit):
        search.offer(search.scales, (search.zeros + shift).clamp_(0, top))


def _sweep_uneven(search: _Search) -> None:
    format = search.scheme.format
    table_ratios = _TABLE_RATIOS + (_SMALL_TABLE_RATIOS if format.bits < 4 else ())
    for ratio in _FLOAT_RATIOS if isinstance(format, FloatFormat) else table_ratios:
        search.offer(search.peak / format.largest * ratio, search.zeros)


def _sweep_coarse(search: _Search) -> None:
    scheme = search.scheme
    if scheme.has_zeros:
        snug = search.radius / (scheme.format.max_code / 2)
    else:
        snug = search.peak / scheme.format.largest
    if scheme.scale_dtype == torch.float8_e8m0fnu:
        snug = snug.double().log2_().ceil_().clamp_(-127, 127).exp2_().float()
    for ratio in _COARSE_RATIOS[scheme.scale_dtype]:
        if scheme.has_zeros:
            search.offer_centred(snug * ratio)
        else:
            search.offer(snug * ratio, search.zeros)


def _refine(search: _Search) -> None:
    format = search.scheme.format
    for nudge in _NUDGES if isinstance(format, IntegerFormat) else ():
        search.offer(search.scales * (1 + nudge / format.largest), search.zeros)
    for _ in range(2 if search.scheme.zero_kind == "integer" else 4):
        search.offer_least_squares()
