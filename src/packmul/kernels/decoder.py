"""Generates the CUDA that turns a record into MMA fragments.

An integer becomes a float without a conversion instruction, two at a time, and each weight is
rounded once. How it is done depends on x's type: see `_Fp16` and `_Bf16`.
"""

from typing import NamedTuple

import torch

from packmul.formats import Scheme
from packmul.layouts.records import BLOCK_K, STEP_K, Record


class FloatType(NamedTuple):
    cuda: str  # its struct in ptx/types.cuh
    ptx: str
    mantissa_bits: int
    exponent_bias: int

    def power_of_two(self, exponent: int) -> int:
        """The bits of `2**exponent`."""
        return (self.exponent_bias + exponent) << self.mantissa_bits


FLOAT_TYPES = {
    torch.float16: FloatType("F16", "f16", 10, 15),
    torch.bfloat16: FloatType("BF16", "bf16", 7, 127),
    torch.float32: FloatType("F32", "f32", 23, 127),
}

_TEMPLATE = """\
// One lane's share of a record. `step` and `channel` (0 or 1) are constants once unrolled.
struct Decoder {{
  static constexpr u32 kRecordBytes = {record_bytes};
  static constexpr int kGroupSteps = {group_steps};
  // Fragments come out too small by these powers of two.
  static constexpr float kUnscaledLift = 0x1p{unscaled_lift}f, kScaledLift = 0x1p{scaled_lift}f;
{members}

  DEVICE void load(u32 record, int lane) {{
{loads}
  }}

  DEVICE float scale(int step, int channel) const {{
{scale}
  }}

  DEVICE void unscaled(int step, u32 (&a)[4]) const {{
{unscaled}
  }}

  DEVICE void scaled(int step, u32 (&a)[4]) const {{
{scaled}
  }}
}};
"""


def decoder_source(scheme: Scheme, x_dtype: torch.dtype) -> str:
    record = Record(scheme)
    arrays = _arrays(record)
    method = _Fp16(record) if x_dtype == torch.float16 else _Bf16(record)
    return _TEMPLATE.format(
        record_bytes=record.nbytes,
        group_steps=BLOCK_K // STEP_K // record.groups,
        members=_indent([f"u32 {array.name}[{array.words}];" for array in arrays], 2),
        loads=_indent([line for array in arrays for line in array.loads()]),
        scale=_indent(_scale(record)),
        unscaled_lift=method.unscaled_lift,
        scaled_lift=method.scaled_lift if record.has_scales else method.unscaled_lift,
        unscaled=_indent(method.unscaled()),
        scaled=_indent(method.scaled() if record.has_scales else ["unscaled(step, a);"]),
    )


def decoder_registers(scheme: Scheme) -> int:
    """How many registers hold a lane's share of one record."""
    return sum(array.words for array in _arrays(Record(scheme)))


def decoder_instructions(scheme: Scheme, x_dtype: torch.dtype, scaled: bool = True) -> int:
    """About how many a warp issues to decode one record."""
    two_operations = scheme.has_zeros
    if x_dtype == torch.float16:
        two_operations = scaled and scheme.group_size is not None
    shifts = scheme.format.bits // 4
    return BLOCK_K // STEP_K * (shifts + 4 * (2 + two_operations)) + 3 * Record(scheme).groups


class _Array(NamedTuple):
    """A lane's share of one section of a record."""

    name: str
    offset: int
    nbytes: int
    is_per_pair: bool  # else for each lane

    @property
    def words(self) -> int:
        return -(-self.nbytes // 4)

    def loads(self) -> list[str]:
        size = min(self.nbytes, 16)
        own, pitch = (f"lane / 4 * {self.nbytes}", 16) if self.is_per_pair else ("lane * 16", 512)
        return [
            f"ld_shared_b{8 * size}({self.name} + {4 * i}, "
            f"record + {self.offset + i * pitch} + {own});"
            for i in range(self.nbytes // size)
        ]


def _arrays(record: Record) -> list[_Array]:
    arrays = [
        _Array("codes", 0, record.scales_offset // 32, False),
        _Array(
            "scales", record.scales_offset, (record.zeros_offset - record.scales_offset) // 8, True
        ),
        _Array("zeros", record.zeros_offset, (record.nbytes - record.zeros_offset) // 8, True),
    ]
    return [array for array in arrays if array.nbytes]


def _scale(record: Record) -> list[str]:
    if not record.has_scales:
        return ["return 1;"]
    if record.scheme.scale_dtype == torch.float32:
        return ["return F32::widen(scales[step / kGroupSteps * 2 + channel]);"]
    stored = FLOAT_TYPES[record.scheme.scale_dtype].cuda
    return [f"return {stored}::widen(scales[step / kGroupSteps] >> 16 * channel);"]


class _Fp16:
    """A code is written into the mantissa of the power of two in which its lowest bit weighs 1.

    The zero point gets the same treatment, and the difference of the two is exact. Only then is the
    scale applied: one fma would round `(power + zero) * scale`, an error many times the weight's.
    """

    unscaled_lift = scaled_lift = 0

    def __init__(self, record: Record) -> None:
        self.scheme = record.scheme

    def unscaled(self) -> list[str]:
        scheme, x = self.scheme, FLOAT_TYPES[torch.float16]
        lines = _zeros(scheme)
        for register, (word, shift, offset) in enumerate(_fields(scheme)):
            power = x.power_of_two(x.mantissa_bits - offset)
            mask = _pair(scheme.format.max_code << offset)
            code = f"and_or({word} >> {shift}, {mask}, {_pair(power)})"
            zero = _pair(power | scheme.format.default_zero << offset)
            if scheme.has_zeros:
                zero = f"zero{register % 2} << {offset} | {_pair(power)}"
            lines.append(f"a[{register}] = Input::sub({code}, {zero});")
        return lines

    def scaled(self) -> list[str]:
        return [
            "unscaled(step, a);",
            f"const u32 scale_pair = {_scale_pair(self.scheme, torch.float16)};",
            *(f"a[{r}] = Input::mul(a[{r}], splat_half(scale_pair, {r % 2}));" for r in range(4)),
        ]


class _Bf16:
    """A code is a number as it stands: the patterns 0 to 255 are the multiples of 2**-133.

    So a mask and one fma make a weight, `code * (scale * 2**133) - zero * scale`, and the last term
    is exact because the default zero is a power of two. A stored zero point is subtracted first.
    To keep `scale * 2**133` finite, everything is lowered by a power of two, the *lift*, which the
    finished sums get back.
    """

    _UNIT = -133
    _MAX_EXPONENT = 127
    unscaled_lift = -_UNIT - _MAX_EXPONENT

    def __init__(self, record: Record) -> None:
        self.scheme = record.scheme
        # No scale exceeds 2**(15 - bits): see layouts/factors.py.
        self.scaled_lift = self.unscaled_lift + 15 - self.scheme.format.bits

    def unscaled(self) -> list[str]:
        return self._decode("{}", self.unscaled_lift)

    def scaled(self) -> list[str]:
        return [
            f"const u32 scale_pair = {_scale_pair(self.scheme, torch.bfloat16)};",
            *self._decode("Input::mul(scale_pair, {})", self.scaled_lift),
        ]

    def _decode(self, times_scales: str, lift: int) -> list[str]:
        scheme, x = self.scheme, FLOAT_TYPES[torch.bfloat16]
        fields = _fields(scheme)
        # Each channel keeps its offset from register to register, so one pair serves them all.
        slopes = _pair(*(x.power_of_two(-self._UNIT - lift - f.offset) for f in fields[:2]))
        lines = [*_zeros(scheme), f"const u32 slopes = {times_scales.format(slopes)};"]
        if not scheme.has_zeros:
            minus_zero = _pair(0x8000 | x.power_of_two(scheme.format.bits - 1 - lift))
            lines.append(f"const u32 intercepts = {times_scales.format(minus_zero)};")
        for register, (word, shift, offset) in enumerate(fields):
            channel = register % 2
            code = f"{word} >> {shift} & {_pair(scheme.format.max_code << offset)}"
            slope = f"splat_half(slopes, {channel})"
            if scheme.has_zeros:
                value = f"Input::mul(Input::sub({code}, zero{channel} << {offset}), {slope})"
            else:
                value = f"Input::fma({code}, {slope}, splat_half(intercepts, {channel}))"
            lines.append(f"a[{register}] = {value};")
        return lines


class _Field(NamedTuple):
    """Where a fragment register's two codes lie: at `offset` in each half of `word >> shift`."""

    word: str
    shift: int  # whole bytes, so that the codes of one byte share the instruction
    offset: int


def _fields(scheme: Scheme) -> list[_Field]:
    bits = scheme.format.bits
    return [
        _Field(f"codes[{bits // 4} * step + {position // 16}]", position & 8, position % 8)
        for position in range(0, 4 * bits, bits)
    ]


def _zeros(scheme: Scheme) -> list[str]:
    if not scheme.has_zeros:
        return []
    return ["const int group = step / kGroupSteps;"] + [
        f"const u32 zero{channel} = splat_byte(zeros[group / 2], group % 2 * 2 + {channel});"
        for channel in (0, 1)
    ]


def _scale_pair(scheme: Scheme, x_dtype: torch.dtype) -> str:
    """The scales of a lane's two channels, in x's type."""
    if scheme.scale_dtype == x_dtype:
        return "scales[step / kGroupSteps]"
    return "Input::pack(scale(step, 0), scale(step, 1))"


def _pair(low: int, high: int | None = None) -> str:
    return f"0x{low if high is None else high:04x}{low:04x}"


def _indent(lines: list[str], spaces: int = 4) -> str:
    return "\n".join(" " * spaces + line for line in lines)
