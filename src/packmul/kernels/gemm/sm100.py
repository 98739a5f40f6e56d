"""Describes sm100.cuh: the `tcgen05` pipeline."""

from typing import NamedTuple

import torch

from packmul.hardware import SCALED_TCGEN05, TCGEN05
from packmul.kernels.gemm.base import BOX_BYTES, Kernel, require
from packmul.kernels.gemm.config import Config
from packmul.kernels.gemm.shared_memory import BARRIER_BYTES, MIN_STAGES
from packmul.layouts.tiles import MMA_CHANNELS, TILE_K

COLUMNS = 512  # of an SM's tensor memory, each with 32 bits in each of 128 lanes
CHANNELS = 128  # of a tile: those lanes
STRIPS = 2  # a warp reaches a quarter of them
DECODER_WARPS = CHANNELS // MMA_CHANNELS
TOKEN_STEP = 16  # of an MMA whose A lies in tensor memory, for each CTA of a group
SMALLEST = Config("tcgen05", TOKEN_STEP, CHANNELS, STRIPS, persistent=True)

_STEP_COLUMNS = 8  # 32 bytes of K
_COLUMN_ALIGNMENT = 32  # also the least that can be allocated
_MAX_OPERAND_STAGES = 8  # the stages in shared memory hide the long latencies
_GROUP_STAGES = 4  # of sums that leave after each group: as many as a k-tile can have
_COPIED_TOKENS = 128  # whose scales one tcgen05.cp takes
_SWIZZLE_BYTES = 8 * BOX_BYTES  # after which it repeats
_SCALED_KINDS = {"mxfp8": "KindMxf8", "mxfp4": "KindMxf4", "nvfp4": "KindNvf4"}
_TYPE_CODES = {"f16": 0, "bf16": 1, "e4m3": 0, "e5m2": 1, "e2m1": 1}  # each in its own kinds


class TensorMemory(NamedTuple):
    """Stages of sums come first, and then those of operand A, which hold a k-tile each."""

    sum_stages: int
    sum_stage_columns: int
    operand_stages: int
    operands_column: int
    used: int
    allocated: int  # the hardware hands out powers of two


def plan_tensor_memory(tokens: int, operand_columns: int, max_sum_stages: int) -> TensorMemory:
    """The sums get as many stages as the fewest operands leave room for, and those the rest."""
    sums = tokens + -tokens % _COLUMN_ALIGNMENT
    sum_stages = min(max_sum_stages, (COLUMNS - MIN_STAGES * operand_columns) // sums)
    first, stages = sum_stages * sums, MIN_STAGES
    if operand_columns:  # if they lie in shared memory, each stage more costs the loaders theirs
        stages = min(_MAX_OPERAND_STAGES, (COLUMNS - first) // operand_columns)
    used = first + stages * operand_columns
    return TensorMemory(sum_stages, sums, stages, first, used, 1 << (used - 1).bit_length())


class Tcgen05Kernel(Kernel):
    ENTRY, FUNCTION = "sm100.cuh", "packmul_tcgen05"
    USES_TMA = True

    def _configure(self) -> None:
        config, types = self.config, self.types
        self.token_step, self.stores = TOKEN_STEP * config.cta_group, "sums"
        self._check_config()
        self.activation_warps = 1 if self.tma_activations or self.box_tokens <= 32 else 2
        self.other_warps += DECODER_WARPS + 1
        # The decoders hold a weight tile, and all of its fragments.
        self.other_registers = 104 if types.x_bits == 16 else 88
        if types.x_bits == 16 and self.box_tokens > 128:  # or too few stages would fit
            self.stage_k = TILE_K // 2

        columns = _STEP_COLUMNS * self.weight_tile.steps
        if types.is_block_scaled:
            self.scale_tokens += -config.tokens % _COPIED_TOKENS
            scales = self.scale_words * (CHANNELS + self.scale_tokens) // 32
            columns += scales + -scales % _STEP_COLUMNS
        # One stage of operand A takes columns of tensor memory, or else bytes of shared memory.
        self.operand_columns = 0 if config.via_shared else columns
        self.operand_bytes = config.via_shared * CHANNELS * TILE_K * types.x_bits // 8
        sum_stages = _GROUP_STAGES if self.scales_sums else 1 + config.persistent
        memory = plan_tensor_memory(config.tokens, self.operand_columns, sum_stages)
        self.tensor_memory = memory
        self.overlaps_tiles = memory.sum_stages > 1 and not self.scales_sums
        """Whether all of a tile is multiplied while the one before is stored."""

        # The address of the allocation comes before the barriers.
        self._barrier_bytes = BARRIER_BYTES * (1 + memory.sum_stages + memory.operand_stages)
        operands = memory.operand_stages * self.operand_bytes
        self.own_shared_bytes = self._barrier_bytes + (operands and _SWIZZLE_BYTES + operands)

    @property
    def shared_operands_offset(self) -> int:
        barriers_end = self.memory.areas["pipeline"].start + self._barrier_bytes
        return barriers_end + -barriers_end % _SWIZZLE_BYTES

    def _check_config(self) -> None:
        config, hardware, types = self.config, self.hardware, self.types
        require(
            TCGEN05 in hardware.unproven,
            f"tcgen05 needs sm_100 or sm_103, and this is {hardware.arch}",
        )
        feature = SCALED_TCGEN05 if self.types.is_block_scaled else TCGEN05
        require(hardware.offers(feature), f"{feature} has not passed its self-check on this GPU")
        require(
            (config.channels, config.strips) == (CHANNELS, STRIPS),
            f"tcgen05 needs channels={CHANNELS} and strips={STRIPS}",
        )
        require(
            config.tokens in range(self.token_step, 257, self.token_step),
            f"tokens must be a multiple of {self.token_step}, up to 256",
        )
        require(config.parts == config.occupancy == 1, "tcgen05 has no parts and no occupancy")
        require(not (config.paired and config.split > 1), "a 2-CTA MMA cannot be split")
        require(not config.scale_sums, "only the mma pipeline has scale_sums")
        require(types.x != torch.int8, "tcgen05 takes no int8 activations")
        require(
            not config.via_shared or (config.persistent and types.x_bits == 16),
            "via_shared is for persistent CTAs and 16-bit activations",
        )

    def _loop_registers(self) -> int:
        """The math warps hold the sums that they store at once."""
        config = self.config
        if self.scales_sums:  # then they hold a whole tile
            return config.tokens + 4 * self.decoder.sum_groups + 52
        # ptxas requests the terms from all CTAs of a cluster at once.
        return config.tokens // 4 + 60 if config.persistent else config.tokens + 28

    def _registers_wanted(self) -> int:
        if self.scales_sums:
            return self.most_registers
        return self.registers_needed if self.config.persistent else 0

    def _params(self) -> dict[str, int | str]:
        types, columns = self.types, self.tensor_memory
        _, weights, x = self._operand_types()
        activations = types.scheme.activations
        kind = _SCALED_KINDS.get(activations.name, "KindF8") if activations else "KindF16"
        return super()._params() | {
            "kWeightReleases": DECODER_WARPS + self.math_warps * self.scales_sums,
            "kActivationReleases": 1 + self.math_warps * (types.x_scales == "block"),
            "kBlockScaled": types.is_block_scaled,
            "kViaShared": self.config.via_shared,
            "kSharedOperandsOffset": self.shared_operands_offset,
            "kTensorBarriersOffset": self.memory.areas["pipeline"].start,
            "kWeightScalesOffset": self.weight_tile.code_bytes,
            "kColumns": columns.allocated,
            "kSumStages": columns.sum_stages,
            "kSumStageColumns": columns.sum_stage_columns,
            "kOperandsColumn": columns.operands_column,
            "kOperandStages": columns.operand_stages,
            "kOperandStageColumns": self.operand_columns,
            "MmaKind": f"struct {kind}",
            "kWeightType": _TYPE_CODES[weights],
            "kInputType": _TYPE_CODES[x],
        }
