"""What codes mean: number types, scales, quantizers and the reference decoder."""

from packmul.formats.activations import (
    ACTIVATION_GROUP,
    Activations,
    ActivationScale,
    get_activations,
)
from packmul.formats.codebook import Codebook, get_format, table_format
from packmul.formats.decode import decode, group_scales, group_zeros
from packmul.formats.numbers import (
    FORMATS,
    FloatFormat,
    Format,
    IntegerFormat,
    TableFormat,
)
from packmul.formats.quantizer import Quantizer
from packmul.formats.scheme import (
    FLOAT_DTYPES,
    GROUP_MULTIPLE,
    GROUP_SIZES,
    SCALE_DTYPES,
    GroupSize,
    Outer,
    Quantized,
    Scheme,
    ZeroKind,
    dtype_name,
    get_group_shape,
)

__all__ = [
    "ACTIVATION_GROUP",
    "FLOAT_DTYPES",
    "FORMATS",
    "GROUP_MULTIPLE",
    "GROUP_SIZES",
    "SCALE_DTYPES",
    "ActivationScale",
    "Activations",
    "Codebook",
    "FloatFormat",
    "Format",
    "GroupSize",
    "IntegerFormat",
    "Outer",
    "Quantized",
    "Quantizer",
    "Scheme",
    "TableFormat",
    "ZeroKind",
    "decode",
    "dtype_name",
    "get_activations",
    "get_format",
    "get_group_shape",
    "group_scales",
    "group_zeros",
    "table_format",
]
