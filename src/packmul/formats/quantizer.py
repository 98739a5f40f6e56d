"""Turns a dense matrix into codes and scales, a block of rows at a time."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from packmul.formats.decode import group_scales, group_zeros
from packmul.formats.feedback import round_with_feedback
from packmul.formats.grids import grid_for
from packmul.formats.moments import Moments
from packmul.formats.scheme import Quantized, Scheme, dtype_name
from packmul.formats.search import best_grids

_FLOAT32_MAX = torch.finfo(torch.float32).max
_FLOAT16_STEP = 2.0**-24
_CACHED_SIZE = 1 << 18  # numbers, of which the search keeps three copies in L2
_SAMPLE_SIZE = 1 << 19
_SAMPLE_STRIDE = 2_654_435_761  # a prime, so that the sample favours no row or column


class Quantizer:
    """Quantizes one finite matrix. `group_rows` rows share their scales, or all if it is None.

    Outer scales must be a divisor of e4m3 scales, which is the same for every row, or multiply
    int8 scales in groups. Matrices that are given the same `peak` get the same divisor. With the
    `moments` of its inputs, it aims at the least error in the matrix's outputs.
    """

    def __init__(
        self,
        scheme: Scheme,
        dense: Tensor,
        group_rows: int | None = 1,
        moments: Moments | None = None,
        peak: float = 0.0,
    ) -> None:
        self._scheme, self._group_rows, self._moments = scheme, group_rows, moments
        # int8 scales are searched as floats, and rounded once their outer scale is known.
        self._searched = scheme
        if scheme.scale_dtype == torch.int8:
            self._searched = replace(scheme, scale_dtype=torch.float32, outer=None)
        self._divisor, limits = 1.0, torch.finfo(dense.dtype)
        if scheme.scale_dtype != dense.dtype or scheme.format.largest < 1:
            self._fit_range(max(-float(dense.amin()), float(dense.amax()), peak))
        # The margin is for the rounding of a scale, unless a power of two divides the limit.
        exact = not scheme.has_zeros and _is_power_of_two(scheme.format.largest)
        coarsest = max(limits.eps, torch.finfo(self._searched.scale_dtype).eps)
        margin = 0 if exact and scheme.scale_dtype == dense.dtype else 2 * coarsest
        if scheme.scale_dtype == torch.float8_e8m0fnu:
            margin = 0
        self._ceiling = min(limits.max * self._divisor * (1 - margin), _FLOAT32_MAX)
        self._shared = self._whole_grid(dense) if group_rows is None else None

    def rows(self, dense: Tensor) -> Quantized:
        """Takes whole groups of rows, or the short last one. Needs a few float32 copies."""
        scheme, values = self._scheme, self._lifted(dense)
        if self._moments is not None:
            values = self._moments.corrected(values).clamp_(-self._ceiling, self._ceiling)
        if self._shared is None:
            scales, zeros = self._search_in_cache(values)
        else:
            scales, zeros = (part.expand(len(dense), 1) for part in self._shared)
        stored = self._store(scales, zeros, dense)
        if scheme.scale_dtype == torch.int8:
            scales = group_scales(scheme, stored, torch.float32)
            if scheme.zero_kind == "offset":
                offsets = group_zeros(scheme, stored, torch.float32)
                assert offsets is not None
                zeros = (-offsets / scales).nan_to_num_(0, 0, 0)
        return stored._replace(codes=self._encode(values, scales, zeros))

    def _fit_range(self, peak: float) -> None:
        scheme = self._scheme
        reach = torch.finfo(self._searched.scale_dtype).max * scheme.format.largest
        if scheme.scale_dtype == torch.float8_e4m3fn and scheme.outer is not None:
            divisor = min(max(reach / peak, 2.0**-126), 2.0**116) if peak else 1.0
            self._divisor = float(torch.tensor(divisor, dtype=scheme.outer.dtype, device="cpu"))
            return
        kind = f"with {dtype_name(scheme.scale_dtype)} scales, {scheme.format}"
        if peak > reach:
            raise ValueError(f"dense reaches {peak:g}; {kind} ends at {reach:g}")
        least = _FLOAT16_STEP * scheme.format.largest
        if scheme.scale_dtype == torch.float16 and 0 < peak < least:
            raise ValueError(f"dense reaches only {peak:g}; {kind} needs at least {least:g}")

    def _lifted(self, dense: Tensor) -> Tensor:
        return dense.float() if self._divisor == 1 else dense.float() * self._divisor

    def _whole_grid(self, dense: Tensor) -> tuple[Tensor, Tensor]:
        """Searches on a sample of a large matrix, which always holds its extremes."""
        weights = None if self._moments is None else self._moments.importance[None]
        if dense.numel() <= _SAMPLE_SIZE:
            sample = dense.flatten()
            weights = None if weights is None else weights.repeat(1, len(dense))
        else:
            places = torch.arange(_SAMPLE_SIZE, device=dense.device) * _SAMPLE_STRIDE
            sample = dense[places // dense.shape[1] % len(dense), places % dense.shape[1]]
            sample[0], sample[1] = dense.amin(), dense.amax()
            weights = None if weights is None else weights[:, places % dense.shape[1]]
        return best_grids(self._searched, self._lifted(sample)[None], self._ceiling, weights)

    def _search_in_cache(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Feedback takes many rows at once, but on a CPU the search is faster on a few."""
        if self._moments is None or values.device.type != "cpu":
            return self._search(values)
        height = self._group_rows or 1
        parts = values.split(max(_CACHED_SIZE // values.shape[1] // height, 1) * height)
        scales, zeros = zip(*map(self._search, parts), strict=True)
        return torch.cat(scales), torch.cat(zeros)

    def _search(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the scales and zero points, both `[rows, groups]`."""
        scheme, height = self._searched, min(self._group_rows or 1, len(values))
        parts = self._groups(values, height)
        weights: Sequence[Tensor | None] = [None] * len(parts)
        if self._moments is not None:
            weights = self._groups(self._moments.importance.expand(height, -1), height)
        found = [
            torch.stack(best_grids(scheme, groups, self._ceiling, own))
            for groups, own in zip(parts, weights, strict=True)
        ]
        grids = torch.cat([part.view(2, len(values) // height, -1) for part in found], 2)
        scales, zeros = grids.repeat_interleave(height, 1)
        return scales, zeros

    def _groups(self, values: Tensor, height: int) -> list[Tensor]:
        """Returns a row for each group: in one tensor, or with the short last groups apart."""
        scheme, size = self._searched, _group_width(self._searched, values.shape[1])
        spare = -values.shape[1] % size
        if scheme.zero_kind == "integer" and 0 in scheme.format.values:
            parts = [pad(values, (0, spare))]  # zero is on every grid, so this adds no error
        else:
            parts = list(values.tensor_split([values.shape[1] // size * size], 1))
        found = []
        for part in parts:
            if width := min(size, part.shape[1]):
                tiles = part.unflatten(1, (-1, width)).unflatten(0, (-1, height)).transpose(1, 2)
                # Contiguous, as strides would change the order of the sums, and so the choices.
                found.append(tiles.contiguous().view(-1, height * width))
        return found

    def _store(self, scales: Tensor, zeros: Tensor, dense: Tensor) -> Quantized:
        """Returns everything but the codes, in whose place `dense` stands."""
        scheme, outer = self._scheme, self._scheme.outer
        outer_scales = outer_offsets = None
        if scheme.zero_kind == "offset":
            zeros = -zeros * scales
        if outer is not None and outer.group_size and scheme.group_size:
            count = outer.group_size // scheme.group_size
            scales, outer_scales = _to_int8(scales, count, outer.dtype)
            if scheme.has_outer_offsets:
                zeros, outer_offsets = _to_int8(zeros, count, outer.dtype)
        elif outer is not None:
            outer_scales = scales.new_full((len(scales), 1), self._divisor, dtype=outer.dtype)
        if scheme.scale_dtype == torch.float8_e8m0fnu:
            scales = _without_zeros(scales, keeps_zero=0 in scheme.format.values)
        kept = zeros.to(scheme.zero_dtype) if scheme.has_zeros else None
        return Quantized(dense, scales.to(scheme.scale_dtype), kept, outer_scales, outer_offsets)

    def _encode(self, values: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
        count, k = values.shape
        size, grid = _group_width(self._scheme, k), grid_for(self._scheme, values.device)
        if self._moments is not None:
            return round_with_feedback(grid, values, scales, zeros, size, self._moments)
        groups = pad(values, (0, -k % size)).contiguous().view(-1, size)
        scales, zeros = scales.reshape(-1, 1), zeros.reshape(-1, 1)
        steps = groups / scales.masked_fill(scales == 0, torch.inf)
        levels = grid.round(steps, zeros, torch.empty_like(steps))
        return grid.codes(levels, zeros).view(count, -1)[:, :k]


def _group_width(scheme: Scheme, k: int) -> int:
    """Returns the group size, short of padding a row by much."""
    return k if scheme.group_size is None else min(scheme.group_size, k + -k % 128)


def _is_power_of_two(value: float) -> bool:
    return math.frexp(value)[0] == 0.5


def _to_int8(values: Tensor, count: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Splits `values` into whole numbers up to 127, and a factor for every `count` of a row."""
    runs = pad(values, (0, -values.shape[1] % count)).unflatten(1, (-1, count))
    exact = runs.abs().amax(2, keepdim=True) / 127
    factors = exact.to(dtype)
    # A subnormal factor may round far down, which would clip the largest value.
    short = factors.float() * 127.5 < exact * 127
    factors = factors.nextafter(torch.full_like(factors, torch.inf)).where(short, factors)
    whole = (runs / factors.float()).nan_to_num_(0, 0, 0).round_().clamp_(-127, 127)
    return whole.flatten(1)[:, : values.shape[1]], factors[..., 0]


def _without_zeros(scales: Tensor, keeps_zero: bool) -> Tensor:
    """e8m0 has no 0. Where the codes give zeros anyway, another scale of the row will do."""
    if not keeps_zero:
        return scales.clamp(min=2.0**-127)
    largest = scales.amax(1, keepdim=True)
    return scales.where(scales > 0, largest.masked_fill(largest == 0, 1))
