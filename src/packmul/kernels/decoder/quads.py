"""Generates the CUDA that turns codes into 8-bit weights, four at a time, or leaves them in 4 bits.

The weights are exact. So they lack their scales, which go to the sums or to a block-scaled MMA,
unless those are powers of two that can be folded in, or the scheme asks for rounded weights.
"""

import torch

from packmul.formats import FloatFormat, IntegerFormat
from packmul.kernels.decoder import groups
from packmul.kernels.decoder.method import Method
from packmul.layouts.placement import Piece
from packmul.layouts.row_scales import FOLD_EXPONENT
from packmul.layouts.tiles import WeightTile

_E4M3_BIAS = 7
_FOLD_BIAS = 127 + FOLD_EXPONENT  # the e8m0 whose table is the plain one
_E2M1_AS_E4M3 = 0x3C383000, 0x4C484440  # the sizes 0, 0.5, 1 and 1.5, and then 2, 3, 4 and 6
_DOUBLINGS = 0x08080800, 0x08080808  # added to those, they double all but 0
_E4M3_UNIT = -9  # its patterns 0 to 16 are the multiples of 2 to this power


def is_e5m2(tile: WeightTile) -> bool:
    """e5m2 is the one format that is not multiplied in the activations' own type."""
    format = tile.scheme.format
    return isinstance(format, FloatFormat) and format.exponent_bias > _E4M3_BIAS


class Quads(Method):
    """What the methods for 8-bit weights share."""

    @property
    def fills_cells(self) -> bool:
        return self.format.bits == self.tile.placement.cell_bits

    def pieces(self, register: int) -> list[Piece]:
        return [] if self.fills_cells else super().pieces(register)

    def codes(self, register: int, ones: int = 0) -> str:
        return f"codes[{register}]" if self.fills_cells else super().codes(register, ones)

    def zero(self, register: int) -> str:
        assert isinstance(self.format, IntegerFormat)
        if not self.tile.scheme.has_zeros:
            return self.in_every_cell(self.format.default_zero)
        return f"prmt(zeros[group / 2], 0, 0x1111 * (group % 2 * 2 + {register % 2}))"


class Floats(Quads):
    """With its bits in the right places, a smaller float is an e4m3, subnormals included."""

    operations = 0

    def __init__(self, tile: WeightTile) -> None:
        super().__init__(tile)
        assert isinstance(self.format, FloatFormat)
        self.rebias = 0 if self.fills_cells else _E4M3_BIAS - self.format.exponent_bias

    def weights(self, register: int) -> str:
        return self.codes(register)


class BlockScaledFloats(Floats):
    """The MMA wants a row's scales in words of four. `scales` has those of channel `lane % 2`."""

    group_operations = 0

    def arrays(self) -> list[groups.Array]:
        both = groups.load_section("both", self.tile.sections["scales"])
        words = both.words // 2
        own = [
            f"scales[{i}] = prmt(both[{2 * i}], both[{2 * i + 1}], 0x6420 + lane % 2 * 0x1111);"
            for i in range(words)
        ]
        return [groups.Array("scales", words, [f"u32 both[{both.words}];", *both.loads, *own])]

    def scale(self) -> str:
        return "1"


class Selectors(Quads):
    """`prmt` looks the sizes of four FP4 codes up in a table of eight e4m3, which is two words."""

    operations, group_operations = 4, 0

    def pieces(self, register: int) -> list[Piece]:
        return []

    def table(self, channel: int) -> str:
        return ", ".join(map(hex, _E2M1_AS_E4M3))

    def weights(self, register: int) -> str:
        step, (is_second, channel) = register // 4, divmod(register % 4, 2)
        word = f"codes[{2 * step + channel}]"
        sizes = f"prmt({self.table(channel)}, ({word} & 0x77777777){' >> 16' * is_second})"
        return f"and_or({word}{' << 4' * is_second}, 0x80808080, {sizes})"


class FoldedSelectors(Selectors):
    """Each group's table includes its scale, so that a whole k-tile can be summed at once.

    Packing has checked that every entry is then a normal e4m3, or that the group has only zeros.
    """

    group_operations = 6
    rebias = FOLD_EXPONENT

    def __init__(self, tile: WeightTile) -> None:
        super().__init__(tile)
        self.sum_groups = 1

    def scale(self) -> str:
        return "1"

    def before_step(self) -> list[str]:
        lines = [f"const int entry = 2 * (step / {self.tile.steps // self.tile.groups});"]
        for channel in (0, 1):
            exponent = f"prmt(scales[entry / 4], 0, 0x4440 + entry % 4 + {channel})"
            lines.append(f"const u32 exponent{channel} = {exponent};")
        return lines

    def table(self, channel: int) -> str:
        words = [
            f"exponent{channel} * {step:#x}u + {(sizes - step * _FOLD_BIAS) % 2**32:#x}u"
            for sizes, step in zip(_E2M1_AS_E4M3, _DOUBLINGS, strict=True)
        ]
        return ", ".join(words)


class Fp8Integers(Quads):
    """A small whole number is an e4m3 as it stands, so only its sign must be set apart."""

    operations = 3
    rebias = -_E4M3_UNIT

    def weights(self, register: int) -> str:
        return f"signed_distances({self.codes(register)}, {self.zero(register)})"


class FoldedIntegers(Quads):
    """Each group has a table of int4's numbers times its scale, rounded to e4m3: see folded.cuh.

    With `scale_sums`, it takes only the scale's mantissa. That rounds alike, and suits any range.
    """

    operations, group_operations = 4, 32  # a register takes 4.5, and the two tables 24
    headers = ("decoder/folded.cuh",)
    table_registers = 8

    def __init__(self, tile: WeightTile, scale_sums: bool) -> None:
        super().__init__(tile)
        self.scale_sums = scale_sums
        if not scale_sums:
            self.sum_groups = 1

    def pieces(self, register: int) -> list[Piece]:
        return []

    def scale(self) -> str:
        return f"power_of({super().scale()})" if self.scale_sums else "1"

    def before_step(self) -> list[str]:
        group = f"(step / {self.tile.steps // self.tile.groups})"
        scale = groups.widened("scales", self.tile.sections["scales"], group)
        factor = f"mantissa_of({scale})" if self.scale_sums else scale
        return [f"const auto table = [&](int channel) {{ return FoldedTable({factor}); }};"]

    def weights(self, register: int) -> str:
        step, (half, channel) = register // 4, divmod(register % 4, 2)
        return f"table({channel}).look_up(codes[{2 * step + channel}], {half})"


class Int8Differences(Quads):
    """Codes of up to 7 bits give `code - zero`. Adding 128 keeps a borrow inside its byte."""

    operations = 2

    def weights(self, register: int) -> str:
        return f"({self.codes(register)}) + (0x80808080 - {self.zero(register)}) ^ 0x80808080"


class Int8Centred(Quads):
    """At the top of a byte, flipping a code's highest bit subtracts the default zero."""

    def __init__(self, tile: WeightTile) -> None:
        super().__init__(tile)
        self.rebias = self.format.bits - 8
        self.targets = [list(range(-self.rebias, 8))] * 2

    def weights(self, register: int) -> str:
        return f"({self.codes(register)}) ^ 0x80808080"


def choose_method(tile: WeightTile, x_dtype: torch.dtype, scale_sums: bool) -> Method:
    scheme, format = tile.scheme, tile.scheme.format
    if scheme.is_block_scaled:
        return BlockScaledFloats(tile)
    if tile.arrangement == "selectors":
        return Selectors(tile) if scale_sums else FoldedSelectors(tile)
    if scheme.folds:
        return FoldedIntegers(tile, scale_sums)
    if not isinstance(format, IntegerFormat):
        return Floats(tile)
    if x_dtype != torch.int8:
        return Fp8Integers(tile)
    centred = not scheme.has_zeros and 2 * format.default_zero == 1 << format.bits
    return Int8Centred(tile) if centred else Int8Differences(tile)
