"""What the pipelines have in common: resources, source and launch."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from importlib import resources
from typing import ClassVar, NamedTuple

import torch

from packmul.formats import Scheme
from packmul.hardware import MAX_CLUSTER, RESERVED_SHARED_BYTES, Hardware
from packmul.kernels.config import Config
from packmul.kernels.decoder import FLOAT_TYPES, decoder
from packmul.kernels.epilogue import Epilogue
from packmul.kernels.memory_map import MemoryMap, Ring, plan_memory
from packmul.layouts.records import BLOCK_K, STRIP_CHANNELS, Record
from packmul.runtime import Binary, Gpu, LaunchShape, Program, build

LOADER_WARPS = 2
_PARTITION_REGISTERS = 512  # for each lane, in each of an SM's four partitions
_MEMORY_LATENCY_SECONDS = 1.3e-6  # under load; on an H100, 1.2 to 1.5 do equally well

Launch = Callable[[bytes, int, int], None]
"""Takes a packed `PROBLEM`, and x's address and row stride in elements."""


class Infeasible(ValueError):
    """A configuration that cannot be built for these types on this GPU."""


class Types(NamedTuple):
    """What a kernel is compiled for. Sizes and addresses are run-time arguments."""

    scheme: Scheme
    x: torch.dtype
    bias: torch.dtype
    epilogue: Epilogue
    wide_scales: bool = False


class Compiled(ABC):
    """What a configuration stands for. Constructing one checks that it is feasible."""

    def __init__(self, config: Config, types: Types, hardware: Hardware) -> None:
        self.config, self.types, self.hardware = config, types, hardware
        self._binary: Binary | None = None

    @abstractmethod
    def program(self) -> Program: ...

    def binary(self) -> Binary:
        if self._binary is None:
            self._binary = build(self.program(), self.hardware.capability)
        return self._binary


class Kernel(Compiled):
    """One configuration of a pipeline."""

    NAME: ClassVar[str]
    BULK_ACTIVATIONS: ClassVar[bool]

    def __init__(self, config: Config, types: Types, hardware: Hardware) -> None:
        super().__init__(config, types, hardware)
        self.record = Record(types.scheme)
        self.decoder = decoder(types.scheme, types.x, config.scale_sums)
        part_warps, rest = divmod(config.channels, STRIP_CHANNELS * config.strips)
        require(rest == 0, "channels must be a multiple of 16 * strips")
        self.math_warps = part_warps * config.parts
        self._check_pipeline()

        if objection := types.epilogue.objection(config):
            raise Infeasible(objection)
        require(config.scale_sums or not types.wide_scales, "these scales need scale_sums")
        require(config.split == 1 or not config.persistent, "a persistent block cannot be split")
        require(
            config.split <= MAX_CLUSTER and hardware.clusters(config.split) > 0,
            f"{hardware.name} has no clusters of {config.split} blocks",
        )
        require(
            self.threads <= min(1024, hardware.max_threads // config.occupancy),
            f"{self.threads} threads a block are too many",
        )
        require(
            self.registers_needed <= self.registers_available,
            f"it needs about {self.registers_needed} registers a thread "
            f"and has {self.registers_available}",
        )
        self.memory = self._plan_memory()

    @property
    def threads(self) -> int:
        return 32 * (self.math_warps + LOADER_WARPS)

    @property
    def registers_needed(self) -> int:
        """By a math thread: an upper estimate, so that what passes compiles without spills."""
        return self._loop_registers() + self.types.epilogue.registers(self.config)

    @property
    def registers_available(self) -> int:
        return self._register_limit(self.threads)

    def program(self) -> Program:
        types, split = self.types, self.config.split
        lines = [
            f"// {self.config}",
            '#include "ptx/types.cuh"',
            "",
            f"using Input = {FLOAT_TYPES[types.x].cuda};",
            f"using Bias = {FLOAT_TYPES[types.bias].cuda};",
            *(
                f"constexpr {type(value).__name__} {name} = {str(value).lower()};"
                for name, value in self._constants().items()
            ),
            f"#define CLUSTER_DIMS {f'__cluster_dims__({split})' if split > 1 else ''}",
            "",
            self.decoder.source,
            self._instruction_source(),
            types.epilogue.source(),
            f'#include "{self.NAME}.cuh"\n',
        ]
        return Program(f"packmul_{self.NAME}", "\n".join(lines), headers())

    def tiles(self, m: int, n: int) -> int:
        return -(-m // self.config.tokens) * -(-n // self.config.channels)

    def launch_shape(self, m: int, n: int) -> LaunchShape:
        config, hardware = self.config, self.hardware
        blocks = self.tiles(m, n) * config.split
        if config.persistent:
            blocks = min(blocks, hardware.sms * config.occupancy)
        return LaunchShape(
            blocks, self.threads, self.memory.nbytes, config.split, hardware.has_bulk_copies
        )

    def launcher(self, gpu: Gpu, m: int, n: int, k: int) -> Launch:
        return self._bind(gpu, gpu.launcher(self.binary(), self.launch_shape(m, n)), m, k)

    @abstractmethod
    def _bind(self, gpu: Gpu, launch: Callable[[bytes], None], m: int, k: int) -> Launch:
        """Wraps `launch` in whatever turns a problem into this pipeline's kernel parameter."""

    @abstractmethod
    def _check_pipeline(self) -> None: ...

    @abstractmethod
    def _loop_registers(self) -> int: ...

    @abstractmethod
    def _activation_ring(self) -> Ring: ...

    @abstractmethod
    def _instruction_source(self) -> str:
        """The wrapper of the MMA instruction."""

    def _constants(self) -> dict[str, int | bool]:
        config, memory = self.config, self.memory
        bytes_in_flight = self.hardware.memory_bytes_per_s * _MEMORY_LATENCY_SECONDS
        return {
            "kTileTokens": config.tokens,
            "kTileChannels": config.channels,
            "kWarpStrips": config.strips,
            "kParts": config.parts,
            "kSplit": config.split,
            "kPersistent": config.persistent,
            "kScaleSums": config.scale_sums,
            "kOccupancy": config.occupancy,
            "kThreads": self.threads,
            "kBulkWeights": self.hardware.has_bulk_copies,
            "kBulkActivations": self.BULK_ACTIVATIONS,
            "kActivationsOffset": 0,
            "kActivationSlots": memory.activations.slots,
            "kActivationSlotBytes": memory.activations.slot_bytes,
            "kWeightsOffset": memory.weights_offset,
            "kWeightSlots": memory.weights.slots,
            "kGridSlotsInFlight": round(bytes_in_flight / memory.weights.slot_bytes),
            "kResidentBlocks": self.hardware.sms * config.occupancy,
            "kWeightSlotBytes": memory.weights.slot_bytes,
            "kStagingOffset": memory.staging_offset,
            "kStagingRowBytes": memory.staging_row_bytes,
            "kChunkTokens": memory.chunk_tokens,
            "kEpilogueOffset": memory.epilogue_offset,
            "kTableOffset": memory.table_offset,
            "kBarriersOffset": memory.barriers_offset,
        }

    def _register_limit(self, threads: int) -> int:
        """What each thread gets when `occupancy` blocks of this size share an SM."""
        partition_warps = -(-threads // 32 * self.config.occupancy // 4)
        return min(255, _PARTITION_REGISTERS // partition_warps // 8 * 8)

    def _plan_memory(self) -> MemoryMap:
        config = self.config
        records = config.parts * config.channels // STRIP_CHANNELS
        weights = Ring(records * self.record.nbytes, config.parts * BLOCK_K)
        # Shared memory is handed out in units of 128 bytes.
        budget = self.hardware.shared_bytes // config.occupancy // 128 * 128 - RESERVED_SHARED_BYTES
        epilogue_bytes = self.types.epilogue.shared_bytes(config)
        memory = plan_memory(
            config,
            self._activation_ring(),
            weights,
            epilogue_bytes,
            self.decoder.table_bytes,
            budget,
        )
        require(
            memory.nbytes <= budget,
            f"it needs {memory.nbytes} bytes of shared memory and has {budget}",
        )
        return memory


def require(condition: bool, reason: str) -> None:
    if not condition:
        raise Infeasible(reason)


@functools.cache
def headers() -> tuple[tuple[str, str], ...]:
    root = resources.files(__package__)
    return tuple(
        sorted(
            (prefix + file.name, file.read_text(encoding="utf-8"))
            for prefix, folder in (("", root), ("ptx/", root / "ptx"))
            for file in folder.iterdir()
            if file.name.endswith(".cuh")
        )
    )
