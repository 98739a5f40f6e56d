"""A matmul by cuBLAS, on weights that are decoded a tile at a time into scratch memory.

cuBLAS returns float32. With a 16-bit result it would be free to add partial sums in 16 bits, and
the row factors and the bias would come after a rounding.
"""

import torch
from torch import Tensor

from packmul.kernels import UnpackKernel
from packmul.kernels.quantize.dequantize import dequantizing
from packmul.layouts.tiles import MMA_CHANNELS, TILE_K, TiledLayout
from packmul.runtime import Gpu


class ScratchCall:
    def __init__(self, kernel: UnpackKernel, gpu: Gpu, layout: TiledLayout) -> None:
        self._gpu, self._layout, self._tokens = gpu, layout, kernel.config.tokens
        self._channels = min(kernel.config.channels, layout.m16_tiles * MMA_CHANNELS)
        shape = kernel.dequantizer.shape(self._channels // MMA_CHANNELS * layout.k_tiles)
        self._launch = gpu.launcher(kernel.binary(), shape)

    def __call__(self, x: Tensor, data: Tensor, bias: Tensor | None, y: Tensor) -> None:
        """x and y are matrices."""
        layout = self._layout
        factors = data[layout.row_scales_offset :].view(torch.float32)
        dense = x.new_empty(self._channels, layout.k_tiles * TILE_K)
        for first in range(0, layout.n, self._channels):
            channels = slice(first, min(first + self._channels, layout.n))
            strips = slice(first // MMA_CHANNELS, -(-channels.stop // MMA_CHANNELS))
            self._launch(dequantizing(layout, data, dense, strips, slice(0, layout.k_tiles)))
            weights = dense[: channels.stop - first, : x.shape[1]]
            for rows, out in zip(x.split(self._tokens), y.split(self._tokens), strict=True):
                sums = self._gpu.matmul(rows, weights.T)
                if bias is None:
                    torch.mul(sums, factors[channels], out=out[:, channels])
                else:
                    torch.addcmul(bias[channels], sums, factors[channels], out=out[:, channels])
