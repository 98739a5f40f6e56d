"""Describes sm90_transposed.cuh: the `wgmma` pipeline with `transposed`."""

from packmul.kernels.gemm.base import require
from packmul.kernels.gemm.sm90 import WarpgroupKernel


class TransposedKernel(WarpgroupKernel):
    """The kernel for block FP8 whose tokens are operand A."""

    ENTRY, FUNCTION = "sm90_transposed.cuh", "packmul_wgmma_transposed"
    A_TYPE = "u64"

    def _configure(self) -> None:
        config = self.config
        require(config.pipeline == "wgmma", "only the wgmma pipeline has transposed")
        require(self.types.arrangement == "blocks", "transposed needs FP8 weights in blocks")
        require(self.types.x_scales == "block", "transposed needs an x with scales along K")
        require(config.tokens % 64 == 0, "transposed needs a multiple of 64 tokens")
        require(config.channels <= 256, "transposed takes up to 256 channels")
        require(config.parts == config.strips == 1, "transposed has no parts and no strips")
        super()._configure()
        if self._may_store_by_tma():
            self.stores = "tma"
        elif not self.types.epilogue.takes_tokens():
            self.stores = "sums"
        self.token_step, self.store_tokens = 16, 64
        self.chunk_bytes = 68 << 10  # a warpgroup's sums, so that all its warps write at once
        self.slice_tokens = config.channels // 2  # the lengths of its wgmma count channels
        self.lengths = [self.slice_tokens]
        if self.tma_activations:
            self.other_registers, self.most_registers = 24, 240

    def _loop_registers(self) -> int:
        channels = self.config.channels
        return channels // 2 + (channels // 2 if channels <= 128 else channels // 4) + 28

    def _registers_wanted(self) -> int:
        return self.registers_needed

    def _operand_types(self) -> tuple[str, str, str]:
        sums, weights, x = super()._operand_types()
        return sums, x, weights
