"""Describes dequantize.cuh, which decodes weights into scratch memory for cuBLAS."""

import struct
from typing import NamedTuple

import torch

from packmul.formats.activations import FP4
from packmul.kernels.decoder import FLOAT_TYPES, Decoder, decoder
from packmul.kernels.decoder.quads import is_e5m2
from packmul.kernels.gemm.base import INPUT_TYPES
from packmul.kernels.sources import headers
from packmul.layouts.tiles import MMA_CHANNELS, TILE_K, TiledLayout, WeightTile
from packmul.runtime import LaunchShape, Program

_DEQUANTIZING = struct.Struct("3Q 2q 6I")
_WARPS = 8
_TABLE_ROUNDS = 4  # records a warp, so that a block writes four times the 32 KB of its table


class Dequantizer(NamedTuple):
    """Forward, it gives the weights that the other pipelines multiply, without their row factors.

    Backward, bfloat16 gets the weights themselves. float16 lacks the range, so factors stay out.
    """

    weight_tile: WeightTile
    dtype: torch.dtype
    backward: bool

    def program(self) -> Program:
        weight_tile, dtype, backward = self
        micro_groups = weight_tile.groups if weight_tile.scheme.is_block_scaled else 0
        lines = [
            '#include "numbers/bytes.cuh"',
            "",
            f"using Output = {FLOAT_TYPES[dtype].cuda};",
            "using Input = Output;  // the decoder's name for it",
            f"using Cell = {_cell_type(weight_tile, dtype)};",
            f"constexpr int kWarps = {_WARPS}, kWarpBytes = {_warp_bytes(weight_tile)};",
            "constexpr int kTableOffset = kWarps * kWarpBytes;",
            f"constexpr int kInputBits = {weight_tile.placement.cell_bits};",
            f"constexpr int kCodeBytes = {weight_tile.code_bytes};",
            f"constexpr int kMicroGroups = {micro_groups};",
            f"constexpr bool kScales = {str(backward).lower()};",
            f"constexpr bool kFactors = {str(backward and dtype == torch.bfloat16).lower()};",
            "",
            self._decoder().source,
            '#include "quantize/dequantize.cuh"\n',
        ]
        return Program("packmul_dequantize", "\n".join(lines), headers())

    def shape(self, weight_tiles: int) -> LaunchShape:
        """It suits any smaller number too."""
        table_bytes = self._decoder().table_bytes
        blocks = -(-weight_tiles // (_WARPS * (_TABLE_ROUNDS if table_bytes else 1)))
        return LaunchShape(
            blocks, 32 * _WARPS, _WARPS * _warp_bytes(self.weight_tile) + table_bytes
        )

    def _decoder(self) -> Decoder:
        scheme = self.weight_tile.scheme
        if scheme.activations is None:
            return decoder(scheme, self.dtype, scale_sums=self.backward)
        return decoder(scheme, scheme.activations.dtype)


def dequantizing(
    layout: TiledLayout,
    data: torch.Tensor,
    dense: torch.Tensor,
    strips: slice,
    blocks: slice,
    experts: torch.Tensor | None = None,
) -> bytes:
    """The kernel's parameter."""
    addresses = data.data_ptr(), 0 if experts is None else experts.data_ptr(), dense.data_ptr()
    ranges = strips.start, strips.stop - strips.start, blocks.start, blocks.stop - blocks.start
    sizes = data.stride(0), layout.row_scales_offset, layout.m16_tiles
    return _DEQUANTIZING.pack(*addresses, *sizes, *ranges, 1 if experts is None else len(experts))


def _cell_type(weight_tile: WeightTile, dtype: torch.dtype) -> str:
    """Of the weights in a fragment. Those of 4 bits pass through bfloat16."""
    if (activations := weight_tile.scheme.activations) is None or activations.dtype == FP4:
        return "BF16" if activations else INPUT_TYPES[dtype][0]
    return "F8E5M2" if is_e5m2(weight_tile) else INPUT_TYPES[activations.dtype][0]


def _warp_bytes(weight_tile: WeightTile) -> int:
    return weight_tile.nbytes + MMA_CHANNELS * (2 * TILE_K + 16)
