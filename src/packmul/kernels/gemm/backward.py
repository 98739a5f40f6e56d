"""Describes the kernels of the backward pass: the usual pipelines, fed with the transpose of W.

Their `channels` are W's columns, and their K is W's rows. See decoder/slabs.cuh.
"""

import torch

from packmul.formats import IntegerFormat
from packmul.kernels.decoder import Decoder
from packmul.kernels.gemm.base import Kernel, Types, require
from packmul.kernels.gemm.sm80 import MmaKernel
from packmul.kernels.gemm.sm90 import WgmmaKernel
from packmul.kernels.quantize.dequantize import Dequantizer
from packmul.kernels.sources import definitions
from packmul.layouts.row_scales import are_powers
from packmul.layouts.tiles import MMA_CHANNELS, TILE_K, WeightTile

_STEPS = TILE_K // MMA_CHANNELS
_LENGTH_STEP = 64  # a shorter main loop would only wait for its decoder, and each is slow to build
_INT4_STEP = 14  # instructions, beyond those of the forward pass

_SOURCE = """\
namespace stored {{
{parameters}{decoder}#include "quantize/weights.cuh"
}}  // namespace stored

{row_scales}#include "decoder/{header}"
"""


def takes_row_scales(dtype: torch.dtype) -> bool:
    """Tells whether a gradient of this type has the range for weights with their row scales."""
    return dtype == torch.bfloat16


class BackwardKernel(Kernel):
    """What the two pipelines share."""

    def _choose_decoder(self) -> Decoder:
        types, scheme = self.types, self.types.scheme
        in_pairs = not (scheme.activations or types.wide_scales or _rounds_row_scales(types))
        dequantizer = Dequantizer(self.weight_tile, types.x, backward=not in_pairs)
        stored = dequantizer.decoder(in_order=False)
        is_int4 = in_pairs and _is_plain_int4(self.weight_tile)
        source = _SOURCE.format(
            header="backward_int4.cuh" if is_int4 else "backward.cuh",
            parameters=definitions(dequantizer.weight_parameters()),
            decoder=stored.body,
            row_scales=definitions({"kRowScales": takes_row_scales(types.x)}),
        )
        # For each step: three loads, the scales, twelve to trade, and ten or 28 for the weights.
        # Every warp repeats what the stored decoder does for a whole group.
        each_step = 15 + stored.group_instructions + (10 if in_pairs else 28)
        if dequantizer.has_e4m3_cells and not self.hardware.has_fp8:
            each_step += 8 * 6  # to widen them without a conversion instruction
        instructions = stored.instructions + _STEPS * (_INT4_STEP if is_int4 else each_step)
        return stored._replace(
            includes=f'{stored.includes}#include "numbers/block_scaled.cuh"\n',
            body=source,
            registers=(3 + 2 * scheme.has_zeros if is_int4 else 4) * _STEPS + 2 * is_int4,
            instructions=instructions,
            sum_groups=1,
        )

    def _configure(self) -> None:
        config = self.config
        require(config.channels % TILE_K == 0, "the backward pass needs multiples of 128 channels")
        require(not config.scale_sums, "the backward pass has no scale_sums")
        if self.types.grouped:
            self.lengths = [*range(_LENGTH_STEP, config.tokens, _LENGTH_STEP), config.tokens]
        self.part_bytes += 4 * TILE_K * takes_row_scales(self.types.x)
        # Autograd's hooks may have only just copied the weights, with nothing to fence that.
        self.is_dependent = False
        super()._configure()  # type: ignore[safe-super]


class BackwardMmaKernel(BackwardKernel, MmaKernel):
    pass


class BackwardWgmmaKernel(BackwardKernel, WgmmaKernel):
    pass


BACKWARD_PIPELINES = {"mma": BackwardMmaKernel, "wgmma": BackwardWgmmaKernel}


def _is_plain_int4(tile: WeightTile) -> bool:
    format = tile.scheme.format
    return isinstance(format, IntegerFormat) and format.bits == 4 and tile.groups == 1


def _rounds_row_scales(types: Types) -> bool:
    return takes_row_scales(types.x) and not are_powers(types.scheme)
