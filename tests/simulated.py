"""packmul's `Gpu` on ptxsim: CPU tensors get the GPU layout, and launches run the real PTX.

A launch hands over nothing but bytes, so two things are watched to learn what they point to:
`Tensor.data_ptr`, for the tensors whose addresses were taken, and the making of each `Weight`, for
those that are packed storage. A kernel may touch the elements of the tensors that its parameter
points into, and nothing else. Each temporary in a workspace counts as a tensor of its own.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, replace
from random import Random
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

import ptxsim
from packmul import runtime
from packmul.hardware import NAMED, RESERVED_SHARED_BYTES, Hardware
from packmul.kernels.launch import Recipe
from packmul.ops import prepared
from packmul.runtime import Binary, Gpu, LaunchShape
from packmul.weight.tensor import Weight

_address_of = torch._C.TensorBase.data_ptr
_workspace_allocator = prepared.workspace_allocator
_parse = functools.lru_cache(maxsize=64)(ptxsim.parse)
# Before their wait, these may read any tensor that the previous launch was not given.
_STEP_KERNELS = ("packmul_attention", "packmul_norm")
# These let no later kernel start before they have waited for the earlier ones.
_MATMULS = ("packmul_mma", "packmul_wgmma", "packmul_tcgen05")

# Launches run one at a time, as on one stream. The lock also guards what follows.
_lock = threading.RLock()
_launches = 0
# Tensor -> the launches before its address was last taken. A freed one is out of bounds.
_addressed = WeakIdKeyDictionary()
# Packed buffer -> its version at the last fence. A weight may outlive the GPU that it was made on.
_packed = WeakIdKeyDictionary()
# Workspace -> a tensor for each of its temporaries.
_temporaries = WeakIdKeyDictionary()


class Launched(NamedTuple):
    binary: Binary
    shape: LaunchShape


class SimulatedGpu(Gpu):
    """Each launch runs to its end before it returns, and with a seed of its own.

    Only `take_turns` lets launches overlap.
    """

    def __init__(self, hardware: Hardware, seed: int = 0) -> None:
        self.hardware, self.seed = hardware, seed
        self.launches: list[Launched] = []
        self._last_touched: list[range] = []
        self._last_matmul, self._its_bytes = 0, WeakIdKeyDictionary()
        self.fences = 0
        self.overlaps_launches = True  # if not, a dependent launch is an ordinary one
        self._give_way: Callable[[], None] = lambda: None

    def launcher(self, binary: Binary, shape: LaunchShape) -> Callable[[bytes], None]:
        self._check_shape(shape)
        kernel = _parse(binary.ptx, binary.name)

        def launch(parameter: bytes) -> None:
            global _launches
            self._give_way()
            with _lock:
                _launches += 1
                memory, tensors = ptxsim.Memory(), _tensors_in(parameter)
                for tensor in tensors:
                    is_settled = binary.name in _STEP_KERNELS and not self._was_touched(tensor)
                    _map(memory, tensor, is_settled or self._is_routing(tensor))
                if binary.name.startswith(_MATMULS):
                    self._note_matmul()
                self._last_touched = [_span(tensor) for tensor in tensors]
                self.launches.append(Launched(binary, shape))
                ptxsim.launch(
                    kernel,
                    [parameter],
                    memory,
                    grid=shape.blocks,
                    block=shape.threads,
                    cluster=shape.cluster,
                    shared_bytes=shape.shared_bytes,
                    dependent=shape.dependent and self.overlaps_launches,
                    on_sleep=self._give_way,
                    seed=self.seed << 32 | len(self.launches),
                )

        return launch

    def take_turns(self, jobs: Sequence[Callable[[], Any]]) -> list[Any]:
        """Runs functions as if each had a GPU of its own, and returns their results.

        One runs at a time. A seeded draw picks the next before each launch, and whenever a kernel
        sleeps, so one may get far ahead of another, which is stopped in the middle of a kernel.
        """
        random, changed = Random(self.seed << 32 | len(self.launches)), threading.Condition(_lock)
        unfinished, running = list(range(len(jobs))), 0

        def draw() -> None:
            nonlocal running
            running = random.choice(unfinished or [0])
            changed.notify_all()

        def give_way() -> None:
            own = running
            draw()
            changed.wait_for(lambda: running == own)

        def run(index: int) -> Any:
            with changed:
                changed.wait_for(lambda: running == index)
                try:
                    return jobs[index]()
                finally:
                    unfinished.remove(index)
                    draw()

        with mock.patch.object(self, "_give_way", give_way), ThreadPoolExecutor(len(jobs)) as pool:
            return list(pool.map(run, range(len(jobs))))

    def tensor_map(
        self,
        address: int,
        shape: tuple[int, int],
        row_bytes: int,
        box: tuple[int, int],
        itemsize: int,
    ) -> bytes:
        if not self.hardware.has_tma:
            raise ValueError(f"{self.hardware.name} has no tensor maps")
        return ptxsim.encode_tensor_map(
            address=address,
            element_bytes=itemsize,
            shape=shape[::-1],
            strides=[row_bytes],
            box=box[::-1],
            swizzle=box[1] * itemsize,
        )

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        product = a.new_empty(*a.shape[:-1], b.shape[-1], dtype=torch.float32)
        return torch.matmul(a.float(), b.float(), out=product)  # with `out`, autocast stays away

    def fence(self) -> None:
        with _lock:
            self.fences += 1
            self._last_touched = []
            for buffer in list(_packed):
                _packed[buffer] = _version(buffer)

    def _note_matmul(self) -> None:
        """Copies the integers of the present call, as a matmul finds them after its wait."""
        self._last_matmul, self._its_bytes = _launches, WeakIdKeyDictionary()
        for tensor in list(_addressed):
            if tensor.dtype in (torch.int32, torch.int64):
                self._its_bytes[tensor] = tensor.tolist()  # a copy would count as allocated

    def _is_routing(self, tensor: Tensor) -> bool:
        """Tells whether an earlier matmul of the same call has waited for these very integers."""
        was_seen = tensor in self._its_bytes and _addressed[tensor] < self._last_matmul
        return was_seen and tensor.tolist() == self._its_bytes[tensor]

    def _was_touched(self, tensor: Tensor) -> bool:
        own = _span(tensor)
        return any(own.start < span.stop and span.start < own.stop for span in self._last_touched)

    def _check_shape(self, shape: LaunchShape) -> None:
        """The limits that depend on the card. ptxsim knows those of the architecture."""
        hardware = self.hardware
        if shape.shared_bytes > hardware.shared_bytes - RESERVED_SHARED_BYTES:
            raise ValueError(f"{shape}: {hardware.name} has too little shared memory")
        if not hardware.clusters(shape.cluster):
            raise ValueError(f"{shape}: {hardware.name} has no clusters of this size")
        if shape.dependent and not hardware.has_tma:
            raise ValueError(f"{shape}: {hardware.name} has no dependent launch")


def card(arch: str, sms: int | None = None) -> Hardware:
    """A named card, such as "sm_90". With few SMs, small shapes give a block several tiles."""
    hardware = NAMED[arch]
    if sms is None:
        return hardware
    sizes = range(1, len(hardware.cluster_capacity) + 1)
    return replace(hardware, sms=sms, cluster_capacity=tuple(sms // size for size in sizes))


class _SlowMma(Hardware):
    mma_rate = 1


def favouring_tcgen05(hardware: Hardware) -> Hardware:
    """The same card, on which the planner leaves not even the small shapes of tests to `mma`."""
    return _SlowMma(*astuple(hardware))


@contextlib.contextmanager
def simulating(hardware: Hardware, seed: int = 0) -> Iterator[SimulatedGpu]:
    """Makes packmul take the CPU for this GPU."""
    gpu, gpu_for, initialise = SimulatedGpu(hardware, seed), runtime.gpu_for, Weight.__init__

    def simulated_gpu_for(device: torch.device) -> Gpu | None:
        return gpu if device.type == "cpu" else gpu_for(device)

    def note_weight(weight: Weight, *args: Any, **kwargs: Any) -> None:
        initialise(weight, *args, **kwargs)
        if _is_real(buffer := weight._packed):
            with _lock:
                _packed.setdefault(buffer, _version(buffer))

    # A function mode would be simpler, but it sees neither other threads nor inside an operator.
    with (
        mock.patch.object(runtime, "gpu_for", simulated_gpu_for),
        mock.patch.object(Tensor, "data_ptr", _note_address),
        mock.patch.object(Weight, "__init__", note_weight),
        mock.patch.object(prepared, "workspace_allocator", _noting_temporaries),
    ):
        try:
            yield gpu
        finally:  # or this GPU's calls would keep their decoded kernels, at megabytes each
            prepared.forget()


def _noting_temporaries(recipe: Recipe, device: torch.device) -> Callable[[], Tensor]:
    allocate = _workspace_allocator(recipe, device)

    def allocate_and_note() -> Tensor:
        workspace = allocate()
        alias = workspace.new_empty(0).set_(
            workspace.untyped_storage()
        )  # a view would keep it alive
        with _lock:
            _temporaries[workspace] = [each.view_of(alias) for each in recipe.temporaries]
        return workspace

    return allocate_and_note


def _note_address(tensor: Tensor) -> int:
    if _is_real(tensor):
        with _lock:
            for part in _temporaries.get(tensor, [tensor]):
                _addressed[part] = _launches
    return _address_of(tensor)


def _is_real(tensor: Tensor) -> bool:
    """False for what tracers pass around, which has no memory."""
    plain = type(tensor) in (Tensor, torch.nn.Parameter) and not torch._is_functional_tensor(tensor)
    return plain and tensor.is_cpu and tensor.layout == torch.strided and tensor.numel() > 0


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _span(tensor: Tensor) -> range:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return range(_address_of(tensor), _address_of(tensor) + (last + 1) * tensor.itemsize)


def _tensors_in(parameter: bytes) -> list[Tensor]:
    """The tensors that the words of a parameter point to; a tensor map's address is such a word."""
    # FSDP frees the storage of tensors that live on.
    known = [
        (_span(tensor), tensor) for tensor in list(_addressed) if tensor.untyped_storage().size()
    ]
    found: dict[int, Tensor] = {}
    for word in set(np.frombuffer(parameter, np.uint64, len(parameter) // 8).tolist()):
        # Several views may fit. Those whose addresses were taken for the latest call are meant.
        starting = [tensor for span, tensor in known if word == span.start]
        fitting = starting or [tensor for span, tensor in known if word in span]
        latest = max((_addressed[tensor] for tensor in fitting), default=None)
        found |= {id(tensor): tensor for tensor in fitting if _addressed[tensor] == latest}
    return list(found.values())


def _map(memory: ptxsim.Memory, tensor: Tensor, is_settled: bool) -> None:
    span = _span(tensor)
    aliases = [buffer for buffer in list(_packed) if span.start in _span(buffer)]
    if aliases:
        fenced = all(_packed[buffer] == _version(buffer) for buffer in aliases)
        name = "the packed weights" + ("" if fenced else " (written since the last fence)")
        memory.map(span.start, len(span), name, writable=False, constant=fenced)
    else:
        name = f"the {str(tensor.dtype).removeprefix('torch.')} tensor {list(tensor.shape)}"
        strides = [step * tensor.itemsize for step in tensor.stride()]
        memory.map_strided(
            span.start, [*tensor.shape, tensor.itemsize], [*strides, 1], name, is_settled
        )
