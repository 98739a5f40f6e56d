"""From CUDA source to a running kernel: NVRTC, the disk cache, tensor maps and launches."""

from packmul.runtime.compiler import Binary, Program, build
from packmul.runtime.gpu import Gpu, LaunchShape, gpu_for

__all__ = ["Binary", "Gpu", "LaunchShape", "Program", "build", "gpu_for"]
