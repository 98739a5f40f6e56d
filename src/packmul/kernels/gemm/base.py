"""What the pipelines have in common: resources, source and launch."""

import functools
import math
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, Literal, NamedTuple

import torch

from packmul.formats import Scheme
from packmul.hardware import MAX_CLUSTER, RESERVED_SHARED_BYTES, Hardware
from packmul.kernels.decoder import FLOAT_TYPES, decoder
from packmul.kernels.decoder.quads import is_e5m2
from packmul.kernels.epilogue import Epilogue
from packmul.kernels.gemm.config import Config
from packmul.kernels.gemm.shared_memory import CircularBuffer, SharedMemory, plan_shared_memory
from packmul.kernels.sources import definitions, headers
from packmul.layouts.tiles import MMA_CHANNELS, TILE_K, WeightTile
from packmul.runtime import Binary, Gpu, LaunchShape, Program, build

PRODUCT = struct.Struct("4Q I 3i Q 2q")
"""`Problem` in problem.cuh, up to its routing: records, factors, x, bias; x's pitch; m, n, k; x's
scales and their two steps."""

BOX_BYTES = 128  # of K in a row of a box: what the swizzle spans
LENGTH_STEP = 16  # between the lengths of a grouped kernel's main loops
INPUT_TYPES = {
    torch.float16: ("F16", "f16"),
    torch.bfloat16: ("BF16", "bf16"),
    torch.float8_e4m3fn: ("F8E4M3", "e4m3"),
    torch.int8: ("S8", "s8"),
    torch.float4_e2m1fn_x2: ("F4E2M1", "e2m1"),
}
"""Their names in CUDA and in PTX."""

_TENSOR_MAP_BYTES = 128
_PARAMETERS_ALIGNMENT = 64  # the tensor map's, which pads the whole struct
_PARTITION_REGISTERS = 512  # for each lane, in each of an SM's four partitions
_MEMORY_LATENCY_SECONDS = 1.3e-6  # under load; on an H100, 1.2 to 1.5 do equally well

InputScales = Literal["token", "block", "block_scaled"]
"""Of a quantized x: a float32 for each token or each block of K, or the bytes that a block-scaled
MMA takes, one for each group of the weights."""

Launch = Callable[[bytes, int, int], None]
"""Takes a packed `Problem`, and x's address and pitch in bytes."""


class Infeasible(ValueError):
    """A configuration that cannot be built for these types on this GPU."""


class Types(NamedTuple):
    """What a kernel is compiled for. Sizes and addresses are run-time arguments."""

    scheme: Scheme
    x: torch.dtype  # once it is quantized, if it is
    bias: torch.dtype
    epilogue: Epilogue
    wide_scales: bool = False
    x_scales: InputScales | None = None
    grouped: bool = False
    gathers: bool = False  # the routing says which row of x each row reads
    x_outer: bool = False  # each token has a second level of scale, as in NVFP4

    @property
    def x_bits(self) -> int:
        return 4 if self.x == torch.float4_e2m1fn_x2 else 8 * self.x.itemsize

    @property
    def is_block_scaled(self) -> bool:
        return self.x_scales == "block_scaled"

    @property
    def has_token_scales(self) -> bool:
        return self.x_scales == "token" or self.x_outer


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

    NAME: ClassVar[str]  # the first word of a config
    ENTRY: ClassVar[str]  # the file with its `__global__`
    FUNCTION: ClassVar[str]  # the name of that
    USES_TMA: ClassVar[bool] = False  # feed it, unless its rows must be gathered

    def __init__(self, config: Config, types: Types, hardware: Hardware) -> None:
        super().__init__(config, types, hardware)
        self.weight_tile = WeightTile(types.scheme)
        self.decoder = decoder(types.scheme, types.x, config.scale_sums)
        part_warps, rest = divmod(config.channels, MMA_CHANNELS * config.strips)
        require(rest == 0, "channels must be a multiple of 16 * strips")
        self.math_warps = part_warps * config.parts
        self._check_pipeline()

        if objection := types.epilogue.objection(config):
            raise Infeasible(objection)
        require(self.scales_sums or not types.wide_scales, "these scales need scale_sums")
        require(not (config.scale_sums and types.x_scales), "8-bit activations imply scale_sums")
        require(config.split == 1 or not config.persistent, "a persistent block cannot be split")
        require(
            config.cluster <= MAX_CLUSTER and hardware.clusters(config.cluster) > 0,
            f"{hardware.name} has no clusters of {config.cluster} blocks",
        )
        require(
            self.threads <= min(1024, hardware.max_threads // config.occupancy),
            f"{self.threads} threads a block are too many",
        )
        self._check_registers()
        self.memory = self._plan_memory()

    @property
    def scales_sums(self) -> bool:
        return self.config.scale_sums or self.types.x_scales in ("token", "block")

    @property
    def scale_words(self) -> int:
        """Of 32 bits, that hold a token's scales for one block of K."""
        if self.types.is_block_scaled:
            return self.weight_tile.groups // 4
        return int(self.types.x_scales == "block")

    @property
    def tma_activations(self) -> bool:
        return self.USES_TMA and not self.types.gathers

    @property
    def activation_warps(self) -> int:
        """That load activations."""
        return 3 if self.USES_TMA and self.types.gathers and self.config.tokens > 32 else 1

    @property
    def copy_tokens(self) -> int:
        """Of one tensor copy."""
        tokens = self.box_tokens
        return math.gcd(tokens, 32) if self.types.grouped else tokens

    @property
    def working_threads(self) -> int:
        return 32 * (self.math_warps + 1 + self.activation_warps)

    @property
    def threads(self) -> int:
        return self.working_threads

    @property
    def widens_operands(self) -> bool:
        """Whether 16-bit MMAs stand in for an instruction that the GPU lacks."""
        return False

    @property
    def box_tokens(self) -> int:
        """That one block loads."""
        return self.config.tokens // self.config.cta_group

    @property
    def scale_tokens(self) -> int:
        """Whose scales a slot has room for."""
        return self.config.tokens

    @property
    def token_step(self) -> int:
        """Of which an MMA's length is a multiple."""
        return 8

    @property
    def lengths(self) -> list[int]:
        """In tokens, of each main loop. A tile takes the shortest that covers it."""
        tokens = self.config.tokens
        shorter = (8, *range(LENGTH_STEP, tokens, LENGTH_STEP)) if self.types.grouped else ()
        return sorted({*shorter, tokens})

    @property
    def stores_directly(self) -> bool:
        """Whether sums go from their fragments to y, without being staged.

        On an H100 it gains up to 9% where a tile's main loop is short: for experts, and in 8 bits.
        """
        config, types = self.config, self.types
        is_short = types.grouped or types.x_scales is not None
        is_alone = config.parts == config.split == config.strips == 1
        return is_short and is_alone and types.epilogue.takes_fragments()

    @property
    def registers_needed(self) -> int:
        """By a math thread: an upper estimate, so that what passes compiles without spills."""
        types, config = self.types, self.config
        held = 4 * types.grouped + 2 * (types.has_token_scales and config.tokens <= 64)
        return self._loop_registers() + types.epilogue.registers(config) + held

    @property
    def registers_available(self) -> int:
        return self._register_limit(self.threads)

    def program(self) -> Program:
        """Returns the source, in the order in which params.cuh declares what it defines."""
        parts = [
            f'// {self.config}\n#define GENERATED\n#include "ptx/types.cuh"\n',
            definitions(self._params()),
            self.decoder.source,
            self._instruction_source(),
            self.types.epilogue.source(),
            f'#include "gemm/{self.ENTRY}"\n',
        ]
        return Program(self.FUNCTION, "\n".join(parts), headers())

    def tiles(self, m_tiles: int, n: int) -> int:
        config = self.config
        return m_tiles * config.cta_group * -(-n // (config.cta_group * config.channels))

    def launch_shape(self, m_tiles: int, n: int) -> LaunchShape:
        """For at most so many pieces of rows."""
        config, hardware = self.config, self.hardware
        blocks = self.tiles(m_tiles, n) * config.split
        if config.persistent:
            blocks = min(
                blocks, hardware.clusters(config.cta_group) * config.cta_group * config.occupancy
            )
        return LaunchShape(
            blocks, self.threads, self.memory.nbytes, config.cluster, hardware.has_tma
        )

    def launcher(self, gpu: Gpu, m: int, n: int, k: int, m_tiles: int) -> Launch:
        launch = gpu.launcher(self.binary(), self.launch_shape(m_tiles, n))
        itemsize, bits = self.types.x.itemsize, self.types.x_bits
        shape = m, k * bits // (8 * itemsize)
        box = self.copy_tokens, min(BOX_BYTES, TILE_K * bits // 8) // itemsize

        @functools.lru_cache(maxsize=32)  # torch's allocator cycles through a few addresses
        def x_map(x: int, pitch: int) -> bytes:
            if not self.tma_activations:
                return bytes(_TENSOR_MAP_BYTES)
            return gpu.tensor_map(x, shape, pitch, box, itemsize)

        return lambda problem, x, pitch: launch(
            x_map(x, pitch) + problem + bytes(-len(problem) % _PARAMETERS_ALIGNMENT)
        )

    def _check_registers(self) -> None:
        require(
            self.registers_needed <= self.registers_available,
            f"it needs about {self.registers_needed} registers a thread "
            f"and has {self.registers_available}",
        )

    def _own_shared_bytes(self) -> int:
        """That the pipeline needs beside what all have."""
        return 0

    def _stage_k(self) -> int:
        """Of the activation ring."""
        return self.config.parts * TILE_K

    def _operand_types(self) -> tuple[str, str, str]:
        """Of the sums, the weights and x, in PTX."""
        x = INPUT_TYPES[self.types.x][1]
        weights = "e5m2" if x == "e4m3" and is_e5m2(self.weight_tile) else x
        return "s32" if x == "s8" else "f32", weights, x

    @abstractmethod
    def _check_pipeline(self) -> None: ...

    @abstractmethod
    def _loop_registers(self) -> int: ...

    @abstractmethod
    def _instruction_source(self) -> str:
        """The wrapper of the MMA instruction."""

    def _params(self) -> dict[str, int | str]:
        """Returns the values of the parameters that params.cuh explains."""
        config, types, hardware, memory = self.config, self.types, self.hardware, self.memory
        bytes_in_flight = hardware.memory_bytes_per_s * _MEMORY_LATENCY_SECONDS
        return {
            "kInputBits": types.x_bits,
            "kE5M2Weights": self._operand_types()[1] == "e5m2",
            "kTokenScales": types.has_token_scales,
            "kScaleWords": self.scale_words,
            "kScaleSums": self.scales_sums,
            "kGathers": types.gathers,
            "GROUPED": int(types.grouped),
            "WIDENS_OPERANDS": int(self.widens_operands),
            "MmaSum": "int" if types.x == torch.int8 else "float",
            "Bias": FLOAT_TYPES[types.bias].cuda,
            "kTileTokens": config.tokens,
            "kTileChannels": config.channels,
            "kWarpM16Tiles": config.strips,
            "kParts": config.parts,
            "kSplit": config.split,
            "kCtaGroup": config.cta_group,
            "kPersistent": config.persistent,
            "kOccupancy": config.occupancy,
            "TILE_LENGTHS": ", ".join(map(str, self.lengths)),
            "CLUSTER_DIMS": f"__cluster_dims__({config.cluster})" if config.cluster > 1 else "",
            "kThreads": self.threads,
            "kWorkingThreads": self.working_threads,
            "kActivationWarps": self.activation_warps,
            "kMathRegisters": 0,
            "kOtherRegisters": 0,
            "BOUNDED_WAITS": int(hardware.bounds_waits),
            "kTmaWeights": hardware.has_tma,
            "kTmaActivations": self.tma_activations,
            "kBoxTokens": self.box_tokens,
            "kTmaTokens": self.copy_tokens,
            "kScaleTokens": self.scale_tokens,
            "kWeightReleases": 32 * self.math_warps,
            "kActivationReleases": 32 * self.math_warps,
            "kGridStagesInFlight": round(bytes_in_flight / memory.weights.stage_bytes),
            "kResidentCtas": hardware.sms * config.occupancy,
            "kDirectStores": self.stores_directly,
            "kChunkTokens": memory.chunk_tokens,
            "kActivationStages": memory.activations.stages,
            "kActivationStageBytes": memory.activations.stage_bytes,
            "kWeightsOffset": memory.weights_offset,
            "kWeightStages": memory.weights.stages,
            "kWeightStageBytes": memory.weights.stage_bytes,
            "kSumsOffset": memory.sums_offset,
            "kSumsRowBytes": memory.sums_row_bytes,
            "kEpilogueOffset": memory.epilogue_offset,
            "kTableOffset": memory.table_offset,
            "kInputScalesOffset": memory.x_scales_offset,
            "kBarriersOffset": memory.barriers_offset,
        }

    def _register_limit(self, threads: int) -> int:
        """What each thread gets when `occupancy` blocks of this size share an SM."""
        partition_warps = -(-threads // 32 * self.config.occupancy // 4)
        return min(255, _PARTITION_REGISTERS // partition_warps // 8 * 8)

    def _plan_memory(self) -> SharedMemory:
        config = self.config
        stage_k = self._stage_k()
        activations = CircularBuffer(
            self.box_tokens * stage_k * self.types.x_bits // 8,
            stage_k,
            scale_bytes=4 * self.scale_tokens * config.parts * self.scale_words,
        )
        weight_tiles = config.parts * config.channels // MMA_CHANNELS
        weights = CircularBuffer(weight_tiles * self.weight_tile.nbytes, config.parts * TILE_K)
        # Shared memory is handed out in units of 128 bytes.
        budget = self.hardware.shared_bytes // config.occupancy // 128 * 128 - RESERVED_SHARED_BYTES
        memory = plan_shared_memory(
            config,
            activations,
            weights,
            epilogue_bytes=self.types.epilogue.shared_bytes(config),
            table_bytes=self.decoder.table_bytes,
            own_bytes=self._own_shared_bytes(),
            budget=budget,
            stores_directly=self.stores_directly,
            chunk_step=self.token_step // config.cta_group,
        )
        require(
            memory.nbytes <= budget,
            f"it needs {memory.nbytes} bytes of shared memory and has {budget}",
        )
        return memory


def require(condition: bool, reason: str) -> None:
    if not condition:
        raise Infeasible(reason)
