"""Generates the CUDA that turns codes into 16-bit weights: one method for each kind of format.

No method uses a conversion instruction, which would cost more than the rest together. Each makes
two weights at a time, in x's type.
"""

import torch

from packmul.formats import FloatFormat, IntegerFormat
from packmul.kernels.decoder import groups
from packmul.kernels.decoder.floats import FLOAT_TYPES, pair
from packmul.kernels.decoder.method import Method
from packmul.layouts import row_scales
from packmul.layouts.placement import Piece
from packmul.layouts.tiles import WeightTile

_BF16_UNIT = -133  # bf16's patterns 0 to 255 are the multiples of 2 to this power
_BF16_MAX_EXPONENT = 127
_LOOK_AHEAD = 8  # registers. ptxas moves no load up across a wait for wgmma, so we must.
_TABLE = "shared_base() + kTableOffset"


class Pairs(Method):
    """What the methods for 16-bit weights share."""

    def __init__(self, tile: WeightTile, x_dtype: torch.dtype, scale_sums: bool) -> None:
        super().__init__(tile)
        self.x_dtype, self.x, self.scale_sums = x_dtype, FLOAT_TYPES[x_dtype], scale_sums
        self.is_bf16 = x_dtype == torch.bfloat16
        self.scales_weights = "scales" in tile.sections and not scale_sums
        # No scale exceeds 2 to this power: see layouts/row_scales.py.
        top = row_scales.TOP_EXPONENT - row_scales.headroom(self.format)
        self.top_scale = top if self.scales_weights else 0
        self.targets = [tile.placement.targets(c, self.x.mantissa_bits) for c in (0, 1)]

    def before_step(self) -> list[str]:
        if not self.scales_weights:
            return []
        return [f"const u32 scale_pair = {groups.scale_pair(self.tile, self.x_dtype)};"]

    def powers(self, low: int, high: int | None = None, sign: int = 0) -> str:
        """Returns a power of two for each channel, times its scale if that applies."""
        exponents = low, low if high is None else high
        constant = pair(*(sign | self.x.power_of_two(e) for e in exponents))
        return f"Input::mul(scale_pair, {constant})" if self.scales_weights else constant

    def times_scale(self, value: str, register: int) -> str:
        return _times(value, "scale_pair", register) if self.scales_weights else value


class Integers(Pairs):
    """What the methods for integers share."""

    def __init__(self, tile: WeightTile, x_dtype: torch.dtype, scale_sums: bool) -> None:
        super().__init__(tile, x_dtype, scale_sums)
        assert isinstance(self.format, IntegerFormat)
        self.default_zero, self.has_zeros = self.format.default_zero, tile.scheme.has_zeros
        self.offsets = [wanted[0] for wanted in self.targets]
        self.operations = 1 + (self.has_zeros if self.is_bf16 else self.scales_weights)
        if self.is_bf16:
            # Just enough to keep `scale * 2**133` finite.
            self.rebias = self.top_scale - _BF16_UNIT - _BF16_MAX_EXPONENT
            self.ones = [0, 0]
            self.slope_exponents = [-_BF16_UNIT - self.rebias - offset for offset in self.offsets]
        else:
            # The power of two in whose mantissa a code's lowest bit weighs 1.
            self.ones = [self.x.power_of_two(self.x.mantissa_bits - at) for at in self.offsets]
            self.slope_exponents = [0, 0]

    def difference(self, register: int) -> str:
        """Returns `code - zero` exactly: both are turned into floats in the same way."""
        channel = register % 2
        offset, ones = self.offsets[channel], self.ones[channel]
        zero = pair(ones | self.default_zero << offset)
        if self.has_zeros:
            zero = f"splat_byte(zeros[group / 2], group % 2 * 2 + {channel}) << {offset}"
            zero += f" | {pair(ones)}" if ones else ""
        return f"Input::sub({self.codes(register, ones)}, {zero})"


class Fp16Integers(Integers):
    """A code is written into the mantissa of a power of two, and the zero point is subtracted.

    Only then is the scale applied: one fma would round `(power + zero) * scale`, an error many
    times the weight's.
    """

    def weights(self, register: int) -> str:
        return self.times_scale(self.difference(register), register)


class Bf16Integers(Integers):
    """A code is a number as it stands, a multiple of 2**-133.

    So a mask and one fma make a weight, `code * (scale * 2**133) - zero * scale`, and the last term
    is exact because the default zero is a power of two. A stored zero point is subtracted first.
    """

    def before_step(self) -> list[str]:
        lines = super().before_step()
        lines.append(f"const u32 slopes = {self.powers(*self.slope_exponents)};")
        if not self.has_zeros:
            zero = self.default_zero.bit_length() - 1 - self.rebias
            lines.append(f"const u32 intercepts = {self.powers(zero, sign=0x8000)};")
        return lines

    def weights(self, register: int) -> str:
        if self.has_zeros:
            return _times(self.difference(register), "slopes", register)
        return _line(self.codes(register), "slopes", "intercepts", register)


class AffineIntegers(Integers):
    """Integers with offsets or fractional zero points, whose arithmetic affine.cuh has."""

    group_operations = 12
    headers = ("decoder/affine.cuh",)

    def __init__(self, tile: WeightTile, x_dtype: torch.dtype, scale_sums: bool) -> None:
        super().__init__(tile, x_dtype, scale_sums)
        self.operations = 2
        self.own_groups = -(-tile.groups // 4)  # four lanes have the same channels, and share

    def arrays(self) -> list[groups.Array]:
        own, first = self.own_groups, f"lane % {min(4, self.tile.groups)} * {self.own_groups}"
        raw = [
            groups.load_section(name, section, *(() if "outer" in name else (own, first)))
            for name, section in self.tile.sections.items()
        ]
        scale = groups.two_level(self.tile, "scales", "outer_scales", "i")
        zero = groups.two_level(self.tile, "zeros", "outer_offsets", "i")
        maker = "with_offset" if self.tile.scheme.zero_kind == "offset" else "with_zero_point"
        slopes = ", ".join(f"0x1p{exponent}f" for exponent in self.slope_exponents)
        lines = [
            *(f"u32 {array.name}[{array.words}];" for array in raw),
            *(line for array in raw for line in array.loads),
            "#pragma unroll",
            f"for (int i = 0; i < {own}; ++i) {{",
            "  Line lines[2];",
            "#pragma unroll",
            "  for (int channel = 0; channel < 2; ++channel) {",
            f"    const float scale = {scale};",
            f"    const float zero = {zero};",
            f"    lines[channel] = Line::{maker}(scale, zero, {self.format.max_code});",
        ]
        if self.scale_sums:
            lines += ["    sizes[2 * i + channel] = F32::narrow(lines[channel].normalise());"]
        lines += [
            "  }",
            f"  pivots[i] = pack_pivots(lines, {self.offsets[1]}) | {pair(*self.ones)};",
            f"  slopes[i] = pack_slopes<Input>(lines, {slopes});",
            f"  intercepts[i] = pack_intercepts<Input>(lines, 0x1p{-self.rebias}f);",
            "}",
        ]
        kept = {"slopes": own, "intercepts": own, "current": 3}
        kept |= {"sizes": 2 * own} if self.scale_sums else {}
        return [
            groups.Array("pivots", own, lines),
            *(groups.Array(*item, []) for item in kept.items()),
        ]

    def scale(self) -> str:
        if not self.scale_sums:
            return "1"
        return f"F32::widen({self._shared(f'sizes[group % {self.own_groups} * 2 + channel]')})"

    def before_step(self) -> list[str]:
        fetches = [
            f"  current[{i}] = {self._shared(f'{name}[group % {self.own_groups}]')};"
            for i, name in enumerate(("pivots", "slopes", "intercepts"))
        ]
        return ["if (step % kGroupSteps == 0) {", *fetches, "}"] if self.in_order else fetches

    def weights(self, register: int) -> str:
        codes = self.codes(register, self.ones[register % 2])
        steps = f"Input::sub({codes}, splat_half(current[0], {register % 2}))"
        return _line(steps, "current[1]", "current[2]", register)

    def _shared(self, value: str) -> str:
        if self.tile.groups == 1:
            return value
        return f"__shfl_sync(~0u, {value}, group / {self.own_groups}, 4)"


class Floats(Pairs):
    """With its bits in the right places, a small float is one of x's type, subnormals included.

    It is only too small by the gap between the two exponent biases, which joins the scale.
    """

    def __init__(self, tile: WeightTile, x_dtype: torch.dtype, scale_sums: bool) -> None:
        super().__init__(tile, x_dtype, scale_sums)
        assert isinstance(self.format, FloatFormat)
        self.gap = self.x.exponent_bias - self.format.exponent_bias
        excess = self.gap + self.top_scale - self.x.exponent_bias
        if self.is_bf16:
            self.rebias = max(excess, 0)
        elif excess > 0:  # fp16 has no range to spare for that
            self.operations = 2

    def before_step(self) -> list[str]:
        lines = super().before_step()
        if self.operations == 1:
            lines.append(f"const u32 slopes = {self.powers(self.gap - self.rebias)};")
        return lines

    def weights(self, register: int) -> str:
        if self.operations == 1:
            return _times(self.codes(register), "slopes", register)
        value = f"Input::mul({self.codes(register)}, {pair(self.x.power_of_two(self.gap))})"
        return self.times_scale(value, register)


class Table(Pairs):
    """table.cuh looks up a register's two codes at once. The layout keeps them in one byte."""

    headers = ("decoder/table.cuh",)

    def __init__(self, tile: WeightTile, x_dtype: torch.dtype, scale_sums: bool) -> None:
        super().__init__(tile, x_dtype, scale_sums)
        self.table_bytes = 128 << 2 * self.format.bits
        self.fills_bytes = self.format.bits == 4  # which then need no mask
        self.operations = 2 + self.scales_weights

    def fill(self) -> list[str]:
        values = torch.tensor(self.format.values, dtype=torch.float64, device="cpu")
        entries = torch.zeros(16, dtype=self.x_dtype, device="cpu")
        entries[: len(values)] = values / row_scales.table_unit(self.format)
        words = ", ".join(f"{word % 2**64:#x}" for word in entries.view(torch.int64).tolist())
        return [f"fill_table<{self.format.bits}>({_TABLE}, {{{words}}}, thread, threads);"]

    def arrays(self) -> list[groups.Array]:
        column = groups.Array("column", 1, [f"column[0] = {_TABLE} + 4 * lane;"])
        if not self.in_order:
            return [*super().arrays(), column]
        first = [f"ahead[{i}] = {self._look_up(i)};" for i in range(_LOOK_AHEAD)]
        return [*super().arrays(), column, groups.Array("ahead", _LOOK_AHEAD, first)]

    def pieces(self, register: int) -> list[Piece]:
        return [] if self.fills_bytes else super().pieces(register)

    def weights(self, register: int) -> str:
        if not self.in_order:
            return self.times_scale(self._look_up(register), register)
        values = f"ahead[{register % _LOOK_AHEAD}]"
        if register + _LOOK_AHEAD < self.tile.placement.registers:
            values = f"exchange({values}, {self._look_up(register + _LOOK_AHEAD)})"
        return self.times_scale(values, register)

    def _look_up(self, register: int) -> str:
        channel, first = register % 2, register // 2 * 2
        if self.fills_bytes:
            (piece,) = super().pieces(first)
            pairs, byte = f"codes[{piece.word}]", 2 * channel + piece.shift // 8
        else:
            pairs, byte = f"({self.codes(first)}) | ({self.codes(first + 1)})", 2 * channel
        return f"look_up(column[0], {pairs}, {byte})"


def choose_method(tile: WeightTile, x_dtype: torch.dtype, scale_sums: bool) -> Method:
    method: type[Pairs]
    if row_scales.is_affine(tile.scheme):
        method = AffineIntegers
    elif isinstance(tile.scheme.format, IntegerFormat):
        method = Bf16Integers if x_dtype == torch.bfloat16 else Fp16Integers
    else:
        method = Floats if isinstance(tile.scheme.format, FloatFormat) else Table
    return method(tile, x_dtype, scale_sums)


def _times(value: str, scales: str, register: int) -> str:
    return f"Input::mul({value}, splat_half({scales}, {register % 2}))"


def _line(value: str, slopes: str, intercepts: str, register: int) -> str:
    terms = (f"splat_half({each}, {register % 2})" for each in (slopes, intercepts))
    return f"Input::fma({value}, {', '.join(terms)})"
