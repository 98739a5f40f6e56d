"""The layout that ATen's int4 kernel reads on x86.

    codes   [panel][k][byte]    byte `j` holds the panel's channels `j` (low) and `j + width / 2`
    scales  [group][channel]

A panel is as wide as four vector registers of floats: 64 channels with AVX-512, 32 with AVX2.
N is padded to whole panels and K to the kernel's smallest group, with weights of zero.
"""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from packmul._torch import int4pack_for_cpu
from packmul.formats import Quantized, Scheme
from packmul.layouts.base import Layout
from packmul.layouts.rows import may_overflow_float32

_SMALLEST_GROUP = 32
_ZERO_CODE = 8


@dataclass(frozen=True)
class PanelLayout(Layout):
    width: int = 64

    @property
    def padded_n(self) -> int:
        return self.n + -self.n % self.width

    @property
    def padded_k(self) -> int:
        return self.k + -self.k % _SMALLEST_GROUP

    @property
    def scales_offset(self) -> int:
        return self.padded_n * self.padded_k // 2

    @property
    def nbytes(self) -> int:
        scales = self.scheme.groups(self.k) * self.padded_n
        return self.scales_offset + scales * self.scheme.scale_dtype.itemsize

    def write(self, data: Tensor, start: int, rows: Quantized) -> bool:
        count = len(rows.codes)
        panels, scales = self._views(data, start, start + count)
        padding = (0, self.padded_k - self.k, 0, -count % self.width)
        codes = pad(rows.codes, padding, value=_ZERO_CODE)
        panels.copy_(_deal_codes(codes, self.width))
        scales[:, :count] = rows.scales.T
        scales[:, count:] = 0
        return may_overflow_float32(self.scheme, rows)

    def read(self, data: Tensor, start: int, stop: int) -> Quantized:
        panels, scales = self._views(data, start, stop)
        pairs = panels.mT.contiguous()
        codes = torch.cat([pairs & 15, pairs >> 4], 1).flatten(0, 1)
        return Quantized(codes[: stop - start, : self.k], scales.T[: stop - start], None)

    def _views(self, data: Tensor, start: int, stop: int) -> tuple[Tensor, Tensor]:
        first, last = start // self.width, -(-stop // self.width)
        panels = data[: self.scales_offset].view(-1, self.padded_k, self.width // 2)
        scales = data[self.scales_offset :].view(self.scheme.scale_dtype).view(-1, self.padded_n)
        return panels[first:last], scales[:, first * self.width : last * self.width]


def suits_panels(scheme: Scheme) -> bool:
    """Whether ATen's kernel is fast and exact for this scheme.

    It is vectorised for bf16 alone. It takes a zero point as an offset rounded to bf16, which
    would move small weights by far more than 2 ulp.
    """
    return (
        scheme.format.name == "int4"
        and scheme.scale_dtype == torch.bfloat16
        and not scheme.has_zeros
        and scheme.outer is None
        and scheme.activations is None
        and (scheme.group_size or 0) % _SMALLEST_GROUP == 0
    )


@cache
def native_width() -> int | None:
    """The panel width of this process's ATen, or None if it has no vector kernel that we know.

    ATen does not document its layout, so we compare its packer with ours and do not assume.
    """
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(16, (128, 32), generator=generator, dtype=torch.uint8, device="cpu")
    theirs = int4pack_for_cpu(codes).flatten()
    return next((w for w in (64, 32) if theirs.equal(_deal_codes(codes, w).flatten())), None)


def _deal_codes(codes: Tensor, width: int) -> Tensor:
    """Reorders `[channel, k]` into `[panel, k, byte]`."""
    halves = codes.reshape(-1, 2, width // 2, codes.shape[1])
    return halves[:, 1].bitwise_left_shift(4).bitwise_or_(halves[:, 0]).mT
