"""What the pipelines have in common: resources, source and launch."""

import math
from abc import ABC, abstractmethod
from typing import ClassVar, Literal, NamedTuple

import torch

from packmul.formats import Scheme
from packmul.hardware import MAX_CLUSTER, RESERVED_SHARED_BYTES, SHARED_UNIT, Hardware
from packmul.kernels.decoder import FLOAT_TYPES, Decoder, decoder
from packmul.kernels.decoder.quads import is_e5m2
from packmul.kernels.epilogue import Epilogue
from packmul.kernels.gemm.config import Config
from packmul.kernels.gemm.shared_memory import (
    CircularBuffer,
    SharedMemory,
    Stores,
    chunk_tokens,
    plan_shared_memory,
)
from packmul.kernels.launch import Arguments, Buffer, Struct, TensorMap, pack
from packmul.kernels.sources import definitions, headers
from packmul.layouts.dealing import Arrangement
from packmul.layouts.tiles import MMA_CHANNELS, TILE_K, WeightTile
from packmul.runtime import Binary, LaunchShape, Program, build
from packmul.runtime.gpu import TENSOR_MAP_ALIGNMENT, TENSOR_MAP_BYTES

INPUT_SCALES = Struct("InputScales", data="const u8*", word_pitch="i64", token_pitch="u32")
PROBLEM = Struct(
    "Problem",
    weights="const u8*",
    row_scales="const float*",
    x="const u8*",
    bias="const Bias::Bits*",
    x_pitch="u32",
    m="int",
    n="int",
    k="int",
    x_scales="InputScales",
    routing="Routing",
    arguments="Arguments",
    workspace="u8*",
)
"""These two follow params.cuh, which explains their fields."""

BOX_BYTES = 128  # of K in a row of a box: what the swizzle spans
LENGTH_STEP = 16  # between the lengths of a grouped kernel's main loops
INPUT_TYPES = {
    torch.float16: ("F16", "f16"),
    torch.bfloat16: ("BF16", "bf16"),
    torch.float8_e4m3fn: ("F8E4M3", "e4m3"),
    torch.int8: ("S8", "s8"),
    torch.float4_e2m1fn_x2: ("F4E2M1", "e2m1"),
}
"""Each type of x has a name in CUDA and one in PTX."""

_NO_TENSOR_MAP = Arguments((bytes(TENSOR_MAP_BYTES),), TENSOR_MAP_BYTES)
_PARTITION_REGISTERS = 512  # for each lane, in each of an SM's four partitions
_COUNTER_BYTES, _MAX_ARRIVALS = 128, 16  # as in workspace.cuh
_MEMORY_LATENCY_SECONDS = 1.3e-6  # under load; on an H100, 1.2 to 1.5 do equally well

InputScales = Literal["token", "block", "block_scaled"]
"""A quantized x has a float32 for each token, or for each block of 128 of K. Or it has the bytes
that a block-scaled MMA takes, one for each group of the weights."""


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
    arrangement: Arrangement = "fragments"
    whole_sums: bool = False  # no scale changes along K, so sums may stay in the tensor cores
    backward: bool = False  # x is a gradient, which meets the transpose of the packed weight

    @property
    def weight_tile(self) -> WeightTile:
        return WeightTile(self.scheme, self.arrangement)

    @property
    def x_bits(self) -> int:
        return 4 if self.x == torch.float4_e2m1fn_x2 else 8 * self.x.itemsize

    @property
    def is_block_scaled(self) -> bool:
        return self.x_scales == "block_scaled"

    @property
    def needs_scale_sums(self) -> bool:
        return self.wide_scales and not self.backward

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
    """One configuration of a pipeline, with its warps, its registers and its shared memory."""

    ENTRY: ClassVar[str]  # the file with its `__global__`
    FUNCTION: ClassVar[str]  # the name of that
    USES_TMA: ClassVar[bool] = False  # for x, unless its rows must be gathered

    def __init__(self, config: Config, types: Types, hardware: Hardware) -> None:
        super().__init__(config, types, hardware)
        self.weight_tile = types.weight_tile
        self.decoder = self._choose_decoder()
        rest = config.channels % (MMA_CHANNELS * config.strips)
        require(rest == 0, "channels must be a multiple of 16 * strips")

        # params.cuh explains most of these, and `_configure` may change them.
        self.math_warps = config.math_warps
        self.activation_warps = 3 if self.USES_TMA and types.gathers and config.tokens > 32 else 1
        self.other_warps = 1  # the weight loader
        self.other_registers = 32  # that the threads outside the math warps need
        self.most_registers = 232  # that a math thread takes with setmaxnreg
        self.tma_activations = self.USES_TMA and not types.gathers
        self.box_tokens = config.tokens // config.cta_group
        self.copy_tokens = math.gcd(self.box_tokens, 32) if types.grouped else self.box_tokens
        self.stage_k = config.parts * TILE_K  # in a stage of x
        self.part_bytes = config.channels // MMA_CHANNELS * self.weight_tile.nbytes  # of weights
        self.is_dependent = hardware.has_tma  # it is launched with PDL
        self.token_step = 8  # an MMA's length is a multiple of it
        shorter = (8, *range(LENGTH_STEP, config.tokens, LENGTH_STEP)) if types.grouped else ()
        self.lengths = sorted({*shorter, config.tokens})
        self.scales_sums = config.scale_sums or types.x_scales in ("token", "block")
        self.scale_tokens, self.scale_words = config.tokens, int(types.x_scales == "block")
        if types.is_block_scaled:
            self.scale_words = self.weight_tile.groups // 4
        self.widens_operands = False
        self.may_spill = False  # it runs if a config names it, but the planner does not offer it
        self.own_shared_bytes = 0
        # On an H100, direct stores gain up to 9% where a main loop is short: experts, and 8 bits.
        is_short = types.grouped or types.x_scales is not None
        is_alone = config.parts == config.split == config.strips == 1
        is_direct = is_short and is_alone and types.epilogue.takes_fragments()
        self.stores: Stores = "direct" if is_direct else "sums"
        self.chunk_bytes = 17 << 10  # if persistent: 32 tokens of 128 channels, or 16 of 256
        self.store_tokens = config.tokens  # in one TMA copy
        self._configure()

        if objection := types.epilogue.objection(config):
            raise Infeasible(objection)
        require(self.scales_sums or not types.needs_scale_sums, "these scales need scale_sums")
        require(not (config.scale_sums and types.x_scales), "8-bit activations imply scale_sums")
        require(config.split == 1 or not config.persistent, "a persistent CTA cannot be split")
        require(
            not config.workspace or 1 < config.split <= _MAX_ARRIVALS,
            f"workspace needs a split of 2 to {_MAX_ARRIVALS}",
        )
        require(
            config.cluster <= MAX_CLUSTER and hardware.clusters(config.cluster) > 0,
            f"{hardware.name} has no clusters of {config.cluster} CTAs; add workspace to a split",
        )
        self.wave_ctas = hardware.usable_sms(config.cluster) * config.occupancy
        self._plan_registers()
        self.memory = self._plan_memory()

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
        """Returns the grid for at most so many M-tiles."""
        config = self.config
        ctas = self.tiles(m_tiles, n) * config.split
        if config.persistent:
            ctas = min(ctas, self.wave_ctas)
        return LaunchShape(
            ctas, self.threads, self.memory.nbytes, config.cluster, self.is_dependent
        )

    def workspace_bytes(self, m_tiles: int, n: int) -> int:
        config = self.config
        tile_bytes = _COUNTER_BYTES + config.split * 4 * config.tokens * config.channels
        return config.workspace * self.tiles(m_tiles, n) * tile_bytes

    def parameters(self, x: Buffer, y: Buffer | None, problem: Arguments) -> Arguments:
        """Returns the kernel's parameter, for a `PROBLEM` with that x and a plain epilogue's y."""
        box = self.copy_tokens, min(BOX_BYTES, TILE_K * self.types.x_bits // 8) // x.dtype.itemsize
        x_map = TensorMap(x, box) if self.tma_activations else _NO_TENSOR_MAP
        y_map: TensorMap | Arguments = _NO_TENSOR_MAP
        if y is not None and self.stores == "tma":
            rows = y._replace(shape=(y.rows, y.shape[-1]), strides=(y.row_stride, 1))
            y_map = TensorMap(rows, (self.store_tokens, BOX_BYTES // y.dtype.itemsize))
        members = ("TensorMap", x_map), ("TensorMap", y_map), ("Problem", problem)
        return pack(members, TENSOR_MAP_ALIGNMENT)

    def _choose_decoder(self) -> Decoder:
        scale_sums = self.config.scale_sums or self.types.wide_scales
        return decoder(self.weight_tile, self.types.x, scale_sums)

    def _plan_registers(self) -> None:
        """Math warps that want more than their share take the others' with `setmaxnreg`."""
        config, types = self.config, self.types
        held = 4 * types.grouped + 2 * (types.has_token_scales and config.tokens <= 64)
        self.registers_needed = self._loop_registers() + types.epilogue.registers(config) + held
        """An upper estimate for a math thread, so that what passes compiles without spills."""

        warps = self.math_warps + self.activation_warps + self.other_warps
        self.working_threads = 32 * warps
        self.reallocates = self._registers_wanted() > self._registers_at_launch(warps)
        if self.reallocates:  # whole warpgroups give or take, so idle warps fill up the last
            warps += -warps % 4
        self.threads, self.registers_at_launch = 32 * warps, self._registers_at_launch(warps)
        require(
            self.threads <= min(1024, self.hardware.max_threads // config.occupancy),
            f"{self.threads} threads a CTA are too many",
        )
        taken = self.registers_at_launch
        if self.reallocates:
            takers, givers = self.math_warps // 4, (warps - self.math_warps) // 4
            pool = (takers + givers) * self.registers_at_launch
            spare = pool - givers * self.other_registers
            taken = min(self.most_registers, spare // takers // 8 * 8)
            self.other_registers = (pool - takers * taken) // givers // 8 * 8
        self.registers_available = taken
        require(taken >= self.registers_at_launch, "it wants more registers than a thread can have")
        require(
            self.registers_needed <= taken,
            f"it needs about {self.registers_needed} registers a thread and has {taken}",
        )

    def _registers_at_launch(self, warps: int) -> int:
        """Returns what each thread gets when `occupancy` CTAs of this size share an SM."""
        partition_warps = -(-warps * self.config.occupancy // 4)
        return min(255, _PARTITION_REGISTERS // partition_warps // 8 * 8)

    def _operand_types(self) -> tuple[str, str, str]:
        """Returns the PTX types of the sums, the weights and x."""
        x = INPUT_TYPES[self.types.x][1]
        weights = "e5m2" if x == "e4m3" and is_e5m2(self.weight_tile) else x
        return "s32" if x == "s8" else "f32", weights, x

    @abstractmethod
    def _configure(self) -> None:
        """Refuses what the pipeline cannot do, and sets the attributes in which it differs."""

    @abstractmethod
    def _loop_registers(self) -> int:
        """Estimates what a math thread needs in the main loop."""

    def _registers_wanted(self) -> int:
        """If a math thread would have fewer registers than this, reallocating is worth it."""
        return 0

    def _instruction_source(self) -> str:
        """Returns the wrapper of the MMA instruction, unless ptx/ has it."""
        return ""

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
            "BACKWARD": int(types.backward),
            "WIDENS_OPERANDS": int(self.widens_operands),
            "MmaSum": "int" if types.x == torch.int8 else "float",
            "Bias": FLOAT_TYPES[types.bias].cuda,
            "kTileTokens": config.tokens,
            "kTileChannels": config.channels,
            "kWarpM16Tiles": config.strips,
            "kParts": config.parts,
            "kSplit": config.split,
            "WORKSPACE": int(config.workspace),
            "kCtaGroup": config.cta_group,
            "kPersistent": config.persistent,
            "kOccupancy": config.occupancy,
            "kTransposed": config.transposed,
            "TILE_LENGTHS": ", ".join(map(str, self.lengths)),
            "CLUSTER_DIMS": f"__cluster_dims__({config.cluster})" if config.cluster > 1 else "",
            "kThreads": self.threads,
            "kWorkingThreads": self.working_threads,
            "kActivationWarps": self.activation_warps,
            "kMathRegisters": self.registers_available * self.reallocates,
            "kOtherRegisters": self.other_registers * self.reallocates,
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
            "kDirectStores": self.stores == "direct",
            "kTmaStores": self.stores == "tma",
            "kChunkTokens": memory.chunk_tokens,
            "kActivationStages": memory.activations.stages,
            "kActivationStageBytes": memory.activations.stage_bytes,
            "kStagingOffset": memory.areas["staging"].start,
            "kWeightsOffset": memory.areas["weights"].start,
            "kWeightStages": memory.weights.stages,
            "kWeightStageBytes": memory.weights.stage_bytes,
            "kSumsOffset": memory.areas["sums"].start,
            "kSumsRowBytes": memory.sums_row_bytes,
            "kEpilogueOffset": memory.areas["epilogue"].start,
            "kTableOffset": memory.areas["table"].start,
            "kInputScalesOffset": memory.areas["x_scales"].start,
            "kBarriersOffset": memory.areas["barriers"].start,
        }

    def _plan_memory(self) -> SharedMemory:
        config, stage_k = self.config, self.stage_k
        x_bytes = self.box_tokens * stage_k * self.types.x_bits // 8
        scale_bytes = 4 * self.scale_tokens * config.parts * self.scale_words
        x = CircularBuffer(x_bytes, stage_k, scale_bytes=scale_bytes)
        weights = CircularBuffer(config.parts * self.part_bytes, config.parts * TILE_K)
        units = self.hardware.shared_bytes // config.occupancy // SHARED_UNIT
        budget = wanted = units * SHARED_UNIT - RESERVED_SHARED_BYTES
        shares_an_sm = self.hardware.has_tma and config.occupancy == 2
        if shares_an_sm and self.types.epilogue.follows_spread_kernel():
            wanted -= SHARED_UNIT  # which that kernel takes beyond its half
        epilogue = self.types.epilogue.shared_bytes(config)
        if self.stores == "tma" and self.types.has_token_scales:  # a copy for each warpgroup
            epilogue = 4 * config.tokens * (self.math_warps // 4)
        fixed = {
            "epilogue": epilogue + -epilogue % 16,
            "table": self.decoder.table_bytes,
            "pipeline": self.own_shared_bytes,
        }
        step = self.token_step // config.cta_group
        chunk = chunk_tokens(config, self.stores, self.chunk_bytes, step)
        memory = plan_shared_memory(config, x, weights, fixed, wanted, self.stores, chunk)
        require(
            memory.nbytes <= budget,
            f"it needs {memory.nbytes} bytes of shared memory and has {budget}",
        )
        return memory


def require(condition: bool, reason: str) -> None:
    if not condition:
        raise Infeasible(reason)
