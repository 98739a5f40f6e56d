"""Generates the CUDA that turns a record into MMA fragments.

An integer becomes a float without a conversion. Its bits are written into the mantissa of a power
of two, chosen so that their lowest weighs 1. The zero point gets the same treatment, and the
difference of the two is exact. Only then is the scale applied: merging both into one fma would
round `(power + zero) * scale`, an error many times the weight's own.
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
    return _TEMPLATE.format(
        record_bytes=record.nbytes,
        group_steps=BLOCK_K // STEP_K // record.groups,
        members=_indent([f"u32 {array.name}[{array.words}];" for array in arrays], 2),
        loads=_indent([line for array in arrays for line in array.loads()]),
        scale=_indent(_scale(record)),
        unscaled=_indent(_unscaled(scheme, FLOAT_TYPES[x_dtype])),
        scaled=_indent(_scaled(record, x_dtype)),
    )


def decoder_registers(scheme: Scheme) -> int:
    """How many registers hold a lane's share of one record."""
    return sum(array.words for array in _arrays(Record(scheme)))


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


def _scaled(record: Record, x_dtype: torch.dtype) -> list[str]:
    lines = ["unscaled(step, a);"]
    if record.has_scales:
        for channel in (0, 1):
            if record.scheme.scale_dtype == x_dtype:
                pair = f"splat_half(scales[step / kGroupSteps], {channel})"
            else:
                pair = f"Input::pack(scale(step, {channel}), scale(step, {channel}))"
            lines.append(f"const u32 scale{channel} = {pair};")
        lines += [f"a[{r}] = Input::mul(a[{r}], scale{r % 2});" for r in range(4)]
    return lines


def _unscaled(scheme: Scheme, x: FloatType) -> list[str]:
    bits, lines = scheme.format.bits, []
    if scheme.has_zeros:
        lines.append("const int group = step / kGroupSteps;")
        lines += [
            f"const u32 zero{channel} = splat_byte(zeros[group / 2], group % 2 * 2 + {channel});"
            for channel in (0, 1)
        ]
    for register in range(4):
        word, position = divmod(register * bits, 16)
        source = "codes[step]" if bits == 4 else f"codes[{bits // 4} * step + {word}]"
        zero = f"zero{register % 2}" if scheme.has_zeros else None
        decode = _narrow_code if bits <= x.mantissa_bits else _byte_in_bf16
        lines.append(f"a[{register}] = {decode(scheme, x, source, position, zero)};")
    return lines


def _narrow_code(scheme: Scheme, x: FloatType, word: str, position: int, zero: str | None) -> str:
    """`code - zero`, for a code that fits the mantissa."""
    # Codes stay where they are as far as the mantissa reaches, so that several share one shift.
    reach = x.mantissa_bits // scheme.format.bits * scheme.format.bits
    offset = position % reach
    power = x.power_of_two(x.mantissa_bits - offset)
    mask = _pair(scheme.format.max_code << offset)
    code = f"and_or({word} >> {position - offset}, {mask}, {_pair(power)})"
    if zero is None:
        return f"Input::sub({code}, {_pair(power | scheme.format.default_zero << offset)})"
    return f"Input::sub({code}, {zero} << {offset} | {_pair(power)})"


def _byte_in_bf16(scheme: Scheme, x: FloatType, word: str, position: int, zero: str | None) -> str:
    """`code - zero`, for eight bits and a mantissa of seven."""
    power = _pair(x.power_of_two(7))

    def minus_128(byte: str) -> str:
        # The low bits give 128 + byte % 128. The top bit, inverted, lands on the exponent's lowest
        # and gives 128 if it was set, else 256.
        low, top = f"and_or({byte}, {_pair(0x7F)}", f"not_and_or({byte}, {_pair(0x80)}"
        return f"Input::sub({low}, {power}), {top}, {power}))"

    code = minus_128(f"{word} >> {position}")
    return code if zero is None else f"Input::sub({code}, {minus_128(zero)})"


def _pair(half: int) -> str:
    return f"0x{half:04x}{half:04x}"


def _indent(lines: list[str], spaces: int = 4) -> str:
    return "\n".join(" " * spaces + line for line in lines)
