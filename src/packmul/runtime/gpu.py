"""The one seam between packmul and a GPU: its facts, and a way to launch kernels on it."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch

from packmul.hardware import Hardware
from packmul.runtime.compiler import Binary

TENSOR_MAP_BYTES, TENSOR_MAP_ALIGNMENT = 128, 64


class LaunchShape(NamedTuple):
    blocks: int
    threads: int
    shared_bytes: int = 0
    cluster: int = 1
    dependent: bool = False  # may start before the stream's previous kernel has finished


class Gpu(ABC):
    hardware: Hardware
    index = 0  # torch's
    driver = ""  # its release, for people and for cache keys

    @abstractmethod
    def launcher(self, binary: Binary, shape: LaunchShape) -> Callable[[bytes], None]:
        """Returns a function that queues the kernel on torch's current stream for this GPU.

        The function takes the bytes of the kernel's one parameter. Any thread may call it.
        """

    @abstractmethod
    def tensor_map(
        self,
        address: int,
        shape: tuple[int, int],
        row_bytes: int,
        box: tuple[int, int],
        itemsize: int,
    ) -> bytes:
        """Describes a matrix of 8- or 16-bit values to the copy engine.

        `shape` and `box` are (rows, columns). A row of a box has 64 or 128 bytes, and the swizzle
        of that size. Whatever a box takes from outside the matrix is 0.
        """

    @abstractmethod
    def matmul(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        """The float32 product of two 16-bit matrices or batches, by the vendor's library."""

    @abstractmethod
    def fence(self) -> None:
        """Must follow every write to packed storage.

        A dependent launch reads its weights while the kernel before it may still run. This queues
        an ordinary empty kernel, so that the one before it is never the writer.
        """


_opened: dict[torch.device, Gpu] = {}


def gpu_for(device: torch.device) -> Gpu | None:
    """Returns None for a device that is no GPU."""
    if (gpu := _opened.get(device)) is not None or device.type != "cuda":
        return gpu
    if device.index is None:
        return _open(torch.cuda.current_device())
    return _opened.setdefault(device, _open(device.index))


@functools.cache
def _open(index: int) -> Gpu:
    from packmul.runtime.driver import CudaGpu  # a machine without a GPU may lack its imports

    return CudaGpu(index)
