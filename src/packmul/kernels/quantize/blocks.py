"""Describes quantize_blocks.cuh and widen_blocks.cuh, which are launched like quantize.cuh."""

import struct

import torch

from packmul.formats.activations import FP4, Activations
from packmul.hardware import SCALED_MMA, SCALED_TCGEN05, Hardware
from packmul.kernels.gemm.base import INPUT_TYPES
from packmul.kernels.quantize.rows import HELD_VECTORS
from packmul.kernels.sources import headers
from packmul.runtime import Program

WIDENING = struct.Struct("3Q 3q")
"""`Widening`: codes, scales, values; the pitches of the first two; a row's vectors."""


def block_program(
    hardware: Hardware, x: torch.dtype, activations: Activations, widens: bool
) -> Program:
    converts = hardware.offers(SCALED_MMA) or hardware.offers(SCALED_TCGEN05)
    return _program(
        "quantize_blocks",
        activations,
        f"using Input = {INPUT_TYPES[x][0]};",
        f"constexpr float kLargest = {activations.largest};",
        f"constexpr int kExponentOffset = {activations.exponent_offset};",
        f"constexpr int kHeld = {HELD_VECTORS};",
        _flag("kStatic", activations.scaling == "static"),
        _flag("kClips", activations.has_outer or activations.rounding is not None),
        _flag("kWidens", widens),
        _flag("kConvertsFp4", converts),
    )


def widen_program(activations: Activations) -> Program:
    return _program("widen_blocks", activations)


def _program(name: str, activations: Activations, *constants: str) -> Program:
    bits, mantissa_bits = (4, 1) if activations.dtype == FP4 else (8, 3)
    lines = [
        '#include "numbers/block_scaled.cuh"',
        f"using Code = SmallFloat<{bits}, {mantissa_bits}>;",
        f"constexpr int kCodeBits = {bits};",
        _flag("kHasOuter", activations.has_outer),
        *constants,
        f'#include "quantize/{name.removeprefix("quantize_").removesuffix("_blocks")}.cuh"\n',
    ]
    return Program(f"packmul_{name}", "\n".join(lines), headers())


def _flag(name: str, value: bool) -> str:
    return f"constexpr bool {name} = {str(value).lower()};"
