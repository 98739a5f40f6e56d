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
from packmul.kernels.gemm.cublas import SCRATCH_BYTES
from packmul.kernels.gemm.sm80 import MmaKernel
from packmul.kernels.gemm.sm90 import Wgmma8Kernel, WgmmaKernel
from packmul.kernels.gemm.sm100 import DECODER_WARPS, Tcgen05Kernel
from packmul.kernels.moe.routing import max_m_tiles
from packmul.layouts.tiles import MMA_CHANNELS, TILE_K
from packmul.planner.costs import COSTS, SCHEDULERS, Costs, soft_max
from packmul.planner.request import Request
from packmul.planner.workload import Workload, workloads

_MEMORY_SHARE = 0.94  # of the nominal bandwidth that a plain read reaches on an H100
_TENSOR_SHARE = 0.77  # and of the nominal rate that cuBLAS reaches there, as the clock drops
_LAUNCH_SECONDS = 3e-6
_GROUPING_LAUNCHES = 25  # with which torch cuts experts' rows into M-tiles


class Limit(NamedTuple):
    """The times in seconds that no kernel is likely to beat."""

    memory: float
    tensor_cores: float


def limit(request: Request) -> Limit:
    hardware, types, m, n, k, _, grouping = request
    weights = n * k * min(work.matrices for work in workloads(m, 8, grouping))
    moved = weights * types.weight_tile.nbytes / (MMA_CHANNELS * TILE_K)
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
    config, room, sms = kernel.config, kernel.wave_ctas, kernel.hardware.sms
    ctas = kernel.tiles(work.m_tiles, request.n) * config.split
    rounds = -(-request.k_tiles // (config.split * config.parts))
    per_sum = costs.partial * config.parts + costs.stored / config.storing_ctas
    per_sum += costs.shared_across * config.parts * (1 - 1 / config.storing_ctas)
    start, overlaps = costs.start + costs.cluster * (config.storing_ctas > 1), False
    if config.workspace:  # the last CTA reads the sums of all
        per_sum += costs.through_workspace * (1 + config.split)
        start += costs.workspace
    if isinstance(kernel, Tcgen05Kernel):
        start, overlaps = start + costs.allocation * config.cta_group, kernel.overlaps_tiles

    clocks = store = 0.0
    # The full waves have the longest tiles.
    full_waves, rest = divmod(ctas, room)
    share = 1 - rest / ctas
    for repeats, size, span in (full_waves, room, (0, share)), (1, rest, (share, 1)):
        if not repeats * size:
            continue
        resident = -(-size * config.occupancy // room)  # on one SM
        tokens = max(work.length(*span), kernel.token_step)
        loop = rounds * _round_clocks(kernel, request, work, tokens, size, resident, costs)
        sums = resident * tokens * config.channels
        if isinstance(kernel, Tcgen05Kernel):
            store = costs.store + costs.few_math_warps * per_sum * sums
        elif kernel.stores == "tma":
            leaving = 0 if config.persistent else costs.stored  # under the next tile, if any
            store = costs.store_by_tma + (costs.staged + leaving) * sums
        elif kernel.stores == "direct":
            y_bytes = kernel.types.epilogue.out.itemsize * sums
            store = costs.store_directly + costs.stored_directly * y_bytes
        else:
            store = costs.store + costs.warp * kernel.math_warps * resident + per_sum * sums
        wave = max(loop, store) if overlaps else loop + store
        clocks += repeats * (wave if config.persistent else wave + start)
    clocks += start * config.persistent + store * overlaps

    if isinstance(kernel, Tcgen05Kernel):
        return clocks
    if 2 * ctas <= sms * config.occupancy:
        return clocks - costs.overlap
    return clocks - costs.partial_overlap * config.occupancy * (ctas <= 0.9 * room)


def _round_clocks(
    kernel: Kernel,
    request: Request,
    work: Workload,
    tokens: float,
    ctas: int,
    resident: int,
    costs: Costs,
) -> float:
    config, hardware, memory, types = kernel.config, kernel.hardware, kernel.memory, kernel.types
    weight_bytes = memory.weights.stage_bytes
    x_bytes = types.x_bits / 8 * tokens / config.cta_group * TILE_K * config.parts
    gathered = resident * x_bytes * types.gathers
    # Tiles of the same channels share their weights through the L2.
    new_bytes = kernel.weight_tile.nbytes * config.parts * request.n / MMA_CHANNELS
    new_bytes *= work.matrices / kernel.tiles(work.m_tiles, request.n)
    weight_share = costs.transposed_share if config.transposed else 1
    l2_bytes = weight_share * weight_bytes + costs.x_share * x_bytes
    loads = (
        ctas * l2_bytes / (costs.l2_bytes * hardware.sms),
        ctas * new_bytes * hardware.clock_hz / (costs.memory_share * hardware.memory_bytes_per_s),
        gathered / costs.gather_bytes,
        (costs.expert_latency if types.grouped else costs.weight_latency) / memory.weights.stages,
        costs.x_latency * TILE_K * config.parts / memory.activations.depth,
    )
    if isinstance(kernel, Tcgen05Kernel):
        return soft_max(costs.sharpness, *_tcgen05_clocks(kernel, tokens, x_bytes, costs), *loads)
    busiest = soft_max(costs.sharpness, *_sm_clocks(kernel, tokens, resident, costs), *loads)
    return busiest + costs.gathered * gathered


def _tcgen05_clocks(
    kernel: Tcgen05Kernel, tokens: float, x_bytes: float, costs: Costs
) -> tuple[float, ...]:
    """Returns what a round asks of the parts of one SM."""
    types, groups, decode = kernel.types, kernel.decoder.sum_groups, kernel.decoder.instructions
    products = tokens * kernel.config.channels * TILE_K * types.x_bits / 16
    # To promote, a thread has a sum for each token, and loads eight at a time.
    operations = 1 / 8 + (2 + 1 / 8 if types.x_scales == "block" else 1)
    promote = kernel.scales_sums * groups * (operations * tokens + costs.promotion_issue)
    shared_bytes = kernel.memory.weights.stage_bytes + x_bytes + kernel.operand_bytes
    return (
        products / kernel.hardware.tensor_rate,
        (decode + costs.decoder_issue) * DECODER_WARPS / SCHEDULERS + promote,
        promote + kernel.scales_sums * groups * costs.promotion_latency,
        decode + costs.decoder_latency,
        costs.turnaround / (kernel.tensor_memory.operand_stages - 1),
        2 * shared_bytes / costs.shared_bytes,  # each is written and read once
    )


def _sm_clocks(kernel: Kernel, tokens: float, resident: int, costs: Costs) -> tuple[float, ...]:
    """Returns what a round asks of the parts of one SM, when so many CTAs share it."""
    config, hardware, types = kernel.config, kernel.hardware, kernel.types
    warps = -(-resident * kernel.math_warps // SCHEDULERS)
    if config.transposed:  # a warp has 16 tokens, so that a thread has half a sum for each channel
        products = config.channels * MMA_CHANNELS * TILE_K * SCHEDULERS / 2
        multiply = costs.transposed_slowdown * products / hardware.tensor_rate
        return (warps * (multiply + costs.transposed_issue),)

    decode: float = config.strips * kernel.decoder.instructions
    if kernel.scales_sums:  # a thread has half a sum for each token
        operations = 1 + costs.token_scale * (types.x_scales == "block") + (types.x == torch.int8)
        decode += config.strips * kernel.decoder.sum_groups * operations * tokens / 2
    # In terms of 16-bit ones, which take twice as long as those of 8 bits.
    products = config.strips * tokens * MMA_CHANNELS * TILE_K * SCHEDULERS
    products *= types.x_bits / 16
    if isinstance(kernel, WgmmaKernel):
        slowdown = costs.wgmma_slowdown if types.x_bits == 16 else costs.int8_slowdown
        multiply = slowdown * products / hardware.tensor_rate
        decode *= costs.backward_decoding if types.backward else 1
        decode *= 1 + costs.short_batch * (1 / kernel.batch_steps - 1 / 2)
        waiting = kernel.waits_each_k_tile * (costs.wgmma_wait + multiply)
        issue = soft_max(costs.issue_sharpness, multiply, decode + costs.wgmma_issue)
        return warps * issue, costs.wgmma_latency + decode + waiting
    if isinstance(kernel, Wgmma8Kernel):
        multiply = costs.wgmma8_slowdown * products / hardware.tensor_rate
        issue = soft_max(costs.issue_sharpness, multiply, decode + costs.wgmma8_issue)
        waits = kernel.decoder.sum_groups * -(-tokens // kernel.slice_tokens)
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
    config, (hardware, _, m, n, k, _, grouping) = kernel.config, request
    bytes_per_s = _MEMORY_SHARE * hardware.memory_bytes_per_s
    if grouping is not None:  # each M-tile is a matmul of its own, between two copies of its rows
        m_tiles = max_m_tiles(m, config.tokens, grouping)
        each = _scratch_traffic(request._replace(m=config.tokens, grouping=None))
        copies = 4 * (config.tokens * k + m * n / m_tiles) / bytes_per_s
        launches = _GROUPING_LAUNCHES + 4 * m_tiles * 2 * n * k / SCRATCH_BYTES
        return _LAUNCH_SECONDS * launches + m_tiles * (each + copies)
    launches = -(-n // config.channels) * (1 + 2 * -(-m // config.tokens))
    return _LAUNCH_SECONDS * launches + _scratch_traffic(request)


def _scratch_traffic(request: Request) -> float:
    """Decoding writes the dense weights and cuBLAS reads them. The sums also go out and back."""
    (hardware, _, m, n, k, *_), floor = request, limit(request)
    bytes_per_s = _MEMORY_SHARE * hardware.memory_bytes_per_s
    dense, sums = 2 * n * k / bytes_per_s, 4 * m * n / bytes_per_s
    return floor.memory + dense + max(dense, floor.tensor_cores) + 2 * sums
