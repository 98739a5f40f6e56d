"""Describes quantize.cuh."""

import struct

import torch

from packmul.formats.activations import Activations
from packmul.hardware import Hardware
from packmul.kernels.gemm.base import INPUT_TYPES
from packmul.kernels.sources import headers
from packmul.runtime import LaunchShape, Program

QUANTIZING = struct.Struct("4Q 2q 2I")
"""`Quantizing`: x, codes, scales, the static scale; the two pitches; the two rows' vectors."""

VECTOR_VALUES = 8
HELD_VECTORS = 4
_MAX_THREADS = 1024
_EARLY_TOKENS = 16  # on an H100, 64 gain 0.3 us on some shapes and lose 2 on others


def quantize_program(x: torch.dtype, activations: Activations) -> Program:
    lines = [
        '#include "numbers/bytes.cuh"',
        f"using Input = {INPUT_TYPES[x][0]};",
        f"using Code = {INPUT_TYPES[activations.dtype][0]};",
        f"constexpr float kLargest = {activations.largest};",
        f"constexpr int kHeld = {HELD_VECTORS};",
        f"constexpr bool kBlockScales = {str(activations.scaling == 'group').lower()};",
        f"constexpr bool kStatic = {str(activations.scaling == 'static').lower()};",
        f"constexpr bool kPowerOfTwo = {str(activations.rounding is not None).lower()};",
        '#include "quantize/rows.cuh"\n',
    ]
    return Program("packmul_quantize", "\n".join(lines), headers())


def quantize_shape(hardware: Hardware, m: int, k: int) -> LaunchShape:
    warps = -(-k // (32 * HELD_VECTORS * VECTOR_VALUES))
    threads = min(32 * warps, _MAX_THREADS)
    # Launched early, many blocks would crowd onto the few SMs that the previous kernel leaves idle.
    dependent = hardware.has_tma and m <= _EARLY_TOKENS
    return LaunchShape(m, threads, shared_bytes=4 * 32, dependent=dependent)
