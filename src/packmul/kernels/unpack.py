"""Describes unpack.cuh, which decodes weights into scratch memory so that cuBLAS can multiply."""

import struct
from collections.abc import Callable

from packmul.hardware import Hardware
from packmul.kernels.config import Config
from packmul.kernels.decoder import FLOAT_TYPES, decoder
from packmul.kernels.epilogue import Epilogue
from packmul.kernels.kernel import Compiled, Types, headers, require
from packmul.layouts.records import BLOCK_K, STRIP_CHANNELS, Record, RecordLayout
from packmul.runtime import Gpu, LaunchShape, Program

_PARAMETER = struct.Struct("Q q Q 2i")
_WARPS = 4


class UnpackKernel(Compiled):
    """The configuration's tile bounds the scratch: its channels decoded, and its sums in fp32."""

    def __init__(self, config: Config, types: Types, hardware: Hardware) -> None:
        super().__init__(config, types, hardware)
        tile = Config(config.pipeline, config.tokens, config.channels)
        require(config == tile, "cublas takes only tokens and channels")
        require(config.channels % STRIP_CHANNELS == 0, "channels must be a multiple of 16")
        require(type(types.epilogue) is Epilogue, "cublas cannot fuse an epilogue")
        require(not types.grouped and not types.x_scales, "cublas is for dense 16-bit matmuls")
        require(not types.x_outer, "cublas cannot scale each token")
        require(not types.wide_scales, "these scales need scale_sums")
        self._decoder = decoder(types.scheme, types.x)
        self._record_bytes = Record(types.scheme).nbytes
        self._warp_bytes = self._record_bytes + STRIP_CHANNELS * (2 * BLOCK_K + 16)

    def program(self) -> Program:
        lines = [
            '#include "ptx/copy.cuh"',
            "",
            f"using Input = {FLOAT_TYPES[self.types.x].cuda};",
            f"constexpr int kWarps = {_WARPS}, kWarpBytes = {self._warp_bytes};",
            "constexpr int kTableOffset = kWarps * kWarpBytes;",
            "",
            self._decoder.source,
            '#include "unpack.cuh"\n',
        ]
        return Program("packmul_unpack", "\n".join(lines), headers())

    def launcher(self, gpu: Gpu, layout: RecordLayout) -> Callable[[int, int, int], None]:
        """The function takes the addresses of the weight and the scratch, and a first channel."""
        most = min(layout.strips, self.config.channels // STRIP_CHANNELS)
        blocks = -(-most // _WARPS) * layout.blocks
        shape = LaunchShape(
            blocks, 32 * _WARPS, _WARPS * self._warp_bytes + self._decoder.table_bytes
        )
        launch, pitch = gpu.launcher(self.binary(), shape), layout.strips * self._record_bytes

        def unpack(records: int, dense: int, channel: int) -> None:
            first = channel // STRIP_CHANNELS
            start, strips = records + first * self._record_bytes, min(most, layout.strips - first)
            launch(_PARAMETER.pack(start, pitch, dense, strips, layout.blocks))

        return unpack
