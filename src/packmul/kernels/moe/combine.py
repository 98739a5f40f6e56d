"""Launches combine.cuh, which adds up the weighted results of each token's experts."""

from packmul.kernels.decoder import FLOAT_TYPES
from packmul.kernels.epilogue import VECTOR_CHANNELS
from packmul.kernels.launch import Buffer, Parameters, Recipe, Struct, small_kernel
from packmul.kernels.moe.routing import indices
from packmul.runtime import LaunchShape

_COMBINING = Struct(
    "Combining",
    results="const float4*",  # [row][vector]
    places="const int*",  # for each id, its row or -1; or null if rows come in the ids' order
    ids="Indices",
    weights="const Weight::Bits*",
    y="Output::Bits*",
    n="int",
    top_k="int",
    experts="int",
)
_THREADS = 128
_MAX_BATCH = 8


def combine(
    recipe: Recipe,
    results: Buffer,
    places: Buffer | None,
    ids: Buffer,
    weights: Buffer,
    y: Buffer,
    experts: int,
) -> None:
    """The rows of `results` are padded to whole vectors. All buffers are contiguous."""
    hardware, n, top_k = recipe.hardware, y.shape[-1], ids.shape[-1]
    parameters: Parameters = {
        "Weight": FLOAT_TYPES[weights.dtype].cuda,
        "Output": FLOAT_TYPES[y.dtype].cuda,
        "kThreads": _THREADS,
        "kBatch": min(top_k, _MAX_BATCH),
        "kAlignedOutput": n % VECTOR_CHANNELS == 0,
    }
    source = "moe/routing.cuh", parameters, _COMBINING, "moe/combine.cuh"
    ctas = y.rows * -(-n // (VECTOR_CHANNELS * _THREADS))
    recipe.launch(
        small_kernel(hardware, "combine", *source),
        LaunchShape(ctas, _THREADS, dependent=hardware.has_tma),
        _COMBINING(
            results=results,
            places=places,
            ids=indices(ids),
            weights=weights,
            y=y,
            n=n,
            top_k=top_k,
            experts=experts,
        ),
    )
