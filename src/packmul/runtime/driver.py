"""A real GPU, through the CUDA driver.

Set-up goes through cuda-bindings. The few calls that every matmul makes go through ctypes with
ready-made structures, since converting their arguments would cost more than the launch.
"""

import contextlib
import ctypes
import functools
import struct
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver as cu

from packmul._torch import cuda_getters
from packmul.hardware import MAX_CLUSTER, RESERVED_SHARED_BYTES, Hardware
from packmul.runtime.compiler import Binary, Program, build
from packmul.runtime.gpu import TENSOR_MAP_ALIGNMENT, TENSOR_MAP_BYTES, Gpu, LaunchShape

_EMPTY = Program("packmul_fence", 'extern "C" __global__ void packmul_fence(int) {}')

_LAUNCH_CONFIG = struct.Struct("7I P P I 4x")  # grid, block, shared bytes, stream, attributes
_LAUNCH_ATTRIBUTE = struct.Struct("I 4x 3I 52x")  # id, value
_CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 4, 6
_CACHED_STREAMS = 4
_WRONG_CONTEXT = (cu.CUresult.CUDA_ERROR_INVALID_CONTEXT, cu.CUresult.CUDA_ERROR_INVALID_HANDLE)

_UNSIGNED_TYPES = {1: 0, 2: 1}  # by size
_SWIZZLES = {64: 2, 128: 3}  # by the bytes that they span
_NO_INTERLEAVE, _PROMOTE_256B, _FILL_ZERO = 0, 3, 0
_UNIT_STEPS = struct.pack("2I", 1, 1)


class CudaGpu(Gpu):
    def __init__(self, index: int) -> None:
        torch.cuda.init()
        self.index, self.driver = index, _driver_release()
        self._library = ctypes.CDLL("libcuda.so.1")
        self._device = _check(cu.cuDeviceGet(index))
        self._context = _check(cu.cuDevicePrimaryCtxRetain(self._device))
        self._functions: dict[bytes, Any] = {}

        self.hardware = self._query_hardware()
        self._capability = self.hardware.capability
        empty = build(_EMPTY, self._capability)
        self._launch_empty = self.launcher(empty, LaunchShape(blocks=1, threads=1))
        if self.hardware.has_tma:
            sizes = range(1, MAX_CLUSTER + 1)
            capacity = tuple(self._query_clusters(empty, size) for size in sizes)
            self.hardware = replace(self.hardware, cluster_capacity=capacity)
        # The self-check has yet to pass them.
        self.hardware = replace(self.hardware, untrusted=frozenset(self.hardware.unproven))

    def launcher(self, binary: Binary, shape: LaunchShape) -> Callable[[bytes], None]:
        function = ctypes.c_void_p(int(self._load(binary)))
        launch_kernel, index = self._library.cuLaunchKernelEx, self.index
        current_device, current_stream = cuda_getters()
        config_on = functools.lru_cache(maxsize=_CACHED_STREAMS)(_LaunchConfig(shape).on)

        def launch(parameter: bytes) -> None:
            config = config_on(current_stream(index))
            parameters = ctypes.byref(ctypes.c_char_p(parameter))
            if current_device() == index:
                status = launch_kernel(config, function, parameters, None)
                if not status:
                    return
                if status not in _WRONG_CONTEXT:
                    _check((cu.CUresult(status),))
            # Another device is current, or this thread has no context yet, or a foreign one.
            with self._setting_up():
                _check((cu.CUresult(launch_kernel(config, function, parameters, None)),))

        return launch

    def tensor_map(
        self,
        address: int,
        shape: tuple[int, int],
        row_bytes: int,
        box: tuple[int, int],
        itemsize: int,
    ) -> bytes:
        buffer = ctypes.create_string_buffer(TENSOR_MAP_BYTES + TENSOR_MAP_ALIGNMENT)
        start = -ctypes.addressof(buffer) % TENSOR_MAP_ALIGNMENT
        self._library.cuCtxPushCurrent_v2(ctypes.c_void_p(int(self._context)))
        status = self._library.cuTensorMapEncodeTiled(
            ctypes.byref(buffer, start),
            _UNSIGNED_TYPES[itemsize],
            2,
            ctypes.c_void_p(address),
            struct.pack("2Q", shape[1], shape[0]),
            struct.pack("Q", row_bytes),
            struct.pack("2I", box[1], box[0]),
            _UNIT_STEPS,
            _NO_INTERLEAVE,
            _SWIZZLES[box[1] * itemsize],
            _PROMOTE_256B,
            _FILL_ZERO,
        )
        self._library.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))
        if status:
            _check((cu.CUresult(status),))
        return buffer.raw[start : start + TENSOR_MAP_BYTES]

    def matmul(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        if a.dim() == 3 and len(a) == 1:  # cuBLAS has more kernels for a single matrix
            return self.matmul(a[0], b[0])[None]
        product = a.new_empty(*a.shape[:-1], b.shape[-1], dtype=torch.float32)
        multiply = torch.mm if a.dim() == 2 else torch.bmm
        with self._setting_up():  # a thread's first product sets cuBLAS up
            return multiply(a, b, out_dtype=torch.float32, out=product)

    def fence(self) -> None:
        self._launch_empty(bytes(4))

    def _query_hardware(self) -> Hardware:
        def query(name: str) -> int:
            attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(_check(cu.cuDeviceGetAttribute(attribute, self._device)))

        capability = query("COMPUTE_CAPABILITY_MAJOR"), query("COMPUTE_CAPABILITY_MINOR")
        # Memory makes two transfers a clock, but GB10 reports the transfers as its clock.
        transfers_per_s = 1e3 * query("MEMORY_CLOCK_RATE") * (1 if capability == (12, 1) else 2)
        block_bytes = query("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN") + RESERVED_SHARED_BYTES
        return Hardware(
            name=torch.cuda.get_device_name(self.index),
            capability=capability,
            sms=query("MULTIPROCESSOR_COUNT"),
            shared_bytes=min(query("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"), block_bytes),
            clock_hz=1e3 * query("CLOCK_RATE"),
            memory_bytes_per_s=transfers_per_s * query("GLOBAL_MEMORY_BUS_WIDTH") / 8,
        )

    def _query_clusters(self, binary: Binary, size: int) -> int:
        cluster = cu.CUlaunchAttribute()
        cluster.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        cluster.value.clusterDim.x = size
        cluster.value.clusterDim.y = cluster.value.clusterDim.z = 1
        config = cu.CUlaunchConfig()
        config.gridDimX, config.blockDimX = size, 32
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.sharedMemBytes = self.hardware.shared_bytes - RESERVED_SHARED_BYTES
        config.attrs, config.numAttrs = [cluster], 1
        with self._setting_up():
            status, count = cu.cuOccupancyMaxActiveClusters(self._load(binary), config)
        return 0 if status else int(count)  # a slice of a GPU may refuse the larger sizes

    def _load(self, binary: Binary) -> Any:
        """Modules stay loaded for good, because a captured graph may refer to them."""
        if binary.cubin not in self._functions:
            native = binary.capability == self._capability
            image = binary.cubin if native else binary.ptx.encode() + b"\0"
            attributes = cu.CUfunction_attribute
            with self._setting_up():
                module = _check(cu.cuModuleLoadData(image))
                function = _check(cu.cuModuleGetFunction(module, binary.name.encode()))
                most = self._query_hardware().shared_bytes - RESERVED_SHARED_BYTES
                for attribute, value in (
                    (attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most),
                    # An SM must drain to resize its shared memory, which would keep the next
                    # kernel out. So all of ours ask for the same size.
                    (attributes.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100),
                ):
                    _check(cu.cuFuncSetAttribute(function, attribute, value))
            self._functions[binary.cubin] = function
        return self._functions[binary.cubin]

    @contextlib.contextmanager
    def _setting_up(self) -> Iterator[None]:
        """Makes our context current, and keeps set-up legal while a graph is being captured."""
        _check(cu.cuCtxPushCurrent(self._context))
        relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        mode = _check(cu.cuThreadExchangeStreamCaptureMode(relaxed))
        try:
            yield
        finally:
            cu.cuThreadExchangeStreamCaptureMode(mode)
            cu.cuCtxPopCurrent()


def driver_version() -> tuple[int, int]:
    """The newest CUDA that the driver runs."""
    return divmod(int(_check(cu.cuDriverGetVersion())) // 10, 100)


def _driver_release() -> str:
    release = "for CUDA {}.{}".format(*driver_version())
    with contextlib.suppress(OSError):  # WSL and some containers lack this file
        return f"{Path('/sys/module/nvidia/version').read_text().strip()} {release}"
    return release


class _LaunchConfig:
    """A CUlaunchConfig that lacks only its stream."""

    def __init__(self, shape: LaunchShape) -> None:
        attributes = []
        if shape.cluster > 1:
            attributes.append(_LAUNCH_ATTRIBUTE.pack(_CLUSTER_DIMENSION, shape.cluster, 1, 1))
        if shape.dependent:
            attributes.append(_LAUNCH_ATTRIBUTE.pack(_PROGRAMMATIC_STREAM_SERIALIZATION, 1, 0, 0))
        self._attributes = ctypes.create_string_buffer(b"".join(attributes))
        self._sizes = shape.blocks, 1, 1, shape.threads, 1, 1, shape.shared_bytes
        self._address, self._count = ctypes.addressof(self._attributes), len(attributes)

    def on(self, stream: int) -> bytes:
        return _LAUNCH_CONFIG.pack(*self._sizes, stream, self._address, self._count)


def _check(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status:
        _, text = cu.cuGetErrorString(status)
        raise RuntimeError(f"the CUDA driver failed with {status.name}: {text.decode()}")
    return values[0] if values else None
