"""The `cublas` pipeline, whose own kernel only decodes a range of channels into scratch memory."""

from packmul.hardware import Hardware
from packmul.kernels.epilogue import Epilogue
from packmul.kernels.gemm.base import Compiled, Types, require
from packmul.kernels.gemm.config import Config
from packmul.kernels.quantize.dequantize import Dequantizer
from packmul.layouts.tiles import MMA_CHANNELS, TILE_K
from packmul.runtime import Program

SCRATCH_BYTES = 128 << 20  # for the decoded weights, and again for their sums


class UnpackKernel(Compiled):
    """The configuration's tile bounds the scratch: its channels decoded, and its sums in fp32."""

    def __init__(self, config: Config, types: Types, hardware: Hardware) -> None:
        super().__init__(config, types, hardware)
        tile = Config(config.pipeline, config.tokens, config.channels)
        require(config == tile, "cublas takes only tokens and channels")
        require(config.channels % MMA_CHANNELS == 0, "channels must be a multiple of 16")
        require(type(types.epilogue) is Epilogue, "cublas cannot fuse an epilogue")
        if types.backward:
            require(
                config.channels % TILE_K == 0, "the backward pass needs multiples of 128 channels"
            )
        else:
            require(not types.grouped and not types.x_scales, "cublas is for dense 16-bit matmuls")
            require(not types.x_outer, "cublas cannot scale each token")
            require(not types.wide_scales, "these scales need scale_sums")
        self.dequantizer = Dequantizer(types.weight_tile, types.x, types.backward)

    def program(self) -> Program:
        return self.dequantizer.kernel(self.hardware).program()
