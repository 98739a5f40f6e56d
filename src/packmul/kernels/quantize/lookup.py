"""Launches lookup.cuh, which decodes the rows of a weight that ids name."""

import torch

from packmul.kernels.decoder import FLOAT_TYPES
from packmul.kernels.launch import Buffer, Parameters, Recipe, Struct, small_kernel
from packmul.kernels.quantize.dequantize import Dequantizer
from packmul.layouts.tiles import TiledLayout
from packmul.runtime import LaunchShape

_LOOKUP = Struct(
    "Lookup",
    weight="const u8*",
    row_scales="const float*",
    columns="const int*",  # with act-order, each stored column's place in y
    ids="const Id*",
    y="Output::Bits*",  # [id][k]
    n="u32",
    k="u32",
    stored_k="u32",
    m16_tiles="u32",
    k_tiles="u32",
)
_ID_TYPES = {torch.int32: "int", torch.int64: "i64"}
_WARPS = 8


def look_up(
    recipe: Recipe,
    layout: TiledLayout,
    data: Buffer,
    columns: Buffer | None,
    ids: Buffer,
    y: Buffer,
) -> None:
    """All buffers are contiguous."""
    # Of the two types that codes decode to, float16 is the more precise. Scales stay out of it.
    dequantizer = Dequantizer(layout.weight_tile, torch.float16, backward=True)
    decoder, tiles_bytes = dequantizer.decoder(), _WARPS * layout.weight_tile.nbytes
    parameters: Parameters = {
        "Output": FLOAT_TYPES[y.dtype].cuda,
        "Id": _ID_TYPES[ids.dtype],
        "kWarps": _WARPS,
        "kTableOffset": tiles_bytes,
        "kActOrder": columns is not None,
        **dequantizer.weight_parameters(),
    }
    source = "numbers/bytes.cuh", parameters, decoder.source, _LOOKUP, "quantize/lookup.cuh"
    ctas, shared_bytes = y.rows * -(-layout.k_tiles // _WARPS), tiles_bytes + decoder.table_bytes
    recipe.launch(
        small_kernel(recipe.hardware, "lookup", *source),
        LaunchShape(ctas, 32 * _WARPS, shared_bytes, dependent=recipe.hardware.has_tma),
        _LOOKUP(
            weight=data,
            row_scales=data.at(layout.row_scales_offset),
            columns=columns,
            ids=ids,
            y=y,
            n=layout.n,
            k=y.shape[-1],
            stored_k=layout.k,
            m16_tiles=layout.m16_tiles,
            k_tiles=layout.k_tiles,
        ),
    )
