"""Launches dequantize.cuh, which decodes weights into scratch memory for cuBLAS."""

from typing import NamedTuple

import torch

from packmul.formats.activations import FP4
from packmul.hardware import Hardware
from packmul.kernels.decoder import FLOAT_TYPES, Decoder, decoder
from packmul.kernels.decoder.quads import is_e5m2
from packmul.kernels.gemm.base import INPUT_TYPES
from packmul.kernels.launch import Buffer, Parameters, Recipe, SmallKernel, Struct, small_kernel
from packmul.layouts.tiles import MMA_CHANNELS, TILE_K, TiledLayout, WeightTile
from packmul.runtime import LaunchShape

_DEQUANTIZING = Struct(
    "Dequantizing",
    weight="const u8*",
    experts="const int*",  # one for each matrix, or null; a negative one's matrix is not written
    dense="u16*",  # [matrices][m16_tiles * kMmaChannels][k_tiles * kTileK]
    expert_bytes="i64",
    row_scales_offset="i64",
    weight_m16_tiles="u32",
    first_m16_tile="u32",
    m16_tiles="u32",
    first_k_tile="u32",
    k_tiles="u32",
    matrices="u32",
)
_WARPS = 8
_TABLE_ROUNDS = 4  # weight tiles a warp, so that a CTA writes four times the 32 KB of its table


class Dequantizer(NamedTuple):
    """Forward, it gives the weights that the other pipelines multiply, without their row scales.

    Backward, bfloat16 gets the weights themselves. float16 lacks the range, so row scales stay out.
    """

    weight_tile: WeightTile
    dtype: torch.dtype
    backward: bool

    def kernel(self, hardware: Hardware) -> SmallKernel:
        weight_tile, dtype, backward = self
        parameters: Parameters = {
            "Output": FLOAT_TYPES[dtype].cuda,
            "kWarps": _WARPS,
            "kWarpBytes": _warp_bytes(weight_tile),
            "kTableOffset": _WARPS * _warp_bytes(weight_tile),
            **self.weight_parameters(),
            "kRowScales": backward and dtype == torch.bfloat16,
        }
        source = parameters, self.decoder().source, _DEQUANTIZING, "quantize/dequantize.cuh"
        return small_kernel(hardware, "dequantize", "numbers/bytes.cuh", *source)

    def launch(
        self,
        recipe: Recipe,
        layout: TiledLayout,
        data: Buffer,
        dense: Buffer,
        m16_tiles: range,
        k_tiles: range,
        experts: Buffer | None = None,
    ) -> None:
        """Decodes these tiles of the weight, or of each listed expert, to the start of `dense`."""
        matrices, table_bytes = experts.shape[0] if experts else 1, self.decoder().table_bytes
        weight_tiles = matrices * len(m16_tiles) * len(k_tiles)
        ctas = -(-weight_tiles // (_WARPS * (_TABLE_ROUNDS if table_bytes else 1)))
        recipe.launch(
            self.kernel(recipe.hardware),
            LaunchShape(ctas, 32 * _WARPS, _WARPS * _warp_bytes(self.weight_tile) + table_bytes),
            _DEQUANTIZING(
                weight=data,
                experts=experts,
                dense=dense,
                expert_bytes=data.strides[0],
                row_scales_offset=layout.row_scales_offset,
                weight_m16_tiles=layout.m16_tiles,
                first_m16_tile=m16_tiles.start,
                m16_tiles=len(m16_tiles),
                first_k_tile=k_tiles.start,
                k_tiles=len(k_tiles),
                matrices=matrices,
            ),
        )

    def weight_parameters(self) -> Parameters:
        """Returns what weights.cuh needs, beside the decoder."""
        weight_tile, dtype, backward = self
        return {
            "Cell": _cell_type(weight_tile, dtype),
            "kInputBits": weight_tile.placement.cell_bits,
            "kCodeBytes": weight_tile.code_bytes,
            "kScaleGroups": weight_tile.groups if weight_tile.scheme.is_block_scaled else 0,
            "kScales": backward,
        }

    @property
    def has_e4m3_cells(self) -> bool:
        return _cell_type(self.weight_tile, self.dtype) == "F8E4M3"

    def decoder(self, in_order: bool = True) -> Decoder:
        if (activations := self.weight_tile.scheme.activations) is None:
            return decoder(self.weight_tile, self.dtype, self.backward, in_order)
        return decoder(self.weight_tile, activations.dtype, scale_sums=True)


def _cell_type(weight_tile: WeightTile, dtype: torch.dtype) -> str:
    """Names the type of the weights in a fragment. Those of 4 bits pass through bfloat16."""
    if (activations := weight_tile.scheme.activations) is None or activations.dtype == FP4:
        return "BF16" if activations else INPUT_TYPES[dtype][0]
    return "F8E5M2" if is_e5m2(weight_tile) else INPUT_TYPES[activations.dtype][0]


def _warp_bytes(weight_tile: WeightTile) -> int:
    return weight_tile.nbytes + MMA_CHANNELS * (2 * TILE_K + 16)
