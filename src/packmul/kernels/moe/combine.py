"""Describes combine.cuh."""

import struct

import torch

from packmul.hardware import Hardware
from packmul.kernels.decoder import FLOAT_TYPES
from packmul.kernels.epilogue import VECTOR_CHANNELS
from packmul.kernels.sources import headers
from packmul.runtime import LaunchShape, Program

COMBINING = struct.Struct("2Q Qq 2Q 3i 4x")
"""`Combining`: results, places; ids and their size; weights, y; n, top_k, experts."""

_THREADS = 128
_MAX_BATCH = 8


def combine_program(weights: torch.dtype, out: torch.dtype, n: int, top_k: int) -> Program:
    lines = [
        '#include "ptx/types.cuh"',
        f"using Weight = {FLOAT_TYPES[weights].cuda};",
        f"using Output = {FLOAT_TYPES[out].cuda};",
        f"constexpr int kThreads = {_THREADS}, kBatch = {min(top_k, _MAX_BATCH)};",
        f"constexpr bool kAlignedOutput = {str(n % VECTOR_CHANNELS == 0).lower()};",
        '#include "moe/combine.cuh"\n',
    ]
    return Program("packmul_combine", "\n".join(lines), headers())


def combine_shape(hardware: Hardware, tokens: int, n: int) -> LaunchShape:
    blocks = tokens * -(-n // (VECTOR_CHANNELS * _THREADS))
    return LaunchShape(blocks, _THREADS, dependent=hardware.has_tma)
