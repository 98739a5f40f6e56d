"""Describes tcgen05.cuh."""

import functools

import torch

from packmul.hardware import SCALED_TCGEN05, TCGEN05
from packmul.kernels.gemm.base import BOX_BYTES, require
from packmul.kernels.gemm.setmaxnreg import MOST_REGISTERS, ReallocatingKernel
from packmul.kernels.gemm.tensor_memory import ColumnMap, plan_columns
from packmul.layouts.tiles import MMA_CHANNELS, TILE_K

CHANNELS = 128  # of a block: the lanes of tensor memory
STRIPS = 2  # a warp reaches a quarter of those
DECODER_WARPS = CHANNELS // MMA_CHANNELS
TOKEN_STEP = 16  # of an MMA whose A lies in tensor memory, for each block of a pair

_STEP_COLUMNS = 8  # 32 bytes of K
_COPIED_TOKENS = 128  # whose scales one tcgen05.cp takes
_SWIZZLE_BYTES = 8 * BOX_BYTES  # after which it repeats
_GROUP_SLOTS = 4  # of sums that leave after each group: as many as a block of K can have
_SCALED_KINDS = {"mxfp8": "KindMxf8", "mxfp4": "KindMxf4", "nvfp4": "KindNvf4"}


class Tcgen05Kernel(ReallocatingKernel):
    NAME = "tcgen05"
    USES_TMA = True

    @functools.cached_property
    def columns(self) -> ColumnMap:
        config = self.config
        scales = self.tensor_scales * self.scale_words * (CHANNELS + self.scale_tokens) // 32
        operands = _STEP_COLUMNS * self.weight_tile.steps + scales + -scales % _STEP_COLUMNS
        sum_slots = _GROUP_SLOTS if self.scales_sums else 1 + config.persistent
        return plan_columns(config.tokens, 0 if config.via_shared else operands, sum_slots)

    @property
    def overlaps_tiles(self) -> bool:
        """Whether all of a tile is multiplied while the one before is finished."""
        return self.columns.sum_slots > 1 and not self.scales_sums

    @property
    def shared_operand_bytes(self) -> int:
        """Of one slot of operands, if they lie in shared memory."""
        return self.config.via_shared * CHANNELS * TILE_K * self.types.x_bits // 8

    @property
    def shared_operands_offset(self) -> int:
        barriers_end = self.memory.own_offset + self.columns.shared_bytes
        return barriers_end + -barriers_end % _SWIZZLE_BYTES

    @property
    def tensor_scales(self) -> bool:
        """Whether the MMA applies the scales, from tensor memory."""
        return self.types.x_scales == "block_scaled"

    @property
    def scale_tokens(self) -> int:
        tokens = self.config.tokens
        return tokens + -tokens % _COPIED_TOKENS if self.tensor_scales else tokens

    @property
    def copy_warps(self) -> int:
        return 1 if self.tma_activations or self.box_tokens <= 32 else 2

    @property
    def working_threads(self) -> int:
        return super().working_threads + 32 * (DECODER_WARPS + 1)

    @property
    def donor_registers(self) -> int:
        """The decoders hold a record, and all of its fragments."""
        return 104 if self.types.x_bits == 16 else 88

    @property
    def token_step(self) -> int:
        return TOKEN_STEP * self.config.pair

    @property
    def stores_directly(self) -> bool:
        return False

    def _check_pipeline(self) -> None:
        config, hardware, types = self.config, self.hardware, self.types
        require(
            TCGEN05 in hardware.unproven,
            f"tcgen05 needs sm_100 or sm_103, and this is {hardware.arch}",
        )
        feature = SCALED_TCGEN05 if self.tensor_scales else TCGEN05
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
        require(not (config.paired and config.split > 1), "a pair cannot be split")
        require(not config.scale_sums, "only the mma pipeline has scale_sums")
        require(types.x != torch.int8, "tcgen05 takes no int8 activations")
        require(
            not config.via_shared or (config.persistent and types.x_bits == 16),
            "via_shared is for persistent blocks and 16-bit activations",
        )

    def _loop_registers(self) -> int:
        """Of the math warps, which hold what they drain at once."""
        config = self.config
        if self.scales_sums:  # then they hold a whole tile
            return config.tokens + 4 * self.weight_tile.groups + 52
        # ptxas requests the terms from all blocks of a cluster at once.
        return config.tokens // 4 + 60 if config.persistent else config.tokens + 28

    def _registers_wanted(self) -> int:
        if self.scales_sums:
            return MOST_REGISTERS
        return self.registers_needed if self.config.persistent else 0

    def _slot_k(self) -> int:
        # Large tiles take half a block at a time, or too few slots would fit.
        halves = self.types.x_bits == 16 and self.box_tokens > 128
        return BOX_BYTES // 2 if halves else TILE_K

    def _own_shared_bytes(self) -> int:
        operands = self.columns.operand_slots * self.shared_operand_bytes
        return self.columns.shared_bytes + (operands and _SWIZZLE_BYTES + operands)

    def _instruction_source(self) -> str:
        _, weights, x = self._operand_types()
        kind = "KindF16"
        if (activations := self.types.scheme.activations) is not None:
            kind = _SCALED_KINDS.get(activations.name, "KindF8")
        return (
            '#include "ptx/tcgen05.cuh"\n'
            f"using Kind = {kind};\n"
            f"constexpr u32 kWeightType = Kind::{weights}, kInputType = Kind::{x};\n"
        )

    def _headers(self) -> tuple[str, ...]:
        return ("gemm/tcgen05.cuh",)

    def _constants(self) -> dict[str, int | bool]:
        columns = self.columns
        return {
            **super()._constants(),
            "kWeightReleases": DECODER_WARPS + self.math_warps * self.scales_sums,
            "kActivationReleases": 1 + self.math_warps * (self.types.x_scales == "block"),
            "kOpeningThreads": self.working_threads,
            "kTensorBarriersOffset": self.memory.own_offset,
            "kViaShared": self.config.via_shared,
            "kSharedOperandsOffset": self.shared_operands_offset,
            "kTensorScales": self.tensor_scales,
            "kRecordScalesOffset": self.weight_tile.code_bytes,
            "kColumns": columns.allocated,
            "kSumSlots": columns.sum_slots,
            "kSumSlotColumns": columns.sum_slot_columns,
            "kOperandsColumn": columns.operands_column,
            "kOperandSlots": columns.operand_slots,
            "kOperandSlotColumns": columns.operand_slot_columns,
        }
