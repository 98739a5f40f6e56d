"""A plan in words."""

from packmul.hardware import TCGEN05
from packmul.kernels import Compiled, Infeasible, Kernel, Types, describe
from packmul.kernels.gemm.sm100 import SMALLEST, Tcgen05Kernel
from packmul.kernels.moe.routing import max_m_tiles
from packmul.planner.choose import Plan, ranking
from packmul.planner.estimate import estimate, limit
from packmul.planner.request import Request
from packmul.runtime.compiler import has_compiler

_RUNNERS_UP = 4
_BASES = {
    "config": "named by config",
    "tuning": "the fastest that tuning measured",
    "estimate": "the fastest by estimate",
}


def report(request: Request, plan: Plan) -> str:
    hardware, types, m, n, k, batch_invariant, grouping = request
    kernel, planned = plan.kernel, request.bucketed()
    # The model knows nothing of the clock dropping under load, which the limit includes.
    floor = limit(request)
    drop = max(1, max(floor) / estimate(ranking(planned)[0], planned))
    seconds = drop * estimate(kernel, planned)
    bound = "memory" if floor.memory >= floor.tensor_cores else "the tensor cores"
    others = [other for other in ranking(planned) if other is not kernel][:_RUNNERS_UP]
    is_wide = kernel.config.scale_sums and types.wide_scales
    sections = {
        "Call": [
            f"M = {m} (planned as {planned.m}), N = {n}, padded K = {k}, x in {types.x}"
            + (f", {grouping.experts} experts" if grouping else "")
            + (", batch-invariant" if batch_invariant else ""),
            f"{types.scheme}{'; their range needs scale_sums' if is_wide else ''}",
            *_arrangement(types),
        ],
        "GPU": [f"{hardware.name}, {hardware.arch}, {hardware.sms} SMs", *_unused(request)],
        "Epilogue": types.epilogue.describe().splitlines(),
        "Choice": [str(kernel.config), _BASES[plan.basis]],
        "Estimate": [
            f"{1e6 * seconds:.1f} us, {seconds / max(floor):.2f} times the limit of "
            f"{1e6 * max(floor):.1f} us set by {bound}"
        ],
        "Runners-up": [
            f"{1e6 * drop * estimate(each, planned):.1f} us  {each.config}" for each in others
        ],
        "Registers": [_registers(kernel)],
    }
    if isinstance(kernel, Kernel):
        sections["Launch"] = _launch(kernel, request)
        sections["Shared memory"] = _shared_memory(kernel)
        if isinstance(kernel, Tcgen05Kernel):
            sections["Tensor memory"] = _tensor_memory(kernel)
    else:
        sections["Launch"] = ["for each tile: decode into scratch, cuBLAS, then scale and round"]
    return "\n".join(
        f"{'' if i else title:15}{line}"
        for title, lines in sections.items()
        for i, line in enumerate(lines)
    )


def _arrangement(types: Types) -> list[str]:
    if types.arrangement == "blocks":
        return ["its rows share their scales in blocks"]
    if types.arrangement == "folded":
        slower = "a row's scales span more than 2**10, so sums are still scaled, which is slower"
        return ["its weights are rounded to FP8 with their scales", *[slower] * types.wide_scales]
    if types.arrangement != "selectors":
        return []
    if types.wide_scales:
        return ["a row's scales span more than 2**11, so they are not folded, which is slower"]
    return ["its scales are folded into FP8 weights, exactly"]


def _unused(request: Request) -> list[str]:
    """Says why the GPU's own instructions cannot serve this call."""
    hardware = request.hardware
    lines = [
        f"{feature} is off: its self-check has failed, or no weight has needed it yet"
        for feature in hardware.unproven
        if not hardware.offers(feature)
    ]
    if hardware.offers(TCGEN05):
        try:
            describe(SMALLEST, request.types, hardware)
        except Infeasible as reason:
            lines.append(f"tcgen05 cannot serve this call: {reason}")
    return lines


def _tensor_memory(kernel: Tcgen05Kernel) -> list[str]:
    columns = kernel.tensor_memory
    overlap = ", so storing overlaps the next tile" if kernel.overlaps_tiles else ""
    sums = f"{columns.sum_stages} tile{'s' * (columns.sum_stages > 1)}{overlap}"
    if kernel.scales_sums:
        sums = f"{columns.sum_stages} groups of K, each promoted to float32 registers"
    is_scaled = kernel.types.is_block_scaled
    operands = "weights and both operands' scales" if is_scaled else "decoded weights"
    operands += f": {columns.operand_stages} stages, each 128 of K"
    first = columns.operands_column
    return _table((range(first), f"sums of {sums}"), (range(first, columns.used), operands))


def _registers(kernel: Compiled) -> str:
    if not has_compiler():
        return "unknown without NVRTC: pip install nvidia-cuda-nvrtc"
    binary = kernel.binary()
    fault = "" if binary.is_clean else "; the kernel spills or is serialised, which is slow"
    return f"{binary.registers} a thread at launch{fault}"


def _launch(kernel: Kernel, request: Request) -> list[str]:
    m_tiles = max_m_tiles(request.m, kernel.config.tokens, request.grouping)
    shape = kernel.launch_shape(m_tiles, request.n)
    clusters = f", in clusters of {shape.cluster}" if shape.cluster > 1 else ""
    if room := kernel.workspace_bytes(m_tiles, request.n):
        clusters = f", with a workspace of {room} bytes"
    return [
        f"{shape.blocks} CTAs of {shape.threads} threads{clusters}, "
        f"for {'at most ' if request.grouping else ''}{kernel.tiles(m_tiles, request.n)} tiles",
        f"{kernel.math_warps} math warps a CTA, with {kernel.registers_available} registers "
        "a thread to use",
    ]


def _shared_memory(kernel: Kernel) -> list[str]:
    memory, areas = kernel.memory, kernel.memory.areas
    x, weights = memory.activations, memory.weights
    over = "" if kernel.config.persistent else ", over the stages"
    decoded, stages = range(memory.nbytes, memory.nbytes), 0
    if isinstance(kernel, Tcgen05Kernel) and kernel.config.via_shared:
        start, stages = kernel.shared_operands_offset, kernel.tensor_memory.operand_stages
        decoded = range(start, start + stages * kernel.operand_bytes)
    return _table(
        (areas["activations"], f"activations: {x.stages} stages, each {x.stage_k} of K"),
        (areas["staging"], f"a tile of y, for TMA to store{over}"),
        (areas["weights"], f"weights: {weights.stages} stages, each {weights.stage_k} of K"),
        (areas["sums"], f"sums of {memory.chunk_tokens} tokens{over}"),
        (areas["epilogue"], "epilogue"),
        (areas["table"], "table of values"),
        (areas["x_scales"], "scales of the activations"),
        (range(areas["barriers"].start, decoded.start), "barriers"),
        (decoded, f"decoded weights: {stages} stages, each 128 of K"),
    )


def _table(*areas: tuple[range, str]) -> list[str]:
    return [f"{area.start:6} to {area.stop:6}  {name}" for area, name in areas if area]
