"""Records every probe on an sm_90 GPU: `python -m tests.ptxsim.probes.record [FILE]`.

A fault ends a CUDA context for good. So workers record a share each, and one that dies or hangs is
replaced by another that starts after the probe at fault.
"""

import contextlib
import ctypes
import multiprocessing
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from . import PROBES
from .probe import UNWRITTEN, Probe, Tensor

RECORDING = Path(__file__).with_name("h100.npz")
_WORKERS = 4
_WORKER_SECONDS = 15


class _Driver:
    def __init__(self) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")
        context = ctypes.c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self.call("cuCtxSetCurrent", context)

    def call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            raise RuntimeError(f"{function} failed with CUresult {status}")

    def upload(self, data: bytes) -> ctypes.c_uint64:
        address, size = ctypes.c_uint64(), ctypes.c_size_t(len(data))
        self.call("cuMemAlloc_v2", ctypes.byref(address), size)
        self.call("cuMemcpyHtoD_v2", address, data, size)
        return address

    def encode(self, destination: int, tensor: Tensor, address: ctypes.c_uint64) -> None:
        rank = len(tensor.shape)
        self.call(
            "cuTensorMapEncodeTiled",
            ctypes.c_void_p(destination),
            {1: 0, 2: 1, 4: 2}[tensor.element_bytes],  # the unsigned integer types
            rank,
            address,
            (ctypes.c_uint64 * rank)(*tensor.shape),
            (ctypes.c_uint64 * rank)(*tensor.strides),
            (ctypes.c_uint32 * rank)(*tensor.box),
            (ctypes.c_uint32 * rank)(*[1] * rank),
            0,  # no interleave
            (0, 32, 64, 128).index(tensor.swizzle),
            0,  # no promotion to the L2
            0,  # fill with zeros
        )

    def run(self, probe: Probe) -> bytes:
        module, function = ctypes.c_void_p(), ctypes.c_void_p()
        self.call("cuModuleLoadData", ctypes.byref(module), probe.ptx.encode())
        self.call("cuModuleGetFunction", ctypes.byref(function), module, b"probe")
        buffers = {
            "input": self.upload(probe.input),
            "output": self.upload(bytes([UNWRITTEN]) * probe.output_bytes),
        }
        room = ctypes.create_string_buffer(128 + 64)
        tensor_map = ctypes.addressof(room) + -ctypes.addressof(room) % 64
        if probe.tensor:
            self.encode(tensor_map, probe.tensor, buffers[probe.tensor.buffer])
        parameters = (ctypes.c_void_p * 3)(*map(ctypes.addressof, buffers.values()), tensor_map)
        shape = probe.blocks, 1, 1, probe.threads, 1, 1
        self.call("cuLaunchKernel", function, *shape, 0, None, parameters, None)
        self.call("cuCtxSynchronize")
        output = ctypes.create_string_buffer(probe.output_bytes)
        self.call("cuMemcpyDtoH_v2", output, buffers["output"], ctypes.c_size_t(len(output)))
        return output.raw


def _work(probes: list[Probe], folder: Path) -> None:
    driver = _Driver()
    for probe in probes:
        (folder / probe.key).write_bytes(driver.run(probe))


def _supervise(probes: list[Probe], folder: Path) -> None:
    while probes:
        worker = multiprocessing.get_context("spawn").Process(target=_work, args=(probes, folder))
        worker.start()
        worker.join(_WORKER_SECONDS)
        worker.kill()
        worker.join()
        probes = [probe for probe in probes if not (folder / probe.key).exists()][1:]


def main(destination: Path) -> int:
    _Driver()  # without a GPU, fail once and not for every probe
    probes, outputs = list(PROBES.values()), {}
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(_WORKERS) as pool:
        folder = Path(name)
        list(pool.map(lambda i: _supervise(probes[i::_WORKERS], folder), range(_WORKERS)))
        for probe in probes:
            with contextlib.suppress(FileNotFoundError):
                outputs[probe.key] = np.fromfile(folder / probe.key, np.uint8)
    # One array compresses far better than hundreds of small ones.
    np.savez_compressed(
        destination,
        keys=np.array(list(outputs), "S"),
        sizes=[len(output) for output in outputs.values()],
        data=np.concatenate(list(outputs.values())),
    )
    failed = [probe.name for probe in probes if probe.key not in outputs]
    print(f"recorded {len(outputs)} probes in {destination}; failed: {failed or 'none'}")
    return 1 if failed else 0


def read_recording(path: Path = RECORDING) -> dict[str, np.ndarray]:
    with np.load(path) as file:
        outputs = np.split(file["data"], np.cumsum(file["sizes"])[:-1])
        return dict(zip(file["keys"].astype(str).tolist(), outputs, strict=True))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]) if len(sys.argv) > 1 else RECORDING))
