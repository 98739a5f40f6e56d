"""Launches gate_gradient.cuh, the backward pass of a built-in gate."""

from packmul.epilogues.gates import ALPHA, LIMIT
from packmul.kernels.decoder import FLOAT_TYPES
from packmul.kernels.launch import Buffer, Parameters, Recipe, Struct, small_kernel
from packmul.runtime import LaunchShape

_JOB = Struct(
    "GateGradient",
    dy="const Result::Bits*",
    sums="const Sum::Bits*",
    dsums="Gradient::Bits*",
    units="float*",  # one for each token, with kRescales
    row_packets="u32",
)
_MAX_THREADS = 512
_PAIRS = 4  # whose 16-bit sums fill the widest load


def differentiate(
    recipe: Recipe, gate: str, dy: Buffer, sums: Buffer, dsums: Buffer, units: Buffer | None
) -> None:
    """`dy` is `[..., N / 2]`, and `sums` and `dsums` are `[..., N]`. All are contiguous."""
    hardware, m, row_pairs = recipe.hardware, dy.rows, dy.shape[-1]
    pairs = 1 if row_pairs % _PAIRS or dy.skew or sums.skew else _PAIRS
    parameters: Parameters = {
        "GATE": gate,
        "Result": FLOAT_TYPES[dy.dtype].cuda,
        "Sum": FLOAT_TYPES[sums.dtype].cuda,
        "Gradient": FLOAT_TYPES[dsums.dtype].cuda,
        "kPairs": pairs,
        "kRescales": units is not None,
        "kMaxThreads": _MAX_THREADS,
    }
    constants = f"constexpr float kLimit = {LIMIT}f, kAlpha = {ALPHA}f;\n"
    source = "ptx/types.cuh", parameters, constants, _JOB, "epilogue/gate_gradient.cuh"
    packets = row_pairs // pairs
    warps = -(-min(_MAX_THREADS, packets) // 32)
    recipe.launch(
        small_kernel(hardware, "gate_gradient", *source),
        LaunchShape(m, 32 * warps, shared_bytes=4 * warps, dependent=hardware.has_tma),
        _JOB(dy=dy, sums=sums, dsums=dsums, units=units, row_packets=packets),
    )
