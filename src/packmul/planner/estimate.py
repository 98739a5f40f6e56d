"""A small model of how long a kernel takes."""

from dataclasses import dataclass

from packmul.kernels import Kernel
from packmul.layouts.records import BLOCK_K, STRIP_CHANNELS
from packmul.planner.request import Request

_SCHEDULERS = 4  # of an SM; each has its own tensor core


@dataclass(frozen=True)
class Costs:
    wgmma_slowdown: float = 1.15
    wgmma_decode: float = 100
    wgmma_latency: float = 150
    mma_slowdown: float = 1.0
    mma_decode: float = 110
    mma_latency: float = 150
    sm_bytes: float = 45
    l2_bytes: float = 21
    memory_share: float = 0.93
    ring_latency: float = 1200
    finish: float = 300
    finish_element: float = 0.08
    cluster: float = 600
    cluster_element: float = 0.1
    start: float = 1500
    launch: float = 3500
    overlap: float = 1000
    sharpness: float = 4


def estimate(kernel: Kernel, request: Request, costs: Costs = Costs()) -> float:
    config, hardware, memory = kernel.config, kernel.hardware, kernel.memory
    m, n, k = request.m, request.n, request.k
    p = costs.sharpness

    def smax(*terms: float) -> float:
        return float(sum(term**p for term in terms) ** (1 / p))

    blocks = kernel.tiles(m, n) * config.split
    sms = hardware.clusters(config.split) * config.split
    rounds = -(-k // (BLOCK_K * config.split * config.parts))
    tensor = max(8, config.tokens) * STRIP_CHANNELS * BLOCK_K * _SCHEDULERS / hardware.mma_per_clock
    if config.pipeline == "wgmma":
        record = smax(tensor * costs.wgmma_slowdown / 2, costs.wgmma_decode)
        latency = costs.wgmma_latency
    else:
        record = tensor * costs.mma_slowdown / 2 + costs.mma_decode
        latency = costs.mma_latency
    weight_bytes = memory.weights.slot_bytes
    round_bytes = weight_bytes + 2 * min(m, config.tokens) * BLOCK_K * config.parts
    token_tiles = -(-m // config.tokens)
    memory_bytes = costs.memory_share * hardware.memory_bytes_per_s / hardware.clock_hz
    elements = min(m, config.tokens) * config.channels
    finish = costs.finish + costs.finish_element * elements * config.parts
    if config.split > 1:
        finish += costs.cluster + costs.cluster_element * elements

    def wave(count: int) -> float:
        resident = -(-count // sms)
        warps = -(-resident * kernel.math_warps // _SCHEDULERS)
        one = smax(
            warps * config.strips * record,
            latency + config.strips * tensor / 2,
            resident * round_bytes / costs.sm_bytes,
            count * round_bytes / (costs.l2_bytes * hardware.sms),
            count * weight_bytes / token_tiles / memory_bytes,
            costs.ring_latency / memory.weights.slots,
        )
        return rounds * one + (finish + (0 if config.persistent else costs.start)) / resident**0.5

    full, rest = divmod(blocks, sms * config.occupancy)
    clocks = full * wave(sms * config.occupancy) + (wave(rest) if rest else 0)
    clocks += (
        costs.launch + config.persistent * costs.start - costs.overlap * (config.occupancy > 1)
    )
    return clocks / hardware.clock_hz
