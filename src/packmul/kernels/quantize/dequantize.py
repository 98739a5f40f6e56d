"""Describes dequantize.cuh, which decodes weights into scratch memory for cuBLAS."""

import struct
from typing import NamedTuple

import torch

from packmul.formats.activations import FP4
from packmul.kernels.decoder import FLOAT_TYPES, Decoder, decoder
from packmul.kernels.decoder.quads import is_e5m2
from packmul.kernels.gemm.base import INPUT_TYPES, headers
from packmul.layouts.records import BLOCK_K, STRIP_CHANNELS, Record, RecordLayout
from packmul.runtime import LaunchShape, Program

_DEQUANTIZING = struct.Struct("3Q 2q 6I")
_WARPS = 8
_TABLE_ROUNDS = 4  # records a warp, so that a block writes four times the 32 KB of its table


class Dequantizer(NamedTuple):
    """Forward, it gives the weights that the other pipelines multiply, without their row factors.

    Backward, bfloat16 gets the weights themselves. float16 lacks the range, so factors stay out.
    """

    record: Record
    dtype: torch.dtype
    backward: bool

    def program(self) -> Program:
        record, dtype, backward = self
        micro_groups = record.groups if record.scheme.is_block_scaled else 0
        lines = [
            '#include "ptx/bytes.cuh"',
            "",
            f"using Output = {FLOAT_TYPES[dtype].cuda};",
            "using Input = Output;  // the decoder's name for it",
            f"using Cell = {_cell_type(record, dtype)};",
            f"constexpr int kWarps = {_WARPS}, kWarpBytes = {_warp_bytes(record)};",
            "constexpr int kTableOffset = kWarps * kWarpBytes;",
            f"constexpr int kInputBits = {record.placement.cell_bits};",
            f"constexpr int kCodeBytes = {record.code_bytes};",
            f"constexpr int kMicroGroups = {micro_groups};",
            f"constexpr bool kScales = {str(backward).lower()};",
            f"constexpr bool kFactors = {str(backward and dtype == torch.bfloat16).lower()};",
            "",
            self._decoder().source,
            '#include "quantize/dequantize.cuh"\n',
        ]
        return Program("packmul_dequantize", "\n".join(lines), headers())

    def shape(self, records: int) -> LaunchShape:
        """It suits any smaller number too."""
        table_bytes = self._decoder().table_bytes
        blocks = -(-records // (_WARPS * (_TABLE_ROUNDS if table_bytes else 1)))
        return LaunchShape(blocks, 32 * _WARPS, _WARPS * _warp_bytes(self.record) + table_bytes)

    def _decoder(self) -> Decoder:
        scheme = self.record.scheme
        if scheme.activations is None:
            return decoder(scheme, self.dtype, scale_sums=self.backward)
        return decoder(scheme, scheme.activations.dtype)


def dequantizing(
    layout: RecordLayout,
    data: torch.Tensor,
    dense: torch.Tensor,
    strips: slice,
    blocks: slice,
    experts: torch.Tensor | None = None,
) -> bytes:
    """The kernel's parameter."""
    addresses = data.data_ptr(), 0 if experts is None else experts.data_ptr(), dense.data_ptr()
    ranges = strips.start, strips.stop - strips.start, blocks.start, blocks.stop - blocks.start
    sizes = data.stride(0), layout.factors_offset, layout.strips
    return _DEQUANTIZING.pack(*addresses, *sizes, *ranges, 1 if experts is None else len(experts))


def _cell_type(record: Record, dtype: torch.dtype) -> str:
    """Of the weights in a fragment. Those of 4 bits pass through bfloat16."""
    if (activations := record.scheme.activations) is None or activations.dtype == FP4:
        return "BF16" if activations else INPUT_TYPES[dtype][0]
    return "F8E5M2" if is_e5m2(record) else INPUT_TYPES[activations.dtype][0]


def _warp_bytes(record: Record) -> int:
    return record.nbytes + STRIP_CHANNELS * (2 * BLOCK_K + 16)
