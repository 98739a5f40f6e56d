"""Launches rows.cuh, blocks.cuh and widen.cuh, which bring x into the form that a matmul reads."""

import struct

import torch

from packmul.formats.activations import FP4, Activations
from packmul.formats.block_scaled import OUTER_BYTES
from packmul.hardware import SCALED_MMA, SCALED_TCGEN05
from packmul.kernels.gemm.base import INPUT_TYPES
from packmul.kernels.launch import (
    COPY_BYTES,
    MAX_PITCH,
    Arguments,
    Buffer,
    Parameters,
    Recipe,
    Source,
    Struct,
    padded_columns,
    small_kernel,
)
from packmul.layouts.tiles import TILE_K, TiledLayout
from packmul.runtime import LaunchShape

_QUANTIZING = Struct(
    "Quantizing",
    x="const u8*",
    codes="u8*",
    scales="float*",  # [word][token], since the matmul fetches one word for many tokens at a time
    static_scale="const float*",  # or null
    x_pitch="i64",  # in bytes, as is the next
    code_pitch="i64",
    vectors="u32",  # in a row of x
    code_vectors="u32",  # in a row of codes, which is padded with zeros
)
_WIDENING = Struct(
    "Widening",
    codes="const u8*",  # rows are aligned, and padded with zeros
    scales="const u8*",  # [token][byte], after the token's own scale if kHasOuter
    values="u8*",
    code_pitch="i64",
    scale_pitch="i64",
    vectors="i64",  # in a row
)

_VECTOR_VALUES = 8
_HELD_VECTORS = 4
_WORD_BYTES = 4
_MAX_THREADS = 1024
_PDL_TOKENS = 16  # on an H100, 64 gain 0.3 us on some shapes and lose 2 on others


def padded_k(layout: TiledLayout) -> int:
    """Returns the number of values in a row of the x that the matmul reads."""
    activations = layout.scheme.activations
    if activations is None or layout.widens_x:
        return padded_columns(layout.k, 2)
    return layout.k + -layout.k % (COPY_BYTES * (2 if activations.dtype == FP4 else 1))


def matmul_input(
    recipe: Recipe, layout: TiledLayout, x: Buffer, x_scales: Buffer | None
) -> tuple[Buffer, Buffer | None]:
    """Returns x as a matrix of aligned rows, and its scales as `[M, word]`.

    `x_scales` is as ops/operators.py describes it.
    """
    x, activations = recipe.aligned_rows(x), layout.scheme.activations
    if activations is None:
        return x, None
    if x.dtype.itemsize > 1:
        return _quantize(recipe, layout, activations, x, x_scales)
    assert x_scales is not None
    if not activations.block:
        if x_scales.pitch > MAX_PITCH:
            x_scales = recipe.padded(x_scales, x_scales.shape[1])
        return x, x_scales

    words = _scale_words(activations, layout.k)
    is_ready = x_scales.is_contiguous and x_scales.skew % _WORD_BYTES == 0
    if not is_ready or x_scales.shape[1] != _WORD_BYTES * words:
        x_scales = recipe.padded(x_scales, _WORD_BYTES * words)
    x_scales = x_scales._replace(shape=(x.rows, words), strides=(words, 1), dtype=torch.int32)
    if not layout.widens_x:
        return x, x_scales
    values = _widen(recipe, layout, activations, x, x_scales)
    return values, x_scales if activations.has_outer else None


def scale_parameters(x: torch.dtype, activations: Activations) -> Parameters:
    """Returns what scale.cuh needs, to round to 8 bits."""
    return {
        **_rounding(x, activations),
        "Code": INPUT_TYPES[activations.dtype][0],
        "kPowerOfTwo": activations.rounding is not None,
        "kBoundBits": struct.unpack("i", struct.pack("f", activations.bound or 0))[0],
    }


def _rounding(x: torch.dtype, activations: Activations) -> Parameters:
    return {
        "Input": INPUT_TYPES[x][0],
        "kLargestCode": activations.largest,
        "kStatic": activations.scaling == "static",
    }


def _quantize(
    recipe: Recipe, layout: TiledLayout, activations: Activations, x: Buffer, static: Buffer | None
) -> tuple[Buffer, Buffer | None]:
    hardware, m, values = recipe.hardware, x.rows, padded_k(layout)
    parameters: Parameters = {"kHeld": _HELD_VECTORS}
    if activations.block:
        name, header = "quantize_blocks", "quantize/blocks.cuh"
        parameters |= {
            **_rounding(x.dtype, activations),
            **_block_format(activations),
            "kExponentOffset": activations.exponent_offset,
            "kClips": activations.has_outer or activations.rounding is not None,
            "kWidens": layout.widens_x,
            "kConvertsFp4": hardware.offers(SCALED_MMA) or hardware.offers(SCALED_TCGEN05),
        }
        words = (
            int(activations.has_outer) if layout.widens_x else _scale_words(activations, layout.k)
        )
    else:
        name, header, words = "quantize", "quantize/rows.cuh", activations.groups(layout.k)
        parameters |= scale_parameters(x.dtype, activations)
        parameters["kBlockScales"] = activations.scaling == "group"
    dtype = torch.bfloat16 if layout.widens_x else activations.dtype
    form = ((m, values // 2), torch.uint8) if dtype == FP4 else ((m, values), dtype)
    codes = recipe.temporary(*form)
    scales = recipe.temporary((m, words), torch.int32, (1, m)) if words else None
    arguments = _QUANTIZING(
        x=x,
        codes=codes,
        scales=scales,
        static_scale=static,
        x_pitch=x.pitch,
        code_pitch=codes.pitch,
        vectors=-(-layout.k // _VECTOR_VALUES),
        code_vectors=values // _VECTOR_VALUES,
    )
    _launch(recipe, layout, m, arguments, name, parameters, _QUANTIZING, header)
    return codes, scales


def _widen(
    recipe: Recipe, layout: TiledLayout, activations: Activations, codes: Buffer, scales: Buffer
) -> Buffer:
    values = recipe.temporary((codes.rows, padded_k(layout)), torch.bfloat16)
    arguments = _WIDENING(
        codes=codes,
        scales=scales,
        values=values,
        code_pitch=codes.pitch,
        scale_pitch=scales.pitch,
        vectors=padded_k(layout) // _VECTOR_VALUES,
    )
    source = _block_format(activations), _WIDENING, "quantize/widen.cuh"
    _launch(recipe, layout, codes.rows, arguments, "widen_blocks", *source)
    return values


def _block_format(activations: Activations) -> Parameters:
    bits, mantissa_bits = (4, 1) if activations.dtype == FP4 else (8, 3)
    code = f"SmallFloat<{bits}, {mantissa_bits}>"
    return {"Code": code, "kCodeBits": bits, "kHasOuter": activations.has_outer}


def _launch(
    recipe: Recipe, layout: TiledLayout, m: int, arguments: Arguments, name: str, *source: Source
) -> None:
    """Gives each token a CTA."""
    kernel = small_kernel(recipe.hardware, name, "numbers/block_scaled.cuh", *source)
    threads = min(32 * -(-layout.k // (32 * _HELD_VECTORS * _VECTOR_VALUES)), _MAX_THREADS)
    # With PDL, many CTAs would crowd onto the few SMs that the previous kernel leaves idle.
    dependent = recipe.hardware.has_tma and m <= _PDL_TOKENS
    recipe.launch(kernel, LaunchShape(m, threads, 4 * 32, dependent=dependent), arguments)


def _scale_words(activations: Activations, k: int) -> int:
    """Counts the words that hold a token's block scales, which are padded to whole k-tiles."""
    nbytes = activations.groups(k + -k % TILE_K) + OUTER_BYTES * activations.has_outer
    return nbytes // _WORD_BYTES
