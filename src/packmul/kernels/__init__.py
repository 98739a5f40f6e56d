"""The GPU kernels: for each, a Python description beside its CUDA source.

gemm/ has the matmuls, which decoder/ and epilogue/ complete. moe/, quantize/ and all_reduce/ have
the small kernels around them, and step/ those of a decode step. ptx/ wraps instructions, and
numbers/ has the small number types.
"""

import functools

from packmul.hardware import Hardware
from packmul.kernels.epilogue import Epilogue
from packmul.kernels.gemm.backward import BACKWARD_PIPELINES
from packmul.kernels.gemm.base import Compiled, Infeasible, Kernel, Types
from packmul.kernels.gemm.config import Config
from packmul.kernels.gemm.cublas import UnpackKernel
from packmul.kernels.gemm.sm80 import MmaKernel
from packmul.kernels.gemm.sm90 import Wgmma8Kernel, WgmmaKernel
from packmul.kernels.gemm.sm90_transposed import TransposedKernel
from packmul.kernels.gemm.sm100 import Tcgen05Kernel
from packmul.kernels.gemm.sm120 import ScaledMmaKernel, WideningMmaKernel

__all__ = [
    "KERNEL_VERSION",
    "PIPELINES",
    "Compiled",
    "Config",
    "Epilogue",
    "Infeasible",
    "Kernel",
    "Types",
    "UnpackKernel",
    "describe",
]

KERNEL_VERSION = 1
"""It rises when a change makes tuning tables meaningless."""

PIPELINES: dict[str, type[Kernel | UnpackKernel]] = {
    "mma": MmaKernel,
    "mma_scaled": ScaledMmaKernel,
    "wgmma": WgmmaKernel,
    "tcgen05": Tcgen05Kernel,
    "cublas": UnpackKernel,
}


@functools.cache  # a kernel keeps its binary
def describe(config: Config, types: Types, hardware: Hardware) -> Kernel | UnpackKernel:
    """Returns the kernel that `config` stands for, or raises `Infeasible` with the reason."""
    if config.pipeline not in PIPELINES:
        raise Infeasible(f"the pipeline must be one of {', '.join(PIPELINES)}")
    if (config.paired or config.via_shared) and config.pipeline != "tcgen05":
        raise Infeasible("only the tcgen05 pipeline has paired and via_shared")
    if config.workspace and (config.pipeline not in ("mma", "wgmma") or config.transposed):
        raise Infeasible("only mma and plain wgmma have a workspace")
    if types.backward and config.pipeline != "cublas":
        if config.pipeline not in BACKWARD_PIPELINES or config.transposed:
            raise Infeasible("the backward pass has only mma, plain wgmma and cublas")
        return BACKWARD_PIPELINES[config.pipeline](config, types, hardware)
    if config.transposed:
        return TransposedKernel(config, types, hardware)
    if config.pipeline == "wgmma" and types.x_scales and not types.whole_sums:
        return Wgmma8Kernel(config, types, hardware)
    if config.pipeline == "mma" and types.is_block_scaled:
        return WideningMmaKernel(config, types, hardware)
    return PIPELINES[config.pipeline](config, types, hardware)
