"""Describes tcgen05.cuh."""

import functools

import torch

from packmul.hardware import SCALED_TCGEN05, TCGEN05
from packmul.kernels.columns import ColumnMap, plan_columns
from packmul.kernels.kernel import BOX_BYTES, Kernel, require
from packmul.layouts.records import BLOCK_K, STRIP_CHANNELS

CHANNELS = 128  # of a block: the lanes of tensor memory
STRIPS = 2  # a warp reaches a quarter of those
DECODER_WARPS = CHANNELS // STRIP_CHANNELS
TOKEN_STEP = 16  # of an MMA whose A lies in tensor memory, for each block of a pair

_STEP_COLUMNS = 8  # 32 bytes of K
_COPIED_TOKENS = 128  # whose scales one tcgen05.cp takes
_SCALED_KINDS = {"mxfp8": "KindMxf8", "mxfp4": "KindMxf4", "nvfp4": "KindNvf4"}


class Tcgen05Kernel(Kernel):
    NAME = "tcgen05"
    TENSOR_COPIES = True

    @functools.cached_property
    def columns(self) -> ColumnMap:
        scales = self.scale_words * (CHANNELS + self.scale_tokens) // 32
        operands = _STEP_COLUMNS * self.record.steps + scales + -scales % _STEP_COLUMNS
        return plan_columns(self.config.tokens, operands, self.config.persistent)

    @property
    def scale_tokens(self) -> int:
        return self.config.tokens + -self.config.tokens % _COPIED_TOKENS

    @property
    def scales_sums(self) -> bool:
        return False

    @property
    def copy_warps(self) -> int:
        return 1 if self.bulk_activations or self.box_tokens <= 32 else 2

    @property
    def threads(self) -> int:
        return super().threads + 32 * (DECODER_WARPS + 1)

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
        feature = SCALED_TCGEN05 if types.x_scales == "micro" else TCGEN05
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
        require(
            not (config.scale_sums or types.wide_scales), "only the mma pipeline has scale_sums"
        )
        # Sums would have to leave tensor memory after every group.
        unscaled = types.x_scales == "token" and "scales" not in self.record.sections
        require(
            types.x_scales in (None, "micro") or (unscaled and types.x == torch.float8_e4m3fn),
            "of 8-bit activations, tcgen05 takes fp8 where no scale changes along K",
        )

    def _loop_registers(self) -> int:
        """Of the math warps, which hold what they drain at once. The decoders need fewer."""
        config = self.config
        # ptxas requests the terms from all blocks of a cluster at once.
        return config.tokens // 4 + 60 if config.persistent else config.tokens + 28

    def _slot_k(self) -> int:
        # Large tiles take half a block at a time, or too few slots would fit.
        halves = self.types.x_bits == 16 and self.box_tokens > 128
        return BOX_BYTES // 2 if halves else BLOCK_K

    def _own_shared_bytes(self) -> int:
        return self.columns.shared_bytes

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
        return ("tcgen05.cuh",)

    def _constants(self) -> dict[str, int | bool]:
        columns = self.columns
        return {
            **super()._constants(),
            "kWeightReleases": DECODER_WARPS,
            "kActivationReleases": 1,
            "kOpeningThreads": self.threads,
            "kTensorBarriersOffset": self.memory.own_offset,
            "kTensorScales": self.types.x_scales == "micro",
            "kRecordScalesOffset": self.record.code_bytes,
            "kColumns": columns.allocated,
            "kSumSlots": columns.sum_slots,
            "kSumSlotColumns": columns.sum_slot_columns,
            "kOperandsColumn": columns.operands_column,
            "kOperandSlots": columns.operand_slots,
            "kOperandSlotColumns": columns.operand_slot_columns,
        }
