"""Describes sm100.cuh: the `tcgen05` pipeline."""

import functools

import torch

from packmul.hardware import SCALED_TCGEN05, TCGEN05
from packmul.kernels.gemm.base import BOX_BYTES, require
from packmul.kernels.gemm.setmaxnreg import MAX_MATH_REGISTERS, ReallocatingKernel
from packmul.kernels.gemm.tensor_memory import TensorMemory, plan_tensor_memory
from packmul.layouts.tiles import MMA_CHANNELS, TILE_K

CHANNELS = 128  # of a tile: the lanes of tensor memory
STRIPS = 2  # a warp reaches a quarter of those
DECODER_WARPS = CHANNELS // MMA_CHANNELS
TOKEN_STEP = 16  # of an MMA whose A lies in tensor memory, for each CTA of a group

_STEP_COLUMNS = 8  # 32 bytes of K
_COPIED_TOKENS = 128  # whose scales one tcgen05.cp takes
_SWIZZLE_BYTES = 8 * BOX_BYTES  # after which it repeats
_GROUP_STAGES = 4  # of sums that leave after each group: as many as a k-tile can have
_SCALED_KINDS = {"mxfp8": "KindMxf8", "mxfp4": "KindMxf4", "nvfp4": "KindNvf4"}
_TYPE_CODES = {"f16": 0, "bf16": 1, "e4m3": 0, "e5m2": 1, "e2m1": 1}  # each in its own kinds


class Tcgen05Kernel(ReallocatingKernel):
    NAME, ENTRY, FUNCTION = "tcgen05", "sm100.cuh", "packmul_tcgen05"
    USES_TMA = True

    @functools.cached_property
    def tensor_memory(self) -> TensorMemory:
        config = self.config
        scales = (
            self.types.is_block_scaled * self.scale_words * (CHANNELS + self.scale_tokens) // 32
        )
        operands = _STEP_COLUMNS * self.weight_tile.steps + scales + -scales % _STEP_COLUMNS
        sum_stages = _GROUP_STAGES if self.scales_sums else 1 + config.persistent
        return plan_tensor_memory(config.tokens, 0 if config.via_shared else operands, sum_stages)

    @property
    def overlaps_tiles(self) -> bool:
        """Whether all of a tile is multiplied while the one before is stored."""
        return self.tensor_memory.sum_stages > 1 and not self.scales_sums

    @property
    def shared_operand_bytes(self) -> int:
        """The bytes of one stage of operand A, if it lies in shared memory."""
        return self.config.via_shared * CHANNELS * TILE_K * self.types.x_bits // 8

    @property
    def shared_operands_offset(self) -> int:
        barriers_end = self.memory.own_offset + self.tensor_memory.shared_bytes
        return barriers_end + -barriers_end % _SWIZZLE_BYTES

    @property
    def scale_tokens(self) -> int:
        tokens = self.config.tokens
        return tokens + -tokens % _COPIED_TOKENS if self.types.is_block_scaled else tokens

    @property
    def activation_warps(self) -> int:
        return 1 if self.tma_activations or self.box_tokens <= 32 else 2

    @property
    def working_threads(self) -> int:
        return super().working_threads + 32 * (DECODER_WARPS + 1)

    @property
    def other_registers(self) -> int:
        """The decoders hold a weight tile, and all of its fragments."""
        return 104 if self.types.x_bits == 16 else 88

    @property
    def token_step(self) -> int:
        return TOKEN_STEP * self.config.cta_group

    @property
    def stores_directly(self) -> bool:
        return False

    def _check_pipeline(self) -> None:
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
            return config.tokens + 4 * self.weight_tile.groups + 52
        # ptxas requests the terms from all CTAs of a cluster at once.
        return config.tokens // 4 + 60 if config.persistent else config.tokens + 28

    def _registers_wanted(self) -> int:
        if self.scales_sums:
            return MAX_MATH_REGISTERS
        return self.registers_needed if self.config.persistent else 0

    def _stage_k(self) -> int:
        # Large tiles take half a k-tile at a time, or too few stages would fit.
        halves = self.types.x_bits == 16 and self.box_tokens > 128
        return BOX_BYTES // 2 if halves else TILE_K

    def _own_shared_bytes(self) -> int:
        operands = self.tensor_memory.operand_stages * self.shared_operand_bytes
        return self.tensor_memory.shared_bytes + (operands and _SWIZZLE_BYTES + operands)

    def _instruction_source(self) -> str:
        return ""  # its operands do not vary, so ptx/tcgen05.cuh has it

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
            "kTensorBarriersOffset": self.memory.own_offset,
            "kWeightScalesOffset": self.weight_tile.code_bytes,
            "kColumns": columns.allocated,
            "kSumStages": columns.sum_stages,
            "kSumStageColumns": columns.sum_stage_columns,
            "kOperandsColumn": columns.operands_column,
            "kOperandStages": columns.operand_stages,
            "kOperandStageColumns": columns.operand_stage_columns,
            "MmaKind": f"struct {kind}",
            "kWeightType": _TYPE_CODES[weights],
            "kInputType": _TYPE_CODES[x],
        }
