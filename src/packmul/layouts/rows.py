"""The plain layout, which the CPU decodes a block of rows at a time.

Each part of `Quantized` that the scheme has is one `[channel][column]` section, and a channel's
codes are a dense bit stream. Sections with wider elements come first, which keeps all aligned.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from packmul.formats import Quantized, Scheme, group_scales, group_zeros
from packmul.formats.bits import pack_bits, stream_bytes, unpack_bits
from packmul.layouts.base import Layout


@dataclass(frozen=True)
class RowLayout(Layout):
    @cached_property
    def _sections(self) -> list[tuple[str, int, torch.dtype]]:
        """The name, bytes and dtype of each section."""
        codes = stream_bytes(self.k, self.scheme.format.bits), torch.uint8
        parts = self.scheme.group_parts(self.k) | {"codes": codes}
        sections = [(name, self.n * size * t.itemsize, t) for name, (size, t) in parts.items()]
        return sorted(sections, key=lambda section: -section[2].itemsize)

    @property
    def nbytes(self) -> int:
        return sum(size for _, size, _ in self._sections)

    def write(self, data: Tensor, start: int, rows: Quantized) -> bool:
        rows = rows._replace(codes=pack_bits(rows.codes, self.scheme.format.bits))
        for name, view in self._views(data, start, start + len(rows.codes)).items():
            view.copy_(getattr(rows, name))
        return may_overflow_float32(self.scheme, rows)

    def read(self, data: Tensor, start: int, stop: int) -> Quantized:
        views = self._views(data, start, stop)
        return Quantized(unpack_bits(views.pop("codes"), self.scheme.format.bits, self.k), **views)

    def _views(self, data: Tensor, start: int, stop: int) -> dict[str, Tensor]:
        views, offset = {}, 0
        for name, size, dtype in self._sections:
            views[name] = data[offset : offset + size].view(dtype).view(self.n, -1)[start:stop]
            offset += size
        return views


def may_overflow_float32(scheme: Scheme, rows: Quantized) -> bool:
    """This is what `wide_scales` means on the CPU, which otherwise decodes to float32."""
    scale = float(group_scales(scheme, rows, torch.float64).abs().max())
    largest = scale * max(scheme.format.largest, 1) * (17 / 16 if scheme.folds else 1)
    if (zeros := group_zeros(scheme, rows, torch.float64)) is not None:
        zero = float(zeros.abs().max()) * (1 if scheme.zero_kind == "offset" else scale)
        largest = scale * scheme.format.max_code + zero
    return largest > torch.finfo(torch.float32).max
