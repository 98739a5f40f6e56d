"""The plain layout, which the CPU decodes a block of rows at a time.

scales  [channel][group]
zeros   [channel][group]     uint8; absent if the scheme has none
codes   [channel][byte]      a dense bit stream for each channel
"""

from dataclasses import dataclass

from torch import Tensor

from packmul.formats import Quantized
from packmul.formats.bits import pack_bits, stream_bytes, unpack_bits
from packmul.layouts.base import Layout


@dataclass(frozen=True)
class RowLayout(Layout):
    @property
    def zeros_offset(self) -> int:
        return self.n * self.scheme.groups(self.k) * self.scheme.scale_dtype.itemsize

    @property
    def codes_offset(self) -> int:
        return self.zeros_offset + self.n * self.scheme.groups(self.k) * self.scheme.has_zeros

    @property
    def nbytes(self) -> int:
        return self.codes_offset + self.n * stream_bytes(self.k, self.scheme.format.bits)

    def write(self, data: Tensor, start: int, rows: Quantized) -> None:
        stream, scales, zeros = self._views(data, start, start + len(rows.codes))
        stream.copy_(pack_bits(rows.codes, self.scheme.format.bits))
        scales.copy_(rows.scales)
        if zeros is not None and rows.zeros is not None:
            zeros.copy_(rows.zeros)

    def read(self, data: Tensor, start: int, stop: int) -> Quantized:
        stream, scales, zeros = self._views(data, start, stop)
        return Quantized(unpack_bits(stream, self.scheme.format.bits, self.k), scales, zeros)

    def _views(self, data: Tensor, start: int, stop: int) -> tuple[Tensor, Tensor, Tensor | None]:
        zeros_offset, codes_offset = self.zeros_offset, self.codes_offset

        def rows(section: Tensor) -> Tensor:
            return section.view(self.n, -1)[start:stop]

        return (
            rows(data[codes_offset:]),
            rows(data[:zeros_offset].view(self.scheme.scale_dtype)),
            rows(data[zeros_offset:codes_offset]) if self.scheme.has_zeros else None,
        )
