"""Launches attention.cuh, and after it merge.cuh if one cluster is too few for a head's keys."""

from typing import NamedTuple

import torch

from packmul.hardware import MAX_CLUSTER, RESERVED_SHARED_BYTES, Hardware
from packmul.kernels.decoder import FLOAT_TYPES
from packmul.kernels.gemm.base import INPUT_TYPES
from packmul.kernels.gemm.sm80 import mma_sync
from packmul.kernels.launch import Buffer, Parameters, Recipe, Struct, small_kernel
from packmul.runtime import LaunchShape

WIDTHS = range(16, 257, 16)
"""These are the widths of a head that the kernel takes."""

_ATTENDING = Struct(
    "Attending",
    query="const Input::Bits*",
    key="const Input::Bits*",
    value="const Input::Bits*",
    query_stride="i64",  # between sequences
    key_stride="i64",
    value_stride="i64",
    keys="Input::Bits*",
    values="Input::Bits*",
    length="const u32*",
    padding="const u32*",
    rotations="const float*",
    query_gain="const Input::Bits*",
    key_gain="const Input::Bits*",
    sinks="const Input::Bits*",
    y="Input::Bits*",
    shares="float4*",  # [sequence][head][cluster][row of shares]; null if there is one cluster
    key_heads="int",
    group="int",  # the query heads that share a key
    capacity="int",
    window="int",
    clusters="int",  # that divide a head's keys
    scale="float",
    softcap="float",
    epsilon="float",
    gain_offset="float",
)
_MERGING = Struct("Merging", shares="const float4*", y="Input::Bits*", clusters="int")

_TILE_KEYS, _MAX_HEADS = 16, 8  # the rows and the columns of an MMA
# The most warps, and stages of each. On an H100 each gains 1.4 us over the other with Llama-3-8B's
# heads: the first for one sequence of 2,100 tokens, and the second for 32 of 192.
_FEW_CTAS, _MANY_CTAS = (6, 3), (8, 1)
_LEAST_KEYS = 64  # for which another CTA is worth it
_CTA_BYTES_PER_S = 60e9  # about what one CTA reads of the cache
_MERGE_SECONDS = 2e-6  # that a second kernel adds, on an H100


class AttentionCall(NamedTuple):
    """Attends from a new token of each sequence, and adds its key and value to the cache.

    The inputs are:

    query, key, value      `[batch, heads * width]`, with dense rows that are aligned to 8 bytes
    keys, values           the cache, `[batch, capacity, key heads, width]`
    length                 int32 `[1]`: the columns in use, the new token's included
    padding                int32 `[batch]`: the leading columns that hold no token
    rotations              float32 `[capacity, width]`, a position's cosines and then its sines
    query_gain, key_gain   `[width]`, for an RMSNorm of each head
    sinks                  `[heads]`

    Each of the last three lines may be None.
    """

    scale: float
    window: int | None = None
    softcap: float | None = None
    epsilon: float = 0.0
    gain_offset: float = 0.0  # Gemma's norms multiply by 1 + gain

    def record(
        self,
        recipe: Recipe,
        _: object,
        query: Buffer,
        key: Buffer,
        value: Buffer,
        keys: Buffer,
        values: Buffer,
        length: Buffer,
        padding: Buffer,
        rotations: Buffer | None,
        query_gain: Buffer | None,
        key_gain: Buffer | None,
        sinks: Buffer | None,
    ) -> None:
        hardware, (batch, capacity, key_heads, width) = recipe.hardware, keys.shape
        group, window = (
            query.shape[-1] // (key_heads * width),
            min(self.window or capacity, capacity),
        )
        heads, rows = min(group, _MAX_HEADS), batch * key_heads * group
        tasks = batch * key_heads * -(-group // heads)
        cluster, clusters = _divide_keys(hardware, tasks, window, width)
        warps, stages, shared_bytes = _plan_memory(hardware, width, heads, tasks)

        y = recipe.output(query.shape, query.dtype)
        shares = (
            recipe.temporary((rows, clusters, width + 4), torch.float32) if clusters > 1 else None
        )
        common: Parameters = {"Input": FLOAT_TYPES[y.dtype].cuda, "kWidth": width}
        parameters: Parameters = {
            "MmaSum": "float",
            "kCapsScores": bool(self.softcap),
            "kHeads": heads,
            "kWarps": warps,
            "kStages": stages,
            "kClusterCtas": cluster,
            "CLUSTER_DIMS": f"__cluster_dims__({cluster})" if cluster > 1 else "",
        }
        operand = INPUT_TYPES[y.dtype][1]
        source = common | parameters, mma_sync(16, "f32", operand, operand), _ATTENDING
        recipe.launch(
            small_kernel(hardware, "attention", "ptx/types.cuh", *source, "step/attention.cuh"),
            LaunchShape(
                tasks * cluster * clusters, 32 * warps, shared_bytes, cluster, hardware.has_tma
            ),
            _ATTENDING(
                query=query,
                key=key,
                value=value,
                query_stride=query.row_stride,
                key_stride=key.row_stride,
                value_stride=value.row_stride,
                keys=keys,
                values=values,
                length=length,
                padding=padding,
                rotations=rotations,
                query_gain=query_gain,
                key_gain=key_gain,
                sinks=sinks,
                y=y,
                shares=shares,
                key_heads=key_heads,
                group=group,
                capacity=capacity,
                window=window,
                clusters=clusters,
                scale=self.scale,
                softcap=self.softcap,
                epsilon=self.epsilon,
                gain_offset=self.gain_offset,
            ),
        )
        if shares:
            recipe.launch(
                small_kernel(
                    hardware, "merge", "ptx/types.cuh", common, _MERGING, "step/merge.cuh"
                ),
                LaunchShape(rows, width // 4, dependent=hardware.has_tma),
                _MERGING(shares=shares, y=y, clusters=clusters),
            )


def _divide_keys(hardware: Hardware, tasks: int, keys: int, width: int) -> tuple[int, int]:
    """Returns the CTAs of a cluster, and the clusters that divide at most so many keys."""
    ctas = max(1, min(hardware.sms // tasks, keys // _LEAST_KEYS))
    sizes = (1, 2, 4, MAX_CLUSTER)
    cluster = max(size for size in sizes if size <= ctas and hardware.clusters(size))
    rates = (n * tasks * _CTA_BYTES_PER_S for n in (cluster, ctas // cluster * cluster))
    few, many = (tasks * keys * 4 * width / min(x, hardware.memory_bytes_per_s) for x in rates)
    return cluster, ctas // cluster if few > many + _MERGE_SECONDS else 1


def _plan_memory(hardware: Hardware, width: int, heads: int, tasks: int) -> tuple[int, int, int]:
    """Returns the warps, the stages of each, and the bytes. Half an SM is left to a matmul."""
    row_bytes = 2 * width + 16
    fixed, stage_bytes = (
        (2 + heads) * row_bytes + 4 * heads * (width + 4),
        2 * _TILE_KEYS * row_bytes,
    )
    tiles = (hardware.shared_bytes // 2 - RESERVED_SHARED_BYTES - fixed) // stage_bytes
    warps, stages = _MANY_CTAS if tasks > hardware.sms else _FEW_CTAS
    warps = min(warps, tiles)
    stages = min(stages, tiles // warps)
    return warps, stages, fixed + warps * stages * stage_bytes
