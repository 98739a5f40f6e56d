"""A small model of how long a call takes.

CTAs run in waves. In each *round* of a wave every math warp takes its weight tiles for one k-tile,
and the round lasts as long as its busiest resource needs: the warp schedulers, one warp's own chain
of instructions, shared memory, a loader, the L2, memory, or the latency that the stages must hide.
"""

import statistics
from typing import NamedTuple

import torch

from packmul.hardware import Hardware
from packmul.kernels import Kernel, Types, UnpackKernel
from packmul.kernels.gemm.sm80 import MmaKernel
from packmul.kernels.gemm.sm90 import Wgmma8Kernel, WgmmaKernel
from packmul.kernels.gemm.sm100 import Tcgen05Kernel
from packmul.layouts.tiles import MMA_CHANNELS, TILE_K, WeightTile
from packmul.planner import tcgen05
from packmul.planner.costs import COSTS, SCHEDULERS, Costs, soft_max
from packmul.planner.request import Request
from packmul.planner.workload import Workload, workloads

_MEMORY_SHARE = 0.94  # of the nominal bandwidth that a plain read reaches on an H100
_TENSOR_SHARE = 0.77  # and of the nominal rate that cuBLAS reaches there, as the clock drops


class Limit(NamedTuple):
    """The times in seconds that no kernel is likely to beat."""

    memory: float
    tensor_cores: float


def limit(request: Request) -> Limit:
    hardware, types, m, n, k, _, grouping = request
    weights = n * k * min(work.matrices for work in workloads(m, 8, grouping))
    moved = weights * WeightTile(types.scheme).nbytes / (MMA_CHANNELS * TILE_K)
    moved += m * (2 * n + types.x_bits / 8 * k)
    rate = hardware.tensor_rate * 16 / types.x_bits / _throttling(hardware, types)
    return Limit(
        moved / (_MEMORY_SHARE * hardware.memory_bytes_per_s),
        m * n * k / (_TENSOR_SHARE * rate * hardware.sms * hardware.clock_hz),
    )


def estimate(kernel: Kernel | UnpackKernel, request: Request, costs: Costs = COSTS) -> float:
    """Returns the seconds of a call: the geometric mean of its chained and its spaced time."""
    if isinstance(kernel, UnpackKernel):
        return _scratch_seconds(kernel, request)
    cases = workloads(request.m, kernel.config.tokens, request.grouping)
    clocks = statistics.fmean([_call_clocks(kernel, request, work, costs) for work in cases])
    return clocks / kernel.hardware.clock_hz


def _throttling(hardware: Hardware, types: Types) -> int:
    """Returns how many times as long these MMAs take as the tensor cores' rate says."""
    is_block_scaled = types.is_block_scaled and hardware.has_block_scaled_mma
    return 2 if hardware.halves_float_sums and types.x != torch.int8 and not is_block_scaled else 1


def _call_clocks(kernel: Kernel, request: Request, work: Workload, costs: Costs) -> float:
    if isinstance(kernel, Tcgen05Kernel):
        return tcgen05.call_clocks(kernel, request, work, costs)
    config, hardware = kernel.config, kernel.hardware
    ctas = kernel.tiles(work.m_tiles, request.n) * config.split
    room = hardware.clusters(config.split) * config.split * config.occupancy
    full_waves, rest = divmod(ctas, room)

    clocks, share = costs.start if config.persistent else 0, 1 - rest / ctas
    for waves, size, span in ((full_waves, room, (0, share)), (1, rest, (share, 1))):
        if waves and size:
            wave = _wave_clocks(kernel, request, work, work.length(*span), size, costs)
            clocks += waves * (wave if config.persistent else wave + costs.start)
    if 2 * ctas <= hardware.sms * config.occupancy:
        clocks -= costs.overlap
    elif ctas <= 0.9 * room:
        clocks -= costs.partial_overlap * config.occupancy
    return clocks


def _wave_clocks(
    kernel: Kernel, request: Request, work: Workload, tokens: float, ctas: int, costs: Costs
) -> float:
    config, hardware, memory = kernel.config, kernel.hardware, kernel.memory
    resident = -(-ctas // (hardware.clusters(config.split) * config.split))
    weight_bytes = memory.weights.stage_bytes
    x_bytes = kernel.types.x_bits / 8 * tokens * TILE_K * config.parts
    # Tiles of the same channels share their weights through the L2.
    new_bytes = kernel.weight_tile.nbytes * config.parts * request.n / MMA_CHANNELS
    new_bytes *= work.matrices / kernel.tiles(work.m_tiles, request.n)
    latency = costs.expert_latency if kernel.types.grouped else costs.weight_latency

    round_clocks = soft_max(
        costs.sharpness,
        *_sm_clocks(kernel, tokens, resident, costs),
        ctas * (weight_bytes + costs.x_share * x_bytes) / (costs.l2_bytes * hardware.sms),
        ctas * new_bytes * hardware.clock_hz / (costs.memory_share * hardware.memory_bytes_per_s),
        resident * x_bytes / costs.gather_bytes * kernel.types.gathers,
        latency / memory.weights.stages,
        costs.x_latency * TILE_K * config.parts / memory.activations.depth,
    )
    round_clocks += costs.gathered * resident * x_bytes * kernel.types.gathers
    per_sum = costs.partial * config.parts + costs.stored / config.split
    per_sum += costs.shared_across * config.parts * (1 - 1 / config.split)
    if kernel.stores_directly:
        per_sum = costs.stored_directly * kernel.types.epilogue.out.itemsize
    return (
        -(-request.k_tiles // (config.split * config.parts)) * round_clocks
        + (costs.store_directly if kernel.stores_directly else costs.store)
        + costs.warp * kernel.math_warps * resident * (not kernel.stores_directly)
        + costs.cluster * (config.split > 1)
        + per_sum * resident * tokens * config.channels
    )


def _sm_clocks(kernel: Kernel, tokens: float, resident: int, costs: Costs) -> tuple[float, ...]:
    """Returns what a round asks of the parts of one SM, when so many CTAs share it."""
    config, hardware, types = kernel.config, kernel.hardware, kernel.types
    warps = -(-resident * kernel.math_warps // SCHEDULERS)
    decode: float = config.strips * kernel.decoder.instructions
    if kernel.scales_sums:  # a thread has half a sum for each token
        operations = 1 + (types.x_scales == "block") + (types.x == torch.int8)
        decode += config.strips * kernel.weight_tile.groups * operations * tokens / 2
    # In terms of 16-bit ones, which take twice as long as those of 8 bits.
    products = config.strips * tokens * MMA_CHANNELS * TILE_K * SCHEDULERS
    products *= types.x_bits / 16
    if isinstance(kernel, WgmmaKernel):
        multiply = costs.wgmma_slowdown * products / hardware.tensor_rate
        decode *= 1 + costs.short_batch * (1 / kernel.batch_steps - 1 / 2)
        latency = (
            costs.wgmma_latency + decode + kernel.waits_each_k_tile * (costs.wgmma_wait + multiply)
        )
        issue = soft_max(costs.issue_sharpness, multiply, decode + costs.wgmma_issue)
        return warps * issue, latency
    if isinstance(kernel, Wgmma8Kernel):
        multiply = costs.wgmma8_slowdown * products / hardware.tensor_rate
        issue = soft_max(costs.issue_sharpness, multiply, decode + costs.wgmma8_issue)
        waits = kernel.weight_tile.groups * -(-tokens // kernel.slice_tokens)
        alone = costs.wgmma8_latency + costs.wgmma8_wait * waits + decode + multiply
        return warps * issue, alone

    assert isinstance(kernel, MmaKernel)
    multiply = costs.mma_slowdown * products / hardware.mma_rate * _throttling(hardware, types)
    if kernel.widens_operands:
        # The instructions for each register of either operand: block-scaled codes take about 4 for
        # each register that comes out.
        widening = 8 if types.is_block_scaled else 12
        multiply *= 16 / types.x_bits
        decode += widening * (16 * config.strips + tokens)
    copied = tokens * types.x_bits / 8 * TILE_K * config.parts
    copied *= (not kernel.tma_activations) / kernel.activation_warps
    if not hardware.has_tma:
        copied = max(copied, kernel.memory.weights.stage_bytes)
    return (
        warps * soft_max(costs.issue_sharpness, multiply, decode + costs.mma_issue),
        costs.mma_latency + decode + multiply,
        costs.ldmatrix * resident * kernel.math_warps * tokens * types.x_bits / 16,
        copied / costs.copy_bytes,
    )


def _scratch_seconds(kernel: UnpackKernel, request: Request) -> float:
    config, (hardware, _, m, n, k, *_) = kernel.config, request
    floor, bytes_per_s = limit(request), _MEMORY_SHARE * hardware.memory_bytes_per_s
    launches = -(-n // config.channels) * (1 + 2 * -(-m // config.tokens))
    dense, sums = 2 * n * k / bytes_per_s, 4 * m * n / bytes_per_s
    # Decoding writes the dense weights and cuBLAS reads them; the sums too go out and come back.
    return 3e-6 * launches + floor.memory + dense + max(dense, floor.tensor_cores) + 2 * sums
