"""What codes mean: number types, scales, quantizers and the reference decoder."""

from packmul.formats.numbers import FORMATS, Format, get_format
from packmul.formats.scheme import Quantized, Scheme

__all__ = ["FORMATS", "Format", "Quantized", "Scheme", "get_format"]
