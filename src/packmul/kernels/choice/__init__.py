"""Launches scores.cuh and choose.cuh, which pick each row's next token from its logits."""

import torch

from packmul.kernels.decoder import FLOAT_TYPES
from packmul.kernels.launch import Buffer, Number, Parameters, Recipe, Struct, small_kernel
from packmul.runtime import LaunchShape

MAX_VOCABULARY = 1 << 22  # leaves a token 10 bits of a histogram's bin

_SCORING = Struct(
    "Scoring",
    logits="const Logit::Bits*",
    seen="const u8*",  # [row][token], or null without a penalty
    scores="float4*",
    maxima="float*",
    penalty="double",
    row_stride="i64",
    vocabulary="u32",
    chunks="u32",
)
_CHOOSING = Struct(
    "Choosing",
    scores="const float4*",
    maxima="const float*",
    noise="const float*",  # [row][token], or null for greedy decoding
    seen="u8*",
    tokens="i64*",
    report="i64*",  # the same, but -1 where there is no distribution to sample from
    rate="double",  # log2(e) / temperature
    top_k="double",  # 0 keeps all
    top_p="double",
    most_gap="double",  # what min-p comes to
    unit="u32",
    vocabulary="u32",
    chunks="u32",
)
_CHUNK_TOKENS = 256
_BIN_BITS = 12
_SCORING_WARPS = 4


def choose(
    recipe: Recipe,
    logits: Buffer,
    tokens: Buffer,
    seen: Buffer | None,
    noise: Buffer | None,
    penalty: Number,
    **sampling: Number,
) -> None:
    """Writes `tokens`, marks them in `seen`, and makes the report the call's output.

    The numbers are the call's inputs, so that other settings need no other kernel or plan.
    """
    hardware, (rows, vocabulary) = recipe.hardware, logits.shape
    logits = logits if logits.row_stride else recipe.contiguous(logits)
    chunks = -(-vocabulary // _CHUNK_TOKENS)
    shared = {
        "scores": recipe.temporary((rows, chunks * _CHUNK_TOKENS), torch.float32),
        "maxima": recipe.temporary((rows, chunks), torch.float32),
        "seen": seen,
        "vocabulary": vocabulary,
        "chunks": chunks,
    }
    parameters: Parameters = {
        "Logit": FLOAT_TYPES[logits.dtype].cuda,
        "kChunkTokens": _CHUNK_TOKENS,
        "kWarps": _SCORING_WARPS,
    }
    recipe.launch(
        small_kernel(
            hardware, "scores", "ptx/types.cuh", parameters, _SCORING, "choice/scores.cuh"
        ),
        LaunchShape(rows * -(-chunks // _SCORING_WARPS), 32 * _SCORING_WARPS),
        _SCORING(logits=logits, penalty=penalty, row_stride=logits.row_stride, **shared),
    )

    warps, shared_bytes = 32 if chunks > 32 else 8, (4 << _BIN_BITS) + 512
    parameters = {
        "kChunkTokens": _CHUNK_TOKENS,
        "kWarps": warps,
        "kBinBits": _BIN_BITS,
        "kBins": 1 << _BIN_BITS,
        "kSharedBytes": shared_bytes,
    }
    source = "ptx/types.cuh", parameters, _CHOOSING, "choice/choose.cuh"
    report = recipe.output((rows,), torch.int64)
    unit = 1 << min(32 - vocabulary.bit_length(), 20)  # all tokens in one bin do not overflow it
    recipe.launch(
        small_kernel(hardware, "choose", *source),
        LaunchShape(rows, 32 * warps, shared_bytes, dependent=hardware.has_tma),
        _CHOOSING(noise=noise, tokens=tokens, report=report, unit=unit, **shared, **sampling),
    )
