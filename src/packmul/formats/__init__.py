"""What codes mean: number types, scales, quantizers and the reference decoder."""

from packmul.formats.decode import decode
from packmul.formats.numbers import FORMATS, Format, get_format
from packmul.formats.quantizer import quantize_rows
from packmul.formats.scheme import (
    FLOAT_DTYPES,
    GROUP_SIZES,
    GroupSize,
    Quantized,
    Scheme,
    dtype_name,
    get_group_size,
)

__all__ = [
    "FLOAT_DTYPES",
    "FORMATS",
    "GROUP_SIZES",
    "Format",
    "GroupSize",
    "Quantized",
    "Scheme",
    "decode",
    "dtype_name",
    "get_format",
    "get_group_size",
    "quantize_rows",
]
